# The engine. Build from the repository root:
#   docker build --file engine/Dockerfile --tag dragoman-engine .
# For NVIDIA GPUs, add --build-arg TORCH_BACKEND=cu132. PyTorch's wheels include the CUDA libraries.
FROM python:3.15-slim

ARG TORCH_BACKEND=cpu

# Triton compiles its launcher with a C compiler when the engine starts.
RUN if [ "$TORCH_BACKEND" != cpu ]; then \
        apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev \
        && rm -rf /var/lib/apt/lists; \
    fi

# uv selects the package index for each PyTorch build. Source changes do not invalidate this layer.
RUN --mount=type=bind,source=constraints.txt,target=/constraints.txt \
    pip install --no-cache-dir uv \
    && uv pip install --system --no-cache --compile-bytecode --constraints /constraints.txt \
        --torch-backend "$TORCH_BACKEND" torch \
    && pip uninstall --yes uv

RUN --mount=type=bind,target=/source \
    pip install --no-cache-dir --constraint /source/constraints.txt '/source[engine]'

# Models and compiled kernels are cached in this user's home directory.
RUN useradd --uid 10001 --create-home dragoman
USER 10001

EXPOSE 8081
# The start period is long because the first start downloads the model.
HEALTHCHECK --interval=10s --timeout=5s --start-period=1h CMD ["python", "-c", \
    "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8081); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["dragoman", "engine", "--host", "0.0.0.0", "--port", "8081"]
