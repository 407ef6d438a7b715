# A gateway, two simulated engines and Jaeger, on a laptop:
#   docker compose -f deploy/compose.yaml up --build
# The API is at http://127.0.0.1:8080/v1, the admin port at :8081, and Jaeger at :16686.
name: sluicegate

x-sluicegate: &sluicegate
  build: {context: .., dockerfile: deploy/Dockerfile}
  read_only: true
  cap_drop: [ALL]

services:
  gateway:
    <<: *sluicegate
    command: [serve, --listen, ":8080", --admin, ":8081", --backend, "engine-1:8000", --backend, "engine-2:8000"]
    environment:
      OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:8081:8081"]
    # So that it drains before they stop.
    depends_on: [engine-1, engine-2, jaeger]
    stop_grace_period: 330s
  engine-1: &engine
    <<: *sluicegate
    command: [engine, --listen, ":8000"]
  engine-2: *engine
  jaeger:
    image: jaegertracing/all-in-one:1.62.0
    ports: ["127.0.0.1:16686:16686"]
