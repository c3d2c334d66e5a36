# prometheus.yaml, with the worker of compose.second-model.yaml.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [rules/*.yaml]

scrape_configs:
  # One job for all three services, as the rules and dashboards expect. A name finds every replica.
  - job_name: prefixgate
    dns_sd_configs:
      - {names: [gateway], type: A, port: 9091, refresh_interval: 5s}
      - {names: [cache-service], type: A, port: 9092, refresh_interval: 5s}
      - {names: [worker, second-worker], type: A, port: 9093, refresh_interval: 5s}
