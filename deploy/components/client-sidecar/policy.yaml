# In the application's Pod, in front of the fleet. The application calls http://127.0.0.1:8780/v1.
version: 1
server:
  listen: 127.0.0.1:8780
  admin: 0.0.0.0:8781 # for the kubelet's probes
  admin_token: ${SLUICEGATE_ADMIN_TOKEN:-}
pools:
  fleet:
    discover:
      kubernetes: {service: engines}
    api_key: ${ENGINE_KEY:-}
telemetry:
  otlp_endpoint: ${OTLP_ENDPOINT:-}
