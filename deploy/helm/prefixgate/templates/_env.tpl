{{/* The services' options, as environment variables. */}}

{{/*
Takes flags and their values. Numbers go through JSON, or large ones would get exponents. Dollars
are doubled, or the kubelet would put a variable, perhaps a secret, in place of $(NAME). A list
is a repeated flag, whose variable has one value on each line.
*/}}
{{- define "prefixgate.options" -}}
{{- range $flag, $value := . }}
{{- if kindIs "slice" $value }}{{ $value = join "\n" $value }}{{ end }}
{{- if not (or (kindIs "invalid" $value) (eq (toString $value) "")) }}
- name: PREFIXGATE_{{ $flag | upper | replace "-" "_" }}
  value: {{ ternary $value (toJson $value) (kindIs "string" $value) | replace "$" "$$" | quote }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes a dict with `root` and `models`. Sets its `options`: each map of them, under its place in the values. */}}
{{- define "prefixgate.readOptions" }}
{{- $options := dict }}
{{- range $key, $own := pick .root.Values "gateway" "cacheService" "worker" }}
  {{- $_ := set $options (print $key ".options") $own.options }}
{{- end }}
{{- range .models }}{{ $_ := set $options (print .place ".worker.options") (.worker).options }}{{ end }}
{{- $_ := set . "options" $options }}
{{- end }}

{{/* Takes a dict with `root` and `models`. Fails on an option that the chart's manifests depend on, or that is a secret. */}}
{{- define "prefixgate.checkOptions" }}
{{- $owned := list
  "host" "grpc-port" "http-port" "metrics-port" "log-level" "drain-seconds" "max-tenant-labels"
  "cache-addresses" "worker-addresses" "tenants" "tenants-secret" "state-dir" "kv-store" "kv-store-ignore-version-ids"
  "tls-cert" "tls-key" "client-tls-cert" "client-tls-key" "internal-ca" "internal-tls-name" "mutual-tls"
  "model" "model-name" "model-alias" "revision" "block-size" "chat-template" "template-option"
  "sampling-defaults" "device" "vllm-url" "vllm-events"
}}
{{- $secrets := list "secret" "internal-token" "redis-url" "database-url" "vllm-api-key" }}
{{- include "prefixgate.readOptions" . }}
{{- range $place, $given := .options }}
  {{- range $flag, $_ := $given }}
    {{- if has $flag $owned }}
      {{- fail (printf "%s cannot have %s, which the chart sets from its other values" $place $flag) }}
    {{- else if has $flag $secrets }}
      {{- fail (printf "%s cannot have %s, which must come from a Secret" $place $flag) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes a list: the variable, the Secret and its key. */}}
{{- define "prefixgate.fromSecret" -}}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ index . 2 | quote }}}
{{- end }}

{{/* Of all three services. Takes root, part, own and perhaps store. */}}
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
{{- if .store }}
{{ include "prefixgate.storeEnv" .root }}
{{- end }}
{{- include "prefixgate.options" .own.options }}
{{- with .own.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* Of whatever downloads a model's files. Takes the model. */}}
{{- define "prefixgate.hubEnv" -}}
- {name: HF_HOME, value: /cache}
{{- if .tokenSecret.name }}
{{ include "prefixgate.fromSecret" (list "HF_TOKEN" .tokenSecret.name .tokenSecret.key) }}
{{- end }}
{{- end }}

{{/* What gateways and workers must be given alike. Takes root and model. */}}
{{- define "prefixgate.modelEnv" -}}
{{- $model := .model -}}
{{ include "prefixgate.hubEnv" $model }}
{{- include "prefixgate.options" (dict
  "model" $model.id
  "block-size" $model.blockSize
  "cache-addresses" (print (include "prefixgate.host" (list .root "cache-service")) ":50052")
) }}
{{- with $model.givenRevision }}
- {name: PREFIXGATE_REVISION, value: {{ quote . }}}
{{- end }}
{{ include "prefixgate.tenantsEnv" . }}
{{- end }}

{{/*
All the models as a gateway takes them: each option has a line for each model that sets it. Takes a
dict with `root` and `models`. Sets its `model`, in the shape of a worker's, and its `options`.
*/}}
{{- define "prefixgate.joinModels" }}
{{- $several := rest .models }}
{{- $model := dict "tokenSecret" dict }}
{{- $lines := dict }}
{{- range $each := .models }}
  {{- $for := ternary "" (print .served "=") (empty $several) }}
  {{- $own := dict "id" .id "name" (ternary .name .served (empty $several)) "addresses" (print (include "prefixgate.host" (list $.root .part)) ":50053") }}
  {{- $path := and .chatTemplate (printf "/etc/prefixgate/chat-templates/%s.jinja" .part) }}
  {{- range $key, $value := dict "blockSize" (int .blockSize) "chatTemplate" $path "samplingDefaults" .samplingDefaults }}
    {{- if $value }}{{ $_ := set $own $key (print $for $value) }}{{ end }}
  {{- end }}
  {{- with .givenRevision }}{{ $_ := set $own "givenRevision" (print (replace "$" "$$" $for) .) }}{{ end }}
  {{- /* Always JSON, so that the text "true" stays text and a line break stays within its line. */}}
  {{- $variables := list }}
  {{- range $key, $value := .templateOptions }}
    {{- $variables = append $variables (printf "%s%s=%s" (ternary "" (print $each.served ":") (empty $several)) $key (toJson $value | replace "\u0085" `\u0085`)) }}
  {{- end }}
  {{- range $key, $value := set $own "templateOptions" (join "\n" $variables) }}
    {{- $_ := set $lines $key (list (get $lines $key) $value | compact | join "\n") }}
  {{- end }}
  {{- if .tokenSecret.name }}{{ $_ := set $model "tokenSecret" .tokenSecret }}{{ end }}
  {{- if .existingClaim }}{{ $_ := set $model "existingClaim" .existingClaim }}{{ end }}
{{- end }}
{{- range $key := list "id" "givenRevision" "blockSize" }}{{ $_ := set $model $key (get $lines $key) }}{{ end }}
{{- $aliases := list }}
{{- range $alias, $target := .root.Values.modelAliases }}
  {{- if kindIs "string" $target }}{{ $aliases = append $aliases (print $alias "=" $target) }}{{ end }}
{{- end }}
{{- $_ := set . "model" $model }}
{{- $_ = set . "options" (dict
  "model-name" (get $lines "name")
  "model-alias" (join "\n" $aliases)
  "chat-template" (get $lines "chatTemplate")
  "template-option" (get $lines "templateOptions")
  "sampling-defaults" (get $lines "samplingDefaults")
  "worker-addresses" (replace "\n" "," $lines.addresses)
) }}
{{- end }}
