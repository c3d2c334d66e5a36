# Two more models, and every option that a model has. It goes on top of any other values.
model:
  templateOptions: {greeting: Hello}
extraModels:
  - id: /models/large
    name: "acme/Large:8B"
    existingClaim: models
    blockSize: 4
    chatTemplate: |
      {{ greeting }}{% if loud is true %}!{% endif %}
      {%- for message in messages %} {{ message.content }}{% endfor %}
    templateOptions: {greeting: "$(PREFIXGATE_SECRET) costs $$5:\n\"yes\" # é", loud: true}
    samplingDefaults: model
    worker:
      options: {kv-blocks: 128, decoder: native, kv-dtype: float16, exact: true, speculative-tokens: 0}
      resources: {requests: {memory: 1Gi}}
      nodeSelector: {size: large}
      autoscaling: {enabled: true, maxReplicas: 9}
  - id: /models/large
    name: spare
    revision: v2
    group: idle
    existingClaim: models
    worker:
      replicas: 0
      autoscaling: {enabled: false}
      disruptionBudget: {enabled: false}
modelAliases: {gpt-4.1: "acme/Large:8B"}
