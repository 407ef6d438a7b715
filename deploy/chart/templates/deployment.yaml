apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "sluicegate.metadata" . | nindent 2 }}
spec:
  {{- if not (.Values.autoscaling).enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    {{- if .Values.persistence.enabled }}
    # A second gateway on the same folder would be refused.
    type: Recreate
    {{- else }}
    rollingUpdate: {maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels:
      {{- include "sluicegate.selector" . | nindent 6 }}
  template:
    metadata:
      annotations: {{ toJson .Values.podAnnotations }}
      labels:
        {{- include "sluicegate.selector" . | nindent 8 }}
        sluicegate/position: gateway
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ include "sluicegate.name" . }}
      automountServiceAccountToken: {{ or (not (empty .Values.existingConfigMap)) (ne (include "sluicegate.watched" .) "[]") (contains `"issuer":"kubernetes"` (toJson (.Values.policy).jwt)) }}
      terminationGracePeriodSeconds: {{ include "sluicegate.gracePeriod" . }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      {{- with .Values.topologySpreadConstraints }}
      {{- $ownPods := dict "labelSelector" (dict "matchLabels" (include "sluicegate.selector" $ | fromYaml)) }}
      topologySpreadConstraints:
        {{- range . }}
        - {{ ternary . (merge (deepCopy .) $ownPods) (hasKey . "labelSelector") | toJson }}
        {{- end }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- if .Values.persistence.enabled }}
      securityContext: {fsGroup: 65532, fsGroupChangePolicy: OnRootMismatch}
      {{- end }}
      containers:
        # SIGTERM drains it, so it needs no preStop.
        - name: sluicegate
          {{- if .Values.image.digest }}
          image: "{{ .Values.image.repository }}@{{ .Values.image.digest }}"
          {{- else }}
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          {{- end }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [serve, --policy, /etc/sluicegate/policy.yaml, --listen, "{{ .Values.listenHost }}:8080", --admin, "{{ .Values.listenHost }}:8081"]
          env: {{ toJson .Values.env }}
          {{- with .Values.secretName }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            - {name: sluicegate, containerPort: 8080}
            - {name: sg-admin, containerPort: 8081}
          livenessProbe:
            httpGet: {path: /livez, port: sg-admin}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: sg-admin}
            periodSeconds: 2
          resources: {{ toJson .Values.resources }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: policy, mountPath: /etc/sluicegate, readOnly: true}
            {{- if .Values.persistence.enabled }}
            - {name: data, mountPath: /var/lib/sluicegate}
            {{- end }}
            {{- if .Values.secretName }}
            - {name: secret, mountPath: /var/run/sluicegate, readOnly: true}
            {{- end }}
            {{- with .Values.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: policy
          configMap: {name: {{ .Values.existingConfigMap | default (include "sluicegate.name" .) | quote }}}
        {{- if .Values.persistence.enabled }}
        - name: data
          persistentVolumeClaim: {claimName: {{ .Values.persistence.existingClaim | default (include "sluicegate.name" .) }}}
        {{- end }}
        {{- with .Values.secretName }}
        - name: secret
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- with .Values.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
