{{/* How the tenants file reaches the pods. Those that read it take `watched`, from prefixgate.watchedSecret. */}}

{{/* Takes root. Gives the name of the Secret with the key tenants.yaml. */}}
{{- define "prefixgate.tenantsSecret" -}}
{{ .Values.tenants.existingSecret | default (printf "%s-tenants" (include "prefixgate.name" .)) }}
{{- end }}

{{/*
Takes root. Gives that name if the pods follow the Secret through the API server, or else nothing.
A Role cannot be limited to one key, so they do not follow a Secret that holds anything else.
*/}}
{{- define "prefixgate.watchedSecret" -}}
{{- $values := .Values }}
{{- $shared := false }}
{{- with $name := and $values.rbac.enabled $values.tenants.existingSecret }}
  {{- $others := list
    $values.credentials.existingSecret $values.database.urlSecret.name $values.database.tlsSecret
    $values.store.s3.existingSecret $values.tls.gateway.secretName $values.tls.internal.secretName
    $values.redis.external.urlSecret.name $values.redis.external.tlsSecret $values.test.keySecret.name
  }}
  {{- range prepend ($values.extraModels | default list) $values.model }}{{ $others = append $others (.tokenSecret).name }}{{ end }}
  {{- $shared = or (has $name $others) (omit ((lookup "v1" "Secret" $.Release.Namespace $name).data | default dict) "tenants.yaml") }}
{{- end }}
{{- if and $values.rbac.enabled (not $shared) }}{{ include "prefixgate.tenantsSecret" . }}{{ end }}
{{- end }}

{{- define "prefixgate.tenantsEnv" -}}
{{- include "prefixgate.options" (dict
  "tenants" "/etc/prefixgate/tenants/tenants.yaml"
  "tenants-secret" (and .watched (printf "%s/%s" .root.Release.Namespace .watched))
  "max-tenant-labels" .root.Values.monitoring.maxTenantLabels
) | trim }}
{{- end }}

{{- define "prefixgate.tenantsVolumes" -}}
- name: tenants
  secret:
    secretName: {{ include "prefixgate.tenantsSecret" .root | quote }}
    items: [{key: tenants.yaml, path: tenants.yaml}]
{{- if .watched }}
{{ include "prefixgate.tokenVolume" . }}
{{- end }}
{{- end }}

{{- define "prefixgate.tenantsMounts" -}}
# The whole folder: the kubelet never updates a file that is mounted by itself.
- {name: tenants, mountPath: /etc/prefixgate/tenants, readOnly: true}
{{- if .watched }}
{{ include "prefixgate.tokenMount" . }}
{{- end }}
{{- end }}
