# Every optional part of the chart, turned on.
imagePullSecrets: [{name: pull}]
model:
  id: /models/tiny
  name: tiny
  revision: main
  blockSize: 8
  existingClaim: models
  tokenSecret: {name: hub}
tenants: {existingSecret: own-tenants}
credentials: {existingSecret: own-credentials}
tls:
  gateway: {secretName: public-tls, serverName: llm.test, privateCA: true}
  internal: {secretName: internal-tls, serverName: internal.test, mutual: true}
gateway:
  service: {type: LoadBalancer, grpcPort: 443, httpPort: 8443, annotations: {team: llm}}
  options: {max-request-bytes: 16777216, index-timeout-seconds: 2.5}
  autoscaling: {enabled: true}
  extraEnv: [{name: TZ, value: UTC}]
  podAnnotations: {team: llm}
cacheService:
  options: {redis-connections: 8}
  autoscaling: {enabled: true}
  disruptionBudget: {maxUnavailable: 50%}
worker:
  modelCache: {existingClaim: model-cache}
  options: {kv-blocks: 256, threads: 1}
  autoscaling: {enabled: true}
  nodeSelector: {pool: gpu}
  runtimeClassName: nvidia
redis:
  external:
    urlSecret: {name: own-redis}
    tlsSecret: redis-tls
test: {keySecret: {name: test-key}}
networkPolicy:
  callers: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: apps}}}]
  scrapers: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
monitoring:
  serviceMonitor: {enabled: true, labels: {release: monitoring}}
  prometheusRule: {enabled: true, runbookUrl: "https://wiki.test/prefixgate"}
  dashboards: {enabled: true}
