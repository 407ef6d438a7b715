# Included by production.yaml. A service, whose Pods call with their ServiceAccount tokens.
tenants:
  search:
    subjects: "system:serviceaccount:search:*"
    api_keys: [{key: "${SEARCH_KEY}", name: ci, expires: 2099-06-30}]
    pools: [small, coder, canary, long] # never the provider
    weight: 4
    limits:
      requests: 100/s
      tokens: [2M/min, 500M/day]
      cost: 1500/month
