{{/* Fails on a tenants file with which the services would not start. */}}
{{- define "prefixgate.checkTenants" }}
{{- $file := dict "text" .Values.tenants.file }}
{{- include "prefixgate.readYaml" $file }}
{{- if hasKey $file "value" }}
{{- include "prefixgate.checkShape" (list $file.value (.Files.Get "tenants-format.yaml" | fromYaml) list) }}
{{- include "prefixgate.checkConflicts" $file.value }}
{{- end }}
{{- end }}

{{/* Takes a list: a value, its part of tenants-format.yaml, and its place. */}}
{{- define "prefixgate.checkShape" }}
{{- $value := index . 0 }}
{{- $format := index . 1 }}
{{- $place := index . 2 }}
{{- $problem := "" }}
{{- if and $format.blank (kindIs "invalid" $value) }}
{{- else if $format.items }}
  {{- if not (kindIs "slice" $value) }}
    {{- $problem = "must be a list" }}
  {{- else if and $format.notEmpty (empty $value) }}
    {{- $problem = "must not be empty" }}
  {{- else }}
    {{- range $n, $item := $value }}
      {{- include "prefixgate.checkShape" (list $item $format.items (append $place $n)) }}
    {{- end }}
  {{- end }}
{{- else if or $format.fields $format.each }}
  {{- if not (kindIs "map" $value) }}
    {{- include "prefixgate.badTenants" (list $place "must be a mapping") }}
  {{- end }}
  {{- range $key, $item := $value }}
    {{- if and $format.names (not (regexMatch $format.names $key)) }}
      {{- include "prefixgate.badTenants" (list (append $place $key) (print "a name must " $format.must)) }}
    {{- else if and $format.fields (not (hasKey $format.fields $key)) }}
      {{- include "prefixgate.badTenants" (list (append $place $key) "unknown key") }}
    {{- end }}
    {{- include "prefixgate.checkShape" (list $item (or $format.each (get $format.fields $key)) (append $place $key)) }}
  {{- end }}
  {{- range $key := $format.required }}
    {{- if not (hasKey $value $key) }}
      {{- include "prefixgate.badTenants" (list (append $place $key) "missing") }}
    {{- end }}
  {{- end }}
{{- else if not (kindIs "string" $value) }}
  {{- $problem = print "must " $format.must }}
{{- else if $format.number }}
  {{- $text := include "prefixgate.digits" $value }}
  {{- $pattern := ternary `^[+-]?\d+(\.0*)?$` `^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$` (eq $format.number "whole") }}
  {{- if or (not (regexMatch $pattern $text)) (lt (float64 $text) $format.least) (and $format.most (gt (float64 $text) $format.most)) }}
    {{- $problem = print "must " $format.must }}
  {{- end }}
{{- else if not (regexMatch $format.text $value) }}
  {{- $problem = print "must " $format.must }}
{{- end }}
{{- with $problem }}{{ include "prefixgate.badTenants" (list $place .) }}{{ end }}
{{- end }}

{{/* Takes a file of the right shape. */}}
{{- define "prefixgate.checkConflicts" }}
{{- $seen := dict }}
{{- $owners := dict "admin_keys" .admin_keys }}
{{- range $name, $tenant := .tenants }}
  {{- $_ := set $owners (printf "tenants.%s.keys" $name) $tenant.keys }}
  {{- with $tenant.id }}
    {{- include "prefixgate.once" (list $seen . (list "tenants" $name "id")) }}
  {{- end }}
  {{- with $tenant.max_cached_tokens_per_worker }}
    {{- $reserved := include "prefixgate.digits" ($tenant.reserved_tokens_per_worker | default "0") }}
    {{- if lt (include "prefixgate.digits" . | float64) (float64 $reserved) }}
      {{- include "prefixgate.badTenants" (list (list "tenants" $name "max_cached_tokens_per_worker") "is below reserved_tokens_per_worker") }}
    {{- end }}
  {{- end }}
{{- end }}
{{- range $owner, $keys := $owners }}
  {{- range $n, $key := $keys }}
    {{- include "prefixgate.once" (list $seen (trim $key.sha256 | lower) (list $owner $n "sha256")) }}
    {{- include "prefixgate.once" (list $seen (print $owner " " $key.id) (list $owner $n "id")) }}
  {{- end }}
{{- end }}
{{- range $n, $prefix := .public_prefixes }}
  {{- include "prefixgate.once" (list $seen (print "prefix " $prefix.name) (list "public_prefixes" $n "name")) }}
{{- end }}
{{- end }}

{{/* Takes a list: the places of the values so far, a value, and its place. */}}
{{- define "prefixgate.once" }}
{{- with get (index . 0) (index . 1) }}
{{- include "prefixgate.badTenants" (list (index $ 2) (print "repeats " (join "." .))) }}
{{- end }}
{{- $_ := set (index . 0) (index . 1) (index . 2) }}
{{- end }}

{{- define "prefixgate.digits" }}{{ trim . | replace "_" "" }}{{ end }}

{{/* Takes a list: a place and its problem. Either may quote an API key that was pasted there. */}}
{{- define "prefixgate.badTenants" }}
{{- $message := list "tenants.file" (join "." (first .)) (last .) | compact | join ": " }}
{{- fail (regexReplaceAll `pg-[0-9a-f]{48}` (regexReplaceAll `Zq_\d+qZ` $message "") "(an API key)") }}
{{- end }}
