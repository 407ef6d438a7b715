# vLLM prefill engines and decoders. The gateway in front of them is the chart:
#   kubectl apply -k deploy/examples/disaggregated
#   helm install sluicegate deploy/chart -f deploy/examples/disaggregated/values.yaml
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [prefill.yaml, decode.yaml]
