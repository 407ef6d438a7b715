# For `promtool test rules`.
rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'sluicegate_slo_requests_total{pool="slow", target="ttft", result="met"}', values: 0+90x20}
      - {series: 'sluicegate_slo_requests_total{pool="slow", target="ttft", result="missed"}', values: 0+10x20}
      - {series: 'sluicegate_slo_requests_total{pool="fine", target="ttft", result="met"}', values: 0+99x20}
      - {series: 'sluicegate_slo_requests_total{pool="fine", target="ttft", result="missed"}', values: 0+1x20}
      - {series: 'sluicegate_requests_total{pool="full", outcome="overloaded"}', values: 0+10x20}
      - {series: 'sluicegate_requests_total{pool="fine", outcome="rate_limited"}', values: 0+10x20}
      - {series: 'sluicegate_backend_up{pool="full", backend="a"}', values: 0+0x20}
      - {series: 'sluicegate_backend_up{pool="fine", backend="b"}', values: 1+0x20}
      - {series: 'sluicegate_store_up{pool="alone"}', values: 0+0x20}
      - {series: 'sluicegate_cost_limit_used_ratio{limits="limits", period="month"}', values: 0.95+0x20}
    promql_expr_test:
      - expr: sum by (alertname, pool) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="SluicegateTargetMissed", pool="slow"}', value: 1}
          - {labels: '{alertname="SluicegateRequestsFail", pool="full"}', value: 1}
          - {labels: '{alertname="SluicegateBackendDown", pool="full"}', value: 1}
          - {labels: '{alertname="SluicegateBudgetNearlySpent"}', value: 1}
          - {labels: '{alertname="SluicegateDegraded", pool="alone"}', value: 1}
