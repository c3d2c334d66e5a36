# For `promtool test rules`. Each alert has a case where it fires, and one close by where it must not.
rule_files: [../../deploy/helm/prefixgate/rules/prefixgate.yaml]
evaluation_interval: 1m

tests:
  - name: the last worker goes, and then the gateways
    interval: 1m
    input_series:
      - {series: 'prefixgate_workers{job="prefixgate", instance="g1", state="serving"}', values: 0x30}
      - {series: 'prefixgate_workers{job="prefixgate", instance="g2", state="serving"}', values: 1x10 0x19}
    alert_rule_test:
      - {eval_time: 14m, alertname: PrefixgateNotServing, exp_alerts: []}
      - eval_time: 17m
        alertname: PrefixgateNotServing
        exp_alerts: &not-serving
          - exp_labels: {job: prefixgate, severity: critical}
            exp_annotations:
              summary: No gateway of prefixgate has a worker.
              runbook_url: docs/monitoring.md#prefixgatenotserving
      - {eval_time: 50m, alertname: PrefixgateNotServing, exp_alerts: *not-serving}

  - name: one gateway loses a model's worker, then both do, and then the other model's goes too
    interval: 1m
    input_series:
      - {series: 'prefixgate_model_workers{job="prefixgate", instance="g1", model="small", state="serving"}', values: 1x20 0x19}
      - {series: 'prefixgate_model_workers{job="prefixgate", instance="g1", model="small", state="not_serving"}', values: 0x40}
      - {series: 'prefixgate_model_workers{job="prefixgate", instance="g1", model="large", state="serving"}', values: 0x40}
      - {series: 'prefixgate_model_workers{job="prefixgate", instance="g2", model="large", state="serving"}', values: 1x10 0x29}
      - {series: 'prefixgate_workers{job="prefixgate", instance="g1", state="serving"}', values: 1x20 0x19}
    alert_rule_test:
      - {eval_time: 14m, alertname: PrefixgateModelNotServing, exp_alerts: []}
      - eval_time: 17m
        alertname: PrefixgateModelNotServing
        exp_alerts:
          - exp_labels: {job: prefixgate, model: large, severity: critical}
            exp_annotations:
              summary: No gateway of prefixgate has a worker for large.
              runbook_url: docs/monitoring.md#prefixgatemodelnotserving
      - {eval_time: 17m, alertname: PrefixgateNotServing, exp_alerts: []}
      - {eval_time: 30m, alertname: PrefixgateModelNotServing, exp_alerts: []}
      - {eval_time: 30m, alertname: PrefixgateNotServing, exp_alerts: *not-serving}

  - name: of four tenants, only a busy one that used to hit has collapsed
    interval: 1m
    input_series:
      - {series: 'prefixgate_prompt_tokens_total{job="prefixgate", tenant="broken"}', values: 0+10000x150}
      - {series: 'prefixgate_cached_tokens_total{job="prefixgate", tenant="broken"}', values: 0+8000x120 961000+1000x29}
      - {series: 'prefixgate_prompt_tokens_total{job="prefixgate", tenant="dipped"}', values: 0+10000x150}
      - {series: 'prefixgate_cached_tokens_total{job="prefixgate", tenant="dipped"}', values: 0+8000x120 965000+5000x29}
      - {series: 'prefixgate_prompt_tokens_total{job="prefixgate", tenant="seldom-hit"}', values: 0+10000x150}
      - {series: 'prefixgate_cached_tokens_total{job="prefixgate", tenant="seldom-hit"}', values: 0+1000x120 120000x29}
      - {series: 'prefixgate_prompt_tokens_total{job="prefixgate", tenant="quiet"}', values: 0+100x150}
      - {series: 'prefixgate_cached_tokens_total{job="prefixgate", tenant="quiet"}', values: 0+80x120 9600x29}
    promql_expr_test:
      - expr: round(job_tenant:prefixgate_hit_rate:ratio5m{tenant="broken"} * 100)
        eval_time: 100m
        exp_samples: [{labels: '{job="prefixgate", tenant="broken"}', value: 80}]
    alert_rule_test:
      - {eval_time: 130m, alertname: PrefixgateHitRateCollapsed, exp_alerts: []}
      - eval_time: 145m
        alertname: PrefixgateHitRateCollapsed
        exp_alerts:
          - exp_labels: {job: prefixgate, tenant: broken, severity: warning}
            exp_annotations:
              summary: The hit rate of broken is under half of its usual one.
              runbook_url: docs/monitoring.md#prefixgatehitratecollapsed

  - name: half an hour each of harmless turnover, thrashing, and misses beside a slow turnover
    interval: 1m
    input_series:
      - {series: 'prefixgate_worker_blocks{job="prefixgate", state="cached"}', values: 1000x90}
      - {series: 'prefixgate_evicted_blocks_total{job="prefixgate", cause="index"}', values: 0+400x60 24010+10x29}
      - {series: 'prefixgate_evicted_blocks_total{job="prefixgate", cause="purge"}', values: 0+400x90}
      - {series: 'prefixgate_miss_reasons_total{job="prefixgate", reason="none"}', values: 0+60x90}
      - {series: 'prefixgate_miss_reasons_total{job="prefixgate", reason="evicted"}', values: 0+1x30 60+30x59}
    alert_rule_test:
      - {eval_time: 30m, alertname: PrefixgatePoolThrashing, exp_alerts: []}
      - eval_time: 55m
        alertname: PrefixgatePoolThrashing
        exp_alerts: &thrashing
          - exp_labels: {job: prefixgate, severity: warning}
            exp_annotations:
              summary: The pools of prefixgate evict blocks that are soon needed again.
              runbook_url: docs/monitoring.md#prefixgatepoolthrashing
      - {eval_time: 85m, alertname: PrefixgatePoolThrashing, exp_alerts: []}

  - name: beside a large, calm model, a small one thrashes and then only misses
    interval: 1m
    input_series:
      - {series: 'prefixgate_worker_info{job="prefixgate", instance="w1", model="small"}', values: 1x60}
      - {series: 'prefixgate_worker_info{job="prefixgate", instance="w2", model="large"}', values: 1x60}
      - {series: 'prefixgate_worker_blocks{job="prefixgate", instance="w1", state="cached"}', values: 1000x60}
      - {series: 'prefixgate_worker_blocks{job="prefixgate", instance="w2", state="cached"}', values: 50000x60}
      - {series: 'prefixgate_evicted_blocks_total{job="prefixgate", instance="w1", cause="index"}', values: 0+400x30 12010+10x29}
      - {series: 'prefixgate_evicted_blocks_total{job="prefixgate", instance="w2", cause="index"}', values: 0+400x60}
      - {series: 'prefixgate_miss_reasons_total{job="prefixgate", model="small", reason="evicted"}', values: 0+30x60}
      - {series: 'prefixgate_miss_reasons_total{job="prefixgate", model="large", reason="none"}', values: 0+6000x60}
    alert_rule_test:
      - {eval_time: 25m, alertname: PrefixgatePoolThrashing, exp_alerts: *thrashing}
      - {eval_time: 55m, alertname: PrefixgatePoolThrashing, exp_alerts: []}

  - name: Redis restarts, then a worker is cut off, then only the gateways are
    interval: 1m
    input_series:
      - {series: 'prefixgate_worker_index_away{job="prefixgate"}', values: 0 0 1 1 0x15 1x9 0x30}
      - {series: 'prefixgate_unplanned_requests_total{job="prefixgate"}', values: 0 0 60 120x37 180+60x19}
      - {series: 'prefixgate_miss_reasons_total{job="prefixgate", reason="none"}', values: 0+60x60}
    alert_rule_test:
      - {eval_time: 4m, alertname: PrefixgateIndexAway, exp_alerts: []}
      - {eval_time: 7m, alertname: PrefixgateIndexAway, exp_alerts: []}
      - eval_time: 27m
        alertname: PrefixgateIndexAway
        exp_alerts: &index-away
          - exp_labels: {job: prefixgate, severity: warning}
            exp_annotations:
              summary: prefixgate is serving without its index.
              runbook_url: docs/monitoring.md#prefixgateindexaway
      - {eval_time: 38m, alertname: PrefixgateIndexAway, exp_alerts: []}
      - {eval_time: 50m, alertname: PrefixgateIndexAway, exp_alerts: *index-away}

  - name: stale plans rise from 2% to 10%
    interval: 1m
    input_series:
      - {series: 'prefixgate_worker_stale_plans_total{job="prefixgate"}', values: 0+2x30 70+10x29}
      - {series: 'prefixgate_miss_reasons_total{job="prefixgate", reason="none"}', values: 0+100x60}
    alert_rule_test:
      - {eval_time: 30m, alertname: PrefixgateStalePlans, exp_alerts: []}
      - eval_time: 55m
        alertname: PrefixgateStalePlans
        exp_alerts:
          - exp_labels: {job: prefixgate, severity: warning}
            exp_annotations:
              summary: The index of prefixgate names blocks that its workers no longer hold.
              runbook_url: docs/monitoring.md#prefixgatestaleplans

  - name: reservations outgrow the smaller of two pools
    interval: 1m
    input_series:
      - {series: 'prefixgate_worker_reserved_ratio{job="prefixgate", instance="small"}', values: 0.9x10 1.2x10}
      - {series: 'prefixgate_worker_reserved_ratio{job="prefixgate", instance="large"}', values: 0.3x10 0.4x10}
    alert_rule_test:
      - {eval_time: 10m, alertname: PrefixgateReservationsOversubscribed, exp_alerts: []}
      - eval_time: 20m
        alertname: PrefixgateReservationsOversubscribed
        exp_alerts:
          - exp_labels: {job: prefixgate, severity: warning}
            exp_annotations:
              summary: The tenants of prefixgate have reserved more than a worker's pool holds.
              runbook_url: docs/monitoring.md#prefixgatereservationsoversubscribed

  - name: a bad tenants file is mended, while another deployment's stays bad
    interval: 1m
    input_series:
      - {series: 'prefixgate_tenants_file_rejected{job="prefixgate"}', values: 0 1x5 0x5}
      - {series: 'prefixgate_tenants_file_rejected{job="another"}', values: 1x12}
    alert_rule_test:
      - eval_time: 5m
        alertname: PrefixgateTenantsFileRejected
        exp_alerts:
          - exp_labels: {job: prefixgate, severity: critical}
            exp_annotations:
              summary: The tenants file of prefixgate is invalid, so new pods cannot start.
              runbook_url: docs/monitoring.md#prefixgatetenantsfilerejected
      - {eval_time: 10m, alertname: PrefixgateTenantsFileRejected, exp_alerts: []}

  - name: two gateways find one model's template and public prefixes wanting, until it is replaced
    interval: 1m
    input_series:
      - {series: 'prefixgate_template_problem{job="prefixgate", instance="g1", model="large", cause="date"}', values: 1x20 stale}
      - {series: 'prefixgate_template_problem{job="prefixgate", instance="g2", model="large", cause="date"}', values: 1x20 stale}
      - {series: 'prefixgate_template_problem{job="prefixgate", instance="g1", model="small", cause="date"}', values: 0x30}
      - {series: 'prefixgate_empty_public_prefixes{job="prefixgate", instance="g1", model="large"}', values: 2x20 0x9}
      - {series: 'prefixgate_empty_public_prefixes{job="prefixgate", instance="g2", model="large"}', values: 2x20 0x9}
      - {series: 'prefixgate_empty_public_prefixes{job="prefixgate", instance="g1", model="small"}', values: 0x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: PrefixgateTemplateDefeatsCache
        exp_alerts:
          - exp_labels: {job: prefixgate, model: large, cause: date, severity: info}
            exp_annotations:
              summary: "The chat template of large costs cache hits: date."
              runbook_url: docs/monitoring.md#prefixgatetemplatedefeatscache
      - eval_time: 20m
        alertname: PrefixgatePublicPrefixEmpty
        exp_alerts:
          - exp_labels: {job: prefixgate, model: large, severity: warning}
            exp_annotations:
              summary: A public prefix of prefixgate caches nothing on large.
              runbook_url: docs/monitoring.md#prefixgatepublicprefixempty
      - {eval_time: 25m, alertname: PrefixgateTemplateDefeatsCache, exp_alerts: []}
      - {eval_time: 25m, alertname: PrefixgatePublicPrefixEmpty, exp_alerts: []}

  - name: the store is slow for 20 minutes, and later for an hour
    interval: 1m
    input_series:
      - {series: 'prefixgate_worker_store_slow{job="prefixgate", instance="w1"}', values: 0x100}
      - {series: 'prefixgate_worker_store_slow{job="prefixgate", instance="w2"}', values: 1x20 0x9 1x59 0x9}
    alert_rule_test:
      - {eval_time: 20m, alertname: PrefixgateStoreSlow, exp_alerts: []}
      - eval_time: 65m
        alertname: PrefixgateStoreSlow
        exp_alerts:
          - exp_labels: {job: prefixgate, severity: warning}
            exp_annotations:
              summary: A worker of prefixgate computes what is stored, as the store is slow or away.
              runbook_url: docs/monitoring.md#prefixgatestoreslow
      - {eval_time: 95m, alertname: PrefixgateStoreSlow, exp_alerts: []}

  - name: half an hour each of rare faults, one worker's failed writes, its damaged loads, and a cache service's errors
    interval: 1m
    input_series:
      - {series: 'prefixgate_store_writes_total{job="prefixgate", instance="w1", outcome="written"}', values: 0+10000x150}
      - {series: 'prefixgate_store_writes_total{job="prefixgate", instance="w2", outcome="written"}', values: 0+100x150}
      - {series: 'prefixgate_store_writes_total{job="prefixgate", instance="w2", outcome="dropped"}', values: 0+1000x150}
      - {series: 'prefixgate_store_writes_total{job="prefixgate", instance="w2", outcome="failed"}', values: 0+5x30 200+50x29 1650x89}
      - {series: 'prefixgate_store_loads_total{job="prefixgate", instance="w2", outcome="loaded"}', values: 0+100x150}
      - {series: 'prefixgate_store_loads_total{job="prefixgate", instance="w2", outcome="missing"}', values: 0+50x150}
      - {series: 'prefixgate_store_loads_total{job="prefixgate", instance="w2", outcome="skipped"}', values: 0+1000x150}
      - {series: 'prefixgate_store_loads_total{job="prefixgate", instance="w2", outcome="damaged"}', values: 0+5x60 350+50x29 1800x59}
      - {series: 'prefixgate_store_errors_total{job="prefixgate", instance="c1"}', values: 0x20 1x69 2+1x29 31x29}
    alert_rule_test:
      - {eval_time: 29m, alertname: PrefixgateStoreFailing, exp_alerts: []}
      - eval_time: 59m
        alertname: PrefixgateStoreFailing
        exp_alerts: &store-failing
          - exp_labels: {job: prefixgate, severity: warning}
            exp_annotations:
              summary: Calls to the store of prefixgate fail, and so may purges.
              runbook_url: docs/monitoring.md#prefixgatestorefailing
      - {eval_time: 89m, alertname: PrefixgateStoreFailing, exp_alerts: *store-failing}
      - {eval_time: 119m, alertname: PrefixgateStoreFailing, exp_alerts: *store-failing}
      - {eval_time: 130m, alertname: PrefixgateStoreFailing, exp_alerts: []}

  - name: purges cross a few writes, and then one worker has another store
    interval: 1m
    input_series:
      - {series: 'prefixgate_store_writes_total{job="prefixgate", instance="w1", outcome="written"}', values: 0+10000x60}
      - {series: 'prefixgate_store_writes_total{job="prefixgate", instance="w2", outcome="written"}', values: 0+100x30 3000x29}
      - {series: 'prefixgate_store_writes_total{job="prefixgate", instance="w2", outcome="dropped"}', values: 0+1000x60}
      - {series: 'prefixgate_store_writes_total{job="prefixgate", instance="w2", outcome="refused"}', values: 0+20x60}
    alert_rule_test:
      - {eval_time: 30m, alertname: PrefixgateStoreWritesRefused, exp_alerts: []}
      - eval_time: 55m
        alertname: PrefixgateStoreWritesRefused
        exp_alerts:
          - exp_labels: {job: prefixgate, severity: warning}
            exp_annotations:
              summary: The workers and cache services of prefixgate may not share one store.
              runbook_url: docs/monitoring.md#prefixgatestorewritesrefused

  - name: the store is a little over its limit, then far over it while the housekeeping changes hands
    interval: 1m
    input_series:
      - {series: 'prefixgate_store_bytes{job="prefixgate", instance="c1"}', values: 1050x30 1500x9 stale}
      - {series: 'prefixgate_store_limit_bytes{job="prefixgate", instance="c1"}', values: 1000x40 stale}
      - {series: 'prefixgate_store_bytes{job="prefixgate", instance="c2"}', values: _x40 1500x20}
      - {series: 'prefixgate_store_limit_bytes{job="prefixgate", instance="c2"}', values: _x40 1000x20}
    alert_rule_test:
      - {eval_time: 30m, alertname: PrefixgateStoreOverLimit, exp_alerts: []}
      - eval_time: 50m
        alertname: PrefixgateStoreOverLimit
        exp_alerts:
          - exp_labels: {job: prefixgate, severity: warning}
            exp_annotations:
              summary: The store of prefixgate holds more than its limit.
              runbook_url: docs/monitoring.md#prefixgatestoreoverlimit

  - name: one gateway misses the database for a moment, and later for ten minutes
    interval: 1m
    input_series:
      - {series: 'prefixgate_database_away{job="prefixgate", instance="g1"}', values: 0x40}
      - {series: 'prefixgate_database_away{job="prefixgate", instance="g2"}', values: 0x4 1 0x9 1x9 0x14}
    alert_rule_test:
      - {eval_time: 5m, alertname: PrefixgateDatabaseAway, exp_alerts: []}
      - eval_time: 20m
        alertname: PrefixgateDatabaseAway
        exp_alerts:
          - exp_labels: {job: prefixgate, severity: critical}
            exp_annotations:
              summary: A gateway of prefixgate cannot read or write the database, so revoked keys may still work.
              runbook_url: docs/monitoring.md#prefixgatedatabaseaway
      - {eval_time: 30m, alertname: PrefixgateDatabaseAway, exp_alerts: []}

  - name: usage waits half a minute, then for a short outage, and then for a long one
    interval: 1m
    input_series:
      - {series: 'prefixgate_usage_unwritten_seconds{job="prefixgate", instance="g1"}', values: 1x60}
      - {series: 'prefixgate_usage_unwritten_seconds{job="prefixgate", instance="g2"}', values: 30x10 60+60x3 1x9 60+60x19 1x14}
    alert_rule_test:
      - {eval_time: 10m, alertname: PrefixgateUsageUnwritten, exp_alerts: []}
      - {eval_time: 15m, alertname: PrefixgateUsageUnwritten, exp_alerts: []}
      - eval_time: 35m
        alertname: PrefixgateUsageUnwritten
        exp_alerts:
          - exp_labels: {job: prefixgate, severity: critical}
            exp_annotations:
              summary: A gateway of prefixgate holds usage that the ledger lacks.
              runbook_url: docs/monitoring.md#prefixgateusageunwritten
      - {eval_time: 50m, alertname: PrefixgateUsageUnwritten, exp_alerts: []}

  - name: one gateway's journal fails for a moment, and later for ten minutes
    interval: 1m
    input_series:
      - {series: 'prefixgate_usage_journal_failing{job="prefixgate", instance="g1"}', values: 0x40}
      - {series: 'prefixgate_usage_journal_failing{job="prefixgate", instance="g2"}', values: 0x4 1 0x9 1x9 0x14}
    alert_rule_test:
      - {eval_time: 5m, alertname: PrefixgateUsageJournalFailing, exp_alerts: []}
      - eval_time: 20m
        alertname: PrefixgateUsageJournalFailing
        exp_alerts:
          - exp_labels: {job: prefixgate, severity: critical}
            exp_annotations:
              summary: A gateway of prefixgate cannot write its journal, so a crash would lose usage.
              runbook_url: docs/monitoring.md#prefixgateusagejournalfailing
      - {eval_time: 30m, alertname: PrefixgateUsageJournalFailing, exp_alerts: []}

  - name: one erasure waits for a worker to restart, and another for an hour
    interval: 1m
    input_series:
      - {series: 'prefixgate_pending_erasures{job="prefixgate", instance="g1"}', values: 0x100}
      - {series: 'prefixgate_pending_erasures{job="prefixgate", instance="g2"}', values: 1x15 0x9 2x59 0x14}
    alert_rule_test:
      - {eval_time: 15m, alertname: PrefixgateErasurePending, exp_alerts: []}
      - eval_time: 60m
        alertname: PrefixgateErasurePending
        exp_alerts:
          - exp_labels: {job: prefixgate, severity: warning}
            exp_annotations:
              summary: The cache of a deleted tenant of prefixgate is not yet erased everywhere.
              runbook_url: docs/monitoring.md#prefixgateerasurepending
      - {eval_time: 95m, alertname: PrefixgateErasurePending, exp_alerts: []}

  - name: a tenant is in both places while it moves, and later one stays in both
    interval: 1m
    input_series:
      - {series: 'prefixgate_tenant_name_clashes{job="prefixgate", instance="g1"}', values: 0x60}
      - {series: 'prefixgate_tenant_name_clashes{job="prefixgate", instance="g2"}', values: 1x10 0x9 1x29 0x9}
    alert_rule_test:
      - {eval_time: 10m, alertname: PrefixgateTenantNameClash, exp_alerts: []}
      - eval_time: 40m
        alertname: PrefixgateTenantNameClash
        exp_alerts:
          - exp_labels: {job: prefixgate, severity: warning}
            exp_annotations:
              summary: The tenants file and the database of prefixgate each have a tenant of the same name.
              runbook_url: docs/monitoring.md#prefixgatetenantnameclash
      - {eval_time: 55m, alertname: PrefixgateTenantNameClash, exp_alerts: []}

  - name: a key nears its budget, then its tenant does, and then the month turns
    interval: 1m
    input_series:
      - {series: 'prefixgate_budget_spent_ratio{job="prefixgate", instance="g1", tenant="a", owner="tenant"}', values: 0.79x19 0.8x9 0x9}
      - {series: 'prefixgate_budget_spent_ratio{job="prefixgate", instance="g2", tenant="a", owner="tenant"}', values: 0.79x19 0.85x9 0x9}
      - {series: 'prefixgate_budget_spent_ratio{job="prefixgate", instance="g1", tenant="a", owner="key"}', values: 0.79x9 0.8x19 0x9}
      - {series: 'prefixgate_budget_spent_ratio{job="prefixgate", instance="g2", tenant="a", owner="key"}', values: 0.79x9 0.8x19 0x9}
      - {series: 'prefixgate_budget_spent_ratio{job="prefixgate", instance="g1", tenant="b", owner="tenant"}', values: 0.5x39}
    alert_rule_test:
      - {eval_time: 9m, alertname: PrefixgateBudgetNearlySpent, exp_alerts: []}
      - eval_time: 15m
        alertname: PrefixgateBudgetNearlySpent
        exp_alerts:
          - exp_labels: {job: prefixgate, tenant: a, owner: key, severity: warning}
            exp_annotations:
              summary: A key of a has spent 80% of its monthly budget.
              runbook_url: docs/monitoring.md#prefixgatebudgetnearlyspent
      - eval_time: 25m
        alertname: PrefixgateBudgetNearlySpent
        exp_alerts:
          - exp_labels: {job: prefixgate, tenant: a, owner: tenant, severity: warning}
            exp_annotations:
              summary: a has spent 85% of its monthly budget.
              runbook_url: docs/monitoring.md#prefixgatebudgetnearlyspent
      - {eval_time: 31m, alertname: PrefixgateBudgetNearlySpent, exp_alerts: []}

  - name: one gateway reads a new plan a little late, and later a plan in use is removed
    interval: 1m
    input_series:
      - {series: 'prefixgate_tenants_without_plan{job="prefixgate", instance="g1"}', values: 0x9 3x9 0x9}
      - {series: 'prefixgate_tenants_without_plan{job="prefixgate", instance="g2"}', values: 1x1 0x7 3x9 0x9}
    alert_rule_test:
      - {eval_time: 2m, alertname: PrefixgatePlanGone, exp_alerts: []}
      - eval_time: 13m
        alertname: PrefixgatePlanGone
        exp_alerts:
          - exp_labels: {job: prefixgate, severity: critical}
            exp_annotations:
              summary: Tenants of prefixgate are refused, because the tenants file no longer has their plan.
              runbook_url: docs/monitoring.md#prefixgateplangone
      - {eval_time: 21m, alertname: PrefixgatePlanGone, exp_alerts: []}

  - name: Redis fails over, and later one gateway is cut off from it
    interval: 1m
    input_series:
      - {series: 'prefixgate_unshared_limits{job="prefixgate", instance="g1"}', values: 40x2 0x36}
      - {series: 'prefixgate_unshared_limits{job="prefixgate", instance="g2"}', values: 40x2 0x6 2x19 0x9}
    alert_rule_test:
      - {eval_time: 2m, alertname: PrefixgateLimitsNotShared, exp_alerts: []}
      - eval_time: 20m
        alertname: PrefixgateLimitsNotShared
        exp_alerts:
          - exp_labels: {job: prefixgate, severity: warning}
            exp_annotations:
              summary: A gateway of prefixgate gives tenants only its own part of their limits, for lack of Redis.
              runbook_url: docs/monitoring.md#prefixgatelimitsnotshared
      - {eval_time: 31m, alertname: PrefixgateLimitsNotShared, exp_alerts: []}
