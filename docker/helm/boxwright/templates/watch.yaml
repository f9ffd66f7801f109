{{- /* The brackets allow for --reuse-values from a release that had no `watch`. */}}
{{- if (.Values.watch).enabled }}
{{- $watch := .Values.watch }}
{{- $name := printf "%s-watch" .Release.Name }}
{{- $labels := include "boxwright.labels" (list . "watch") }}
{{- $secret := required "set watch.secret to a Secret that holds BOXWRIGHT_API_KEY" $watch.secret }}
{{- $file := ternary "/cameras/cameras.yaml" "/state/cameras.yaml" (not (empty $watch.configMap)) }}
{{- $args := list "watch" $file "--state" "/state/watch" "--url" (printf "%s:8001" .Release.Name) "--host" "0.0.0.0" }}
{{- $inNamespace := printf "%s.%s" $name .Release.Namespace }}
{{- $ownNames := list $name $inNamespace (printf "%s.svc" $inNamespace) (printf "%s.svc.%s" $inNamespace .Values.balancer.clusterDomain) }}
{{- range concat $ownNames $watch.hosts }}
{{- $args = concat $args (list "--allow-host" .) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  # Two would count everything twice, and only one can hold the state folder.
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson $watch.nodeSelector }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: { fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch }
      terminationGracePeriodSeconds: 45
      containers:
        - name: watch
          image: {{ required "set watch.image to an image built from docker/watch.Dockerfile" $watch.image | quote }}
          args: {{ concat $args (toStrings $watch.extraArgs) | toJson }}
          envFrom:
            - secretRef: { name: {{ quote $secret }} }
          env:
            # Named, so that a Secret without it stops the pod. `watch` would make a key, and print it in the log.
            - name: BOXWRIGHT_API_KEY
              valueFrom:
                secretKeyRef: { name: {{ quote $secret }}, key: BOXWRIGHT_API_KEY }
            - { name: TZ, value: {{ quote $watch.timeZone }} }
          ports:
            - { name: http, containerPort: 8080 }
          resources: {{ toJson $watch.resources }}
          # Not /ready: the page and the history are wanted most while the server is down.
          readinessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 20
            periodSeconds: 30
            failureThreshold: 10
          securityContext: {{- include "boxwright.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - { name: state, mountPath: /state }
            - { name: scratch, mountPath: /tmp }
            {{- if $watch.configMap }}
            - { name: cameras, mountPath: /cameras, readOnly: true }
            {{- end }}
      volumes:
        - name: state
          persistentVolumeClaim:
            claimName: {{ required "set watch.claim to a claim for the history" $watch.claim | quote }}
        - name: scratch
          emptyDir: {}
        {{- with $watch.configMap }}
        - name: cameras
          configMap:
            name: {{ quote . }}
            items: [{ key: cameras.yaml, path: cameras.yaml }]
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector: {{- $labels | nindent 4 }}
  ports:
    - { name: http, port: 8080, targetPort: http, appProtocol: http }
{{- end }}
