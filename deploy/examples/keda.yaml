# Scales engines from zero. Those who call them hold requests meanwhile, given `queue: {cold_start_wait: 10m}` in their pool.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: vllm
spec:
  scaleTargetRef: {name: vllm}
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 5
  cooldownPeriod: 900
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated:9090
        # Engine sidecars would count each request a second time. `position` comes from podmonitor.yaml.
        query: sum(sluicegate_demand{position!="engine"})
        threshold: "48" # a little under one engine's slots
