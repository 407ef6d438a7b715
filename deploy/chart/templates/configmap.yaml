{{- if not .Values.existingConfigMap }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "sluicegate.metadata" . | nindent 2 }}
data:
  policy.yaml: |
    {{- include "sluicegate.policy" . | nindent 4 }}
{{- else if .Values.policy }}
{{- fail "set either policy or existingConfigMap, since the gateway reads only one of them" }}
{{- end }}
