{{/*
What the pods have in common. Each takes root, part, and that part's values as `own`.
Those that reach the store also take its location as `store`, and a gateway with a database
takes `database`. `waitSeconds` is how long a started pod may wait for others before it is ready.
*/}}

{{/* A Deployment, or the gateways' `workload`, down to where its pod's containers begin. */}}
{{- define "prefixgate.workload" -}}
{{- $kind := (.workload).kind | default "Deployment" }}
{{- $replicas := dict "root" .root "part" .part "own" .own "kind" $kind "name" (include "prefixgate.metadata" . | fromYaml).name }}
{{- include "prefixgate.readReplicas" $replicas }}
{{- /* Gateways are behind a Service's own address, but the others are found only through DNS. */}}
{{- $discoverySeconds := ternary 0 (include "prefixgate.discoverySeconds" .root) (eq .part "gateway") -}}
apiVersion: apps/v1
kind: {{ $kind }}
metadata:
  {{- include "prefixgate.metadata" . | nindent 2 }}
  {{- with $replicas.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- with $replicas.count }}
  replicas: {{ . }}
  {{- end }}
  {{- if eq .part "redis" }}
  strategy: {type: Recreate}  # Two at once would each hold part of the index.
  {{- else if eq $kind "StatefulSet" }}
  serviceName: {{ include "prefixgate.name" .root }}-metrics
  podManagementPolicy: Parallel  # Or one gateway that is not ready would block scaling.
  volumeClaimTemplates:
    - metadata: {name: state}
      spec: {{ include "prefixgate.journalClaim" .root }}
  {{- else }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{ toJson .own.rollingUpdate }}
  {{- with $discoverySeconds }}
  minReadySeconds: {{ . }}  # An old pod stays until every caller has found its successor.
  {{- end }}
  progressDeadlineSeconds: {{ add .own.startupSeconds .waitSeconds $discoverySeconds 600 }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "prefixgate.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "prefixgate.selector" . | nindent 8 }}
      {{- with .own.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- $account := and .store (include "prefixgate.storeAccount" .root) | default (and .watched (include "prefixgate.servicesAccount" .root)) }}
      {{- include "prefixgate.podBasics" (dict "root" .root "account" $account) | nindent 6 }}
      {{- /* After its drain, a worker has as long again to finish its writes to the store. */}}
      {{- $flushSeconds := and .store (hasPrefix "worker" .part) .own.drainSeconds | default 0 }}
      {{- /* A gateway then writes its last usage, and any service that traces sends its last spans. */}}
      {{- $usageSeconds := ternary 0 5 (empty .database) }}
      {{- $spanSeconds := 0 }}
      {{- range .own.extraEnv }}
      {{- if has .name (list "OTEL_EXPORTER_OTLP_ENDPOINT" "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") }}{{ $spanSeconds = 10 }}{{ end }}
      {{- end }}
      terminationGracePeriodSeconds: {{ add .own.drainSeconds $flushSeconds $usageSeconds $spanSeconds .own.preStopSeconds 10 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "prefixgate.selector" . | nindent 14 }}
      {{- range $field, $value := pick .own "nodeSelector" "tolerations" "affinity" "runtimeClassName" }}
      {{- if $value }}
      {{ $field }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
{{- end }}

{{/* Of every pod, also a hook's. Takes root and perhaps `account`. */}}
{{- define "prefixgate.podBasics" -}}
# Service links would set PREFIXGATE_* variables, which are the services' options.
enableServiceLinks: false
{{ include "prefixgate.podAccount" . }}
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
  fsGroupChangePolicy: OnRootMismatch
  {{- with .root.Values.podSecurityContext }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "prefixgate.container" -}}
{{- $image := .own.image | default .root.Values.image }}
{{- $resources := deepCopy (.own.resources | default dict) }}
{{- if .own.gpus }}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" .own.gpus)) }}
{{- end -}}
name: {{ ternary "worker" .part (hasPrefix "worker" .part) }}
image: {{ printf "%s:%v" $image.repository ($image.tag | default .root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
resources: {{ toJson $resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/*
Also takes `tls`. No probe of a started pod depends on another pod, so one outage cannot cause a
second. A new gateway is not ready until it has read its database, nor while a model's workers are
all incompatible with it. A restart helps with neither, so its startup probe asks only whether it lives.
*/}}
{{- define "prefixgate.probes" -}}
{{- $scheme := ternary "HTTPS" "HTTP" (not (empty .tls)) -}}
startupProbe:
  httpGet: {path: {{ ternary "/healthz" "/readyz" (eq .part "gateway") }}, port: metrics, scheme: {{ $scheme }}}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: {{ div .own.startupSeconds 2 }}
  terminationGracePeriodSeconds: 5
readinessProbe:
  httpGet: {path: /readyz, port: metrics, scheme: {{ $scheme }}}
  periodSeconds: 5
  timeoutSeconds: 3
livenessProbe:
  httpGet: {path: /healthz, port: metrics, scheme: {{ $scheme }}}
  timeoutSeconds: 5
  {{- include "prefixgate.liveness" . | nindent 2 }}
{{- end }}

{{/* Restarts a frozen container in about a minute. It cannot drain, so it does not get the pod's grace period. */}}
{{- define "prefixgate.liveness" -}}
periodSeconds: 10
failureThreshold: 6
terminationGracePeriodSeconds: 5
{{- end }}

{{/* The volumes of the two services that read the model. Also takes model. */}}
{{- define "prefixgate.modelVolumes" -}}
{{ include "prefixgate.tenantsVolumes" . }}
- name: model-cache
  {{- with (.own.modelCache).existingClaim }}
  persistentVolumeClaim: {claimName: {{ quote . }}}
  {{- else }}
  emptyDir: {}
  {{- end }}
{{- with .model.existingClaim }}
- name: models
  persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}
{{- end }}
{{- end }}

{{- define "prefixgate.modelMounts" -}}
{{ include "prefixgate.tenantsMounts" . }}
{{ include "prefixgate.checkpointMounts" . }}
{{- end }}

{{- define "prefixgate.checkpointMounts" -}}
- {name: model-cache, mountPath: /cache}
{{- if .model.existingClaim }}
- {name: models, mountPath: /models, readOnly: true}
{{- end }}
{{- end }}

{{/* The volumes of all three services. */}}
{{- define "prefixgate.volumes" -}}
- {name: tmp, emptyDir: {}}
{{- with .root.Values.tls.internal.secretName }}
- name: internal-tls
  secret: {secretName: {{ quote . }}}
{{- end }}
{{- with and .store .root.Values.store.existingClaim }}
- name: store
  persistentVolumeClaim: {claimName: {{ quote . }}}
{{- end }}
{{- end }}

{{- define "prefixgate.mounts" -}}
- {name: tmp, mountPath: /tmp}
{{- if .root.Values.tls.internal.secretName }}
- {name: internal-tls, mountPath: /etc/prefixgate/internal-tls, readOnly: true}
{{- end }}
{{- if and .store .root.Values.store.existingClaim }}
- {name: store, mountPath: /store}
{{- end }}
{{- end }}
