{{- $rule := .Values.monitoring.prometheusRule }}
{{- if $rule.enabled }}
{{- /* Each release evaluates its own series, so two in one Prometheus do not collide. */}}
{{- $spec := .Files.Get "rules/prefixgate.yaml" | replace `job="prefixgate"` (printf "job=%q" (include "prefixgate.job" .)) | fromYaml }}
{{- range $spec.groups }}
{{- range .rules }}
{{- if .alert }}
{{- $_ := set .annotations "runbook_url" (replace "docs/monitoring.md" $rule.runbookUrl .annotations.runbook_url) }}
{{- $_ = set .labels "namespace" $.Release.Namespace }}
{{- end }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "prefixgate.metadata" (dict "root" . "labels" $rule.labels) | nindent 2 }}
spec:
  {{- toYaml $spec | nindent 2 }}
{{- end }}
