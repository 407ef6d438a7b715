x-pool: &pool {timeouts: {total: 30s}, queue: {max_wait: 2m}}
pools:
  a: {<<: *pool, models: "a-*", backends: [{url: "gpu-1:8000", weight: 2}]}
  b:
    <<: [*pool]
    discover: {dns: "engines:8000"}
    tls: {ca: ca.pem}
store: {url: "redis://valkey:6379"}
