{{/*
Pins a hub model's branch or tag to one commit. A hook records the commit in a ConfigMap, under the
name of a variable that the kubelet then expands wherever a container is given the revision.
*/}}

{{/*
Takes root, model and the values of its workers as `own`. Sets the model's `pin`, which is that variable or else nothing, and its
`givenRevision`: the revision as a container's variable or argument has it.
*/}}
{{- define "prefixgate.readRevision" }}
{{- $model := .model }}
{{- $pin := "" }}
{{- /* Offline workers load what their cache has, which may lack the hub's latest commit. */}}
{{- $offline := false }}
{{- range concat (.own.extraEnv | default list) ($model.vllm.extraEnv | default list) }}
  {{- if and (eq .name "HF_HUB_OFFLINE") (has (toString .value | lower) (list "1" "on" "yes" "true")) }}{{ $offline = true }}{{ end }}
{{- end }}
{{- if and .root.Values.rbac.enabled (not $offline) (not (hasPrefix "/" $model.id)) (not (regexMatch "^[0-9a-f]{40}$" $model.revision)) }}
  {{- $both := printf "%s@%s" $model.id ($model.revision | default "main") }}
  {{- $pin = printf "REVISION_%s_%s" (regexReplaceAll "[^A-Za-z0-9]+" $both "_" | trunc 200) (sha256sum $both | trunc 8) | upper }}
{{- end }}
{{- $_ := set $model "pin" $pin }}
{{- $_ = set $model "givenRevision" (ternary (replace "$" "$$" $model.revision) (printf "$(%s)" $pin) (empty $pin)) }}
{{- end }}

{{/* Takes a dict with `models`. Sets its `pins`: a model for each variable. */}}
{{- define "prefixgate.readPins" }}
{{- $pins := dict }}
{{- range .models }}{{ if .pin }}{{ $_ := set $pins .pin . }}{{ end }}{{ end }}
{{- $_ := set . "pins" $pins }}
{{- end }}

{{/*
Takes root and models. A container's `envFrom`, and the start of its `env`. A recorded commit replaces
the branch that envFrom gives, so pods still start where Helm has run no hooks. The branches are
optional, as an upgrade to a commit deletes them while the old pods may still have to restart.
*/}}
{{- define "prefixgate.envWithPins" -}}
{{- include "prefixgate.readPins" . }}
{{- $name := include "prefixgate.name" .root }}
{{- if .pins -}}
envFrom: [{configMapRef: {name: {{ $name }}-branches, optional: true}}]
{{ end -}}
env:
  {{- range $pin, $_ := .pins }}
  - name: {{ $pin }}
    valueFrom:
      configMapKeyRef: {name: {{ $name }}-revisions, key: {{ $pin }}, optional: true}
  {{- end }}
{{- end }}
