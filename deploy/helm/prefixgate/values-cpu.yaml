# Workers without a GPU, sized for the default model.
worker:
  image:
    repository: prefixgate-worker-cpu
  gpus: 0
  # A worker takes its thread count and its pool's size from these limits.
  resources:
    requests: {cpu: "2", memory: 4Gi}
    limits: {cpu: "2", memory: 4Gi}
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  tolerations: []
gateway:
  resources:
    requests: {cpu: 250m}
cacheService:
  resources:
    requests: {cpu: 100m}
