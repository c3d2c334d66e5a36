{{- if .Values.monitoring.dashboards.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "prefixgate.metadata" (dict "root" . "suffix" "dashboards" "labels" .Values.monitoring.dashboards.labels) | nindent 2 }}
data:
  {{- (.Files.Glob "dashboards/*.json").AsConfig | nindent 2 }}
{{- end }}
