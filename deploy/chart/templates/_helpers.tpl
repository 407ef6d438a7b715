{{- define "sluicegate.name" -}}
{{- ternary .Release.Name (printf "%s-sluicegate" .Release.Name) (contains "sluicegate" .Release.Name) | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{- define "sluicegate.selector" -}}
app.kubernetes.io/name: sluicegate
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "sluicegate.labels" -}}
{{ include "sluicegate.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "sluicegate.metadata" -}}
name: {{ include "sluicegate.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "sluicegate.labels" . | nindent 2 }}
{{- end }}

{{/* Helm would merge a default pool in values.yaml with the user's own, so the default is here. */}}
{{- define "sluicegate.policy" -}}
{{- $policy := deepCopy (.Values.policy | default dict) -}}
{{- if not $policy.pools -}}
{{- $_ := set $policy "pools" (fromYaml "fleet: {discover: {kubernetes: {service: engines}}}") -}}
{{- end -}}
{{- if and (.Values.autoscaling).enabled (or .Values.persistence.enabled (hasKey $policy "batches")) -}}
{{- fail "persistence and batches are for one gateway, so they cannot have autoscaling; stateless replicas go in a release of their own" -}}
{{- end -}}
{{- if .Values.persistence.enabled -}}
{{- if gt (int .Values.replicas) 1 -}}
{{- fail "persistence is for one gateway, so set replicas to 1; stateless replicas go in a release of their own" -}}
{{- end -}}
{{- $_ := set $policy "server" (merge (dict "data_dir" "/var/lib/sluicegate") ($policy.server | default dict)) -}}
{{- else if and (hasKey $policy "batches") (not ($policy.server).data_dir) -}}
{{- fail "the policy has batches, which need persistence.enabled" -}}
{{- end -}}
{{- toYaml $policy -}}
{{- end }}

{{/* The namespaces that the policy discovers in. With existingConfigMap, the default pool stands for the release's own. */}}
{{- define "sluicegate.watched" -}}
{{- $namespaces := .Values.rbac.namespaces | default list -}}
{{- if not (and .Values.existingConfigMap $namespaces) -}}
{{- range (include "sluicegate.policy" . | fromYaml).pools -}}
{{- range compact (list (.discover).kubernetes ((.prefill).discover).kubernetes) -}}
{{- if and $.Values.rbac.create (contains "${" (toString .namespace)) -}}
{{- fail "the chart cannot make a Role in a namespace that a variable names; write it out, or set rbac.create to false" -}}
{{- end -}}
{{- $namespaces = append $namespaces (.namespace | default $.Release.Namespace) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- uniq $namespaces | toJson -}}
{{- end }}
