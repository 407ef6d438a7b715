image:
  # Where you have pushed the image that deploy/Dockerfile builds.
  repository: sluicegate
  # The chart's appVersion by default.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

replicas: 2

# "[::]" in an IPv6 cluster.
listenHost: 0.0.0.0

# See docs/reference/policy.md. The chart sets the ports. With no `pools`, it discovers the Service `engines` in its own namespace.
policy: {}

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

serviceAccount:
  annotations: {}
rbac:
  # A Role in each namespace that the policy discovers in.
  create: true

resources:
  requests: {cpu: 500m, memory: 128Mi}
  limits: {memory: 1Gi}

# Keep it above the policy's server.drain_timeout.
terminationGracePeriodSeconds: 330

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
