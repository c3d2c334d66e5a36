{{/* See _revisions.tpl. The ConfigMap of commits is no part of the release, so no upgrade or rollback changes a pin. */}}
{{- $all := dict "root" . }}
{{- include "prefixgate.readModels" $all }}
{{- include "prefixgate.readPins" $all }}
{{- include "prefixgate.joinModels" $all }}
{{- $name := include "prefixgate.name" . }}
{{- $it := dict "root" . "part" "pin" "account" (print $name "-pin") "weight" 2 }}
{{- if $all.pins }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "prefixgate.metadata" (dict "root" . "suffix" "branches") | nindent 2 }}
data:
  {{- range $pin, $model := $all.pins }}
  {{ $pin }}: {{ $model.revision | default "main" | quote }}
  {{- end }}
---
{{ include "prefixgate.accountWithRole" (dict
  "root" .
  "metadata" (include "prefixgate.hookMetadata" (dict "root" . "part" "pin" "weight" 1 "deleted" "hook-succeeded,hook-failed"))
  "rule" (dict "resources" (list "configmaps") "resourceNames" (list (print $name "-revisions")) "verbs" (list "get" "create" "patch"))
) }}
---
{{ include "prefixgate.hookJob" $it }}
      containers:
        - {{ include "prefixgate.hookContainer" $it | indent 10 | trim }}
          command: [prefixgate, pin-revisions]
          args:
            - --config-map={{ .Release.Namespace }}/{{ $name }}-revisions
            {{- range $pin, $model := $all.pins }}
            - {{ printf "--pin=%s=%s@%s" $pin $model.id ($model.revision | default "main") | replace "$" "$$" | quote }}
            {{- end }}
          # It reaches the hub as a gateway does.
          env:
            {{- include "prefixgate.hubEnv" $all.model | nindent 12 }}
            {{- with .Values.gateway.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          volumeMounts:
            - {name: model-cache, mountPath: /cache}
            {{- include "prefixgate.tokenMount" . | nindent 12 }}
      volumes:
        - {name: model-cache, emptyDir: {}}
        {{- include "prefixgate.tokenVolume" . | nindent 8 }}
{{- end }}
{{- if .Values.rbac.enabled }}
---
# `helm uninstall` deletes the pins, by way of replacing them with this hook.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "prefixgate.metadata" (dict "root" . "part" "pin" "suffix" "revisions") | nindent 2 }}
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
