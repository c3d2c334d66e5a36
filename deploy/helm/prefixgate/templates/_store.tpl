{{/* The store, for workers and cache services. Gateways get no part of it. */}}

{{/*
Takes root. Gives --kv-store, or nothing. Each release has a folder of its own on a claim, as a
cache service removes what it does not know.
*/}}
{{- define "prefixgate.store" -}}
{{- if .Values.store.existingClaim -}}
/store/{{ include "prefixgate.name" . }}
{{- else -}}
{{ .Values.store.s3.url }}
{{- end -}}
{{- end }}

{{/* Takes root. Gives the name of the service account that may use the bucket, or nothing. */}}
{{- define "prefixgate.storeAccount" -}}
{{- with .Values.store.s3.serviceAccount -}}
{{ .name | default (and .create (printf "%s-store" (include "prefixgate.name" $))) | default "" }}
{{- end -}}
{{- end }}

{{/* Takes root. */}}
{{- define "prefixgate.storeEnv" -}}
{{- include "prefixgate.options" (dict "kv-store" (include "prefixgate.store" .)) | trim }}
{{- with .Values.store.s3 }}
{{- range $name, $value := dict "AWS_ENDPOINT_URL" .endpoint "AWS_REGION" .region "PREFIXGATE_KV_STORE_IGNORE_VERSION_IDS" .ignoreVersionIds }}
{{- if $value }}
- {name: {{ $name }}, value: {{ quote $value }}}
{{- end }}
{{- end }}
{{- with $secret := .existingSecret }}
{{- range list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" }}
{{ include "prefixgate.fromSecret" (list . $secret .) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes a Kubernetes quantity, or a size as the services read it. Gives its bytes, perhaps with an exponent. */}}
{{- define "prefixgate.bytes" -}}
{{- $number := regexFind `^[0-9.]+([eE][+-]?[0-9]+)?` (toString .) }}
{{- $unit := toString . | trimPrefix $number | trim | trimSuffix "B" }}
{{- $power := get (dict "k" 1 "K" 1 "M" 2 "G" 3 "T" 4 "P" 5 "E" 6) (trimSuffix "i" $unit) | default 0 }}
{{- $bytes := divf $number (ternary 1000 1 (eq $unit "m")) }}
{{- range until $power }}{{ $bytes = mulf $bytes (ternary 1024 1000 (hasSuffix "i" $unit)) }}{{ end }}
{{- $bytes }}
{{- end }}

{{/* Takes an option's size. Gives its bytes. A service takes a unit in either case, and to Kubernetes `m` is a thousandth. */}}
{{- define "prefixgate.optionBytes" -}}
{{ include "prefixgate.bytes" (toString . | upper | replace "I" "i") }}
{{- end }}

{{/* Takes a model. Gives its workers' --kv-store-buffer-bytes, or the worker's default. */}}
{{- define "prefixgate.storeBuffer" -}}
{{ index (.own.options | default dict) "kv-store-buffer-bytes" | default "1GiB" | toJson | trimAll `"` }}
{{- end }}

{{/* Takes a dict with `root` and `models`. Fails on values of the store that contradict each other. */}}
{{- define "prefixgate.checkStore" }}
{{- $values := .root.Values }}
{{- $claim := $values.store.existingClaim }}
{{- $s3 := $values.store.s3 }}
{{- $account := include "prefixgate.storeAccount" .root }}
{{- if and $claim $s3.url }}
  {{- fail "give store.s3.url or store.existingClaim, not both" }}
{{- end }}
{{- if and $s3.serviceAccount.annotations (not $s3.serviceAccount.create) }}
  {{- fail "store.s3.serviceAccount.annotations needs store.s3.serviceAccount.create: the chart does not change an account that exists" }}
{{- end }}
{{- range $key, $value := dict "endpoint" $s3.endpoint "region" $s3.region "existingSecret" $s3.existingSecret "serviceAccount" $account }}
  {{- if and $value (not $s3.url) }}{{ fail (printf "store.s3.%s needs store.s3.url" $key) }}{{ end }}
{{- end }}
{{- if and $account $s3.existingSecret }}
  {{- fail "give store.s3.existingSecret or store.s3.serviceAccount, not both: the Secret's keys would hide the account's role" }}
{{- else if has $account (list "default" (include "prefixgate.servicesAccount" .root)) }}
  {{- fail (printf "store.s3.serviceAccount.name cannot be %s: gateways or Redis run under that account, and must not reach the store" $account) }}
{{- end }}

{{- range .models }}
  {{- if and $claim (has $claim (list .existingClaim .own.modelCache.existingClaim)) }}
    {{- fail (printf "store.existingClaim also holds the checkpoints of %s. Give the store a claim of its own, as it must not be backed up or reach the gateways" .place) }}
  {{- end }}
{{- end }}
{{- include "prefixgate.readOptions" . }}
{{- range $place, $given := .options }}
  {{- range $flag, $value := $given }}
    {{- if and (hasPrefix "kv-store" $flag) (not (or (kindIs "invalid" $value) $claim $s3.url)) }}
      {{- fail (printf "%s.%s needs store.s3.url or store.existingClaim" $place $flag) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{/*
Takes a dict with `root` and `models`. Fails on workers whose tiers take all the memory that they are
sure of, as they would be killed only once traffic had filled them. A request defaults to the limit.
*/}}
{{- define "prefixgate.checkMemory" }}
{{- range $model := .models }}
  {{- $sizes := pick (.own.options | default dict) "kv-host-bytes" }}
  {{- if .store }}{{ $_ := set $sizes "kv-store-buffer-bytes" (include "prefixgate.storeBuffer" .) }}{{ end }}
  {{- $bytes := 0.0 }}
  {{- $terms := list }}
  {{- range $flag, $size := $sizes }}
    {{- if $size }}
      {{- $bytes = addf $bytes (include "prefixgate.optionBytes" $size) }}
      {{- $terms = append $terms (printf "%s of %s" $flag (toJson $size | trimAll `"`)) }}
    {{- end }}
  {{- end }}
  {{- /* Requests count for the whole pod, and beside vLLM the worker's is the lesser by far. */}}
  {{- range $kind := ternary (list "limits" "requests") (list "limits") (empty .vllm) }}
    {{- $memory := (index ($model.own.resources | default dict) $kind).memory }}
    {{- if and $bytes $memory (ge $bytes (include "prefixgate.bytes" $memory | float64)) }}
      {{- $place := ternary (print $model.place ".worker") "worker" (hasKey ($model.worker | default dict) "resources") }}
      {{- fail (printf "%s.resources.%s.memory is %s, which leaves the workers of %s nothing beside their %s. Raise it by that much" $place $kind (toJson $memory | trimAll `"`) $model.served (join " and " $terms)) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
