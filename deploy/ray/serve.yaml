# On a Ray cluster, from the clone's root: serve run deploy/ray/serve.yaml

proxy_location: EveryNode

http_options:
  # Set API keys before you change this to 0.0.0.0.
  host: 127.0.0.1
  port: 8000

applications:
  - name: tidemill
    import_path: gateway.ray_serve:build
    args:
      config: deploy/tidemill.toml
      min_replicas: 2
      max_replicas: 8
