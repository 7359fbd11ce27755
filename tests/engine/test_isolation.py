"""No constraint crashes the engine or blocks its other sequences."""

import gc
import json
import random
import subprocess
import sys
import threading
import time
import weakref
from contextlib import ExitStack

import jsonschema
import psutil
import pytest

from dragoman.contract.errors import InvalidConstraint, ResourceLimitExceeded
from dragoman.contract.generation import Tool
from dragoman.contract.grammar_spec import (
    Chars,
    GrammarSpec,
    JsonSchemaNode,
    Literal,
    Opaque,
    Ref,
    Repeat,
)
from dragoman.contract.sampling import LogitBias
from dragoman.grammar.compiler import Constraint, compile_constraint
from dragoman.grammar.ir.supervisor import OffloadRequired, run_in_worker
from dragoman.grammar.runtime import guards
from dragoman.grammar.runtime.matcher import Matcher
from dragoman.sandbox.pool import WORKER_COUNT
from dragoman_engine.core import offload
from tests.engine.harness import compile_regex, compile_schema, encode_single_token, start_engine
from tests.engine.test_constraints import CHAT, DOCUMENT_SCHEMA

UNIQUE_ITEMS = {
    "type": "array",
    "items": {"enum": [1, 2, 3, 4]},
    "uniqueItems": True,
    "minItems": 4,
}
REQUESTS = [
    {"grammar": compile_schema(DOCUMENT_SCHEMA), "on_length": "close", "seed": 1},
    {"grammar": compile_schema(DOCUMENT_SCHEMA), "on_length": "close", "logprobs": 0, "seed": 2},
    {"grammar": compile_schema(UNIQUE_ITEMS), "bias": (LogitBias("1", 50),), "seed": 3},
    {"grammar": compile_regex("one two three [a-z]{9}!"), "prompt_logprobs": 0, "seed": 4},
    {"grammar": compile_regex("[a-z ]+"), "bad_words": ("a",), "max_tokens": 9},
    {"grammar": compile_regex("a+"), "max_tokens": 0},
]


def make_backtracking_schema(character_count):
    """The guard on the only possible string backtracks in exponential time."""
    patterns = [f"^a{{{character_count}}}$", r"^(?!(a|aa|a*)*\1b$)"]
    return {"type": "string", "allOf": [{"pattern": pattern} for pattern in patterns]}


def check_offloading_keeps_outputs(engine, monkeypatch, interrupt_probability):
    def generate_outputs():
        outputs = [engine.generate(**{"max_tokens": 26} | settings) for settings in REQUESTS]
        return [
            (output.token_ids, output.finish_reason, len(output.start_event.tokens))
            for output in outputs
        ]

    def interrupt_randomly(_):
        if generator.random() < interrupt_probability:
            raise OffloadRequired

    generator, expected = random.Random(0), generate_outputs()
    monkeypatch.setattr(offload.InlineSupervisor, "check_limits", interrupt_randomly)
    with engine.track_metrics() as increase:
        assert generate_outputs() == expected
    assert increase["offloaded_sequences"] >= 2


@pytest.mark.parametrize("interrupt_probability", [1, 0.05, 0.01])
def test_offloading_does_not_change_outputs(tiny_engine, monkeypatch, interrupt_probability):
    check_offloading_keeps_outputs(tiny_engine, monkeypatch, interrupt_probability)


@pytest.mark.usefixtures("force_overlap")
def test_offloading_does_not_change_outputs_under_overlap(engine_model_directory, monkeypatch):
    with start_engine(engine_model_directory) as engine:
        check_offloading_keeps_outputs(engine, monkeypatch, 0.02)


def test_slow_guard_blocks_no_other_request_and_ends_with_its_client(tiny_engine):
    def find_busy_workers():
        processes = psutil.Process().children(recursive=True)
        return [process for process in processes if process.status() == psutil.STATUS_RUNNING]

    grammar = GrammarSpec(JsonSchemaNode(make_backtracking_schema(60)))
    initial_count = tiny_engine.get_metrics()["offloaded_sequences"]
    with tiny_engine.stream_events(grammar=grammar, max_tokens=99) as events:
        next(events)
        tiny_engine.wait_until(lambda metrics: metrics["offloaded_sequences"] > initial_count)
        assert tiny_engine.generate(grammar=compile_regex("yes")).text == "yes"
        tiny_engine.wait_until(lambda _: find_busy_workers())
    tiny_engine.wait_until_idle()
    tiny_engine.wait_until(lambda _: not find_busy_workers())


def test_guard_in_a_worker_accepts_a_valid_value(tiny_engine):
    output = tiny_engine.generate(grammar=compile_schema(make_backtracking_schema(4)))
    assert (output.text, output.finish_reason) == ('"aaaa"', "eos")


def test_validator_stack_overflow_fails_only_its_request(tiny_engine):
    definitions = {
        f"d{index}": {"$ref": f"#/$defs/d{index + 1}", "maxItems": 5} for index in range(1990)
    }
    definitions["d1990"] = {"type": "array", "items": {"$ref": "#/$defs/d0"}}
    schema = {"$defs": definitions, "$ref": "#/$defs/d0", "enum": [json.loads("[" * 95 + "]" * 95)]}
    with pytest.raises(ResourceLimitExceeded, match="`grammar` exceeds the stack limit"):
        tiny_engine.generate(grammar=GrammarSpec(JsonSchemaNode(schema)))
    assert tiny_engine.generate(grammar=compile_regex("yes")).text == "yes"


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (Ref("missing"), "`missing`, which is not defined"),
        (Repeat(Literal("a"), 3, 2), "needs 0 <= min <= max"),
        (Chars(((9, 1),)), "needs sorted ranges"),
        (Opaque("start: x"), "must be `%regex`"),
        (Repeat(Repeat(Literal("a"), 99_999), 99_999), "shortest match"),
        (JsonSchemaNode({"type": 1}), "#/type"),
    ],
)
def test_malformed_spec_is_rejected(tiny_engine, node, message):
    with pytest.raises(InvalidConstraint, match=message):
        tiny_engine.generate(grammar=GrammarSpec(node))
    with pytest.raises(InvalidConstraint, match=message):
        tiny_engine.generate(CHAT, tools=(Tool("tool", "", True, GrammarSpec(node)),))


def test_slow_completion_search_still_closes_the_document(tiny_engine):
    schema = {"type": "array", "uniqueItems": True, "minItems": 8, "items": {"type": "string"}}
    output = tiny_engine.generate(grammar=compile_schema(schema), on_length="close", max_tokens=32)
    jsonschema.validate(json.loads(output.text), schema)


def test_job_over_the_time_limit_fails_its_request(tiny_engine, monkeypatch):
    monkeypatch.setattr(offload, "MAX_SECONDS_PER_TOKEN", 0.001)
    schema = {"type": "array", "uniqueItems": True, "minItems": 200, "items": {"type": "string"}}
    with pytest.raises(ResourceLimitExceeded, match=r"time limit of 0\.001 s for one token"):
        tiny_engine.generate(grammar=compile_schema(schema), on_length="close")


def test_mask_over_the_inline_limits_is_computed_outside_the_step(tiny_engine):
    rules = 'root ::= root root | [a-z ] | "(" root ")"'
    grammar = compile_constraint(Constraint("grammar", rules))
    token_id = encode_single_token(tiny_engine, " information")
    with tiny_engine.track_metrics() as increase:
        output = tiny_engine.generate(grammar=grammar, allowed_token_ids=(token_id,), max_tokens=8)
    assert (output.text, increase["offloaded_sequences"]) == (" information" * 8, 1)


def test_ambiguous_forced_text_fails_only_its_request(tiny_engine):
    rules = 'root ::= [0-9] x{3000} "b"\nx ::= x x | "a"'
    with pytest.raises(ResourceLimitExceeded, match="exceeds a limit of llguidance"):
        tiny_engine.generate(grammar=compile_constraint(Constraint("grammar", rules)))


def test_long_forced_text_is_complete(tiny_engine):
    output = tiny_engine.generate(grammar=compile_regex("(ab ){400}"), max_tokens=500)
    assert (output.text, output.finish_reason) == ("ab " * 400, "eos")


def test_schema_that_forces_megabytes_is_generated_incrementally(tiny_engine):
    text_schema = {"type": "string", "pattern": "^(ab ){9000}$"}
    items = {"prefixItems": [{"type": "boolean"}], "items": text_schema, "minItems": 2000}
    output = tiny_engine.generate(grammar=compile_schema({"type": "array", **items}), max_tokens=24)
    assert ', "ab ab ab' in output.text
    assert output.finish_reason == "length"


def test_large_body_is_parsed_in_a_worker(tiny_engine):
    grammar = compile_schema({"const": 7, "examples": [0] * 30_000})
    assert tiny_engine.generate(grammar=grammar).text == "7"


def test_worker_tasks_do_not_import_pytorch():
    code = "import sys, dragoman_engine.frontend.worker_tasks; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("outcome", ["finished", "aborted", "failed"])
def test_offloaded_request_releases_its_thread_and_matchers(tiny_engine, monkeypatch, outcome):
    """An idle engine runs no garbage collection, so a reference cycle would retain them."""

    def record_matcher(matcher, token_ids):
        matchers.add(matcher)
        threads.add(threading.current_thread())
        replay_tokens(matcher, token_ids)

    matchers, threads, replay_tokens = weakref.WeakSet(), set(), Matcher.replay_tokens
    monkeypatch.setattr(Matcher, "replay_tokens", record_matcher)
    grammar = GrammarSpec(JsonSchemaNode(make_backtracking_schema(60)))
    gc.disable()
    try:
        if outcome == "finished":
            tiny_engine.generate_choices(grammar=grammar, max_tokens=2, choices=2)
        elif outcome == "aborted":
            with tiny_engine.stream_events(grammar=grammar, max_tokens=99, choices=2) as events:
                next(events)
                tiny_engine.wait_until(lambda _: threads)
        else:
            monkeypatch.setattr(offload, "MAX_SECONDS_PER_TOKEN", 0)
            with pytest.raises(ResourceLimitExceeded, match="time limit"):
                tiny_engine.generate(grammar=grammar, max_tokens=99)
        [thread] = threads
        tiny_engine.wait_until(lambda _: not (thread.is_alive() or matchers))
    finally:
        gc.enable()


def test_slow_guards_of_one_api_key_leave_a_worker_for_other_keys(tiny_engine, monkeypatch):
    def run_slow_guard(*_):
        started_guards.append(None)
        return run_in_worker(time.sleep, 100)

    started_guards = []
    monkeypatch.setattr(guards, "run_in_worker", run_slow_guard)
    grammar = compile_regex(r"(?=(a|b)\1)aa")
    with ExitStack() as stack:
        for index in range(WORKER_COUNT):
            settings = {"grammar": grammar, "cache_salt": f"first:{index}"}
            stack.enter_context(tiny_engine.stream_events(**settings))
        tiny_engine.wait_until(lambda _: len(started_guards) == WORKER_COUNT)
        output = tiny_engine.generate(grammar=compile_regex("other key"), cache_salt="second:")
        assert output.text == "other key"


def test_exhausted_shared_lexer_does_not_change_outputs(tiny_engine, monkeypatch):
    """The choices share a lexer, and together exceed its inline limit on states."""
    monkeypatch.setattr(offload, "INLINE_SECONDS", 60)
    settings = {"grammar": compile_regex("(?s).*a.{200}z"), "max_tokens": 10}
    with tiny_engine.track_metrics() as increase:
        outputs = tiny_engine.generate_choices(**settings, seed=1, choices=16)
    assert increase["offloaded_sequences"] == 16
    assert [len(output.tokens) for output in outputs] == [10] * 16
    assert outputs[0].text == tiny_engine.generate(**settings, seed=1).text
