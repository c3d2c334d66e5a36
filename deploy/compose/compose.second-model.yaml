# A second model, with a worker of its own: docker compose -f compose.yaml -f compose.second-model.yaml up
services:
  gateway:
    environment:
      # One value a line. The first model answers a request that names none.
      PREFIXGATE_MODEL: |-
        ${PREFIXGATE_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
        ${PREFIXGATE_SECOND_MODEL:-ibm-granite/granite-4.0-350m}
      PREFIXGATE_WORKER_ADDRESSES: worker:50053,second-worker:50053
      PREFIXGATE_MODEL_ALIAS: ${PREFIXGATE_MODEL_ALIAS:-}
      PREFIXGATE_TEMPLATE_OPTION: ${PREFIXGATE_TEMPLATE_OPTION:-}
      PREFIXGATE_SAMPLING_DEFAULTS: ${PREFIXGATE_SAMPLING_DEFAULTS:-}

  worker:
    environment: &shared
      PREFIXGATE_COLOCATED_WORKERS: 2  # Or each would take all the cores, and size its pool alone.

  second-worker:
    extends: {file: compose.yaml, service: worker}
    environment:
      <<: *shared
      PREFIXGATE_MODEL: ${PREFIXGATE_SECOND_MODEL:-ibm-granite/granite-4.0-350m}

  prometheus:
    volumes:
      - ./prometheus.second-model.yaml:/etc/prometheus/prometheus.yml:ro
