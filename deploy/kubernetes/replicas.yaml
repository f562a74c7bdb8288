# A StatefulSet, so that each replica keeps its downloaded model.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: gesso
spec:
  serviceName: gesso-replicas
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: gesso}
  template:
    metadata:
      labels: {app: gesso}
      annotations:
        # The scraper needs the key too.
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
        prometheus.io/path: /metrics
    spec:
      # Longer than --drain-timeout.
      terminationGracePeriodSeconds: 130
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: gesso
          image: gesso
          args: [serve, HuggingFaceTB/SmolLM2-135M-Instruct, --host=0.0.0.0, --drain-timeout=120]
          envFrom:
            - secretRef: {name: gesso}
          ports:
            - {name: http, containerPort: 8080}
          resources:
            # For a GPU, add nvidia.com/gpu: 1.
            limits: {cpu: "4", memory: 8Gi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true}
          # The port opens once the model is on disk, so this allows an hour for the download.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 720
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 60Gi}
---
# Its name resolves to every replica that is ready.
apiVersion: v1
kind: Service
metadata:
  name: gesso-replicas
spec:
  clusterIP: None
  selector: {app: gesso}
  ports:
    - {name: http, port: 8080}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gesso
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: gesso}
