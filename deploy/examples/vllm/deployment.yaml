apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: vllm
          image: vllm/vllm-openai
          # On loopback, nobody can reach it past the sidecar. It needs no probe, since the sidecar's readiness follows it.
          args: [Qwen/Qwen2.5-0.5B-Instruct, --host, 127.0.0.1, --port, "8000", --shutdown-timeout, "20"]
          env:
            - {name: HOME, value: /home/vllm}
            - {name: USER, value: vllm}
          resources:
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /home/vllm}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: home, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
