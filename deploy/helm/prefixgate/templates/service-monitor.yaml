{{- $monitor := .Values.monitoring.serviceMonitor }}
{{- if $monitor.enabled }}
{{- $all := dict "root" . }}
{{- include "prefixgate.readModels" $all }}
{{- range concat (list (dict "part" "gateway") (dict "part" "cache-service")) $all.models }}
{{- $part := .part }}
{{- $it := dict "root" $ "part" $part "labels" $monitor.labels }}
{{- $tls := ternary $.Values.tls.gateway $.Values.tls.internal (eq $part "gateway") }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "prefixgate.metadata" $it | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "prefixgate.selector" $it | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ $monitor.interval }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ include "prefixgate.job" $ | quote }}}
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_name]}
      {{- if $tls.secretName }}
      scheme: https
      tlsConfig:
        serverName: {{ quote $tls.serverName }}
        {{- if or (ne $part "gateway") $tls.privateCA }}
        ca:
          secret: {name: {{ quote $tls.secretName }}, key: ca.crt}
        {{- end }}
      {{- end }}
{{- end }}
{{- end }}
