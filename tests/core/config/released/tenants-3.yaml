# The third released format, with plans, prices and private models. Never edit this file.
prices:
  small: {input: 0.20, cached_input: 0.02, output: 0.80}
  acme-tuned: {input: 1.5, output: 6}
private_models: [acme-tuned]
plans:
  free:
    models: [small]
    requests_per_minute: 20
    tokens_per_minute: 40000
    max_concurrent_requests: 2
    max_output_tokens: 1024
    monthly_budget: 5
    idle_ttl_seconds: 600
  unlimited:
tenants:
  acme:
    plan: free
    weight: 2
    models: [small, acme-tuned]
    max_output_tokens: null
    keys:
      - id: k1
        sha256: "2bb80d537b1da3e38bd30361aa855686bde0eacd7162fef6a25fe97bf527a25b"
        label: staging
        models: [small]
        requests_per_minute: 5
        tokens_per_minute: 1000
        monthly_budget: 0.50
  globex:
    plan: unlimited
    keys: []
