# yaml-language-server: $schema=schema.json
# One gateway for interactive traffic and for nightly batches, which take what the former leaves. See docs/reference/batches.md.
version: 1
server:
  listen: 0.0.0.0:8080
  data_dir: /var/lib/sluicegate # prompts and answers of jobs are written here
pools:
  llama:
    backends: [gpu-1:8000, gpu-2:8000]
batches: {max_size: 20GiB, retention: 7d}
tenants:
  assistant:
    api_keys: ${ASSISTANT_KEY}
    priority: interactive
  reports:
    api_keys: ${REPORTS_KEY}
    webhook: {url: https://reports.example.com/hook, secret: "${HOOK_SECRET}"}
