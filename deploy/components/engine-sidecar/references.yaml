# Kustomize does not know a LeaderWorkerSet's fields. With these, namePrefix, nameSuffix and a generator's hash reach
# the names of ConfigMaps and Secrets. The workers are listed too, since the leader may be a copy of their template.
nameReference:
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
# So that `labels` with includeTemplates can put a leader in another fleet.
templateLabels:
  - {kind: LeaderWorkerSet, path: spec/leaderWorkerTemplate/leaderTemplate/metadata/labels}
