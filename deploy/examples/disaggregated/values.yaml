# For the chart, in the same namespace as the engines.
policy:
  pools:
    llama:
      discover: {kubernetes: {service: decode}}
      prefill:
        discover: {kubernetes: {service: prefill}}
  slo: {ttft: 5s, itl: 50ms}
