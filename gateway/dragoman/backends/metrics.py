"""Prometheus metrics of backends. Labels are backend names and error codes, so they are bounded."""

from prometheus_client import Counter, Gauge

RETRIES = Counter(
    "dragoman_retries",
    "Retried upstream requests, by the backend that failed and its error code",
    ["backend", "cause"],
)
VERIFICATION_FAILURES = Counter(
    "dragoman_verification_failures",
    "Finished choices that violated their constraint",
    ["backend"],
)
BACKEND_UP = Gauge(
    "dragoman_backend_up",
    "1 while a backend is in rotation",
    ["backend"],
    multiprocess_mode="livemin",
)
ENGINE_RESTARTS = Counter(
    "dragoman_engine_restarts", "Restarts of supervised engine processes", ["backend"]
)
