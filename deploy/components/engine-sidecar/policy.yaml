# In the model server's Pod, in front of one engine on loopback.
version: 1
server:
  listen: 0.0.0.0:8080
  admin: 0.0.0.0:8081
  admin_token: ${SLUICEGATE_ADMIN_TOKEN:-} # `sluicegate drain` reads the same variable
  ready: backend # the Pod is ready only while its engine is
pools:
  engine:
    backends: 127.0.0.1:8000
    api_key: ${ENGINE_KEY:-}
telemetry:
  otlp_endpoint: ${OTLP_ENDPOINT:-}
