{{- $all := dict "root" . }}
{{- include "prefixgate.readModels" $all }}
{{- $watched := include "prefixgate.watchedSecret" . }}
{{- range $all.models }}
{{- $it := dict "root" $ "part" .part "own" .own "model" . "store" .store "watched" $watched "tls" $.Values.tls.internal.secretName }}
{{- if .vllm }}
{{- /* vLLM holds the KV, so the GPUs are its own. */}}
{{- $_ := set $it "own" (omit .own "gpus") }}
{{- end }}
---
{{ include "prefixgate.workload" $it }}
      {{- if .vllm }}
      initContainers:
        {{- if .vllm.plugin }}
        - {{ include "prefixgate.pluginContainer" $it | indent 10 | trim }}
        {{- end }}
        - {{ include "prefixgate.vllmContainer" $it | indent 10 | trim }}
      {{- end }}
      containers:
        - {{ include "prefixgate.container" $it | indent 10 | trim }}
          command: [prefixgate, worker]
          ports:
            - {name: grpc, containerPort: 50053}
            - {name: metrics, containerPort: 9093}
          {{- include "prefixgate.envWithPins" (dict "root" $ "models" (list .)) | nindent 10 }}
            {{- if .vllm }}
            {{- include "prefixgate.vllmOptions" .vllm | nindent 12 }}
            {{- else }}
            # Never auto: a worker that cannot see its GPU should fail, and not crawl on the CPU.
            - {name: PREFIXGATE_DEVICE, value: {{ ternary "cpu" "cuda" (empty .own.gpus) }}}
            - {name: TRITON_CACHE_DIR, value: /tmp/triton}
            {{- end }}
            {{- with .name }}
            {{- include "prefixgate.options" (dict "model-name" .) | trim | nindent 12 }}
            {{- end }}
            {{- include "prefixgate.modelEnv" $it | nindent 12 }}
            {{- include "prefixgate.env" $it | nindent 12 }}
          {{- include "prefixgate.probes" $it | nindent 10 }}
          volumeMounts:
            {{- include "prefixgate.mounts" $it | nindent 12 }}
            {{- include "prefixgate.modelMounts" $it | nindent 12 }}
            {{- if and .vllm .store }}
            - {name: vllm-shm, mountPath: /dev/shm}
            {{- end }}
      volumes:
        {{- include "prefixgate.volumes" $it | nindent 8 }}
        {{- include "prefixgate.modelVolumes" $it | nindent 8 }}
        {{- if .vllm }}
        {{- include "prefixgate.vllmVolumes" . | nindent 8 }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "prefixgate.metadata" $it | nindent 2 }}
spec:
  clusterIP: None
  # A purge must reach a worker that is draining too. Gateways ask each one whether it serves.
  publishNotReadyAddresses: true
  selector:
    {{- include "prefixgate.selector" $it | nindent 4 }}
  ports:
    - {name: grpc, port: 50053, targetPort: grpc}
    - {name: metrics, port: 9093, targetPort: metrics}
{{- end }}
