# Included by production.yaml. People with coding agents, who call with tokens from the company's login.
tenants:
  engineering:
    subjects: "group:engineering"
    models: [auto, coder, llama-8b] # the provider takes only their overflow
    priority: interactive
    limits:
      tokens: 5M/min
      cost: [400/day, 5000/month]
      models: {coder-long: {concurrent: 8}}
