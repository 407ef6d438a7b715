# Gives the application in each Deployment and StatefulSet a gateway on loopback. See docs/reference/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [rbac.yaml]
configurations: [references.yaml]
configMapGenerator:
  - name: sluicegate-client
    files: [policy.yaml]
    # An edit is reloaded. With a hash in the name, it would restart every Pod.
    options: {disableNameSuffixHash: true}
patches:
  - path: sidecar.yaml
    target: {kind: Deployment|StatefulSet, labelSelector: sluicegate/inject!=false}
