# yaml-language-server: $schema=schema.json
# A standalone gateway for the prefill engines and decoders of deploy/examples/disaggregated.
version: 1
server:
  listen: 0.0.0.0:8080
  admin: 0.0.0.0:8081
pools:
  llama:
    discover: {kubernetes: {service: decode}}
    prefill:
      discover: {kubernetes: {service: prefill}}
slo: {ttft: 5s, itl: 50ms}
