{{/* vLLM's container, in the pod of a worker that serves through it. */}}

{{/* Takes root and model. Sets the model's `vllm`: its values if they are enabled, or else nothing. */}}
{{- define "prefixgate.readVllm" }}
{{- $image := dict }}
{{- $vllm := dict }}
{{- range list .root.Values.worker.vllm (.model.worker).vllm }}
  {{- range $key, $value := . }}{{ $_ := set $vllm $key $value }}{{ end }}
  {{- range $key, $value := (. | default dict).image }}{{ $_ := set $image $key $value }}{{ end }}
{{- end }}
{{- $_ := set .model "vllm" (and $vllm.enabled (set $vllm "image" $image) | default dict) }}
{{- end }}

{{/*
Takes a model's `vllm`. Sets its `words`, the extra arguments as text; its `flags`, each as vLLM
would look it up, with the word that may be its value; and its `split`, the number of GPUs for each
way in which they divide the model.
*/}}
{{- define "prefixgate.readVllmArgs" }}
{{- $words := list }}
{{- range .extraArgs }}{{ $words = append $words (ternary . (toJson .) (kindIs "string" .)) }}{{ end }}
{{- $flags := dict }}
{{- $split := dict }}
{{- range $n, $word := $words }}
  {{- with $flag := regexFind `^(--|-[A-Za-z])[^=.]*` $word | replace "_" "-" }}
    {{- $value := ternary (splitList "=" $word | last) (index (append $words "") (add1 $n)) (contains "=" $word) }}
    {{- $_ := set $flags $flag $value }}
    {{- range $short, $long := dict "-tp" "--tensor-parallel-size" "-pp" "--pipeline-parallel-size" "-pcp" "--prefill-context-parallel-size" }}
      {{- if or (eq $flag $short) (hasPrefix $flag $long) }}
        {{- $_ := set $split $long $value }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- $_ := set . "words" $words }}
{{- $_ = set . "flags" $flags }}
{{- $_ = set . "split" $split }}
{{- end }}

{{/*
Takes a list: a flag as it was given, and a flag of vLLM's. Gives text if the first means the second.
vLLM takes the start of a long flag for the whole.
*/}}
{{- define "prefixgate.meansFlag" }}
{{- if or (eq (first .) (last .)) (and (hasPrefix "--" (first .)) (hasPrefix (first .) (last .))) }}true{{ end }}
{{- end }}

{{/* Prompts and salts cross both in clear, so they stay on the pod's loopback. */}}
{{- define "prefixgate.vllmPort" }}8000{{ end }}
{{- define "prefixgate.vllmEvents" }}tcp://127.0.0.1:5557{{ end }}

{{/* Takes a model's `vllm`. The worker's way to it. */}}
{{- define "prefixgate.vllmOptions" }}
{{- include "prefixgate.options" (dict
  "vllm-url" (print "http://127.0.0.1:" (include "prefixgate.vllmPort" .))
  "vllm-events" (ternary (include "prefixgate.vllmEvents" .) "" (and .events (not .plugin)))
) | trim }}
{{- end }}

{{/* Takes a model. The variables that the chart gives vLLM. */}}
{{- define "prefixgate.vllmEnv" -}}
# The image's homes are read-only here, and its /etc/passwd lacks the pod's user.
- {name: HOME, value: /tmp}
- {name: USER, value: vllm}
# Or vLLM's processes would call each other, without a password, at the pod's address.
- {name: VLLM_HOST_IP, value: 127.0.0.1}
- {name: VLLM_LOOPBACK_IP, value: 127.0.0.1}
- {name: GLOO_SOCKET_IFNAME, value: lo}
- {name: NCCL_SOCKET_IFNAME, value: lo}
- {name: VLLM_NO_USAGE_STATS, value: "1"}
{{ include "prefixgate.hubEnv" . }}
{{- end }}

{{/* Takes root and model. */}}
{{- define "prefixgate.vllmContainer" -}}
{{- $model := .model }}
{{- $vllm := $model.vllm }}
{{- include "prefixgate.readVllmArgs" $vllm }}
{{- $port := include "prefixgate.vllmPort" . }}
{{- $args := list $model.id "--host=127.0.0.1" (print "--port=" $port) (print "--block-size=" (int $model.blockSize)) }}
{{- /* The plug-in's launcher sets these three itself, and the plug-in needs no events. */}}
{{- if not $vllm.plugin }}
{{- $args = concat $args (list "--enable-prefix-caching" "--enable-prompt-tokens-details" `--structured-outputs-config={"backend":"guidance"}`) }}
{{- if $vllm.events }}
{{- $events := dict "enable_kv_cache_events" true "publisher" "zmq" "endpoint" (include "prefixgate.vllmEvents" .) }}
{{- $args = append $args (print "--kv-events-config=" (toJson $events)) }}
{{- end }}
{{- end }}
{{- if and (gt (int $model.own.gpus) 1) (not $vllm.split) }}
{{- $args = append $args (print "--tensor-parallel-size=" (int $model.own.gpus)) }}
{{- end }}
{{- include "prefixgate.container" (dict "root" .root "part" "vllm" "own" (dict "image" $vllm.image "resources" $vllm.resources "gpus" $model.own.gpus)) }}
# A sidecar: the kubelet stops it only once the worker has drained.
restartPolicy: Always
{{- if $vllm.plugin }}
command:
  {{- include "prefixgate.pluginCommand" . | nindent 2 }}
{{- else }}
command: [vllm, serve]
{{- end }}
args:
  {{- range $args }}
  - {{ replace "$" "$$" . | quote }}
  {{- end }}
  {{- with $model.givenRevision }}
  - {{ print "--revision=" . | quote }}
  {{- end }}
  {{- range $vllm.words }}
  - {{ replace "$" "$$" . | quote }}
  {{- end }}
{{ include "prefixgate.envWithPins" (dict "root" .root "models" (list $model)) }}
  {{- include "prefixgate.vllmEnv" $model | nindent 2 }}
  {{- with $vllm.extraEnv }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
# A command, as the kubelet cannot reach the pod's loopback. A delay in place of a startup probe,
# which would hold the worker back, while gateways already look for it at the pod's address.
livenessProbe:
  exec:
    command:
      - python3
      - -c
      - >-
        import http.client, sys;
        vllm = http.client.HTTPConnection("127.0.0.1", {{ $port }}, timeout=8);
        vllm.request("GET", "/health");
        sys.exit(vllm.getresponse().status != 200)
  initialDelaySeconds: {{ int $model.own.startupSeconds }}
  timeoutSeconds: 10
  {{- include "prefixgate.liveness" . | nindent 2 }}
volumeMounts:
  - {name: vllm-tmp, mountPath: /tmp}
  - {name: vllm-shm, mountPath: /dev/shm}
  {{- if $vllm.plugin }}
  - {name: vllm-plugin, mountPath: {{ include "prefixgate.pluginFolder" . }}, readOnly: true}
  {{- end }}
  {{- include "prefixgate.checkpointMounts" . | nindent 2 }}
{{- end }}

{{/* Takes a model. */}}
{{- define "prefixgate.vllmVolumes" -}}
{{- $size := .vllm.sharedMemory }}
{{- /* KV passes between vLLM and the worker through a file there, which is smaller than the store's buffers. */}}
{{- if .store }}
{{- $size = addf (include "prefixgate.bytes" $size) (include "prefixgate.storeBuffer" . | include "prefixgate.optionBytes") | ceil | int64 }}
{{- end -}}
- {name: vllm-tmp, emptyDir: {}}
# Its processes pass each step through /dev/shm, of which a container has only 64 MiB by default.
- {name: vllm-shm, emptyDir: {medium: Memory, sizeLimit: {{ quote $size }}}}
{{- if .vllm.plugin }}
- {name: vllm-plugin, emptyDir: {}}
{{- end }}
{{- end }}
