"""Metric names, types and label names are public: dashboards and alerts depend on them."""

import asyncio
import json
import os
import signal
import time

from prometheus_client.parser import text_string_to_metric_families

from tests.backends.fake_backends import Vllm
from tests.engine.harness import start_engine
from tests.harness import find_engine_pid, start_gateway

# Each entry maps an exposed name to its type and its label names.
GATEWAY_METRICS = {
    "dragoman_backend_up": ("gauge", {"backend"}),
    "dragoman_engine_restarts_total": ("counter", {"backend"}),
    "dragoman_first_token_seconds": ("histogram", {"model"}),
    "dragoman_notes_total": ("counter", {"route"}),
    "dragoman_request_seconds": ("histogram", {"route", "status"}),
    "dragoman_retries_total": ("counter", {"backend", "cause"}),
    "dragoman_tokens_total": ("counter", {"model", "kind"}),
    "dragoman_verification_failures_total": ("counter", {"backend"}),
}
# The engine's metrics have no labels. The gateway re-exports them with a `backend` label.
ENGINE_METRIC_TYPES = {
    "dragoman_engine_running": "gauge",
    "dragoman_engine_waiting": "gauge",
    "dragoman_engine_pages": "gauge",
    "dragoman_engine_held_pages": "gauge",
    "dragoman_engine_steps_total": "counter",
    "dragoman_engine_step_tokens_total": "counter",
    "dragoman_engine_step_seconds_total": "counter",
    "dragoman_engine_prompt_tokens_total": "counter",
    "dragoman_engine_cached_tokens_total": "counter",
    "dragoman_engine_written_tokens_total": "counter",
    "dragoman_engine_forced_tokens_total": "counter",
    "dragoman_engine_drafted_tokens_total": "counter",
    "dragoman_engine_accepted_tokens_total": "counter",
    "dragoman_engine_presumed_tokens_total": "counter",
    "dragoman_engine_preemptions_total": "counter",
    "dragoman_engine_overloads_total": "counter",
    "dragoman_engine_offloaded_sequences_total": "counter",
}


def parse_metrics(exposition_text):
    """Map each metric that has samples to its type and label names.

    Skips what prometheus_client adds by itself: process metrics, `_created` and the `le` label.
    """
    return {
        family.name + ("_total" if family.type == "counter" else ""): (
            family.type,
            {label for sample in family.samples for label in sample.labels} - {"le"},
        )
        for family in text_string_to_metric_families(exposition_text)
        if family.samples
        and not family.name.startswith(("python_", "process_"))
        and not family.name.endswith("_created")
    }


def build_engine_metrics(label_names):
    return {name: (metric_type, label_names) for name, metric_type in ENGINE_METRIC_TYPES.items()}


def poll_until(predicate, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not predicate():
        assert time.monotonic() < deadline, f"condition not met within {timeout_seconds} s"
        time.sleep(0.1)


def test_engine_metric_names_are_stable(tiny_model_directory):
    with start_engine(tiny_model_directory) as engine:
        assert parse_metrics(engine.http.get("/metrics").text) == build_engine_metrics(set())


async def test_gateway_metric_names_are_stable(tiny_model_directory, tmp_path):
    backend = await Vllm("invalid output").start()
    config_path = tmp_path / "dragoman.toml"
    config_path.write_text(f"""
        drop_fields = ["user"]
        models.tiny.replicas = [{{engine = ["--model", {json.dumps(str(tiny_model_directory))}]}}]
        models.fake.replicas = [{{url = "{backend.url}"}}]
    """)

    def collect_metrics():
        """A labelled metric has no samples until its first event, so this triggers each one."""
        route, body = "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}]}
        with start_gateway("--config", config_path) as gateway:
            streamed = body | {"model": "tiny", "max_tokens": 1, "stream": True, "user": "ann"}
            # The gateway listens before its engine has loaded the model.
            poll_until(lambda: gateway.post(route, json=streamed).is_success)
            violated = body | {"model": "fake", "guided_choice": ["yes", "no"]}
            assert gateway.post(route, json=violated).status_code == 502
            metrics = parse_metrics(gateway.get("/metrics").text)

            os.kill(find_engine_pid(gateway.process.pid), signal.SIGKILL)
            poll_until(lambda: "dragoman_engine_restarts_total{" in gateway.get("/metrics").text)
            return metrics | parse_metrics(gateway.get("/metrics").text)

    try:
        # In a thread, because the fake backend needs this event loop to respond.
        metrics = await asyncio.to_thread(collect_metrics)
    finally:
        await backend.stop()
    assert metrics == GATEWAY_METRICS | build_engine_metrics({"backend"})
