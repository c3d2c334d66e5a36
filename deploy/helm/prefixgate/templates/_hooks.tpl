{{/* What the hooks' pods have in common. Each takes root and part. */}}

{{/* Of a hook that runs before each change. Also takes `weight`, and `deleted`: when else Helm deletes it. */}}
{{- define "prefixgate.hookMetadata" -}}
{{ include "prefixgate.metadata" . }}
annotations:
  helm.sh/hook: pre-install,pre-upgrade,pre-rollback
  helm.sh/hook-weight: {{ quote .weight }}
  helm.sh/hook-delete-policy: before-hook-creation,{{ .deleted }}
{{- end }}

{{/* A Job, down to where its pod's containers begin. Also takes `weight`, and what prefixgate.hookPodSpec does. */}}
{{- define "prefixgate.hookJob" -}}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "prefixgate.hookMetadata" (merge (dict "deleted" "hook-succeeded") .) | nindent 2 }}
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  activeDeadlineSeconds: {{ .root.Values.check.deadlineSeconds }}
  ttlSecondsAfterFinished: 3600  # A failed Job stays for its log, and `helm uninstall` leaves hooks.
  template:
    metadata:
      labels:
        {{- include "prefixgate.selector" . | nindent 8 }}
        {{- with .root.Values.check.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .root.Values.check.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "prefixgate.hookPodSpec" . | nindent 6 }}
{{- end }}

{{/* A pod's spec, but for its containers and volumes. It runs where a gateway can. May also take `account`. */}}
{{- define "prefixgate.hookPodSpec" -}}
{{- $gateway := .root.Values.gateway -}}
restartPolicy: Never
{{ include "prefixgate.podBasics" . }}
{{- /* A gateway's affinity to other pods may be impossible for a hook to meet. */}}
{{- range $field, $value := merge (dict "affinity" (pick ($gateway.affinity | default dict) "nodeAffinity")) (pick $gateway "nodeSelector" "tolerations") }}
{{- if $value }}
{{ $field }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "prefixgate.hookContainer" -}}
{{ include "prefixgate.container" (dict "root" .root "part" .part "own" .root.Values.check) }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
