{{- $all := dict "root" . }}
{{- include "prefixgate.readModels" $all }}
{{- include "prefixgate.readGateways" $all }}
{{- $parts := dict "gateway" .Values.gateway "cache-service" .Values.cacheService }}
{{- range $all.models }}{{ $_ := set $parts .part .own }}{{ end }}
{{- range $part, $own := $parts }}
{{- $it := dict "root" $ "part" $part }}
{{- if $own.disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "prefixgate.metadata" $it | nindent 2 }}
spec:
  maxUnavailable: {{ $own.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow  # Or a pod that cannot start would block a node's drain.
  selector:
    matchLabels:
      {{- include "prefixgate.selector" $it | nindent 6 }}
{{- end }}
{{- if $own.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "prefixgate.metadata" $it | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    {{- if eq $part "gateway" }}
    {{- pick (first $all.workloads) "kind" "name" | toYaml | nindent 4 }}
    {{- else }}
    kind: Deployment
    name: {{ include "prefixgate.name" $ }}-{{ $part }}
    {{- end }}
  minReplicas: {{ $own.autoscaling.minReplicas }}
  maxReplicas: {{ $own.autoscaling.maxReplicas }}
  metrics: {{ toJson $own.autoscaling.metrics }}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: {{ $own.autoscaling.scaleDownSeconds }}
{{- end }}
{{- end }}
