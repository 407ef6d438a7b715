apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "sluicegate.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "sluicegate.selector" . | nindent 6 }}
