# Change the image and STORAGE_URI, then: kubectl apply -f docker/kserve.yaml
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: boxwright
  annotations:
    # Without Knative, which restricts probes and volumes. KServe before 0.16 calls this mode RawDeployment.
    serving.kserve.io/deploymentMode: Standard
    prometheus.kserve.io/port: "8002"
spec:
  predictor:
    minReplicas: 1
    # The new pod needs the old one's GPU. With one to spare, swap the numbers.
    deploymentStrategy:
      type: RollingUpdate
      rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
    # The pause before SIGTERM, then the server's drain.
    terminationGracePeriodSeconds: 60
    containers:
      - name: kserve-container
        image: registry.example.com/boxwright:gpu
        # KServe mounts or copies STORAGE_URI to /mnt/models.
        args: [serve, --repo, /mnt/models, --host, 0.0.0.0]
        env:
          - { name: STORAGE_URI, value: "pvc://models" }
          - { name: PROTOCOL, value: v2 }
        # KServe routes to one port. For gRPC, make it { name: h2c, containerPort: 8001, protocol: TCP }.
        ports:
          - { containerPort: 8000, protocol: TCP }
        # Left out, the limits would be KServe's defaults of one core and 2 GiB.
        resources:
          requests: { cpu: "4", memory: 8Gi }
          limits: { cpu: "16", memory: 24Gi, nvidia.com/gpu: "1" }
        # A day, since a first start builds the engines. `serve` gives up by itself on one that hangs.
        startupProbe:
          exec: { command: [boxwright, probe] }
          timeoutSeconds: 20
          periodSeconds: 5
          failureThreshold: 17280
        readinessProbe:
          exec: { command: [boxwright, probe] }
          timeoutSeconds: 20
          periodSeconds: 10
        livenessProbe:
          exec: { command: [boxwright, probe] }
          timeoutSeconds: 20
          periodSeconds: 30
          failureThreshold: 10
        lifecycle:
          preStop:
            exec: { command: [sleep, "15"] }
        volumeMounts:
          - { name: engines, mountPath: /cache }
          - { name: shared-memory, mountPath: /dev/shm }
    volumes:
      - name: engines
        emptyDir: {}
      - name: shared-memory
        emptyDir: { medium: Memory, sizeLimit: 20Gi }
