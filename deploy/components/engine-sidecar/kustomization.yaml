# Puts Sluicegate in front of the model server in each Deployment and StatefulSet. See docs/reference/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [service.yaml, engine-hook.yaml]
configMapGenerator:
  - name: sluicegate-engine
    files: [policy.yaml]
    # An edit is reloaded. With a hash in the name, it would restart every engine.
    options: {disableNameSuffixHash: true}
patches:
  - path: sidecar.yaml
    target: {kind: Deployment|StatefulSet, labelSelector: sluicegate/inject!=false}
replacements:
  - source: {kind: Hook, name: sluicegate-engine, fieldPath: preStop}
    targets:
      - select: {kind: Deployment, labelSelector: sluicegate/inject!=false}
        fieldPaths: [spec.template.spec.containers.0.lifecycle.preStop]
        options: {create: true}
      - select: {kind: StatefulSet, labelSelector: sluicegate/inject!=false}
        fieldPaths: [spec.template.spec.containers.0.lifecycle.preStop]
        options: {create: true}
