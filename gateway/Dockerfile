# The gateway, without PyTorch. Build from the repository root:
#   docker build --file gateway/Dockerfile --tag dragoman-gateway .
FROM python:3.15-slim

RUN --mount=type=bind,target=/source \
    pip install --no-cache-dir --constraint /source/constraints.txt /source

RUN useradd --uid 10001 --create-home dragoman
USER 10001

EXPOSE 8080
HEALTHCHECK --interval=10s --timeout=5s --start-period=1m CMD ["python", "-c", \
    "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8080); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["dragoman", "serve", "--host", "0.0.0.0", "--port", "8080"]
