# Puts Sluicegate in front of the model server in each Deployment, StatefulSet, Job, CronJob and LeaderWorkerSet.
# See docs/reference/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [service.yaml, engine-hook.yaml]
configurations: [references.yaml]
configMapGenerator:
  - name: sluicegate-engine
    files: [policy.yaml]
    # An edit is reloaded. With a hash in the name, it would restart every engine.
    options: {disableNameSuffixHash: true}

# Kustomize has no conditions, only selectors. So to depend on a field, one patch copies it to a temporary annotation,
# which is "null" if the field is absent, and the next patch selects by that annotation.
patches:
  # In a LeaderWorkerSet only the leader serves HTTP. A worker with a sidecar would never be ready, so a set with one
  # template for both gets a copy of it for the leader.
  - target: &sets {kind: LeaderWorkerSet, labelSelector: sluicegate/inject!=false}
    patch: |
      - {op: copy, from: /spec/leaderWorkerTemplate/leaderTemplate, path: /metadata/annotations/sluicegate-leader}
  - target: {kind: LeaderWorkerSet, annotationSelector: sluicegate-leader=null}
    patch: |
      - {op: copy, from: /spec/leaderWorkerTemplate/workerTemplate, path: /spec/leaderWorkerTemplate/leaderTemplate}

  # Move each Pod template to where a Deployment has it, so that one patch fits every kind.
  - target: *sets
    patch: |
      - {op: remove, path: /metadata/annotations/sluicegate-leader}
      - {op: move, from: /spec/leaderWorkerTemplate/leaderTemplate, path: /spec/template}
  - target: &cronJobs {group: batch, kind: CronJob, labelSelector: sluicegate/inject!=false}
    patch: |
      - {op: move, from: /spec/jobTemplate/spec/template, path: /spec/template}

  - target: &workloads
      group: apps.*|batch|leaderworkerset.x-k8s.io
      kind: Deployment|StatefulSet|Job|CronJob|LeaderWorkerSet
      labelSelector: sluicegate/inject!=false
    path: sidecar.yaml

  # Raise a grace period that is unset or below 330 s, which is server.drain_timeout and 30 s for the engine to stop.
  - target: *workloads
    patch: |
      - {op: copy, from: /spec/template/spec/terminationGracePeriodSeconds, path: /metadata/annotations/sluicegate-grace}
  - target: {annotationSelector: sluicegate-grace=null}
    patch: |
      - {op: replace, path: /metadata/annotations/sluicegate-grace, value: "0"}
  - target: {annotationSelector: sluicegate-grace<330}
    patch: |
      - {op: add, path: /spec/template/spec/terminationGracePeriodSeconds, value: 330}
  - target: *workloads
    patch: |
      - {op: remove, path: /metadata/annotations/sluicegate-grace}

  # Move the templates back.
  - target: *sets
    patch: |
      - {op: move, from: /spec/template, path: /spec/leaderWorkerTemplate/leaderTemplate}
  - target: *cronJobs
    patch: |
      - {op: move, from: /spec/template, path: /spec/jobTemplate/spec/template}

replacements:
  - source: {kind: Hook, name: sluicegate-engine, fieldPath: preStop}
    targets:
      - select: {kind: Deployment, labelSelector: sluicegate/inject!=false}
        fieldPaths: [spec.template.spec.containers.0.lifecycle.preStop]
        options: {create: true}
      - select: {kind: StatefulSet, labelSelector: sluicegate/inject!=false}
        fieldPaths: [spec.template.spec.containers.0.lifecycle.preStop]
        options: {create: true}
      - select: {group: batch, kind: Job, labelSelector: sluicegate/inject!=false}
        fieldPaths: [spec.template.spec.containers.0.lifecycle.preStop]
        options: {create: true}
      - select: *cronJobs
        fieldPaths: [spec.jobTemplate.spec.template.spec.containers.0.lifecycle.preStop]
        options: {create: true}
      - select: *sets
        fieldPaths: [spec.leaderWorkerTemplate.leaderTemplate.spec.containers.0.lifecycle.preStop]
        options: {create: true}
