{{/*
Refuses values that contradict each other, or that Kubernetes cannot run. What a service would
refuse is left to the service: check.yaml runs its checks.
*/}}

{{- $name := include "prefixgate.name" . }}
{{- if not (regexMatch "^[a-z][a-z0-9-]{0,48}$" $name) }}
{{- fail (printf "the release's Services would be named %s-cache-service and so on: choose a name that starts with a letter, has no dot and keeps that within 63 characters" $name) }}
{{- end }}

{{- with .Values.tenants }}
{{- if and .file .existingSecret }}
{{- fail "give tenants.file or tenants.existingSecret, not both" }}
{{- end }}
{{- if and .file (not (regexMatch "tenants\\W*:" .file)) }}
{{- fail "tenants.file must be the content of a tenants file in UTF-8, not its path: use --set-file tenants.file=FILE" }}
{{- end }}
{{- end }}

{{- range $side, $tls := .Values.tls }}
{{- if and $tls.secretName (not $tls.serverName) }}
{{- fail (printf "tls.%s.serverName must be set, to a name in the certificate" $side) }}
{{- end }}
{{- end }}
{{- if and .Values.tls.internal.mutual (not .Values.tls.internal.secretName) }}
{{- fail "tls.internal.mutual needs tls.internal.secretName" }}
{{- end }}

{{- if and .Values.redis.external.tlsSecret (not .Values.redis.external.urlSecret.name) }}
{{- fail "redis.external.tlsSecret needs redis.external.urlSecret.name" }}
{{- end }}

{{- include "prefixgate.checkDatabase" . }}
{{- include "prefixgate.checkJournal" . }}

{{- if eq (int .Values.gateway.service.grpcPort) (int .Values.gateway.service.httpPort) }}
{{- fail "gateway.service.grpcPort and httpPort must differ" }}
{{- end }}

{{- range $key, $own := pick .Values "gateway" "cacheService" "worker" }}
{{- if gt (int $own.autoscaling.minReplicas) (int $own.autoscaling.maxReplicas) }}
{{- fail (printf "%s.autoscaling.minReplicas is above maxReplicas" $key) }}
{{- end }}
{{- end }}

{{- $all := dict "root" . }}
{{- include "prefixgate.readModels" $all }}
{{- include "prefixgate.checkOptions" $all }}
{{- include "prefixgate.checkModels" $all }}
{{- include "prefixgate.checkVllm" $all }}
{{- include "prefixgate.checkStore" $all }}
{{- include "prefixgate.checkMemory" $all }}
{{- include "prefixgate.checkVariables" $all }}

{{- range $key := list "credentials" "tenants" }}
{{- $secret := printf "%s-%s" $name $key }}
{{- if eq (get $.Values $key).existingSecret $secret }}
{{- if eq (dig "metadata" "annotations" "meta.helm.sh/release-name" "" (lookup "v1" "Secret" $.Release.Namespace $secret)) $.Release.Name }}
{{- fail (printf "%s.existingSecret names the chart's own Secret, which this upgrade would delete: copy it under another name" $key) }}
{{- end }}
{{- end }}
{{- end }}
