{{/* What is made from the services' rendered pods. */}}

{{/* Takes a dict with `root`. Sets its `pods`: the spec of each service's pods, under their part. */}}
{{- define "prefixgate.readPods" }}
{{- $pods := dict }}
{{- range $file := list "gateway" "cache-service" "worker" }}
  {{- range include (printf "%s/%s.yaml" $.root.Template.BasePath $file) $.root | splitList "\n---\n" }}
    {{- with ((fromYaml . | default dict).spec).template }}
      {{- $_ := set $pods (get .metadata.labels "app.kubernetes.io/component") .spec }}
    {{- end }}
  {{- end }}
{{- end }}
{{- $_ := set . "pods" $pods }}
{{- end }}

{{/*
Takes a dict with `root` and `models`. Fails on a container that has a variable twice, which
server-side apply would refuse only after Helm had applied other objects.
*/}}
{{- define "prefixgate.checkVariables" }}
{{- $given := dict }}
{{- range $key, $part := dict "gateway" "gateway" "cacheService" "cache-service" }}
  {{- $_ := set $given (printf "%s/%s" $part $part) (list (print $key ".extraEnv") (get $.root.Values $key).extraEnv) }}
{{- end }}
{{- range .models }}
  {{- $own := .worker | default dict }}
  {{- $_ := set $given (print .part "/worker") (list (print (ternary (print .place ".") "" (hasKey $own "extraEnv")) "worker.extraEnv") .own.extraEnv) }}
  {{- $_ = set $given (print .part "/vllm") (list (print (ternary (print .place ".") "" (hasKey ($own.vllm | default dict) "extraEnv")) "worker.vllm.extraEnv") .vllm.extraEnv) }}
{{- end }}

{{- include "prefixgate.readPods" . }}
{{- range $part, $pod := .pods }}
  {{- range $container := concat $pod.containers ($pod.initContainers | default list) }}
    {{- with get $given (printf "%s/%s" $part .name) }}
      {{- $place := first . }}
      {{- $firstExtra := sub (len $container.env) (len (last . | default list)) }}
      {{- $seen := dict }}
      {{- range $n, $variable := $container.env }}
        {{- if not (hasKey $seen .name) }}
          {{- $_ := set $seen .name $n }}
        {{- else if lt (get $seen .name) $firstExtra }}
          {{- fail (printf "%s cannot set %s, which the chart sets from its other values" $place .name) }}
        {{- else }}
          {{- fail (printf "%s has %s twice" $place .name) }}
        {{- end }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
