"""Batching, caching, preemption and speculative decoding do not change the output."""

import json
import math
from types import SimpleNamespace

import pytest

from dragoman.contract.prompt import ChatPrompt, Message
from dragoman.contract.sampling import LogitBias
from dragoman.text.hub import resolve_model_directory
from tests.engine.harness import compile_regex, compile_schema, start_engine
from tests.tiny_models import TOKENIZER_MODEL

# Drafts are accepted only if the random model repeats itself, which needs a small vocabulary.
SMALL_VOCABULARY = tuple(range(260, 264))
PROMPT_PREFIX = "The ferry left at dawn, and the pilot read the tide tables aloud to nobody. " * 4
PEOPLE_SCHEMA = {
    "type": "array",
    "minItems": 4,
    "items": {
        "type": "object",
        "properties": {"role": {"enum": ["pilot", "purser"]}, "aboard": {"type": "boolean"}},
        "required": ["role", "aboard"],
        "additionalProperties": False,
    },
}
REQUESTS = [
    {"prompt": PROMPT_PREFIX + label, "max_tokens": 60, **settings}
    for label, settings in {
        "greedy": {},
        "few": {"allowed_token_ids": SMALL_VOCABULARY},
        "seeded": {"seed": 1, "temperature": 0.7, "top_p": 0.9, "max_tokens": 20},
        "seeded few": {
            "seed": 2,
            "allowed_token_ids": SMALL_VOCABULARY,
            "temperature": 0.6,
            "logprobs": 2,
        },
        "penalized": {
            "seed": 3,
            "allowed_token_ids": SMALL_VOCABULARY,
            "frequency_penalty": 0.3,
            "top_k": 3,
        },
        "windowed": {
            "allowed_token_ids": SMALL_VOCABULARY,
            "repetition_penalty": 3.0,
            "penalty_window": 2,
        },
        "watermarked": {
            "seed": 4,
            "allowed_token_ids": SMALL_VOCABULARY,
            "watermark": True,
            "max_tokens": 30,
        },
        "bad words": {
            "seed": 5,
            "grammar": compile_regex("[ab ]+"),
            "bad_words": ("a", "b b"),
            "eos": "ban",
        },
        "schema": {"grammar": compile_schema(PEOPLE_SCHEMA)},
        "seeded schema": {"seed": 6, "grammar": compile_schema(PEOPLE_SCHEMA), "logprobs": 0},
        "completed": {
            "seed": 7,
            "grammar": compile_schema(PEOPLE_SCHEMA | {"minItems": 2}),
            "on_length": "close",
        },
        "min tokens": {
            "seed": 8,
            "allowed_token_ids": (2, *SMALL_VOCABULARY[:2]),
            "min_tokens": 30,
        },
    }.items()
]
# Distinct salts prevent the requests from sharing cached pages.
SALTED_REQUESTS = [request | {"cache_salt": str(index)} for index, request in enumerate(REQUESTS)]


def summarize_output(output):
    logprobs = pytest.approx([token.logprob for token in output.tokens], abs=1e-4)
    return (
        output.token_ids,
        [token.forced for token in output.tokens],
        output.finish_reason,
        logprobs,
    )


@pytest.fixture(scope="module")
def baseline_outputs(engine_model_directory):
    """Each request's output without batching, prefix caching or speculative decoding."""
    with start_engine(engine_model_directory, speculative_decoding=False) as engine:
        outputs = [engine.generate(**request) for request in SALTED_REQUESTS]
        assert engine.get_metrics()["drafted_tokens"] == engine.get_metrics()["cached_tokens"] == 0
    return [
        (*summarize_output(output)[:3], [token.logprob for token in output.tokens])
        for output in outputs
    ]


def test_output_is_unchanged_by_drafts_and_prefix_caching(tiny_engine, baseline_outputs):
    with tiny_engine.track_metrics() as increase:
        outputs = [tiny_engine.generate(**request) for request in REQUESTS]
    assert list(map(summarize_output, outputs)) == baseline_outputs
    assert 100 < increase["accepted_tokens"] < increase["drafted_tokens"]
    assert all(output.usage.cached_tokens for output in outputs[1:])


def test_output_is_unchanged_by_batching(tiny_engine, baseline_outputs):
    with tiny_engine.track_metrics() as increase:
        futures = tiny_engine.generate_concurrently(REQUESTS)
    assert [summarize_output(future.result()) for future in futures] == baseline_outputs
    assert increase["steps"] < sum(len(token_ids) for token_ids, *_ in baseline_outputs) / 3


def test_output_is_unchanged_by_preemption(small_cache_engine, baseline_outputs):
    with small_cache_engine.track_metrics() as increase:
        futures = small_cache_engine.generate_concurrently(SALTED_REQUESTS)
    assert [summarize_output(future.result()) for future in futures] == baseline_outputs
    assert increase["preemptions"]


@pytest.mark.usefixtures("force_overlap")
@pytest.mark.parametrize("kv_cache_tokens", [8192, 256])
def test_output_is_unchanged_by_deferred_validation(
    engine_model_directory, baseline_outputs, kv_cache_tokens
):
    with start_engine(
        engine_model_directory, kv_cache_tokens=kv_cache_tokens, step_overhead_tokens=0.1
    ) as engine:
        for _ in "cold cache", "warm cache":
            futures = engine.generate_concurrently(SALTED_REQUESTS)
            assert [summarize_output(future.result()) for future in futures] == baseline_outputs
        assert engine.get_metrics()["presumed_tokens"] > 300


def test_output_is_unchanged_by_chunked_prefill(tiny_engine, baseline_outputs):
    futures = tiny_engine.generate_concurrently(
        [request | {"prefill_chunk": 7, "cache_salt": "c"} for request in REQUESTS]
    )
    assert [summarize_output(future.result()) for future in futures] == baseline_outputs


@pytest.mark.parametrize("logprobs", [None, 0])
def test_resampling_resumes_across_steps(tiny_engine, monkeypatch, logprobs):
    rejected_tokens = [
        token_id
        for token_id in range(2000)
        if tiny_engine.tokenizer.get_token_bytes(token_id).startswith(b" ")
    ]
    settings = {
        "grammar": compile_regex("[ -~]+"),
        "allowed_token_ids": (*rejected_tokens, *tiny_engine.tokenizer.encode("123")),
        "bad_words": (" ",),
    }

    def generate_with_clock(clock):
        monkeypatch.setattr(
            "dragoman_engine.core.scheduled_sequence.time", SimpleNamespace(perf_counter=clock)
        )
        with tiny_engine.track_metrics() as increase:
            outputs = tiny_engine.generate_choices(
                seed=1, choices=2, max_tokens=4, logprobs=logprobs, **settings
            )
        return [output.token_ids for output in outputs], increase["steps"]

    uninterrupted, uninterrupted_step_count = generate_with_clock(lambda: 0)
    interrupted, interrupted_step_count = generate_with_clock(lambda: math.inf)
    assert interrupted == uninterrupted
    assert interrupted_step_count > 5 * uninterrupted_step_count


def test_optional_keys_are_drafted_from_the_schema(engine_model_directory):
    names = "harbour_master", "vessel_length", "cargo_weight", "arrival_time", "berth_number"
    schema = {"type": "object", "properties": {name: {"const": "x"} for name in names}}
    with start_engine(engine_model_directory) as engine:
        expected_tokens = engine.tokenizer.encode(json.dumps(dict.fromkeys(names, "x")))
        biases = tuple(
            LogitBias(token_id, 900 - 20 * expected_tokens.index(token_id))
            for token_id in set(expected_tokens)
        )
        output = engine.generate(
            grammar=compile_schema(schema | {"additionalProperties": False}),
            bias=biases,
            max_tokens=60,
        )
        step_count = engine.get_metrics()["steps"]
    assert tuple(json.loads(output.text)) == names
    assert step_count < len(names)


def test_prompt_lookup_copies_a_record_in_few_steps():
    record = {"vessel": "Northern Petrel", "berth": "K-1174", "master": "Ingrid Solheim"}
    schema = {"properties": {key: {"type": "string"} for key in record}, "required": list(record)}
    lines = "\n".join(f"{key}: {value}" for key, value in record.items())
    chat = ChatPrompt((Message("user", f"Convert to JSON:\n{lines}"),))
    with start_engine(resolve_model_directory(TOKENIZER_MODEL, include_weights=True)) as engine:
        output = engine.generate(
            chat, grammar=compile_schema(schema | {"additionalProperties": False}), max_tokens=80
        )
        step_count = engine.get_metrics()["steps"]
    assert all(value in output.text for value in record.values())
    assert step_count <= len(output.token_ids) / 4
