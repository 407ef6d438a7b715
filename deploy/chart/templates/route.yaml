{{- if (.Values.httpRoute).enabled }}
{{- $route := .Values.httpRoute }}
{{- if not $route.parentRefs }}
{{- fail "httpRoute.parentRefs must name a Gateway" }}
{{- end }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "sluicegate.metadata" . | nindent 2 }}
  {{- with $route.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  parentRefs: {{ toJson $route.parentRefs }}
  {{- with $route.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches:
        - path: {type: PathPrefix, value: {{ $route.path | default "/" | quote }}}
      backendRefs:
        - {name: {{ include "sluicegate.name" . }}, port: {{ .Values.service.port }}}
      {{- with $route.timeouts }}
      timeouts: {{ toJson . }}
      {{- end }}
{{- end }}
