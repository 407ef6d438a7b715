# Gives the application in each Deployment, StatefulSet, Job, CronJob and LeaderWorkerSet a gateway on loopback.
# See docs/reference/kubernetes.md.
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
  # Move each Pod template to where a Deployment has it, so that one patch fits every kind, and then move it back.
  - target: &sets {kind: LeaderWorkerSet, labelSelector: sluicegate/inject!=false}
    patch: |
      - {op: move, from: /spec/leaderWorkerTemplate/workerTemplate, path: /spec/template}
  - target: &cronJobs {group: batch, kind: CronJob, labelSelector: sluicegate/inject!=false}
    patch: |
      - {op: move, from: /spec/jobTemplate/spec/template, path: /spec/template}
  - target:
      group: apps.*|batch|leaderworkerset.x-k8s.io
      kind: Deployment|StatefulSet|Job|CronJob|LeaderWorkerSet
      labelSelector: sluicegate/inject!=false
    path: sidecar.yaml
  - target: *sets
    patch: |
      - {op: move, from: /spec/template, path: /spec/leaderWorkerTemplate/workerTemplate}
  - target: *cronJobs
    patch: |
      - {op: move, from: /spec/template, path: /spec/jobTemplate/spec/template}

  # Do the same for a leader's template, which is optional. Kustomize has no conditions, only selectors, so the field is
  # copied to a temporary annotation, which is "null" if the field is absent.
  - target: *sets
    patch: |
      - {op: copy, from: /spec/leaderWorkerTemplate/leaderTemplate, path: /metadata/annotations/sluicegate-leader}
  - target: &leaders {kind: LeaderWorkerSet, annotationSelector: "sluicegate-leader,sluicegate-leader!=null"}
    patch: |
      - {op: move, from: /spec/leaderWorkerTemplate/leaderTemplate, path: /spec/template}
  - target: *leaders
    path: sidecar.yaml
  - target: *leaders
    patch: |
      - {op: move, from: /spec/template, path: /spec/leaderWorkerTemplate/leaderTemplate}
  - target: *sets
    patch: |
      - {op: remove, path: /metadata/annotations/sluicegate-leader}
