{{- with include "prefixgate.watchedSecret" . }}
{{ include "prefixgate.accountWithRole" (dict
  "root" $
  "metadata" (include "prefixgate.metadata" (dict "root" $ "suffix" "services"))
  "rule" (dict "resources" (list "secrets") "resourceNames" (list .) "verbs" (list "get" "list" "watch"))
  "others" (list (include "prefixgate.storeAccount" $))
) }}
{{- end }}
