"""Runs a real engine on a loopback socket in the test process, and provides its client."""

import asyncio
import json
import socket
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, fields

import httpx
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from dragoman.contract.events import EVENT_ADAPTER, Delta, ErrorEvent, FinishEvent, StartEvent
from dragoman.contract.generation import GENERATION_ADAPTER, Generation
from dragoman.contract.prompt import TextPrompt
from dragoman.contract.sampling import SamplingParams
from dragoman.grammar.compiler import Constraint, compile_constraint
from dragoman_engine.config import EngineConfig
from dragoman_engine.frontend.app import EngineApp
from dragoman_engine.frontend.async_engine import AsyncEngine

SAMPLER_ORDER = ("penalties", "temperature", "top_k", "top_p", "min_p", "typical_p")
EOS_TOKEN_ID = 2
DEFAULT_CONFIG = {"dtype": "float32", "kv_cache_tokens": 8192, "step_overhead_tokens": 64}


def make_generation(prompt="Once upon a time", **settings):
    """Build a Generation from its own and SamplingParams' fields. Greedy unless `seed` is set."""
    sampling_fields = {field.name for field in fields(SamplingParams)}
    sampling = {name: settings.pop(name) for name in sampling_fields & set(settings)}
    sampling = {"temperature": float("seed" in sampling), "order": SAMPLER_ORDER} | sampling
    if isinstance(prompt, str | list):
        prompt = TextPrompt(tuple(prompt) if isinstance(prompt, list) else (prompt,))
    settings = {"max_tokens": 12, "report_tokens": True} | settings
    return Generation(prompt=prompt, sampling=SamplingParams(**sampling), **settings)


def compile_regex(pattern):
    return compile_constraint(Constraint("regex", pattern))


def compile_schema(document):
    return compile_constraint(Constraint("json", json.dumps(document)))


def encode_single_token(engine, text):
    [token_id] = engine.tokenizer.encode(text)
    return token_id


@dataclass
class ChoiceOutput:
    """The events of one choice."""

    start_event: StartEvent
    deltas: list[Delta]
    finish_event: FinishEvent

    @property
    def finish_reason(self):
        return self.finish_event.finish_reason

    @property
    def usage(self):
        return self.finish_event.usage

    @property
    def text(self):
        return "".join(delta.text for delta in self.deltas)

    @property
    def reasoning(self):
        return "".join(delta.reasoning for delta in self.deltas)

    @property
    def tokens(self):
        return [token for delta in self.deltas for token in delta.tokens]

    @property
    def token_ids(self):
        return [token.id for token in self.tokens]


class EngineClient:
    """A synchronous client. Its `prompt` and `settings` arguments go to `make_generation`."""

    def __init__(self, url):
        self.http = httpx.Client(base_url=url, timeout=60, trust_env=False)

    @contextmanager
    def stream_events(self, *prompt, **settings):
        body = GENERATION_ADAPTER.dump_json(make_generation(*prompt, **settings))
        with self.http.stream("POST", "/generate", content=body) as response:
            yield map(_parse_event, response.iter_lines())

    def generate_choices(self, *prompt, **settings):
        with self.stream_events(*prompt, **settings) as events:
            start_event, *choice_events = events
        assert isinstance(start_event, StartEvent)
        events_by_choice = [
            [event for event in choice_events if event.choice_index == index]
            for index in range(settings.get("choices", 1))
        ]
        return [ChoiceOutput(start_event, events[:-1], events[-1]) for events in events_by_choice]

    def generate(self, *prompt, **settings):
        [output] = self.generate_choices(*prompt, **settings)
        return output

    def generate_concurrently(self, requests):
        """Send all `requests` in parallel, and return one completed future per request."""
        with ThreadPoolExecutor(len(requests)) as executor:
            return [executor.submit(self.generate, **settings) for settings in requests]

    def get_metrics(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return {
            family.name.removeprefix("dragoman_engine_"): family.samples[0].value
            for family in families
        }

    @contextmanager
    def track_metrics(self, wait_for_idle=True):
        """Yield a dict that is filled with each metric's increase when the context exits."""
        read_metrics = self.wait_until_idle if wait_for_idle else self.get_metrics
        initial, increase = read_metrics(), {}
        yield increase
        increase.update({name: value - initial[name] for name, value in read_metrics().items()})

    def wait_until(self, predicate):
        deadline = time.monotonic() + 30
        while not predicate(metrics := self.get_metrics()):
            assert time.monotonic() < deadline, metrics
            time.sleep(0.005)
        return metrics

    def wait_until_idle(self):
        return self.wait_until(
            lambda metrics: not (metrics["running"] or metrics["waiting"] or metrics["held_pages"])
        )


def _parse_event(line):
    event = EVENT_ADAPTER.validate_json(line)
    if isinstance(event, ErrorEvent):
        raise event.to_error()
    return event


@contextmanager
def start_engine(model_directory, **overrides):
    """Yield a client of a new engine. `overrides` are fields of EngineConfig."""
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    startup = Future()

    async def serve_engine():
        config = EngineConfig(**DEFAULT_CONFIG | overrides)
        try:
            async with AsyncEngine.open("tiny", model_directory, config) as engine:
                server_config = uvicorn.Config(
                    EngineApp(engine, None), lifespan="off", log_config=None
                )
                startup.set_result((server := uvicorn.Server(server_config), engine))
                await server.serve([listener])
        except Exception as error:
            listener.close()
            startup.set_exception(error)

    thread = threading.Thread(target=asyncio.run, args=[serve_engine()])
    thread.start()
    server, engine = startup.result()
    client = EngineClient(f"http://127.0.0.1:{listener.getsockname()[1]}")
    client.tokenizer = engine.tokenizer
    try:
        yield client
        client.wait_until_idle()  # Fails if a test leaked a page.
    finally:
        client.http.close()
        server.should_exit = True
        thread.join()
