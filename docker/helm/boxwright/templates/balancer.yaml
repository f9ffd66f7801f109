{{- if .Values.balancer.enabled }}
{{- $labels := include "boxwright.labels" (list . "balancer") }}
{{- $config := include "boxwright.nginx" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-balancer
  labels: {{- $labels | nindent 4 }}
data:
  nginx.conf: |
    {{- $config | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-balancer
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ .Values.balancer.replicas }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        # Replaces the pods when the configuration changes.
        checksum/config: {{ sha256sum $config | quote }}
    spec:
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      containers:
        - name: nginx
          image: {{ quote .Values.balancer.image }}
          command: [nginx, -c, /config/nginx.conf, -g, "daemon off;"]
          ports:
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 8001 }
          resources: {{ toJson .Values.balancer.resources }}
          readinessProbe:
            tcpSocket: { port: grpc }
          lifecycle:
            preStop:
              sleep: { seconds: 15 }
          securityContext: {{- include "boxwright.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - { name: config, mountPath: /config, readOnly: true }
            - { name: scratch, mountPath: /tmp }
      volumes:
        - name: config
          configMap:
            name: {{ .Release.Name }}-balancer
        - name: scratch
          emptyDir: {}
{{- end }}
