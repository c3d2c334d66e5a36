{{- $it := dict "root" . "suffix" "chat-templates" }}
{{- include "prefixgate.readModels" $it }}
{{- with include "prefixgate.chatTemplates" $it.models }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "prefixgate.metadata" $it | nindent 2 }}
data:
  {{- . | trim | nindent 2 }}
{{- end }}
