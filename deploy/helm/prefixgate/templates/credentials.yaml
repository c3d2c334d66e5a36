{{- if not .Values.credentials.existingSecret }}
{{- $live := (lookup "v1" "Secret" .Release.Namespace (include "prefixgate.credentials" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "prefixgate.metadata" (dict "root" . "suffix" "credentials") | nindent 2 }}
data:
  {{- range list "secret" "internal-token" "redis-password" }}
  {{ . }}: {{ get $live . | default (randAlphaNum 48 | b64enc) }}
  {{- end }}
{{- end }}
