# The engine on an NVIDIA GPU:
#   MODEL=Qwen/Qwen3-8B docker compose -f docker-compose.yml -f docker-compose.nvidia.yml up
services:
  engine:
    image: dragoman-engine-cuda # A distinct name, so Compose does not reuse the CPU image.
    pull_policy: build
    build:
      args: { TORCH_BACKEND: "${TORCH_BACKEND:-cu132}" }
    # Without --device, an engine without GPU access would silently fall back to the CPU.
    command: [--model, "${MODEL:?set MODEL to a Hugging Face id}", --device, cuda]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["${GPU:-0}"], capabilities: [gpu] }]
