# All three services of a deployment are scraped under one job. The chart puts its own in place of
# job="prefixgate", and its runbookUrl in place of the runbook's path.
groups:
  - name: prefixgate
    rules:
      - record: job_tenant:prefixgate_prompt_tokens:rate5m
        expr: sum by (job, tenant) (rate(prefixgate_prompt_tokens_total{job="prefixgate"}[5m]))
      - record: job_tenant:prefixgate_cached_tokens:rate5m
        expr: sum by (job, tenant) (rate(prefixgate_cached_tokens_total{job="prefixgate"}[5m]))
      - record: job_tenant:prefixgate_hit_rate:ratio5m
        expr: |
          job_tenant:prefixgate_cached_tokens:rate5m{job="prefixgate"}
          / (job_tenant:prefixgate_prompt_tokens:rate5m{job="prefixgate"} > 0)
      - record: job_tenant:prefixgate_hit_rate:ratio1d
        expr: |
          sum_over_time(job_tenant:prefixgate_cached_tokens:rate5m{job="prefixgate"}[1d])
          / (sum_over_time(job_tenant:prefixgate_prompt_tokens:rate5m{job="prefixgate"}[1d]) > 0)
      - record: job_tenant:prefixgate_time_to_first_token_seconds:p95_5m
        expr: |
          histogram_quantile(0.95, sum by (job, tenant, le) (
            rate(prefixgate_time_to_first_token_seconds_bucket{job="prefixgate"}[5m])))
      # Each request that a worker took up has exactly one miss reason, which may be none.
      - record: job:prefixgate_served_requests:rate5m
        expr: sum by (job) (rate(prefixgate_miss_reasons_total{job="prefixgate"}[5m]))

      - alert: PrefixgateNotServing
        expr: |
          max by (job) (prefixgate_workers{job="prefixgate", state="serving"}) == 0
          or absent(prefixgate_workers{job="prefixgate"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No gateway of {{ $labels.job }} has a worker.
          runbook_url: docs/monitoring.md#prefixgatenotserving

      # With no worker at all, the alert above is enough.
      - alert: PrefixgateModelNotServing
        expr: |
          max by (job, model) (prefixgate_model_workers{job="prefixgate", state="serving"}) == 0
          and on (job) max by (job) (prefixgate_workers{job="prefixgate", state="serving"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No gateway of {{ $labels.job }} has a worker for {{ $labels.model }}.
          runbook_url: docs/monitoring.md#prefixgatemodelnotserving

      - alert: PrefixgateHitRateCollapsed
        expr: |
          job_tenant:prefixgate_hit_rate:ratio5m{job="prefixgate"}
            < (job_tenant:prefixgate_hit_rate:ratio1d{job="prefixgate"} > 0.2) / 2
          and job_tenant:prefixgate_prompt_tokens:rate5m{job="prefixgate"} > 50
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The hit rate of {{ $labels.tenant }} is under half of its usual one.
          runbook_url: docs/monitoring.md#prefixgatehitratecollapsed

      # Fast turnover alone is harmless, when nothing that is evicted is asked for again.
      # The second half judges each model alone, as a larger one's pools would hide it in the sums.
      - alert: PrefixgatePoolThrashing
        expr: |
          sum by (job) (rate(prefixgate_miss_reasons_total{job="prefixgate", reason="evicted"}[5m]))
            / job:prefixgate_served_requests:rate5m{job="prefixgate"} > 0.1
          and sum by (job) (
              increase(prefixgate_evicted_blocks_total{job="prefixgate", cause=~"index|worker"}[5m]))
            > sum by (job) (prefixgate_worker_blocks{job="prefixgate"})
          or max by (job) (
            sum by (job, model) (rate(prefixgate_miss_reasons_total{job="prefixgate", reason="evicted"}[5m]))
              / sum by (job, model) (rate(prefixgate_miss_reasons_total{job="prefixgate"}[5m])) > 0.1
            and sum by (job, model) (
                increase(prefixgate_evicted_blocks_total{job="prefixgate", cause=~"index|worker"}[5m])
                * on (job, instance) group_left (model) prefixgate_worker_info{job="prefixgate"})
              > sum by (job, model) (
                prefixgate_worker_blocks{job="prefixgate"}
                * on (job, instance) group_left (model) prefixgate_worker_info{job="prefixgate"}))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The pools of {{ $labels.job }} evict blocks that are soon needed again.
          runbook_url: docs/monitoring.md#prefixgatepoolthrashing

      - alert: PrefixgateIndexAway
        expr: |
          max by (job) (prefixgate_worker_index_away{job="prefixgate"}) == 1
          or sum by (job) (rate(prefixgate_unplanned_requests_total{job="prefixgate"}[2m]))
            / job:prefixgate_served_requests:rate5m{job="prefixgate"} > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} is serving without its index."
          runbook_url: docs/monitoring.md#prefixgateindexaway

      - alert: PrefixgateStalePlans
        expr: |
          sum by (job) (rate(prefixgate_worker_stale_plans_total{job="prefixgate"}[5m]))
            / job:prefixgate_served_requests:rate5m{job="prefixgate"} > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The index of {{ $labels.job }} names blocks that its workers no longer hold.
          runbook_url: docs/monitoring.md#prefixgatestaleplans

      - alert: PrefixgateReservationsOversubscribed
        expr: max by (job) (prefixgate_worker_reserved_ratio{job="prefixgate"}) > 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The tenants of {{ $labels.job }} have reserved more than a worker's pool holds.
          runbook_url: docs/monitoring.md#prefixgatereservationsoversubscribed

      - alert: PrefixgateTenantsFileRejected
        expr: max by (job) (prefixgate_tenants_file_rejected{job="prefixgate"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The tenants file of {{ $labels.job }} is invalid, so new pods cannot start.
          runbook_url: docs/monitoring.md#prefixgatetenantsfilerejected

      # Only info: it lasts until someone replaces the template, and may be a cost worth bearing.
      - alert: PrefixgateTemplateDefeatsCache
        expr: max by (job, model, cause) (prefixgate_template_problem{job="prefixgate"}) == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "The chat template of {{ $labels.model }} costs cache hits: {{ $labels.cause }}."
          runbook_url: docs/monitoring.md#prefixgatetemplatedefeatscache

      - alert: PrefixgatePublicPrefixEmpty
        expr: max by (job, model) (prefixgate_empty_public_prefixes{job="prefixgate"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A public prefix of {{ $labels.job }} caches nothing on {{ $labels.model }}.
          runbook_url: docs/monitoring.md#prefixgatepublicprefixempty

      - alert: PrefixgateStoreSlow
        expr: max by (job) (prefixgate_worker_store_slow{job="prefixgate"}) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A worker of {{ $labels.job }} computes what is stored, as the store is slow or away.
          runbook_url: docs/monitoring.md#prefixgatestoreslow

      # Each worker is judged alone, as one group may lack the credentials or the volume.
      - alert: PrefixgateStoreFailing
        expr: |
          max by (job) (
            sum by (job, instance) (rate(prefixgate_store_writes_total{job="prefixgate", outcome="failed"}[5m]))
              / sum by (job, instance) (rate(prefixgate_store_writes_total{job="prefixgate", outcome!="dropped"}[5m])) > 0.1
            or sum by (job, instance) (rate(prefixgate_store_loads_total{job="prefixgate", outcome=~"failed|damaged|late"}[5m]))
              / sum by (job, instance) (rate(prefixgate_store_loads_total{job="prefixgate", outcome!="skipped"}[5m])) > 0.1
            or rate(prefixgate_store_errors_total{job="prefixgate"}[5m]) > 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Calls to the store of {{ $labels.job }} fail, and so may purges.
          runbook_url: docs/monitoring.md#prefixgatestorefailing

      # A few are refused in any fleet, when a purge deletes an object before it is listed.
      - alert: PrefixgateStoreWritesRefused
        expr: |
          max by (job) (
            sum by (job, instance) (rate(prefixgate_store_writes_total{job="prefixgate", outcome="refused"}[5m]))
              / sum by (job, instance) (rate(prefixgate_store_writes_total{job="prefixgate", outcome!="dropped"}[5m])) > 0.25)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The workers and cache services of {{ $labels.job }} may not share one store.
          runbook_url: docs/monitoring.md#prefixgatestorewritesrefused

      # Objects are written first and others removed afterwards, so a busy store is often a little over.
      - alert: PrefixgateStoreOverLimit
        expr: |
          max by (job) (prefixgate_store_bytes{job="prefixgate"})
            / max by (job) (prefixgate_store_limit_bytes{job="prefixgate"}) > 1.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The store of {{ $labels.job }} holds more than its limit.
          runbook_url: docs/monitoring.md#prefixgatestoreoverlimit

      - alert: PrefixgateDatabaseAway
        expr: max by (job) (prefixgate_database_away{job="prefixgate"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A gateway of {{ $labels.job }} cannot read or write the database, so revoked keys may still work.
          runbook_url: docs/monitoring.md#prefixgatedatabaseaway

      # Apart from the alert above, as it also covers a dead gateway's journal that cannot be read.
      - alert: PrefixgateUsageUnwritten
        expr: max by (job) (prefixgate_usage_unwritten_seconds{job="prefixgate"}) > 60
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A gateway of {{ $labels.job }} holds usage that the ledger lacks.
          runbook_url: docs/monitoring.md#prefixgateusageunwritten

      - alert: PrefixgateUsageJournalFailing
        expr: max by (job) (prefixgate_usage_journal_failing{job="prefixgate"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A gateway of {{ $labels.job }} cannot write its journal, so a crash would lose usage.
          runbook_url: docs/monitoring.md#prefixgateusagejournalfailing

      - alert: PrefixgateErasurePending
        expr: max by (job) (prefixgate_pending_erasures{job="prefixgate"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The cache of a deleted tenant of {{ $labels.job }} is not yet erased everywhere.
          runbook_url: docs/monitoring.md#prefixgateerasurepending

      - alert: PrefixgateTenantNameClash
        expr: max by (job) (prefixgate_tenant_name_clashes{job="prefixgate"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The tenants file and the database of {{ $labels.job }} each have a tenant of the same name.
          runbook_url: docs/monitoring.md#prefixgatetenantnameclash

      # One alert for each tenant. Its own budget comes first, so a key's budget cannot hide it.
      - alert: PrefixgateBudgetNearlySpent
        expr: |
          max by (job, tenant, owner) (prefixgate_budget_spent_ratio{job="prefixgate", owner="tenant"}) >= 0.8
          or on (job, tenant)
          max by (job, tenant, owner) (prefixgate_budget_spent_ratio{job="prefixgate", owner="key"}) >= 0.8
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ if eq $labels.owner "key" }}A key of {{ end }}{{ $labels.tenant }} has spent
            {{ $value | humanizePercentage }} of its monthly budget.
          runbook_url: docs/monitoring.md#prefixgatebudgetnearlyspent

      - alert: PrefixgatePlanGone
        expr: max by (job) (prefixgate_tenants_without_plan{job="prefixgate"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Tenants of {{ $labels.job }} are refused, because the tenants file no longer has their plan.
          runbook_url: docs/monitoring.md#prefixgateplangone

      # PrefixgateIndexAway misses one quiet gateway that is cut off, and does not say that limits are affected.
      - alert: PrefixgateLimitsNotShared
        expr: max by (job) (prefixgate_unshared_limits{job="prefixgate"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A gateway of {{ $labels.job }} gives tenants only its own part of their limits, for lack of Redis.
          runbook_url: docs/monitoring.md#prefixgatelimitsnotshared
