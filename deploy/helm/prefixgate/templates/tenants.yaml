{{- if not .Values.tenants.existingSecret }}
{{- $file := .Values.tenants.file }}
{{- if not $file }}
{{- $live := (lookup "v1" "Secret" .Release.Namespace (include "prefixgate.tenantsSecret" .)).data | default dict }}
{{- /* Earlier charts kept the key beside the file. */}}
{{- $keys := (lookup "v1" "Secret" .Release.Namespace (printf "%s-starter" (include "prefixgate.name" .))).data | default $live }}
{{- $key := get $keys "starter-key" | b64dec | default (randAlphaNum 48) }}
{{- $file = printf "tenants:\n  starter:\n    keys: [{id: k1, sha256: %q}]\n" (sha256sum $key) }}
{{- if and $live (ne (get $live "tenants.yaml") (b64enc $file)) }}
{{- fail "this upgrade has no tenants.file, so it would remove every tenant. Pass --set-file tenants.file=FILE again, or --reset-then-reuse-values" }}
{{- end }}
---
# The key is apart from the file, whose whole Secret the services may read.
apiVersion: v1
kind: Secret
metadata:
  {{- include "prefixgate.metadata" (dict "root" . "suffix" "starter") | nindent 2 }}
data:
  starter-key: {{ b64enc $key }}
{{- end }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "prefixgate.metadata" (dict "root" . "suffix" "tenants") | nindent 2 }}
data:
  tenants.yaml: {{ b64enc $file }}
{{- end }}
