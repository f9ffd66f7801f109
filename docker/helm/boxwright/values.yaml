# Required: an image built from docker/gpu.Dockerfile or docker/cpu.Dockerfile, in your registry.
image: ""
imagePullSecrets: []

models:
  # Required: a PersistentVolumeClaim that holds the model repository. It is mounted read-only.
  claim: ""
  subPath: ""

engineCache:
  # A ReadWriteMany claim lets one pod build each engine for all. Without one, every new pod builds its own.
  claim: ""

replicas: 1 # unless autoscaling is enabled
gpus: 1 # for each pod; 0 for the CPU image
# An upgrade stops each pod before it starts the next, which needs its GPUs. With GPUs to spare, it starts the new one first.
spareGpu: false
resources:
  requests:
    cpu: "4"
    memory: 8Gi
sharedMemory: 20Gi # the limit of /dev/shm; what is used counts as the pod's memory
# A first start builds the engines, however long that takes. `serve` gives up by itself on one that hangs.
startupSeconds: 86400
extraArgs: [] # for `boxwright serve`

runtimeClassName: ""
nodeSelector: {}
tolerations:
  - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }

autoscaling:
  # Needs Prometheus, and its adapter with the rule in docker/helm/prometheus-adapter.yaml.
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  queueMilliseconds: 20 # the mean wait of a request that the autoscaler aims for

# A Service balances connections, and a gRPC client keeps one. This proxy balances each request.
balancer:
  enabled: true
  image: nginxinc/nginx-unprivileged:1.28-alpine # 1.27.3 or later, which re-resolves upstream names
  replicas: 2
  resolver: kube-dns.kube-system.svc.cluster.local
  clusterDomain: cluster.local
  resources:
    requests:
      cpu: "1"
      memory: 256Mi

# `boxwright watch`, as a client of this release's servers.
watch:
  enabled: false
  # Required: an image built from docker/watch.Dockerfile, in your registry.
  image: ""
  # Required: a Secret that holds BOXWRIGHT_API_KEY, and any ${VARIABLE} that the file of cameras uses.
  secret: ""
  # Required: a PersistentVolumeClaim for the history. Use a disk, because SQLite is not safe on NFS.
  claim: ""
  # A ConfigMap that holds cameras.yaml, which the page then cannot edit. Without one, the file is kept on the claim.
  configMap: ""
  hosts: [] # the names, beside the Service's own, by which the page is reached, such as an Ingress's
  timeZone: UTC # where hours and days begin for `boxwright counts`
  extraArgs: []
  nodeSelector: {}
  resources:
    requests:
      cpu: "1"
      memory: 1Gi
