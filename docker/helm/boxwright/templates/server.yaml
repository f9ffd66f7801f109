{{- $labels := include "boxwright.labels" (list . "server") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-server
  labels: {{- $labels | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  {{- $surge := ternary 0 1 (and (not .Values.spareGpu) (gt (int .Values.gpus) 0)) }}
  strategy:
    type: RollingUpdate
    rollingUpdate: { maxSurge: {{ $surge }}, maxUnavailable: {{ sub 1 $surge }} }
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
    spec:
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      automountServiceAccountToken: false
      # A release named boxwright would otherwise fill the environment with BOXWRIGHT_* variables.
      enableServiceLinks: false
      securityContext: { fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch }
      # The pause before SIGTERM, then the server's drain.
      terminationGracePeriodSeconds: 60
      containers:
        - name: server
          image: {{ required "set image to a Boxwright image in your registry" .Values.image | quote }}
          args: {{ concat (list "serve" "--repo" "/models" "--host" "0.0.0.0") (toStrings .Values.extraArgs) | toJson }}
          ports:
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 8001 }
            - { name: metrics, containerPort: 8002 }
          {{- $gpus := dict }}
          {{- if .Values.gpus }}
          {{- $gpus = dict "limits" (dict "nvidia.com/gpu" .Values.gpus) }}
          {{- end }}
          resources: {{ merge $gpus .Values.resources | toJson }}
          # These ask only the models that have loaded, so one that cannot keeps no other down.
          startupProbe:
            exec: { command: [boxwright, probe] }
            timeoutSeconds: 20
            periodSeconds: 5
            failureThreshold: {{ div .Values.startupSeconds 5 | max 1 }}
          readinessProbe:
            exec: { command: [boxwright, probe] }
            timeoutSeconds: 20
            periodSeconds: 10
            failureThreshold: 2
          # Patient, because the server first tries to replace a dead worker by itself.
          livenessProbe:
            exec: { command: [boxwright, probe] }
            timeoutSeconds: 20
            periodSeconds: 30
            failureThreshold: 10
          # Keeps serving until Services and the balancer have dropped this pod.
          lifecycle:
            preStop:
              sleep: { seconds: 15 }
          securityContext: {{- include "boxwright.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - { name: models, mountPath: /models, readOnly: true, subPath: {{ quote .Values.models.subPath }} }
            - { name: engines, mountPath: /cache }
            - { name: shared-memory, mountPath: /dev/shm }
            - { name: scratch, mountPath: /tmp }
      volumes:
        - name: models
          persistentVolumeClaim:
            claimName: {{ required "set models.claim to the claim that holds the model repository" .Values.models.claim | quote }}
            readOnly: true
        - name: engines
          {{- with .Values.engineCache.claim }}
          persistentVolumeClaim: { claimName: {{ quote . }} }
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: shared-memory
          emptyDir: { medium: Memory, sizeLimit: {{ quote .Values.sharedMemory }} }
        - name: scratch
          emptyDir: {}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}-server
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- $labels | nindent 6 }}
