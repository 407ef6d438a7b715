apiVersion: apps/v1
kind: Deployment
metadata:
  name: decode
spec:
  replicas: 2
  selector:
    matchLabels: {app: vllm, role: decode}
  template:
    metadata:
      labels: {app: vllm, role: decode}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: vllm
          image: vllm/vllm-openai
          args:
            - Qwen/Qwen2.5-0.5B-Instruct
            - --enable-prompt-tokens-details
            - --kv-transfer-config
            - '{"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}'
          env:
            - {name: HOME, value: /home/vllm}
            - {name: USER, value: vllm}
            # The address at which the other role reaches it for a transfer.
            - {name: VLLM_NIXL_SIDE_CHANNEL_HOST, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          # Without RDMA or NVLink between the Pods, the KV cache goes over TCP, which may be slower than a prefill.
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
---
apiVersion: v1
kind: Service
metadata:
  name: decode
spec:
  clusterIP: None
  selector: {app: vllm, role: decode}
  ports:
    - {name: http, port: 8000}
