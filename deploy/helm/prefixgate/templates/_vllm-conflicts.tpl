{{/* Values with which a pod's worker and vLLM would not fit together. Each `place` is where a value was given. */}}

{{/* Takes a dict with `root` and `models`. */}}
{{- define "prefixgate.checkVllm" }}
{{- $through := list }}
{{- $storing := list }}
{{- range $model := .models }}
  {{- $given := .worker | default dict }}
  {{- $places := dict }}
  {{- range $key := list "gpus" "resources" "extraEnv" "vllm.extraArgs" "vllm.extraEnv" "vllm.resources" }}
    {{- $isOwn := hasKey (ternary ($given.vllm | default dict) $given (hasPrefix "vllm." $key)) (trimPrefix "vllm." $key) }}
    {{- $_ := set $places $key (printf "%sworker.%s" (ternary (print $model.place ".") "" $isOwn) $key) }}
  {{- end }}
  {{- if .store }}{{ $storing = append $storing . }}{{ end }}
  {{- if .vllm }}
    {{- $through = append $through . }}
    {{- include "prefixgate.readVllmArgs" .vllm }}
    {{- range list "Args" "Env" "Gpus" }}
      {{- include (print "prefixgate.checkVllm" .) (dict "model" $model "places" $places) }}
    {{- end }}
    {{- include (ternary "prefixgate.checkPlugin" "prefixgate.checkStockVllm" .vllm.plugin) (dict "model" $model "places" $places) }}
  {{- else if gt (int .own.gpus) 1 }}
    {{- fail (printf "%s is %v, but only vLLM can use several GPUs, and %s is not served through it. Give it 1, or set worker.vllm.enabled" $places.gpus .own.gpus .served) }}
  {{- else }}
    {{- range $key, $_ := omit ($given.vllm | default dict) "enabled" }}
      {{- fail (printf "%s.worker.vllm.%s needs %s.worker.vllm.enabled" $model.place $key $model.place) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- range $key, $value := pick .root.Values.worker.vllm "extraArgs" "extraEnv" }}
  {{- if and $value (not $through) }}
    {{- fail (printf "worker.vllm.%s needs worker.vllm.enabled, for at least one model" $key) }}
  {{- end }}
{{- end }}
{{- if and (include "prefixgate.store" .root) (not $storing) }}
  {{- fail (printf "store.%s is set, but every model is served through vLLM, whose workers use a store only with worker.vllm.plugin and worker.vllm.store" (ternary "s3.url" "existingClaim" (empty .root.Values.store.existingClaim))) }}
{{- end }}
{{- end }}

{{/* This one and those below take `model` and `places`. */}}
{{- define "prefixgate.checkVllmArgs" }}
{{- $place := get .places "vllm.extraArgs" }}
{{- $refused := dict
  "the worker calls vLLM over plain HTTP, on the pod's loopback alone"
    "--host --port --uds --grpc --headless --ssl-keyfile --ssl-certfile"
  "vLLM must stay within the pod, and open no port beyond its loopback"
    "--nnodes -n --node-rank -r --master-addr --distributed-executor-backend --kv-transfer-config --ec-transfer-config"
  "gateways, worker and vLLM must agree, so the chart takes it from the model's id, revision and blockSize"
    "--model --revision --tokenizer --tokenizer-revision --block-size"
  "the worker depends on how the chart sets it"
    "--no-enable-prefix-caching --no-enable-prompt-tokens-details --structured-outputs-config --kv-events-config --disable-log-stats --skip-tokenizer-init --tokens-only"
  "a worker follows one cache, so raise worker.replicas in place of data parallelism"
    "--data-parallel -dp"
  "put the key in a Secret, as VLLM_API_KEY in worker.vllm.extraEnv and PREFIXGATE_VLLM_API_KEY in worker.extraEnv"
    "--api-key"
  "the chart cannot check the flags in a file"
    "--config"
}}
{{- range $flag, $_ := .model.vllm.flags }}
  {{- if regexMatch `\s` $flag }}
    {{- fail (printf "%s has %q as one item. Write FLAG=VALUE, or two items" $place $flag) }}
  {{- end }}
  {{- /* All the flags of data parallelism count as one, and -n2 is -n 2. */}}
  {{- $name := regexReplaceAll `^(--data-parallel|-dp|-n|-r).*` $flag "${1}" }}
  {{- range $reason, $names := $refused }}
    {{- range splitList " " $names }}
      {{- if include "prefixgate.meansFlag" (list $name .) }}
        {{- fail (printf "%s cannot have %s: %s" $place $flag $reason) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "prefixgate.checkVllmEnv" }}
{{- $workers := list }}
{{- range .model.own.extraEnv }}
  {{- $workers = append $workers .name }}
  {{- if has .name (list "PREFIXGATE_VLLM_URL" "PREFIXGATE_VLLM_EVENTS") }}
    {{- fail (printf "%s cannot set %s for %s, which vLLM serves from the worker's own pod" $.places.extraEnv .name $.model.served) }}
  {{- end }}
{{- end }}
{{- $place := get .places "vllm.extraEnv" }}
{{- range .model.vllm.extraEnv }}
  {{- if hasPrefix "VLLM_DP_" .name }}
    {{- fail (printf "%s cannot set %s: a worker follows one cache, so raise worker.replicas in place of data parallelism" $place .name) }}
  {{- else if and (eq .name "VLLM_API_KEY") (not (has "PREFIXGATE_VLLM_API_KEY" $workers)) }}
    {{- fail (printf "%s sets VLLM_API_KEY, so %s needs the same key as PREFIXGATE_VLLM_API_KEY" $place $.places.extraEnv) }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "prefixgate.checkVllmGpus" }}
{{- $vllm := .model.vllm }}
{{- $gpus := int .model.own.gpus }}
{{- $place := get .places "vllm.resources" }}
{{- range $kind, $amounts := .model.own.resources }}
  {{- if regexMatch `"[^"]*(nvidia\.com/|/gpu)` (toJson $amounts) | or (and $amounts (eq $kind "claims")) }}
    {{- fail (printf "%s.%s gives a device to the worker's container, but it is vLLM's that needs it. Use %s or %s" $.places.resources $kind $.places.gpus $place) }}
  {{- end }}
{{- end }}

{{- $devices := toJson $vllm.resources }}
{{- if contains `"nvidia.com/gpu"` $devices }}
  {{- fail (printf "%s cannot have nvidia.com/gpu: set %s" $place .places.gpus) }}
{{- else if and (not $gpus) (eq (base $vllm.image.repository) "vllm-openai") (not (regexMatch `nvidia\.com/|"claims"` $devices)) }}
  {{- fail (printf "%s is 0, but the image %s needs a GPU. Name a build for other hardware in worker.vllm.image" .places.gpus $vllm.image.repository) }}
{{- end }}

{{- $used := 1 }}
{{- range $vllm.split }}{{ $used = mul $used (atoi .) }}{{ end }}
{{- if and $gpus $vllm.split (ne $used $gpus) }}
  {{- fail (printf "%s splits %s over %d GPUs, but %s is %d" (get .places "vllm.extraArgs") .model.served $used .places.gpus $gpus) }}
{{- end }}
{{- end }}
