# For workers without a GPU, add values-cpu.yaml. To serve through vLLM, add values-vllm.yaml.

# Of the gateways and cache services: the Dockerfile's slim target.
image:
  repository: prefixgate
  tag: ""  # by default, the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []  # as in a pod: [{name: ...}]

# It answers a request that names no model.
model:
  id: HuggingFaceTB/SmolLM2-135M-Instruct  # or a folder under /models, with existingClaim
  revision: ""  # A commit, tag or branch; by default, main. Pods keep the commit that it first named.
  name: ""  # what callers and metrics call it; by default, the id
  blockSize: 16
  existingClaim: ""  # a claim of checkpoints, mounted read-only at /models
  tokenSecret:  # a Hugging Face token, for a gated model
    name: ""
    key: token
  chatTemplate: ""  # Jinja text in place of the checkpoint's: --set-file model.chatTemplate=FILE
  templateOptions: {}  # variables of the template, as in {enable_thinking: false}
  samplingDefaults: ""  # openai or model: whose values fill in what a request leaves out
  worker: {}  # what differs from `worker`, for this model alone

# More models, each with workers of its own. An entry takes the keys of `model`, and `group`:
#   - id: ibm-granite/granite-4.0-350m
#     name: granite
#     group: granite  # in its workers' names; by default, made from the name
#     worker: {replicas: 2, options: {kv-memory-fraction: 0.8}}
# An entry inherits blockSize, tokenSecret and existingClaim, and all models share one token and one claim.
# In its `worker`, the keys image, options, autoscaling, rollingUpdate, disruptionBudget and vllm merge
# field by field, and null drops an option. Any other key replaces the top-level one whole. An Object or
# External autoscaling metric is not inherited. With several models, no id, name or revision may contain =.
# To give a template, put --set-file 'extraModels[0].chatTemplate=FILE' after the -f that has this list.
extraModels: []

modelAliases: {}  # other names for the models, as in {gpt-4o-mini: granite}

# Give at most one. With neither, the chart makes the tenant `starter` and a key for it.
tenants:
  # Give `file` at every upgrade, or pass --reset-then-reuse-values.
  file: ""  # the file's content: --set-file tenants.file=tenants.yaml
  existingSecret: ""  # with the key tenants.yaml, and no other

credentials:
  # With the keys secret, internal-token and, for the bundled Redis, redis-password.
  # Without one they are generated at install, and kept through upgrades.
  # redis-password takes only letters and digits.
  existingSecret: ""

# A PostgreSQL of your own, for usage and for tenants made through the API. Only gateways get it.
# Give url, urlSecret or neither.
database:
  # `url` stays in the release's history. To stop giving it, first delete the Secret NAME-database.
  url: ""  # postgresql://USER:PASSWORD@HOST/NAME. The chart puts it in a Secret.
  urlSecret: {name: "", key: url}
  tlsSecret: ""  # mounted at /etc/prefixgate/database, for the URL's sslrootcert
  # Where gateways keep usage until the database has it. By default they run as a StatefulSet, and
  # each gets a claim of its own.
  journal:
    storageClassName: ""  # of those claims; by default, the cluster's default class
    size: 1Gi
    existingClaim: ""  # in place of those, one ReadWriteMany claim that all gateways share
    persistent: true  # false uses an emptyDir, so a deleted pod loses the usage that it had not written

# Where KV outlives the workers, which share it. Give a bucket, a claim or neither. Its size is
# cacheService.options.kv-store-bytes. A versioned bucket is refused. Do not back up its keys/.
store:
  s3:
    url: ""  # s3://BUCKET/PREFIX
    region: ""  # by default, us-east-1
    endpoint: ""  # of a server that is not AWS, as in http://minio.storage:9000
    ignoreVersionIds: false  # for a server that gives version ids, but keeps no old versions
    # Give one of these two. Only workers and cache services get it.
    existingSecret: ""  # with the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY
    # An account belongs to the whole pod, so a worker's vLLM gets its cloud role too. Put any other
    # AWS_* variable in the extraEnv of both worker and cacheService.
    serviceAccount:
      create: false
      name: ""  # with create, NAME-store by default; without it, an account that exists
      annotations: {}  # as in {eks.amazonaws.com/role-arn: ...}
  existingClaim: ""  # a ReadWriteMany claim that the pods' user or fsGroup may write to

# Both take Secrets as cert-manager writes them, and either works alone. A serverName needs no DNS record.
# Probes and metrics move to HTTPS with their service. The bundled Redis has no TLS.
tls:
  gateway:  # between callers and gateways
    secretName: ""  # with tls.crt and tls.key
    serverName: ""  # a name in that certificate
    privateCA: false  # whether the Secret has the ca.crt that Prometheus must trust
  internal:  # between the services, which share one certificate
    secretName: ""  # with tls.crt, tls.key and ca.crt
    serverName: ""  # a name in that certificate
    mutual: false  # needs both Secrets, and an internal certificate for client and server use

# The services find each other through the cluster's DNS.
dns:
  clusterDomain: cluster.local
  cacheSeconds: 30  # the longest that it caches an answer. Rollouts wait that long for each pod.

bindAddress: 0.0.0.0  # "::" in an IPv6 cluster
logLevel: info

gateway:
  image: {}  # what differs from `image`
  replicas: 2
  service:
    type: ClusterIP
    grpcPort: 50051
    httpPort: 8000
    annotations: {}
  drainSeconds: 60
  preStopSeconds: 5  # It serves on for this long, while load balancers learn that it is leaving.
  startupSeconds: 300
  # Flags of `prefixgate gateway`, as in {clamp-max-tokens: true, cors-origin: ["https://app.test"]}
  options: {}
  resources:
    requests: {cpu: "1", memory: 512Mi}
    limits: {memory: 2Gi}
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}  # A StatefulSet replaces one pod at a time instead.
  disruptionBudget: {enabled: true, maxUnavailable: 1}
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    scaleDownSeconds: 300
    metrics:
      - type: Resource
        resource: {name: cpu, target: {type: Utilization, averageUtilization: 60}}
  extraEnv: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

cacheService:
  replicas: 2
  drainSeconds: 5
  startupSeconds: 60
  options: {}  # flags of `prefixgate cache-service`, as in {kv-store-bytes: 500GiB}
  resources:
    requests: {cpu: 500m, memory: 128Mi}
    limits: {memory: 512Mi}
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  disruptionBudget: {enabled: true, maxUnavailable: 1}
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 6
    scaleDownSeconds: 300
    metrics:
      - type: Resource
        resource: {name: cpu, target: {type: Utilization, averageUtilization: 80}}
  extraEnv: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Of every model's workers, unless the model's own `worker` says otherwise.
worker:
  image:
    repository: prefixgate-worker
    tag: ""
    pullPolicy: IfNotPresent
  replicas: 1
  # With vLLM on other hardware, or on a MIG slice in vllm.resources, set gpus to 0.
  gpus: 1  # of each worker: 1, or 0 to run on the CPU. With vLLM, any number
  runtimeClassName: ""
  modelCache:
    existingClaim: ""  # Without one, each new pod downloads the model. Many pods need ReadWriteMany.
  drainSeconds: 120  # With a store, it then has as long again to finish its writes.
  startupSeconds: 1800  # to download and load the model
  options: {}  # flags of `prefixgate worker`, as in {kv-memory-fraction: 0.8, kv-host-bytes: 64GiB}
  resources:  # Add kv-host-bytes to the memory and, with a store, kv-store-buffer-bytes (1GiB).
    requests: {cpu: "2", memory: 8Gi}
  # A new pod takes the GPU that an old one frees, as a cluster seldom has one to spare.
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  disruptionBudget: {enabled: true, maxUnavailable: 1}
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    scaleDownSeconds: 1800  # A worker that goes takes its cache with it.
    metrics:  # Running and waiting requests. This needs an adapter for custom metrics.
      - type: Pods
        pods:
          metric: {name: prefixgate_worker_requests}
          target: {type: AverageValue, averageValue: "32"}
  extraEnv: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  affinity: {}
  # Runs vLLM in each worker's pod, to hold the model and the GPUs. `resources` and `extraEnv` above
  # are then for the worker's container alone.
  vllm:
    enabled: false
    image:  # Another image needs sh, and a python3 that can import vLLM.
      repository: vllm/vllm-openai
      tag: v0.36.0
      pullPolicy: IfNotPresent
    # Puts prefixgate's plug-in into that image, which must be vLLM 0.35.0 or later. Without it, vLLM
    # keeps no shares, quotas, pins, public prefixes or store, and a purge cannot erase.
    plugin: true
    store: true  # with the plug-in: false keeps a model that it cannot store out of `store`
    events: true  # without the plug-in: whether vLLM tells the worker which blocks it keeps and drops
    extraArgs: []  # flags of `vllm serve`, as in [--max-model-len=32768]
    # With a modelCache claim, VLLM_CACHE_ROOT=/cache/vllm here keeps what vLLM compiles between pods.
    extraEnv: []
    resources:
      requests: {cpu: "4", memory: 16Gi}
    sharedMemory: 8Gi  # of /dev/shm, which counts as memory; a store adds kv-store-buffer-bytes

redis:
  # Naming a Secret here turns the bundled Redis off.
  external:
    urlSecret: {name: "", key: url}
    tlsSecret: ""  # mounted at /etc/prefixgate/redis, for the URL's ssl_* parameters
  # One server that saves nothing: the workers refill it after a restart.
  image:
    repository: redis
    tag: "8"
    pullPolicy: IfNotPresent
  maxMemory: 768mb  # Below the limit, so that a full Redis refuses writes and is not killed.
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Before each install, upgrade and rollback, a Job runs `prefixgate check` on the tenants and on every
# service's options. It runs on the gateways' nodes, and needs every Secret that these values name.
check:
  enabled: true
  deadlineSeconds: 600  # to schedule its pod, pull the image and run
  resources:  # of each of its containers: one for each service and group of workers
    requests: {cpu: 50m, memory: 64Mi}
    limits: {memory: 512Mi}
  # A service mesh's sidecar would keep the Job from ending.
  podLabels: {sidecar.istio.io/inject: "false"}
  podAnnotations: {linkerd.io/inject: disabled}

# `helm test`. Its pod, and the Job that pins revisions, take the resources, labels and annotations of `check`.
# The test's pod stays until the next test, and `helm uninstall` does not delete it.
test:
  keySecret: {name: "", key: api-key}  # a tenant's API key; by default, that of `starter`
  waitSeconds: 120  # for a model whose workers are still starting

# Two Roles. One lets the services watch the tenants' Secret, and one lets a hook record the models'
# commits. Without them, a tenants edit takes a minute or two, and a branch is not pinned.
# Pods that watch run under the account NAME-services, or under store.s3.serviceAccount.
rbac:
  enabled: true

# Where the platform assigns ids, as OpenShift does, set these three to null.
podSecurityContext:
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001

networkPolicy:
  enabled: true
  # Both are lists of NetworkPolicy peers, as in
  # [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
  callers: []  # who may reach the gateways' gRPC and HTTP ports; if it is empty, everyone
  scrapers: []  # who may read metrics, which name the tenants, besides the release's namespace

monitoring:
  maxTenantLabels: 200
  serviceMonitor:
    enabled: false
    interval: 15s
    labels: {}
  prometheusRule:
    enabled: false
    runbookUrl: docs/monitoring.md  # where you host that page; each alert adds its anchor
    labels: {}
  dashboards:
    enabled: false
    labels: {grafana_dashboard: "1"}
