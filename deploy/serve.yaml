# For `serve run` and `serve deploy`, on a Ray cluster whose nodes have Headrace installed.
# `args` are Headrace's settings. Give the nodes HEADRACE_REDIS_URL and HEADRACE_API_KEY.
http_options:
  host: 0.0.0.0
  port: 8000
applications:
  - name: headrace-default # headrace-<namespace>, by which Ray clients find it
    import_path: headrace.deploy.application:app
    route_prefix: /
    args:
      model: HuggingFaceTB/SmolLM2-360M-Instruct
