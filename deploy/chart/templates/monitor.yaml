{{- if (.Values.serviceMonitor).enabled }}
{{- $monitor := .Values.serviceMonitor }}
# The admin port has a Service of its own, so that a load balancer or a route to the callers' Service cannot reach it.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "sluicegate.name" . | trunc 55 | trimSuffix "-" }}-metrics
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "sluicegate.labels" . | nindent 4 }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  # A gateway that is draining is not ready, and its requests still count.
  publishNotReadyAddresses: true
  selector:
    {{- include "sluicegate.selector" . | nindent 4 }}
  ports:
    - {name: sg-admin, port: 8081, targetPort: sg-admin}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "sluicegate.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ merge (include "sluicegate.labels" . | fromYaml) ($monitor.labels | default dict) | toJson }}
spec:
  selector:
    matchLabels:
      {{- include "sluicegate.selector" . | nindent 6 }}
      app.kubernetes.io/component: metrics
  endpoints:
    - port: sg-admin
      {{- with $monitor.interval }}
      interval: {{ quote . }}
      {{- end }}
      relabelings:
        # The dashboard and the alerts group by this label.
        - {sourceLabels: [__meta_kubernetes_pod_label_sluicegate_position], targetLabel: position}
        {{- with $monitor.relabelings }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with $monitor.metricRelabelings }}
      metricRelabelings: {{ toJson . }}
      {{- end }}
{{- end }}
