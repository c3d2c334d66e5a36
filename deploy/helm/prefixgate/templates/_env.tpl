{{/* The services' options, as environment variables. */}}

{{/* Takes flags and their values. Numbers go through JSON, or large ones would get exponents. */}}
{{- define "prefixgate.options" -}}
{{- range $flag, $value := . }}
{{- if ne (toString $value) "" }}
- name: PREFIXGATE_{{ $flag | upper | replace "-" "_" }}
  value: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes a list: the variable, the Secret and its key. */}}
{{- define "prefixgate.fromSecret" -}}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ index . 2 | quote }}}
{{- end }}

{{/* Of all three services. Takes root, part and own. */}}
{{- define "prefixgate.env" -}}
{{- $values := .root.Values }}
{{- $options := dict "host" $values.bindAddress "log-level" $values.logLevel "drain-seconds" .own.drainSeconds }}
{{- with $values.tls.internal }}
{{- if .secretName }}
{{- $folder := "/etc/prefixgate/internal-tls" }}
{{- $role := ternary "client-tls" "tls" (eq $.part "gateway") }}
{{- $_ := set $options "internal-ca" (print $folder "/ca.crt") }}
{{- $_ = set $options "internal-tls-name" .serverName }}
{{- $_ = set $options "mutual-tls" .mutual }}
{{- $_ = set $options (print $role "-cert") (print $folder "/tls.crt") }}
{{- $_ = set $options (print $role "-key") (print $folder "/tls.key") }}
{{- end }}
{{- end -}}
{{ include "prefixgate.fromSecret" (list "PREFIXGATE_INTERNAL_TOKEN" (include "prefixgate.credentials" .root) "internal-token") }}
{{- include "prefixgate.options" $options }}
{{- include "prefixgate.options" .own.options }}
{{- with .own.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* What gateways and workers must be given alike. */}}
{{- define "prefixgate.modelEnv" -}}
{{- $model := .root.Values.model -}}
- {name: HF_HOME, value: /cache}
{{- if $model.tokenSecret.name }}
{{ include "prefixgate.fromSecret" (list "HF_TOKEN" $model.tokenSecret.name $model.tokenSecret.key) }}
{{- end }}
{{- include "prefixgate.options" (dict
  "model" $model.id
  "revision" $model.revision
  "block-size" $model.blockSize
  "tenants" "/etc/prefixgate/tenants/tenants.yaml"
  "cache-addresses" (printf "%s-cache-service:50052" (include "prefixgate.name" .root))
  "max-tenant-labels" .root.Values.monitoring.maxTenantLabels
) }}
{{- end }}
