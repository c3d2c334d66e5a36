{{/*
A hook that runs `prefixgate check` for each service, before Helm changes anything. Its containers
are made from the services' rendered ones, so they have the same variables and files.

It also runs before a rollback, because a revision that it refused stays in the release's history.
*/}}
{{- if .Values.check.enabled }}
{{- $name := include "prefixgate.name" . }}
{{- $hook := print $name "-check" }}
{{- $all := dict "root" . }}
{{- include "prefixgate.readModels" $all }}

{{- /* The release's own Secrets are missing or out of date until the hook has passed. */}}
{{- $replaced := dict }}
{{- $data := dict }}
{{- if not .Values.credentials.existingSecret }}
  {{- $_ := set $replaced (print $name "-credentials") $hook }}
  {{- /* Generated credentials are always valid, so the hook gets stand-ins. */}}
  {{- range list "secret" "internal-token" "redis-password" }}
    {{- $_ := set $data . (b64enc "StandInForTheCheck") }}
  {{- end }}
{{- end }}
{{- if not .Values.tenants.existingSecret }}
  {{- $_ := set $replaced (include "prefixgate.tenantsSecret" .) $hook }}
  {{- $_ = set $data "tenants.yaml" (.Values.tenants.file | default "tenants: {}" | b64enc) }}
{{- end }}
{{- with .Values.database.url }}
  {{- $_ := set $replaced (print $name "-database") $hook }}
  {{- $_ = set $data "url" (b64enc .) }}
{{- end }}

{{- include "prefixgate.readPods" $all }}
{{- $containers := list }}
{{- $volumes := dict }}
{{- range $part, $pod := $all.pods }}
  {{- $service := first $pod.containers }}
  {{- range $service.env }}
    {{- with (.valueFrom).secretKeyRef }}{{ $_ := set . "name" (get $replaced .name | default .name) }}{{ end }}
  {{- end }}

  {{- /* A claim or a token becomes an empty folder: no check reads one, and a claim may be attached elsewhere. */}}
  {{- range $service.volumeMounts }}{{ $_ := set $volumes .name (dict "name" .name "emptyDir" dict) }}{{ end }}
  {{- range $volume := $pod.volumes }}
    {{- with .secret }}{{ $_ := set . "secretName" (get $replaced .secretName | default .secretName) }}{{ end }}
    {{- with .configMap }}{{ $_ := set . "name" $hook }}{{ end }}
    {{- if or .secret .configMap }}{{ $_ := set $volumes .name $volume }}{{ end }}
  {{- end }}

  {{- /* A worker is checked in the slim image, since its own takes gigabytes. */}}
  {{- $container := include "prefixgate.hookContainer" (dict "root" $ "part" $part) | fromYaml }}
  {{- if eq $part "gateway" }}{{ $container = merge (pick $service "image" "imagePullPolicy") $container }}{{ end }}
  {{- $_ := set $container "name" $part }}
  {{- $_ = set $container "command" (list "prefixgate" "check" (last $service.command) "--strict") }}
  {{- $containers = append $containers (merge $container (pick $service "env" "volumeMounts")) }}
{{- end }}
{{- $dns := include "prefixgate.hookContainer" (dict "root" . "part" "dns") | fromYaml }}
{{- $containers = append $containers (set $dns "command" (list "prefixgate" "check" "cluster-domain" .Values.dns.clusterDomain)) }}

{{- with $data }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "prefixgate.hookMetadata" (dict "root" $ "part" "check" "weight" -1 "deleted" "hook-succeeded,hook-failed") | nindent 2 }}
data: {{ toJson . }}
{{- end }}
{{- with include "prefixgate.chatTemplates" $all.models }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "prefixgate.hookMetadata" (dict "root" $ "part" "check" "weight" -1 "deleted" "hook-succeeded,hook-failed") | nindent 2 }}
data:
  {{- . | trim | nindent 2 }}
{{- end }}
---
{{ include "prefixgate.hookJob" (dict "root" . "part" "check" "weight" 0) }}
      containers:
        {{- toYaml $containers | nindent 8 }}
      volumes:
        {{- range $volumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
