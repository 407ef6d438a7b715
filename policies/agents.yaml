# yaml-language-server: $schema=schema.json
# Agents: long prompts that grow turn by turn, and steps that must not be lost or paid for twice.
# Have each send x-sluicegate-session for its run, and Idempotency-Key for each step.
version: 1
server:
  listen: 0.0.0.0:8080
  admin: 0.0.0.0:8081
pools:
  agents:
    discover:
      kubernetes: {service: engines}
    queue: {max_wait: 5m} # nobody is watching, so waiting beats failing
    timeouts: {first_token: 5m, total: 1h}
    retry: {attempts: 5}
    warmup: {prefixes: 8} # a new engine is sent the hottest system prompts first
idempotency:
  linger: 2m # a step goes on while its agent restarts
  max_size: 256MiB
store: # a step that is repeated at another gateway finds its answer
  url: ${STORE_URL}
  share: [idempotency]
