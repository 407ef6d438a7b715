{{- if (.Values.ingress).enabled }}
{{- $annotations := dict }}
{{- if kindIs "map" ((.Values.policy).server).tls }}
{{- $_ := set $annotations "nginx.ingress.kubernetes.io/backend-protocol" "HTTPS" }}
{{- end }}
{{- range $key, $value := .Values.ingress.annotations }}
{{- /* `--set` makes a number of 7200, and an annotation must be a string. */}}
{{- $_ := set $annotations $key (ternary $value (toJson $value) (kindIs "string" $value)) }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "sluicegate.metadata" . | nindent 2 }}
  annotations: {{ toJson $annotations }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .Values.ingress.tls }}
  tls: {{ toJson . }}
  {{- end }}
  rules:
    {{- range .Values.ingress.hosts | default (list "") }}
    - http:
        paths:
          - path: {{ $.Values.ingress.path | default "/" | quote }}
            pathType: Prefix
            backend:
              service: {name: {{ include "sluicegate.name" $ }}, port: {name: http}}
      {{- with . }}
      host: {{ quote . }}
      {{- end }}
    {{- end }}
{{- end }}
