{{/* How the services find each other. */}}

{{/*
Takes a list: root and a part. Gives the absolute name of that part's Service. A short name without
pods would be tried under every search domain, and a failure upstream would then hide the answer.
*/}}
{{- define "prefixgate.host" -}}
{{- $root := first . -}}
{{ include "prefixgate.name" $root }}-{{ last . }}.{{ $root.Release.Namespace }}.svc.{{ trimSuffix "." $root.Values.dns.clusterDomain }}.
{{- end }}

{{/*
Takes root. Gives the seconds until every caller uses a ready pod: a cached answer expires, the
caller looks the name up again (POLL_SECONDS, in discovery.py), and it connects.
*/}}
{{- define "prefixgate.discoverySeconds" -}}
{{- $pollSeconds := 2 }}
{{- $connectSeconds := 3 }}
{{- add .Values.dns.cacheSeconds $pollSeconds $connectSeconds }}
{{- end }}
