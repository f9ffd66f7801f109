{{- $server := include "boxwright.labels" (list . "server") }}
{{- $front := include "boxwright.labels" (list . (ternary "balancer" "server" .Values.balancer.enabled)) }}
# What clients call.
apiVersion: v1
kind: Service
metadata:
  name: {{ quote .Release.Name }}
  labels: {{- $front | nindent 4 }}
spec:
  selector: {{- $front | nindent 4 }}
  ports:
    - { name: http, port: 8000, targetPort: http, appProtocol: http }
    - { name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c }
---
# Resolves to the address of every ready server.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-servers
  labels: {{- $server | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- $server | nindent 4 }}
  ports:
    - { name: http, port: 8000, targetPort: http }
    - { name: grpc, port: 8001, targetPort: grpc }
    - { name: metrics, port: 8002, targetPort: metrics }
