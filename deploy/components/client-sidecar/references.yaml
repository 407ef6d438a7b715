# The fields that namePrefix, nameSuffix and a generator's hash must reach, and that kustomize does not know.
nameReference:
  - kind: ServiceAccount
    fieldSpecs:
      - {kind: Deployment, path: spec/template/spec/serviceAccount}
      - {kind: StatefulSet, path: spec/template/spec/serviceAccount}
      - {kind: Job, path: spec/template/spec/serviceAccount}
      - {kind: CronJob, path: spec/jobTemplate/spec/template/spec/serviceAccount}
      - {kind: LeaderWorkerSet, path: spec/leaderWorkerTemplate/leaderTemplate/spec/serviceAccount}
      - {kind: LeaderWorkerSet, path: spec/leaderWorkerTemplate/workerTemplate/spec/serviceAccount}
  - kind: ConfigMap
    fieldSpecs:
      - {kind: LeaderWorkerSet, path: spec/leaderWorkerTemplate/leaderTemplate/spec/volumes/configMap/name}
      - {kind: LeaderWorkerSet, path: spec/leaderWorkerTemplate/workerTemplate/spec/volumes/configMap/name}
  - kind: Secret
    fieldSpecs:
      - {kind: LeaderWorkerSet, path: spec/leaderWorkerTemplate/leaderTemplate/spec/volumes/secret/secretName}
      - {kind: LeaderWorkerSet, path: spec/leaderWorkerTemplate/workerTemplate/spec/volumes/secret/secretName}
      - {kind: LeaderWorkerSet, path: spec/leaderWorkerTemplate/leaderTemplate/spec/initContainers/envFrom/secretRef/name}
      - {kind: LeaderWorkerSet, path: spec/leaderWorkerTemplate/workerTemplate/spec/initContainers/envFrom/secretRef/name}
