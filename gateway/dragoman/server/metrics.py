"""The gateway's metrics. Labels are routes, statuses and configured names, so they are bounded."""

import os
from collections.abc import Iterable, Mapping

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.parser import text_string_to_metric_families

MULTIPROCESS_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"

_LATENCY_BUCKETS_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)

REQUESTS = Histogram(
    "dragoman_request_seconds",
    "Request duration; status 499 means that the client disconnected",
    ["route", "status"],
    buckets=_LATENCY_BUCKETS_SECONDS,
)
FIRST_TOKEN = Histogram(
    "dragoman_first_token_seconds",
    "Time to the first token of a stream",
    ["model"],
    buckets=_LATENCY_BUCKETS_SECONDS,
)
TOKENS = Counter("dragoman_tokens", "Tokens of finished responses", ["model", "kind"])
NOTES = Counter("dragoman_notes", "Fields that were not applied as requested", ["route"])


class _EngineCollector:
    """Re-exports the engines' metrics, with a `backend` label."""

    def __init__(self, expositions: Mapping[str, str]) -> None:
        self._expositions = expositions

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for backend, exposition in self._expositions.items():
            for family in text_string_to_metric_families(exposition):
                if family.name.startswith("dragoman_engine_"):
                    samples, family.samples = family.samples, []
                    families.setdefault(family.name, family).samples += [
                        sample._replace(labels=sample.labels | {"backend": backend})
                        for sample in samples
                    ]
        return families.values()


def render_exposition(engine_expositions: Mapping[str, str]) -> bytes:
    """Return the exposition text: the sum over all workers, then each engine's metrics."""
    is_multiprocess = MULTIPROCESS_DIRECTORY_VARIABLE in os.environ
    registry = MultiProcessCollector(CollectorRegistry()) if is_multiprocess else REGISTRY  # type: ignore[no-untyped-call]
    return generate_latest(registry) + generate_latest(_EngineCollector(engine_expositions))
