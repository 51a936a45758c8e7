# What the `kubernetes` sandbox needs. It is applied by itself: see docs/how-to/kubernetes.md.
# Keep nothing else in this namespace. Whoever may make Jobs in it can read its secrets.
apiVersion: v1
kind: Namespace
metadata:
  name: evalplane-boxes
  labels:
    # Agent boxes that are root under gVisor need this level. Every other pod meets `restricted`.
    pod-security.kubernetes.io/enforce: baseline
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: closed
  namespace: evalplane-boxes
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
---
# At its start the sandbox tries to reach a listener of its own from a box. Only the box's own policy may stop that.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: listener
  namespace: evalplane-boxes
spec:
  podSelector:
    matchLabels: {evalplane/role: listener}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: run-boxes
  namespace: evalplane-boxes
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, list, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: run-boxes
  namespace: evalplane-boxes
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: run-boxes}
subjects:  # Add the users and groups who run evalplane from outside the cluster.
  - {kind: ServiceAccount, name: evalplane, namespace: evalplane}
