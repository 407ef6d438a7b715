# Keep the two comments that hold JSON: kustomize reads them. Without them, it would replace the init containers and
# volumes of a CronJob or a LeaderWorkerSet, since it has no schema for this path in those kinds.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    metadata:
      labels: {sluicegate/position: engine, sluicegate/fleet: engines}
    spec:
      # A Service named vllm would set VLLM_PORT, with which vLLM does not start.
      enableServiceLinks: false
      initContainers: # {"type": "array", "x-kubernetes-patch-strategy": "merge", "x-kubernetes-patch-merge-key": "name"}
        - name: sluicegate
          image: sluicegate
          restartPolicy: Always
          args: [serve, --policy, /etc/sluicegate/policy.yaml]
          envFrom:
            - secretRef: {name: sluicegate-engine, optional: true}
          ports:
            - {name: sluicegate, containerPort: 8080}
            - {name: sg-admin, containerPort: 8081}
          # The engine starts only after this passes, so it must not depend on the engine.
          startupProbe:
            httpGet: {path: /livez, port: 8081}
            periodSeconds: 1
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /livez, port: 8081}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: 8081}
            periodSeconds: 2
          lifecycle:
            # A sidecar gets SIGTERM only after the engine has exited, but this runs at once.
            preStop:
              exec: {command: [/usr/local/bin/sluicegate, drain]}
          resources:
            requests: {cpu: 100m, memory: 64Mi}
            limits: {memory: 768Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: sluicegate-policy, mountPath: /etc/sluicegate, readOnly: true}
            - {name: sluicegate-secret, mountPath: /var/run/sluicegate, readOnly: true}
      volumes: # {"type": "array", "x-kubernetes-patch-strategy": "merge", "x-kubernetes-patch-merge-key": "name"}
        - name: sluicegate-policy
          configMap: {name: sluicegate-engine}
        - name: sluicegate-secret
          secret: {secretName: sluicegate-engine, optional: true}
