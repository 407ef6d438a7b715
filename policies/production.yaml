# yaml-language-server: $schema=schema.json
# A gateway for many teams, on Kubernetes: identity, budgets, chargeback, routes, and overflow to a provider.
# The prices are examples. See docs/reference/identity.md, docs/reference/budgets.md, docs/reference/usage.md and docs/reference/providers.md.
version: 1
include: teams/*.yaml
server:
  listen: 0.0.0.0:8080
  admin: 0.0.0.0:8081
  admin_token: ${ADMIN_TOKEN} # for /usage
  workers: auto
store: # so that every replica has the same budgets and usage; one gateway alone could use server.data_dir
  url: redis://:${VALKEY_PASSWORD}@valkey:6379
  share: [budgets, usage, idempotency]
telemetry:
  otlp_endpoint: http://jaeger:4318
  sample: 10%

jwt:
  - {issuer: kubernetes, audience: sluicegate}
  - {issuer: https://login.example.com, audience: sluicegate, claim: groups, prefix: "group:"}

pools:
  coder:
    models: coder
    discover: {kubernetes: {service: coder}}
    queue: {max_wait: {interactive: 5s, standard: 30s, batch: 20m}}
    slo: {ttft: 5s}
    fallback:
      - {pool: long, model: coder-long, causes: context_length}
      - {pool: hosted, model: gpt-5, priorities: interactive}
  canary:
    models: coder-next
    discover: {kubernetes: {service: coder-next}}
    fallback: {pool: coder, model: coder}
  long:
    models: coder-long
    discover: {kubernetes: {service: coder-long}}
  small:
    models: llama-8b
    discover: {kubernetes: {service: llama-8b}}
    slo: {ttft: 500ms}
  hosted:
    models: gpt-5
    provider:
      url: https://example.openai.azure.com/openai/v1
      headers: {api-key: "${AZURE_KEY}"}
      apis: [chat, responses]
      drop: chat_template_kwargs
      rename: {max_tokens: max_completion_tokens}

aliases: {"claude-*": coder}
routes:
  - {model: auto, when: {max_input_tokens: 2000, tools: false}, to: llama-8b}
  - {model: [auto, coder], when: {min_input_tokens: 100k}, to: coder-long}
  - {model: [auto, coder], to: [{model: coder, weight: 9}, {model: coder-next, weight: 1}]}

prices: # for a million tokens
  "coder*": {input: 0.6, cached_input: 0.06, output: 2.4}
  llama-8b: {input: 0.05, output: 0.1}
  gpt-5: {input: 1.25, cached_input: 0.125, output: 10}
limits:
  reserve: expected
  cached_weight: 0.1
  pools: {hosted: {cost: [200/day, 2000/month]}}

tenants: {} # in teams/
