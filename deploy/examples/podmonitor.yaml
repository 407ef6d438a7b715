# Has the Prometheus Operator scrape every Sluicegate in the namespace. Its metrics gain a `position` label.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: sluicegate
spec:
  selector:
    matchExpressions: [{key: sluicegate/position, operator: Exists}]
  podMetricsEndpoints:
    - port: sg-admin
      interval: 15s
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_label_sluicegate_position], targetLabel: position}
