# Workers that serve through vLLM, each with a server of its own in its pod. The server runs
# prefixgate's plug-in, unless worker.vllm.plugin is false.
worker:
  image:
    repository: prefixgate-worker-vllm
  # Of the worker's container, which holds no weights. vLLM's are below.
  # With a store, add 1.25 times kv-store-buffer-bytes (1GiB) to this memory.
  resources:
    requests: {cpu: "1", memory: 1Gi}
  gpus: 1
  vllm:
    enabled: true
    extraArgs: []  # as in [--max-model-len=32768, --gpu-memory-utilization=0.85]
    resources:
      requests: {cpu: "4", memory: 16Gi}
