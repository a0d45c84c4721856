# serve run examples/ray-serve.yaml
http_options:
  host: 127.0.0.1  # 0.0.0.0 to answer other machines. Then set RLEXPORT_API_KEY on every node.
  port: 8000

applications:
  - name: policies
    route_prefix: /
    import_path: rlexport:ray_serve_app
    args:
      path: /models  # An artifact or a folder of models that every node can read, or a URL.
    deployments:
      - name: rlexport
        num_replicas: 2
        ray_actor_options:
          num_cpus: 1
          num_gpus: 0  # A replica uses a GPU only if it is given one, or a share such as 0.25.
