{{/*
A hook that runs `prefixgate check` for each service, before Helm changes anything. Its containers
are made from the services' rendered ones, so they have the same variables and files.

It also runs before a rollback, because a revision that it refused stays in the release's history.
*/}}
{{- define "prefixgate.hookMetadata" -}}
{{ include "prefixgate.metadata" (dict "root" .root "part" "check") }}
annotations:
  helm.sh/hook: pre-install,pre-upgrade,pre-rollback
  helm.sh/hook-weight: {{ quote .weight }}
  helm.sh/hook-delete-policy: before-hook-creation,{{ .deleted }}
{{- end }}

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
  {{- $_ := set $replaced (print $name "-tenants") $hook }}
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

  {{- /* A claim becomes an empty folder: no check reads one, and it may be attached elsewhere. */}}
  {{- range $service.volumeMounts }}{{ $_ := set $volumes .name (dict "name" .name "emptyDir" dict) }}{{ end }}
  {{- range $volume := $pod.volumes }}
    {{- with .secret }}{{ $_ := set . "secretName" (get $replaced .secretName | default .secretName) }}{{ end }}
    {{- with .configMap }}{{ $_ := set . "name" $hook }}{{ end }}
    {{- if or .secret .configMap }}{{ $_ := set $volumes .name $volume }}{{ end }}
  {{- end }}

  {{- /* A worker is checked in the slim image, since its own takes gigabytes. */}}
  {{- $container := include "prefixgate.container" (dict "root" $ "part" $part "own" $.Values.check) | fromYaml }}
  {{- if eq $part "gateway" }}{{ $container = merge (pick $service "image" "imagePullPolicy") $container }}{{ end }}
  {{- $_ := set $container "name" $part }}
  {{- $_ = set $container "command" (list "prefixgate" "check" (last $service.command) "--strict") }}
  {{- $_ = set $container "terminationMessagePolicy" "FallbackToLogsOnError" }}
  {{- $containers = append $containers (merge $container (pick $service "env" "volumeMounts")) }}
{{- end }}
{{- $dns := include "prefixgate.container" (dict "root" . "part" "dns" "own" .Values.check) | fromYaml }}
{{- $_ := set $dns "command" (list "prefixgate" "check" "cluster-domain" .Values.dns.clusterDomain) }}
{{- $containers = append $containers (set $dns "terminationMessagePolicy" "FallbackToLogsOnError") }}

{{- with $data }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "prefixgate.hookMetadata" (dict "root" $ "weight" -1 "deleted" "hook-succeeded,hook-failed") | nindent 2 }}
data: {{ toJson . }}
{{- end }}
{{- with include "prefixgate.chatTemplates" $all.models }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "prefixgate.hookMetadata" (dict "root" $ "weight" -1 "deleted" "hook-succeeded,hook-failed") | nindent 2 }}
data:
  {{- . | trim | nindent 2 }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "prefixgate.hookMetadata" (dict "root" . "weight" 0 "deleted" "hook-succeeded") | nindent 2 }}
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  activeDeadlineSeconds: {{ .Values.check.deadlineSeconds }}
  ttlSecondsAfterFinished: 3600  # A failed Job stays for its log, and `helm uninstall` leaves hooks.
  template:
    metadata:
      labels:
        {{- include "prefixgate.selector" (dict "root" . "part" "check") | nindent 8 }}
        {{- with .Values.check.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.check.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "prefixgate.hookPodSpec" $all.pods.gateway | nindent 6 }}
      containers:
        {{- toYaml $containers | nindent 8 }}
      volumes:
        {{- range $volumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
