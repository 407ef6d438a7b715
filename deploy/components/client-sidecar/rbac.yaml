apiVersion: v1
kind: ServiceAccount
metadata:
  name: sluicegate-client
# The sidecar mounts a token for itself, so the application gets none.
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sluicegate-client
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sluicegate-client
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: sluicegate-client}
subjects: [{kind: ServiceAccount, name: sluicegate-client}]
