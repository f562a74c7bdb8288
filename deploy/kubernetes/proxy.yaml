# One proxy, since it alone knows which replica holds each stored response.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gesso-proxy
spec:
  replicas: 1
  selector:
    matchLabels: {app: gesso-proxy}
  template:
    metadata:
      labels: {app: gesso-proxy}
    spec:
      terminationGracePeriodSeconds: 130
      containers:
        - name: haproxy
          image: haproxy:2.8
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - {name: GESSO_LISTEN, value: ":8000"}
            - {name: GESSO_DNS, value: "gesso-replicas.$(NAMESPACE).svc.cluster.local:8080"}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          volumeMounts:
            - {name: config, mountPath: /usr/local/etc/haproxy}
      volumes:
        - name: config
          configMap: {name: gesso-proxy}
---
apiVersion: v1
kind: Service
metadata:
  name: gesso
spec:
  selector: {app: gesso-proxy}
  ports:
    - {name: http, port: 80, targetPort: http}
