{{/*
`model` and `extraModels`, as one list.

Takes a dict with `root`, and sets its `models`. Each has its own values, the defaults filled in, and:
  place    where it is in the values
  served   what callers call it
  part     its workers' component. The first keeps `worker`, as a Deployment's selector cannot
           change. The others must differ in that very label, or that selector would take their pods
  own      its workers' values
  vllm     its values of vLLM, if it is served through that
  store    the location of the store, if its workers use one
  pin, givenRevision   see _revisions.tpl
*/}}
{{- define "prefixgate.readModels" }}
{{- $values := .root.Values }}
{{- $models := list }}
{{- range $n, $given := prepend ($values.extraModels | default list) $values.model }}
  {{- $model := dict "place" "model" "part" "worker" "revision" "" "name" "" "chatTemplate" "" "samplingDefaults" "" }}
  {{- range $key, $value := $given }}{{ $_ := set $model $key $value }}{{ end }}
  {{- $_ := set $model "served" ($model.name | default $model.id) }}
  {{- if $n }}
    {{- $group := $given.group | default (regexReplaceAll "[^a-z0-9]+" (base $model.served | lower) "-" | trimAll "-") }}
    {{- $_ = set $model "place" (printf "extraModels[%d]" (sub $n 1)) }}
    {{- $_ = set $model "part" (print "worker-" $group) }}
    {{- $_ = set $model "blockSize" (dig "blockSize" $values.model.blockSize $given) }}
    {{- $_ = set $model "tokenSecret" (ternary (merge dict ($given.tokenSecret | default dict) (dict "key" "token")) $values.model.tokenSecret (hasKey $given "tokenSecret")) }}
    {{- if hasPrefix "/" $model.id }}
      {{- $_ = set $model "existingClaim" ($given.existingClaim | default $values.model.existingClaim) }}
    {{- end }}
  {{- end }}
  {{- /* Not mergeOverwrite: no empty value could then take the place of another. */}}
  {{- $own := deepCopy $values.worker }}
  {{- range $key, $value := $given.worker }}
    {{- if and (has $key (list "image" "options" "rollingUpdate" "disruptionBudget" "autoscaling")) (get $own $key) }}
      {{- range $field, $setting := $value }}{{ $_ := set (get $own $key) $field $setting }}{{ end }}
    {{- else }}
      {{- $_ := set $own $key $value }}
    {{- end }}
  {{- end }}
  {{- include "prefixgate.readVllm" (dict "root" $.root "model" $model) }}
  {{- include "prefixgate.readRevision" (dict "root" $.root "model" $model "own" $own) }}
  {{- $usesStore := or (not $model.vllm) (and $model.vllm.plugin $model.vllm.store) }}
  {{- $_ = set $model "store" (ternary (include "prefixgate.store" $.root) "" (not (empty $usesStore))) }}
  {{- $models = append $models (set $model "own" $own) }}
{{- end }}
{{- $_ := set . "models" $models }}
{{- end }}

{{/* Takes the models. The data of the ConfigMap that holds their chat templates, if any has one. */}}
{{- define "prefixgate.chatTemplates" }}
{{- range . }}
{{- if .chatTemplate }}
{{ .part }}.jinja: {{ quote .chatTemplate }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes a dict with `root` and `models`. Fails on models that cannot share a release's objects and variables. */}}
{{- define "prefixgate.checkModels" }}
{{- $names := dict }}
{{- $parts := dict }}
{{- $shared := dict }}
{{- range $alias, $target := .root.Values.modelAliases }}
  {{- include "prefixgate.checkLine" (list "a name in modelAliases" $alias true) }}
  {{- include "prefixgate.checkLine" (list (print "modelAliases." $alias) (toString $target) false) }}
{{- end }}
{{- range $n, $model := .models }}
  {{- range $key := list "id" "name" "revision" }}
    {{- include "prefixgate.checkLine" (list (printf "%s.%s" $model.place $key) (get $model $key) (rest $.models)) }}
  {{- end }}
  {{- range $key, $_ := .templateOptions }}
    {{- include "prefixgate.checkLine" (list (printf "a name in %s.templateOptions" $model.place) $key true) }}
  {{- end }}
  {{- /* A gateway would take two entries with one id and one name for a single model. */}}
  {{- with get $names .served }}
    {{- fail (printf "%s and %s are both called %q: give one another name" . $model.place $model.served) }}
  {{- end }}
  {{- $_ := set $names .served .place }}

  {{- $object := printf "%s-%s" (include "prefixgate.name" $.root) .part }}
  {{- if eq .part "worker-" }}
    {{- fail (printf "%s: %q has no letter or digit to name its workers by. Set %s.group" .place .served .place) }}
  {{- else if gt (len $object) 63 }}
    {{- fail (printf "%s: its workers' Service would be named %s, which is over 63 characters. Set a shorter %s.group" .place $object .place) }}
  {{- else if hasKey $parts .part }}
    {{- fail (printf "the workers of %s and %s would both be named %s. Set another %s.group" (get $parts .part) .place $object .place) }}
  {{- end }}
  {{- $_ = set $parts .part .place }}

  {{- if ne (hasPrefix "/" .id) (not (empty .existingClaim)) }}
    {{- fail (printf "a model in a folder needs both %s.existingClaim and a %s.id under /models" .place .place) }}
  {{- end }}
  {{- range $key, $value := dict "existingClaim" .existingClaim "tokenSecret" (and .tokenSecret.name .tokenSecret) }}
    {{- $other := get $shared $key | default $model }}
    {{- if and $value (not (deepEqual $value (get $other $key))) }}
      {{- fail (printf "%s.%s differs from %s.%s: the gateways read all models through one" $model.place $key $other.place $key) }}
    {{- else if $value }}
      {{- $_ := set $shared $key $other }}
    {{- end }}
  {{- end }}

  {{- with .own.autoscaling }}
    {{- if gt (int .minReplicas) (int .maxReplicas) }}
      {{- fail (printf "%s.worker.autoscaling.minReplicas is above maxReplicas, which are %v and %v with those of worker.autoscaling" $model.place .minReplicas .maxReplicas) }}
    {{- end }}
    {{- if and $n .enabled (not (($model.worker).autoscaling).metrics) }}
      {{- range .metrics }}
        {{- if has .type (list "Object" "External") }}
          {{- fail (printf "%s would scale on the %s metric in worker.autoscaling.metrics, and so on another model's load. Set %s.worker.autoscaling.metrics" $model.place .type $model.place) }}
        {{- end }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes a list: a place, its text, and whether the gateways get it in lines of NAME=VALUE. */}}
{{- define "prefixgate.checkLine" }}
{{- $text := index . 1 }}
{{- if regexMatch `[\n-\r\x1c-\x1e\x85\x{2028}\x{2029}]` $text }}
{{- fail (printf "%s has a line break: %q" (first .) $text) }}
{{- else if and (last .) (or (contains "=" $text) (ne $text (trim $text))) }}
{{- fail (printf "%s must have no = in it, and no space at either end: %q" (first .) $text) }}
{{- end }}
{{- end }}
