# Every field of the first released format. Never edit this file: add another beside it.
tenants:
  acme:
    keys:
      - {id: k1, sha256: "2bb80d537b1da3e38bd30361aa855686bde0eacd7162fef6a25fe97bf527a25b"}
      - {id: k2, sha256: fcde2b2edba56bf408601fb721fe9b5c338d10ee429ea04fae5511b68fbf8fb9}
    weight: 2.5
    reserved_tokens_per_worker: 4096
    max_cached_tokens_per_worker: 65536
    idle_ttl_seconds: 3600
    max_concurrent_requests_per_gateway: 8
    tokens_per_minute_per_gateway: 100000
  globex:
    keys: []
    max_cached_tokens_per_worker: null
admin_keys:
  - {id: ops, sha256: 2c26b46b68ffc68ff99b453c1d30413413422d706483bfa0f98a5e886266e7ae}
public_prefixes:
  - name: support
    messages: [{role: system, content: "Répondez poliment."}]
