# First: kubectl create secret generic tidemill-keys --from-file=keys=FILE
apiVersion: v1
kind: ConfigMap
metadata:
  name: tidemill
data:
  tidemill.toml: |
    [server]
    host = "0.0.0.0"
    log_format = "json"
    open_metrics = true

    [[backends]]
    kind = "cpu"
    model = "HuggingFaceTB/SmolLM2-360M-Instruct"
    served_model_name = "smol"
    max_model_len = 4096
    kv_cache_memory = "1GiB"
    max_num_seqs = 32
    max_waiting = 128
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tidemill
spec:
  # `replicas` is left to autoscaling.yaml, or to kubectl scale.
  selector:
    matchLabels: {app.kubernetes.io/name: tidemill}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tidemill}
    spec:
      # A Service named tidemill would set TIDEMILL_PORT and others.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The preStop pause, then 25 s of draining, then some to spare.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: tidemill}
      containers:
        - name: tidemill
          # Build deploy/docker/cpu.Dockerfile, push it, and name it here.
          image: registry.example.com/tidemill:cpu
          args: [--config, /etc/tidemill/tidemill.toml, --api-key-file, /etc/tidemill-keys/keys]
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 4Gi}
            limits: {cpu: "4", memory: 4Gi}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # /health, so that a step that hangs ends in a restart. With upstream backends use
          # /health/live: a restart does not cure another server.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # A Service does not retry, so the pod must leave it before it starts to answer 503.
            preStop:
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/tidemill, readOnly: true}
            - {name: keys, mountPath: /etc/tidemill-keys, readOnly: true}
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: tidemill}}
        - {name: keys, secret: {secretName: tidemill-keys}}
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: tidemill
  labels: {app.kubernetes.io/name: tidemill}
spec:
  selector: {app.kubernetes.io/name: tidemill}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tidemill
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: tidemill}
