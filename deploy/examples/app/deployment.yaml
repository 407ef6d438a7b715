apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
spec:
  selector:
    matchLabels: {app: app}
  template:
    metadata:
      labels: {app: app}
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: app
          image: registry.example/app
          env:
            - {name: OPENAI_BASE_URL, value: "http://127.0.0.1:8780/v1"}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
