# yaml-language-server: $schema=schema.json
# In the application's Pod, in front of the fleet. The application calls http://127.0.0.1:8080/v1.
version: 1
server:
  admin: 0.0.0.0:8081 # for the kubelet's probes
pools:
  fleet:
    backends:
      - vllm-0.engines:8080
      - vllm-1.engines:8080
telemetry:
  otlp_endpoint: ${OTLP_ENDPOINT:-}
