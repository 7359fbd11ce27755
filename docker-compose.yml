# `docker compose up` serves a model on the CPU at http://127.0.0.1:8080.
# docs/deploy.md describes the variables, the profiles and the NVIDIA override.
name: dragoman

x-service: &service
  user: "10001:10001"
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true
  restart: unless-stopped
  stop_grace_period: 40s # Open streams get 30 s to finish.

# A local process can reach a container's address, so each backend requires the gateway's key too.
x-backend-key: &backend-key ${DRAGOMAN_API_KEY:-none}

# The model cache is the user's home directory, which the engine's image creates with that owner.
x-cache: &cache ["models:/home/dragoman"]
x-hub: &hub
  HOME: /home/dragoman
  USER: dragoman
  HF_TOKEN:

x-backend-health: &backend-health
  test: [CMD, curl, --fail, --silent, --noproxy, "*", "http://127.0.0.1:8000/health"]
  interval: 10s
  timeout: 5s
  start_period: 1h

services:
  gateway:
    <<: *service
    build: { context: ., dockerfile: gateway/Dockerfile }
    # --no-auth only permits starting without a key, for a port that is published on loopback.
    command: [--config, /etc/dragoman.toml, --no-auth]
    ports: ["127.0.0.1:${DRAGOMAN_PORT:-8080}:8080"]
    environment:
      DRAGOMAN_API_KEY:
      BACKEND_KEY: *backend-key
    configs: [{ source: gateway, target: /etc/dragoman.toml }]
    depends_on:
      engine: { condition: service_healthy }

  engine:
    <<: *service
    build: { context: ., dockerfile: engine/Dockerfile }
    command: [--model, "${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}"]
    environment:
      <<: *hub
      DRAGOMAN_ENGINE_KEY: *backend-key
    volumes: *cache

  llama:
    <<: *service
    profiles: [llama]
    build:
      context: https://github.com/ggml-org/llama.cpp.git#b9222
      dockerfile: .devops/cpu.Dockerfile
      target: server
    command:
      - --hf-repo
      - ${LLAMA_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct-GGUF:Q8_0}
      - --port
      - "8000"
    environment:
      <<: *hub
      LLAMA_ARG_HOST: 0.0.0.0
      LLAMA_API_KEY: *backend-key
    volumes: *cache
    healthcheck: *backend-health
    networks: { default: { aliases: [llama.dragoman.internal] } }

  vllm:
    <<: *service
    profiles: [vllm]
    image: vllm/vllm-openai-cpu:v0.32.0
    command:
      - ${VLLM_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
      - --port
      - "8000"
      - --middleware
      - vllm_auth.ApiKeyMiddleware
    configs: [{ source: vllm_auth, target: /opt/dragoman/vllm_auth.py }]
    environment:
      <<: *hub
      PYTHONPATH: /opt/dragoman
      VLLM_API_KEY: *backend-key
      VLLM_CPU_KVCACHE_SPACE: "2" # GiB
      VLLM_CPU_OMP_THREADS_BIND: nobind # The engine uses the same cores.
      VLLM_NO_USAGE_STATS: "1"
    shm_size: 2g
    volumes: *cache
    healthcheck: *backend-health
    networks: { default: { aliases: [vllm.dragoman.internal] } }

volumes:
  models:

configs:
  vllm_auth:
    # vLLM checks its key only under /v1 and a few other prefixes, not on /invocations or /pause.
    content: |
      import os
      from hmac import compare_digest

      from starlette.responses import JSONResponse


      class ApiKeyMiddleware:
          """Requires VLLM_API_KEY on every path except /health."""

          def __init__(self, app):
              self.app = app
              self.expected = f"Bearer {os.environ['VLLM_API_KEY']}".encode()

          async def __call__(self, scope, receive, send):
              app = self.app
              if scope["type"] != "lifespan" and scope["path"] != "/health":
                  received = dict(scope["headers"]).get(b"authorization", b"")
                  if not compare_digest(received, self.expected):
                      app = JSONResponse({"error": "Unauthorized"}, 401)
              await app(scope, receive, send)

  gateway:
    # A model is listed once its backend responds. The optional backends have qualified host names
    # because, while a profile is disabled, `vllm` alone could resolve to an unrelated host.
    content: |
      # Without a key, this rejects the `Host` of a web page that uses DNS rebinding.
      allowed_hosts = ["gateway"]

      [[models."${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}".replicas]]
      name = "engine"
      url = "http://engine:8081"
      key_env = "BACKEND_KEY"

      [[models.llama.replicas]]
      name = "llama"
      url = "http://llama.dragoman.internal:8000"
      key_env = "BACKEND_KEY"

      [[models.vllm.replicas]]
      name = "vllm"
      url = "http://vllm.dragoman.internal:8000"
      key_env = "BACKEND_KEY"
