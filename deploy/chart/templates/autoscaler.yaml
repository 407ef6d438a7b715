{{- if (.Values.autoscaling).enabled }}
{{- $scaling := .Values.autoscaling }}
{{- if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) }}
{{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" }}
{{- end }}
{{- if not (or $scaling.targetCPUUtilizationPercentage $scaling.targetDemand $scaling.metrics) }}
{{- fail "autoscaling needs targetCPUUtilizationPercentage, targetDemand or metrics" }}
{{- end }}
{{- /* Kubernetes takes a limit as the request if there is none. */}}
{{- if and $scaling.targetCPUUtilizationPercentage (not (or ((.Values.resources).requests).cpu ((.Values.resources).limits).cpu)) }}
{{- fail "autoscaling.targetCPUUtilizationPercentage is a share of resources.requests.cpu, which is not set" }}
{{- end }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "sluicegate.metadata" . | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "sluicegate.name" . }}}
  minReplicas: {{ $scaling.minReplicas | default 1 }}
  maxReplicas: {{ required "autoscaling needs maxReplicas" $scaling.maxReplicas }}
  metrics:
    {{- with $scaling.targetCPUUtilizationPercentage }}
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: {{ . }}}}
    {{- end }}
    {{- with $scaling.targetDemand }}
    - type: Pods
      pods: {metric: {name: sluicegate_demand}, target: {type: AverageValue, averageValue: {{ int64 . | quote }}}}
    {{- end }}
    {{- with $scaling.metrics }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- with $scaling.behavior }}
  behavior: {{ toJson . }}
  {{- end }}
{{- end }}
