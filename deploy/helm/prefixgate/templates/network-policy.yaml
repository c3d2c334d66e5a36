{{- if .Values.networkPolicy.enabled }}
{{- /* Each part, and the parts that call it. */}}
{{- $callers := dict "gateway" list "cache-service" (list "gateway") }}
{{- $all := dict "root" . }}
{{- include "prefixgate.readModels" $all }}
{{- range $all.models }}
{{- $_ := set $callers .part (list "gateway") }}
{{- $_ = set $callers "cache-service" (append (get $callers "cache-service") .part) }}
{{- end }}
{{- if not .Values.redis.external.urlSecret.name }}
{{- $_ := set $callers "redis" (list "cache-service") }}
{{- end }}
{{- range $part, $from := $callers }}
{{- $it := dict "root" $ "part" $part }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "prefixgate.metadata" $it | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "prefixgate.selector" $it | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- if eq $part "gateway" }}
    - ports: [{port: grpc}, {port: http}]
      {{- with $.Values.networkPolicy.callers }}
      {{- $test := include "prefixgate.selector" (dict "root" $ "part" "test") | fromYaml }}
      from: {{ append . (dict "podSelector" (dict "matchLabels" $test)) | toJson }}
      {{- end }}
    {{- else }}
    - ports: [{port: {{ ternary "redis" "grpc" (eq $part "redis") }}}]
      from:
        {{- range $from }}
        - podSelector:
            matchLabels:
              {{- include "prefixgate.selector" (dict "root" $ "part" .) | nindent 14 }}
        {{- end }}
    {{- end }}
    {{- if ne $part "redis" }}
    - ports: [{port: metrics}]
      {{- /* Metrics name the tenants. The first peer is every pod of this namespace. */}}
      from: {{ prepend $.Values.networkPolicy.scrapers (dict "podSelector" dict) | toJson }}
    {{- end }}
{{- end }}
{{- end }}
