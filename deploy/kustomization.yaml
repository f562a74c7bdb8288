# kubectl create secret generic gesso --from-literal=GESSO_API_KEY=...
# kubectl apply -k deploy
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - kubernetes/replicas.yaml
  - kubernetes/proxy.yaml
configMapGenerator:
  - name: gesso-proxy
    files: [haproxy.cfg]
images:
  # Name the image that you built from Containerfile.
  - name: gesso
    newName: gesso
    newTag: latest
