"""The engine's Prometheus metrics.

The step loop updates plain numbers, which are converted to metric families only when scraped.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector


def _define_counter(name: str, description: str) -> Any:
    metadata = {"family": CounterMetricFamily, "name": name, "description": description}
    return field(default=0, metadata=metadata)


def _define_gauge(name: str, description: str) -> Any:
    metadata = {"family": GaugeMetricFamily, "name": name, "description": description}
    return field(default=0, metadata=metadata)


@dataclass(eq=False)
class EngineMetrics(Collector):
    """One attribute per metric. The metric names are public, and the attribute names are not."""

    running_sequences: int = _define_gauge(
        "dragoman_engine_running", "Sequences scheduled in the latest step."
    )
    waiting_sequences: int = _define_gauge(
        "dragoman_engine_waiting", "Unfinished sequences not scheduled in the latest step."
    )
    total_pages: int = _define_gauge("dragoman_engine_pages", "Pages in the KV cache.")
    used_pages: int = _define_gauge(
        "dragoman_engine_held_pages", "Pages referenced by a sequence. Others are free or cached."
    )
    steps: int = _define_counter("dragoman_engine_steps_total", "Forward passes.")
    step_tokens: int = _define_counter(
        "dragoman_engine_step_tokens_total", "Input tokens of all forward passes."
    )
    step_seconds: float = _define_counter(
        "dragoman_engine_step_seconds_total", "Time spent in steps."
    )
    prompt_tokens: int = _define_counter("dragoman_engine_prompt_tokens_total", "Prompt tokens.")
    cached_tokens: int = _define_counter(
        "dragoman_engine_cached_tokens_total", "Prompt tokens found in the prefix cache."
    )
    generated_tokens: int = _define_counter(
        "dragoman_engine_written_tokens_total", "Output tokens."
    )
    forced_tokens: int = _define_counter(
        "dragoman_engine_forced_tokens_total", "Output tokens that were forced, not sampled."
    )
    drafted_tokens: int = _define_counter(
        "dragoman_engine_drafted_tokens_total", "Draft tokens included in a forward pass."
    )
    accepted_tokens: int = _define_counter(
        "dragoman_engine_accepted_tokens_total", "Draft tokens accepted after a forward pass."
    )
    deferred_tokens: int = _define_counter(
        "dragoman_engine_presumed_tokens_total",
        "Sampled tokens whose validation overlapped the next forward pass.",
    )
    offloaded_sequences: int = _define_counter(
        "dragoman_engine_offloaded_sequences_total",
        "Sequences whose constraint work was moved out of the step.",
    )
    preemptions: int = _define_counter(
        "dragoman_engine_preemptions_total", "Times a sequence's pages were released for another."
    )
    rejected_requests: int = _define_counter(
        "dragoman_engine_overloads_total", "Requests rejected because the queue was full."
    )

    def collect(self) -> Iterator[Metric]:
        for attribute in fields(self):
            metadata, value = attribute.metadata, getattr(self, attribute.name)
            yield metadata["family"](metadata["name"], metadata["description"], value)
