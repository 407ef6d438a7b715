# Rules for Prometheus. For the Prometheus Operator, put `groups` under the `spec` of a PrometheusRule.
groups:
  - name: sluicegate
    rules:
      # The targets are the policy's `slo`, each of which is to hold at p95.
      - alert: SluicegateTargetMissed
        expr: |
          sum by (namespace, position, pool, target) (rate(sluicegate_slo_requests_total{result="missed"}[5m]))
            / sum by (namespace, position, pool, target) (rate(sluicegate_slo_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.pool }} miss slo.{{ $labels.target }}. The admin port's page names the bottleneck."
      # Under overload the gateway refuses requests so that the rest meet slo.ttft, so that alert alone would stay silent.
      - alert: SluicegateRequestsFail
        expr: |
          sum by (namespace, position, pool) (rate(sluicegate_requests_total{outcome=~"overloaded|queue_timeout|no_backend|circuit_open|backend_failed|backend_timeout|engine_busy|store_unavailable|issuer_unavailable|internal_error"}[5m]))
            / sum by (namespace, position, pool) (rate(sluicegate_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.pool }} fail, or are refused for want of room."
      - alert: SluicegateBackendDown
        expr: max by (namespace, pool, backend) (sluicegate_backend_up{position!="engine"}) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "No gateway can use {{ $labels.backend }}."
      - alert: SluicegateDegraded
        expr: sluicegate_policy_stale == 1 or sluicegate_discovery_stale == 1 or sluicegate_issuer_stale == 1 or sluicegate_store_up == 0 or sluicegate_usage_unsaved == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has a mistake in its policy, has lost discovery, a token issuer or its store, or cannot save usage. Its /status says which."
      - alert: SluicegateBudgetNearlySpent
        expr: max by (namespace, limits, period) (sluicegate_cost_limit_used_ratio{period=~"month|year"}) > 0.9
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of this {{ $labels.period }}'s {{ $labels.limits }}.cost is spent."
