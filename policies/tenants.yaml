# yaml-language-server: $schema=schema.json
# One fleet shared by several teams. See docs/reference/admission.md.
version: 1
server:
  listen: 0.0.0.0:8080
  admin: 0.0.0.0:8081
pools:
  llama:
    backends: [gpu-1:8000, gpu-2:8000]
    queue: {max_wait: 2m}
slo:
  ttft: 1s
identity:
  trusted_from: 10.0.0.0/24 # the proxies that authenticate users and set x-tenant
tenants:
  assistant:
    api_keys: ${ASSISTANT_KEY}
    priority: interactive
  search:
    api_keys: ${SEARCH_KEY}
    weight: 4
    limits: {requests: {rate: 100/s, burst: 20}, tokens: 2M/min}
  evaluation:
    api_keys: ${EVALUATION_KEY}
    priority: batch
  default: # each other name in x-tenant gets a copy
    limits: {tokens: 100k/min, concurrent: 8}
