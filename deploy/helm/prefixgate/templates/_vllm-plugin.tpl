{{/* How the plug-in gets into vLLM's own image, and the values with which it would not start. */}}

{{- define "prefixgate.pluginFolder" }}/opt/prefixgate-plugin{{ end }}

{{/*
Takes root and model. An init container that copies the plug-in out of the worker's image, so the
two are always of one release. It copies no compiled file, as vLLM's image has another Python.
*/}}
{{- define "prefixgate.pluginContainer" -}}
{{- include "prefixgate.container" (dict "root" .root "part" "copy-plugin" "own" (pick .model.own "image" "resources")) }}
command:
  - python3
  - -c
  - |
    import importlib.resources, shutil, sys
    compiled = shutil.ignore_patterns("__pycache__", "*.so")
    for package in ("prefixgate", "prefixgate_worker"):
        source = importlib.resources.files(package)
        shutil.copytree(source, f"{sys.argv[1]}/{package}", ignore=compiled, dirs_exist_ok=True)
args: [{{ include "prefixgate.pluginFolder" . }}]
volumeMounts:
  - {name: vllm-plugin, mountPath: {{ include "prefixgate.pluginFolder" . }}}
{{- end }}

{{/*
The command of vLLM's container. A shell adds the plug-in to PYTHONPATH, because a variable in the
manifest would replace the image's or the operator's. -P keeps the working folder off the path.
*/}}
{{- define "prefixgate.pluginCommand" -}}
- sh
- -c
- >-
  export PYTHONPATH="{{ include "prefixgate.pluginFolder" . }}${PYTHONPATH:+:$PYTHONPATH}";
  exec python3 -P -m prefixgate_worker.vllm_plugin serve "$@"
- prefixgate-vllm
{{- end }}

{{/* Takes `model` and `places`. Fails on what the plug-in would refuse when vLLM starts. */}}
{{- define "prefixgate.checkPlugin" }}
{{- $vllm := .model.vllm }}
{{- $orStock := "set worker.vllm.plugin=false to serve through a stock vLLM" }}

{{- /* Only the tags of vLLM's own images, and of their mirrors, say which release they hold. */}}
{{- $oldest := "0.35.0" }}
{{- $release := toString $vllm.image.tag | regexFind `^v\d+\.\d+\.\d+` }}
{{- if and $release (regexMatch "^vllm-(openai|.*release-repo)" (base $vllm.image.repository)) (semverCompare (print "<" $oldest) $release) }}
  {{- fail (printf "%s would be served by %s:%s, but the plug-in needs vLLM %s or later. Raise worker.vllm.image.tag, or %s" .model.served $vllm.image.repository $vllm.image.tag $oldest $orStock) }}
{{- end }}

{{- /* Each has a flag's names, the one value that is harmless, and why any other is refused. */}}
{{- range $refused := list
  (list "--kv-offloading-size" nil "a purge could not reach the offloaded KV")
  (list "--enable-sleep-mode" nil "a purge could not reach a sleeping server's KV")
  (list "--api-server-count -asc" "1" "the plug-in needs a single API server")
  (list "--scheduling-policy" "fcfs" "the plug-in orders requests by their tenants' weights")
  (list "--scheduler-cls" nil "the plug-in is vLLM's scheduler")
  (list "--no-enable-chunked-prefill" nil "the plug-in divides a step by cutting prompts into chunks")
}}
  {{- range $flag, $value := $vllm.flags }}
    {{- range splitList " " (first $refused) }}
      {{- if and (include "prefixgate.meansFlag" (list $flag .)) (not (deepEqual $value (index $refused 1))) }}
        {{- fail (printf "%s cannot have %s: %s. Remove it, or %s" (get $.places "vllm.extraArgs") $flag (last $refused) $orStock) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes `model` and `places`. Fails on what the worker would refuse once it found a stock vLLM. */}}
{{- define "prefixgate.checkStockVllm" }}
{{- if not (kindIs "invalid" (index (.model.own.options | default dict) "protection-seconds")) }}
  {{- fail (printf "worker.options.protection-seconds needs worker.vllm.plugin, which is off for %s" .model.served) }}
{{- end }}
{{- range .model.own.extraEnv }}
  {{- if has .name (list "PREFIXGATE_PROTECTION_SECONDS" "PREFIXGATE_KV_STORE") }}
    {{- fail (printf "%s sets %s, which needs worker.vllm.plugin" $.places.extraEnv .name) }}
  {{- end }}
{{- end }}
{{- end }}
