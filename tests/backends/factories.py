"""Factories for jobs, schemas and tools, and a collector of a job's events."""

import asyncio
import json
from collections import defaultdict
from dataclasses import dataclass, field

import pytest

from dragoman.contract.events import Delta, FinishEvent, StartEvent
from dragoman.contract.generation import Generation, Tool
from dragoman.contract.job import Job
from dragoman.contract.prompt import ChatPrompt, Message, TextPrompt
from dragoman.contract.sampling import SamplingParams, canonicalize_stage_order
from dragoman.grammar.compiler import Constraint, compile_constraint

CHAT = ChatPrompt((Message("user", "Hello"),))
TEXT = TextPrompt(("Hello",))
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"

each_streaming_mode = pytest.mark.parametrize(
    "is_streaming", [False, True], ids=["non-streaming", "streaming"]
)

_STAGES = ("temperature", "top_k", "top_p", "min_p", "typical_p")


def compile_spec(kind, source):
    text = source if isinstance(source, str) else json.dumps(source)
    return compile_constraint(Constraint(kind, text))


def make_object_schema(**properties):
    """Return the schema of an object that has exactly `properties`."""
    keywords = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **keywords}


def make_tool(name, **properties):
    schema = make_object_schema(**properties)
    return Tool(name, "", schema, compile_spec("json", schema))


def make_job(prompt=CHAT, defaults=(), **values):
    """Build a Job from any fields of Job, Generation and SamplingParams.

    The fields named in `defaults` count as dialect defaults, and the others as set by the client.
    """
    job_values, generation_values, sampling_values = groups = [
        {name: value for name, value in values.items() if name in target.__dataclass_fields__}
        for target in (Job, Generation, SamplingParams)
    ]
    assert not set(values).difference(*groups), "unknown field"
    has_penalty = any(name.endswith("_penalty") for name in values)
    stages = ["penalties"] * has_penalty + [name for name in _STAGES if values.get(name)]
    sampling_values.setdefault("order", canonicalize_stage_order(stages))
    sampling = SamplingParams(**sampling_values)
    generation = Generation(prompt=prompt, sampling=sampling, **generation_values)
    wire_names = {name: name for name in values if name not in defaults}
    return Job(generation=generation, wire_names=wire_names, **job_values)


@dataclass
class CollectedOutput:
    """Accumulates the events of one job, and asserts that their order is valid."""

    start_event: StartEvent | None = None
    texts: dict = field(default_factory=lambda: defaultdict(str))
    tool_calls: list = field(default_factory=list)
    tokens: list = field(default_factory=list)
    finish_events: dict = field(default_factory=dict)

    @property
    def text(self):
        return self.texts[0]

    @property
    def finish_reason(self):
        return self.finish_events[0].finish_reason

    @property
    def notes(self):
        return {note.field: note.message for note in self.start_event.notes}

    def add_event(self, event):
        assert (self.start_event is None) == isinstance(event, StartEvent)
        match event:
            case StartEvent():
                self.start_event = event
            case Delta(choice_index=index, tool_call=call):
                assert index not in self.finish_events
                self.texts[index] += event.text
                self.tokens += event.tokens
                if call and call.name:
                    self.tool_calls.append([call.name, ""])
                if call:
                    self.tool_calls[call.index][1] += call.arguments
            case FinishEvent(choice_index=index):
                assert self.finish_events.setdefault(index, event) is event


async def collect_output(pool, prompt=CHAT, into=None, **values):
    """Run a job on `pool`. Pass `into` to inspect the partial output after an exception."""
    output = into or CollectedOutput()
    async for event in pool.generate(make_job(prompt, **values)):
        output.add_event(event)
    assert sorted(output.finish_events) == list(range(values.get("choices", 1)))
    return output


async def wait_until(condition, timeout_seconds=30):
    async with asyncio.timeout(timeout_seconds):
        while not condition():
            await asyncio.sleep(0.01)
