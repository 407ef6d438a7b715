# yaml-language-server: $schema=schema.json
# A standalone gateway for two kinds of model.
version: 1
server:
  listen: 0.0.0.0:8080
  admin: 0.0.0.0:8081
  workers: auto
pools:
  chat:
    models: llama-*
    backends: [gpu-1:8000, {url: gpu-2:8000, weight: 2}]
    api_key: ${ENGINE_KEY}
  embeddings:
    models: bge-*
    backends: gpu-3:8000
    routing: least_loaded
    timeouts: {total: 30s}
aliases:
  default: llama-70b
limits:
  requests: 500/s
telemetry:
  otlp_endpoint: http://jaeger:4318
  sample: 10%
