apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "sluicegate.metadata" . | nindent 2 }}
data:
  policy.yaml: |
    {{- include "sluicegate.policy" . | nindent 4 }}
