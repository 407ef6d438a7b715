{{/* A duration of the policy, such as "1m30s" or "2.5 Minutes", in seconds and rounded up. Empty if it is not one. */}}
{{- define "sluicegate.seconds" -}}
{{- $units := dict
  "nanos|nsec|ns" 1e-9
  "usec|us|µs" 1e-6
  "millis|msec|ms" 1e-3
  "seconds?|secs?|s" 1
  "minutes?|mins?|m" 60
  "hours?|hrs?|h" 3600
  "days?|d" 86400
  "weeks?|wks?|w" 604800
  "months?" 2630016
  "years?|yrs?|y" 31557600
-}}
{{- $text := regexReplaceAll `\s` (lower .) "" -}}
{{- $term := printf `[0-9]+(\.[0-9]+)?(%s)` (keys $units | join "|") -}}
{{- if regexMatch (printf "^(%s)+$" $term) $text -}}
{{- $seconds := 0 -}}
{{- range $part := regexFindAll `[0-9.]+[^0-9]+` $text -1 -}}
{{- range $names, $scale := $units -}}
{{- if regexMatch (printf "[0-9](%s)$" $names) $part -}}
{{- $seconds = addf $seconds (mulf (regexFind `[0-9.]+` $part) $scale) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- ceil $seconds | int64 -}}
{{- end -}}
{{- end }}

{{- define "sluicegate.drainTimeout" -}}
{{- ((.Values.policy).server).drain_timeout | default "5m" -}}
{{- end }}

{{/* server.drain_timeout in seconds. A variable is not known yet, so it counts as its own default, and as 5m at least. */}}
{{- define "sluicegate.drainSeconds" -}}
{{- $timeout := include "sluicegate.drainTimeout" . -}}
{{- if contains "${" $timeout -}}
{{- regexReplaceAll `\$\{[\w ]+:-([^}]*)\}` $timeout "${1}" | include "sluicegate.seconds" | int64 | max 300 -}}
{{- else -}}
{{- include "sluicegate.seconds" $timeout | required (printf "policy.server.drain_timeout: %q is not a duration, such as 1m30s" $timeout) -}}
{{- end -}}
{{- end }}

{{/* The extra 30 s let the gateway end what is left of its streams, flush its spans and exit. */}}
{{- define "sluicegate.gracePeriod" -}}
{{- $derived := include "sluicegate.drainSeconds" . | add 30 -}}
{{- $given := .Values.terminationGracePeriodSeconds -}}
{{- ternary $derived $given (kindIs "invalid" $given) | int64 -}}
{{- end }}
