# The service on a cluster that has the KubeRay operator. See docs/how-to/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: evalplane
resources:
  - namespace.yaml
  - network-policies.yaml
  - upkeep.yaml
  - ray-cluster.yaml
  - api.yaml
images:
  - {name: evalplane, newName: evalplane, newTag: 0.1.0}
configMapGenerator:
  - {name: evalplane-server, files: [server.toml]}
