# This becomes the preStop of the first container, whatever its name. It is not sent to the cluster.
# An engine aborts its requests on SIGTERM, so it must not get that until the sidecar has drained.
apiVersion: sluicegate/v1
kind: Hook
metadata:
  name: sluicegate-engine
  annotations: {config.kubernetes.io/local-config: "true"}
preStop:
  httpGet: {path: /drained, port: 8081}
