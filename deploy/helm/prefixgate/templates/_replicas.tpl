{{/* A workload's replicas, which an autoscaler or `kubectl scale` may have changed since Helm set them. */}}

{{/*
Takes a dict with `live`, a workload that the cluster has. Sets its `rivals`: the indexes of the
managedFields with which Helm's server-side apply would conflict over the replicas. A release that
is applied on the client side has none.
*/}}
{{- define "prefixgate.readRivals" }}
{{- $entries := dig "metadata" "managedFields" list .live }}
{{- $helm := "" }}
{{- range $entries }}
  {{- if and (eq .operation "Apply") (hasKey (dig "fieldsV1" "f:spec" dict .) "f:selector") }}{{ $helm = .manager }}{{ end }}
{{- end }}
{{- $rivals := list }}
{{- $serverSide := $helm }}
{{- range $n, $entry := $entries }}
  {{- if ne .manager $helm }}
    {{- if hasKey (dig "fieldsV1" "f:spec" dict .) "f:replicas" }}{{ $rivals = append $rivals $n }}{{ end }}
  {{- else if eq .operation "Update" }}
    {{- $serverSide = "" }}
  {{- end }}
{{- end }}
{{- $_ := set . "rivals" (ternary list $rivals (empty $serverSide)) }}
{{- end }}

{{/*
Takes root, part, own, kind and name. Sets `count`, as text that is empty if the manifest must have
no replicas, and the workload's `annotations`.

A workload drops to one pod when the replicas leave its manifest. So the upgrade that turns an
autoscaler on repeats the present count, and an annotation tells later upgrades to do the same. They
stop once another manager owns the count, which server-side apply then leaves alone.
*/}}
{{- define "prefixgate.readReplicas" }}
{{- $namespace := .root.Release.Namespace }}
{{- $state := dict "live" (lookup "apps/v1" .kind $namespace .name) }}
{{- include "prefixgate.readRivals" $state }}
{{- $present := dig "spec" "replicas" 0 $state.live | int }}
{{- $count := "" }}
{{- $marker := "prefixgate/repeats-replicas" }}

{{- if not (.own.autoscaling).enabled }}
  {{- $count = dig "replicas" 1 .own | int }}
  {{- if and $state.rivals (ne $count $present) }}
    {{- $patch := list }}
    {{- range $state.rivals }}
      {{- $patch = append $patch (dict "op" "remove" "path" (printf "/metadata/managedFields/%d/fieldsV1/f:spec/f:replicas" .)) }}
    {{- end }}
    {{- $object := printf "%s/%s" (lower .kind) .name }}
    {{- fail (printf "%s was scaled to %d outside Helm, so Helm cannot set its replicas to %d. Give %d in the values, or first hand the count back to Helm: kubectl -n %s patch %s --type=json -p '%s'" $object $present $count $present $namespace $object (toJson $patch)) }}
  {{- end }}
{{- else if and $state.live (not $state.rivals) }}
  {{- if not (lookup "autoscaling/v2" "HorizontalPodAutoscaler" $namespace (printf "%s-%s" (include "prefixgate.name" .root) .part)) }}
    {{- /* An autoscaler leaves a workload of no pods alone. */}}
    {{- $count = max $present .own.autoscaling.minReplicas }}
  {{- else if dig "metadata" "annotations" $marker "" $state.live }}
    {{- $count = $present }}
  {{- end }}
  {{- if toString $count }}{{ $_ := set . "annotations" (dict $marker "true") }}{{ end }}
{{- end }}
{{- $_ := set . "count" (toString $count) }}
{{- end }}
