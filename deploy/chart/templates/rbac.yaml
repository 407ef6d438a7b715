apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "sluicegate.metadata" . | nindent 2 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
{{- if .Values.rbac.create }}
{{- $name := printf "%s.%s" (include "sluicegate.name" .) .Release.Namespace }}
{{- range include "sluicegate.watched" . | fromJsonArray }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ quote . }}
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ quote . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "sluicegate.name" $ }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
{{- end }}
