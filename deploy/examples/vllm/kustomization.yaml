apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml]
components: [../../components/engine-sidecar]
images:
  - {name: sluicegate, newName: registry.example/sluicegate, newTag: 0.1.0}
