{{/* Names and labels. `part` is gateway, cache-service, redis, worker, worker-GROUP, or a hook: check, pin or test. */}}

{{- define "prefixgate.name" -}}
{{- ternary .Release.Name (printf "%s-prefixgate" .Release.Name) (contains "prefixgate" .Release.Name) -}}
{{- end }}

{{/* The `job` label of all this release's series, by which rules and dashboards select them. */}}
{{- define "prefixgate.job" -}}
{{ .Release.Namespace }}/{{ include "prefixgate.name" . }}
{{- end }}

{{- define "prefixgate.credentials" -}}
{{ .Values.credentials.existingSecret | default (printf "%s-credentials" (include "prefixgate.name" .)) }}
{{- end }}

{{/* Takes root, and optionally part. */}}
{{- define "prefixgate.selector" -}}
app.kubernetes.io/name: prefixgate
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
{{- with .part }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end }}

{{/* Takes root, and optionally part, suffix (by default, the part), labels, and a workload with a name of its own. */}}
{{- define "prefixgate.metadata" -}}
name: {{ (.workload).name | default (list (include "prefixgate.name" .root) (.suffix | default .part) | compact | join "-") }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "prefixgate.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
  {{- with .labels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}
