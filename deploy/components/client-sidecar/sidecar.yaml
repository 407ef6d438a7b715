# Keep the two comments that hold JSON: kustomize reads them. Without them, it would replace the init containers and
# volumes of a CronJob or a LeaderWorkerSet, since it has no schema for this path in those kinds.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    metadata:
      labels: {sluicegate/position: client}
    spec:
      # This older field gives way to serviceAccountName, so an application that has its own account keeps it.
      serviceAccount: sluicegate-client
      initContainers: # {"type": "array", "x-kubernetes-patch-strategy": "merge", "x-kubernetes-patch-merge-key": "name"}
        # It has no preStop, since it must serve until the application has exited. Only then does it get SIGTERM.
        - name: sluicegate
          image: sluicegate
          restartPolicy: Always
          args: [serve, --policy, /etc/sluicegate/policy.yaml]
          envFrom:
            - secretRef: {name: sluicegate-client, optional: true}
          ports:
            - {name: sg-admin, containerPort: 8781}
          # This passes once the backends have been looked for, whether or not there are any.
          startupProbe:
            httpGet: {path: /readyz, port: 8781}
            periodSeconds: 1
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /livez, port: 8781}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 50m, memory: 64Mi}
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
            - {name: sluicegate-token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
      volumes: # {"type": "array", "x-kubernetes-patch-strategy": "merge", "x-kubernetes-patch-merge-key": "name"}
        - name: sluicegate-policy
          configMap: {name: sluicegate-client}
        - name: sluicegate-secret
          secret: {secretName: sluicegate-client, optional: true}
        - name: sluicegate-token
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
              - downwardAPI: {items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]}
