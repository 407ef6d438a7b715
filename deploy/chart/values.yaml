image:
  # Where you have pushed the image that deploy/Dockerfile builds.
  repository: sluicegate
  # The chart's appVersion by default.
  tag: ""
  # sha256:…, which takes the place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Ignored under autoscaling.
replicas: 2

# A HorizontalPodAutoscaler for the gateways. To scale the engines, see deploy/examples/keda.yaml.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  # Of resources.requests.cpu. 0 turns it off.
  targetCPUUtilizationPercentage: 70
  # sluicegate_demand for each Pod, which needs a custom metrics adapter. 0 turns it off.
  targetDemand: 0
  # More metrics, and the scaling behavior, as in autoscaling/v2.
  metrics: []
  behavior: {}

# "[::]" in an IPv6 cluster.
listenHost: 0.0.0.0

# See docs/reference/policy.md. The chart sets the ports. With no `pools`, it discovers the Service `engines` in its own namespace.
policy: {}
# A ConfigMap of your own with the key policy.yaml, in place of `policy`.
existingConfigMap: ""

# A Secret whose keys become variables for the policy, and files in /var/run/sluicegate.
secretName: ""
env: []
volumes: []
volumeMounts: []

# A volume for server.data_dir, which batches need. Only one gateway can use it, so set `replicas: 1`.
persistence:
  enabled: false
  # Keep it above the policy's batches.max_size, which is 20GiB by default.
  size: 25Gi
  # The cluster's default if empty.
  storageClassName: ""
  # A claim of your own, in place of the chart's.
  existingClaim: ""

service:
  type: ClusterIP
  port: 8080
  annotations: {}

# Both of these lead to the callers' port, and never to the admin port.
ingress:
  enabled: false
  className: ""
  # Any host if empty.
  hosts: []
  # A prefix, which is passed on as it is.
  path: /
  # As in an Ingress: [{hosts: [llm.example.com], secretName: llm-tls}]
  tls: []
  # These are for ingress-nginx. Give another controller its own equivalents.
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
    # The gateway retries, and knows when that is safe.
    nginx.ingress.kubernetes.io/proxy-next-upstream: "off"
    # The gateway has its own limits on bodies.
    nginx.ingress.kubernetes.io/proxy-body-size: "0"
    # A reply that is not streamed is silent until it is complete, so keep these above the pools' timeouts.total.
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "3600"
httpRoute:
  enabled: false
  # The Gateways to attach to: [{name: public, namespace: gateways}]
  parentRefs: []
  hostnames: []
  path: /
  # This timeout covers a whole stream. 0s turns it off, which leaves the pools' timeouts.total.
  timeouts: {request: 0s}
  annotations: {}

# For the Prometheus Operator. It comes with a headless Service for the admin port.
serviceMonitor:
  enabled: false
  # Those that your Prometheus selects ServiceMonitors by.
  labels: {}
  interval: 15s
  relabelings: []
  metricRelabelings: []

serviceAccount:
  annotations: {}
rbac:
  # A Role in each namespace that the policy discovers in.
  create: true
  # More such namespaces, for pools that the chart cannot see: those of an included file or of existingConfigMap.
  # With existingConfigMap, the default is the release's own.
  namespaces: []

resources:
  requests: {cpu: 500m, memory: 128Mi}
  limits: {memory: 1Gi}

# The policy's server.drain_timeout plus 30 by default. Set it if that is a variable, or is in existingConfigMap.
terminationGracePeriodSeconds: null

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
# One with no labelSelector selects this release's Pods.
topologySpreadConstraints: []
priorityClassName: ""
