{{/* Service accounts. No pod mounts a token by default, as every one of its containers would get it. */}}

{{/* Takes root. Gives the account of the pods that follow the tenants, but for those under the store's. */}}
{{- define "prefixgate.servicesAccount" -}}
{{ include "prefixgate.name" . }}-services
{{- end }}

{{/*
Takes root and `account`, which is empty for the namespace's default. Gives a pod's account and pull
secrets. A pod under an account of the chart's keeps those that the default account would give it.
*/}}
{{- define "prefixgate.podAccount" -}}
{{- $secrets := .root.Values.imagePullSecrets }}
{{- if and (not $secrets) .account (ne .account (include "prefixgate.storeAccount" .root)) }}
  {{- $secrets = (lookup "v1" "ServiceAccount" .root.Release.Namespace "default").imagePullSecrets }}
{{- end -}}
automountServiceAccountToken: false
{{- with .account }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- with $secrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "prefixgate.tokenVolume" -}}
- name: api-token
  projected:
    sources:
      - serviceAccountToken: {path: token}
      - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
{{- end }}

{{- define "prefixgate.tokenMount" -}}
- {name: api-token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
{{- end }}

{{/*
Takes root, `metadata` as text, `rule` and perhaps `others`, which are more accounts. Gives an account,
a Role with that one rule, and its binding to the accounts.
*/}}
{{- define "prefixgate.accountWithRole" -}}
{{- $name := (fromYaml .metadata).name -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- .metadata | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- .metadata | nindent 2 }}
rules:
  - {{ merge (dict "apiGroups" (list "")) .rule | toJson }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- .metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  {{- range prepend (.others | default list) $name | compact }}
  - {kind: ServiceAccount, name: {{ quote . }}, namespace: {{ quote $.root.Release.Namespace }}}
  {{- end }}
{{- end }}
