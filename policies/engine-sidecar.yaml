# yaml-language-server: $schema=schema.json
# In the model server's Pod, in front of one engine on loopback.
version: 1
server:
  listen: 0.0.0.0:8080
  admin: 0.0.0.0:8081
  ready: backend # the Pod is ready only while its engine is
pools:
  engine:
    backends: 127.0.0.1:8000
