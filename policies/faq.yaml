# yaml-language-server: $schema=schema.json
# A help desk that is asked the same things all day. See docs/reference/caching.md.
version: 1
server:
  listen: 0.0.0.0:8080
  admin: 0.0.0.0:8081
pools:
  help:
    backends: [gpu-1:8000, gpu-2:8000]
cache:
  exact:
    ttl: 24h # purge it when the facts change
    when: always # one good answer will do for all, whatever their temperature
  semantic:
    mode: shadow # change to `serve` once /status shows a disagreement_rate that you can accept
    audit: 2%
slo:
  ttft: 1s
