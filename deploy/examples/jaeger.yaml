# Jaeger with its traces in memory, for trying things out. Set `telemetry.otlp_endpoint: http://jaeger:4318`, and then:
#   kubectl port-forward service/jaeger 16686
apiVersion: apps/v1
kind: Deployment
metadata:
  name: jaeger
  labels: {sluicegate/inject: "false"}
spec:
  selector:
    matchLabels: {app: jaeger}
  template:
    metadata:
      labels: {app: jaeger}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: jaeger
          image: jaegertracing/all-in-one:1.62.0
          args: [--memory.max-traces=100000, "--collector.otlp.http.host-port=:4318"]
          readinessProbe:
            httpGet: {path: /, port: 14269}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: jaeger
spec:
  selector: {app: jaeger}
  ports:
    - {name: otlp-http, port: 4318}
    - {name: ui, port: 16686}
