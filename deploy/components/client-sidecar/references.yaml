# So that namePrefix and nameSuffix reach this field too.
nameReference:
  - kind: ServiceAccount
    fieldSpecs:
      - {kind: Deployment, path: spec/template/spec/serviceAccount}
      - {kind: StatefulSet, path: spec/template/spec/serviceAccount}
