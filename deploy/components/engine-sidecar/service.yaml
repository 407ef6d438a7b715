# Client sidecars and gateways discover the engine sidecars through this.
apiVersion: v1
kind: Service
metadata:
  name: engines
spec:
  clusterIP: None
  selector: {sluicegate/fleet: engines}
  ports: [{name: http, port: 8080}]
