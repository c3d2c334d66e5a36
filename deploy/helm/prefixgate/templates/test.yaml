{{/* `helm test`. It is a pod and not a Job, and stays after its run, so that --logs can show it. */}}
{{- $it := dict "root" . "part" "test" }}
{{- include "prefixgate.readModels" $it }}
{{- $tls := .Values.tls.gateway }}
{{- $hasCA := and $tls.secretName $tls.privateCA }}
{{- $key := .Values.test.keySecret }}
{{- if not (or $key.name .Values.tenants.file .Values.tenants.existingSecret) }}
  {{- $key = dict "name" (printf "%s-starter" (include "prefixgate.name" .)) "key" "starter-key" }}
{{- end }}

{{- $args := list (printf "--wait-seconds=%d" (int .Values.test.waitSeconds)) }}
{{- $served := list }}
{{- $purgeFails := false }}
{{- range $it.models }}
  {{- if or .own.autoscaling.enabled .own.replicas }}
    {{- $served = append $served (print "--request-model=" .served | replace "$" "$$") }}
    {{- if and .vllm (not .vllm.plugin) }}{{ $purgeFails = true }}{{ end }}
  {{- end }}
{{- end }}
{{- if and $purgeFails (ne (index (.Values.gateway.options | default dict) "purge-without-erasing" | toString) "true") }}
  {{- $args = append $args "--skip-purge" }}
{{- end }}
{{- $problem := "" }}
{{- if not $key.name }}
  {{- $problem = "the test needs an API key. Put a tenant's key in a Secret, name that in test.keySecret.name, and upgrade" }}
{{- else if not $served }}
  {{- $problem = "no model has workers to test. Raise worker.replicas, and upgrade" }}
{{- end }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "prefixgate.metadata" (merge (dict "labels" .Values.check.podLabels) $it) | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
    helm.sh/hook-output-log-policy: hook-failed
    {{- with .Values.check.podAnnotations }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- include "prefixgate.hookPodSpec" $it | nindent 2 }}
  containers:
    - {{ include "prefixgate.hookContainer" $it | indent 6 | trim }}
      {{- if $problem }}
      command: [sh, -c, 'echo "error: $0" >&2; exit 1', {{ quote $problem }}]
      {{- else }}
      command: [prefixgate, smoke-test]
      args: {{ concat $args $served | toJson }}
      env:
        {{- include "prefixgate.fromSecret" (list "PREFIXGATE_API_KEY" $key.name $key.key) | nindent 8 }}
        {{- include "prefixgate.options" (dict
          "address" (printf "%s:%d" (include "prefixgate.host" (list . "gateway")) (int .Values.gateway.service.grpcPort))
          "tls-server-name" (and $tls.secretName $tls.serverName)
          "ca-file" (ternary "" "/etc/prefixgate/tls/ca.crt" (empty $hasCA))
        ) | trim | nindent 8 }}
      {{- end }}
  {{- if $hasCA }}
      volumeMounts:
        - {name: tls, mountPath: /etc/prefixgate/tls, readOnly: true}
  volumes:
    - name: tls
      secret: {secretName: {{ quote $tls.secretName }}, items: [{key: ca.crt, path: ca.crt}]}
  {{- end }}
