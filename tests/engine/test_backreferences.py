"""Sampling under patterns with backreferences finishes with a match."""

import json
import re

import pytest

from dragoman.contract.generation import Tool
from dragoman.contract.prompt import ChatPrompt, Message
from dragoman.contract.sampling import LogitBias
from tests.engine.harness import EOS_TOKEN_ID, compile_regex, compile_schema, start_engine

PATTERNS = [
    r"([a-z]{3,8}) and \1",
    r"([a-z]{3,8})\1",
    r"([a-z]{2,4})-([0-9]{2,4}):\2-\1",
    r"(?:([a-z]{2,3})=\1;){3}",
    r"(?:([a-m]{3})|([n-z]{3}))/(?:\1|\2)",
    r"<(\w{2,6})>[^<]{0,12}</\1>",
    r"(['\"])[^\n]{0,12}?\1",
    r"(?i)([a-zà-ö]{3,6}) \1",
    r"([α-ω日本🦔]{2,5})、\1",
    r"([\"\\\t]{3})=\1",
    r"(?!.*(.).*\1)[a-f]{6}",
]
SAMPLING = {"seed": 0, "top_k": 8, "max_tokens": 90}
PREFERS_EOS = (LogitBias(EOS_TOKEN_ID, 50),)


def build_object_schema(pattern):
    properties = {"text": {"type": "string", "pattern": f"^{pattern}$"}, "on": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": ["text", "on"]}
    return schema | {"additionalProperties": False}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_regex_samples_match(tiny_engine, pattern):
    grammar = compile_regex(pattern)
    for output in tiny_engine.generate_choices(grammar=grammar, choices=6, **SAMPLING):
        assert output.finish_reason == "eos"
        assert re.fullmatch(pattern, output.text)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_schema_pattern_samples_match(tiny_engine, pattern):
    grammar = compile_schema({"type": "string", "pattern": f"^{pattern}$"})
    for output in tiny_engine.generate_choices(grammar=grammar, choices=4, **SAMPLING):
        assert output.finish_reason == "eos"
        # In ECMA-262, a backreference to a group that has not matched is empty.
        assert re.fullmatch(pattern.replace(r"\1|\2", r"\1|\2|"), json.loads(output.text))


def test_named_backreference_in_tool_arguments(tiny_engine):
    parameters = build_object_schema(r"(?<word>[a-z]{3,8}) and \k<word>")
    output = tiny_engine.generate(
        ChatPrompt((Message("user", "Hello"),)),
        tools=(Tool("echo", "", parameters, compile_schema(parameters)),),
        tool_choice="required",
        parallel_tool_calls=False,
        seed=0,
        max_tokens=120,
    )
    arguments = "".join(delta.tool_call.arguments for delta in output.deltas if delta.tool_call)
    assert re.fullmatch(r"(\w+) and \1", json.loads(arguments)["text"])


@pytest.mark.parametrize("logprobs", [None, 0])
@pytest.mark.parametrize("pattern", [r"(\w{3,})\1", r"(.+) and \1", r"<(\w+)>[^<]*</\1>"])
def test_early_eos_is_replaced_by_the_missing_text(tiny_engine, pattern, logprobs):
    output = tiny_engine.generate(
        grammar=compile_regex(pattern), bias=PREFERS_EOS, seed=1, max_tokens=60, logprobs=logprobs
    )
    assert output.finish_reason == "eos"
    assert re.fullmatch(pattern, output.text)


def test_early_closing_quote_is_replaced_by_the_missing_text(tiny_engine):
    grammar = compile_schema(build_object_schema(r"([^\"]+) and \1"))
    output = tiny_engine.generate(grammar=grammar, bias=(LogitBias('"', 50),), max_tokens=60)
    assert re.fullmatch(r"(.+) and \1", json.loads(output.text)["text"])


@pytest.mark.parametrize("limit", [9, 14, 30])
def test_on_length_close_repeats_the_group(tiny_engine, limit):
    pattern = r"([a-z]+) and \1"
    output = tiny_engine.generate(
        grammar=compile_regex(pattern), seed=limit, max_tokens=limit, on_length="close"
    )
    assert re.fullmatch(pattern, output.text)


@pytest.mark.usefixtures("tiny_engine", "force_overlap")
def test_output_is_the_same_with_drafts_and_deferred_validation(
    tiny_engine, engine_model_directory
):
    requests = [
        {"grammar": compile_regex(pattern), "bias": bias, **SAMPLING}
        for pattern, bias in [
            *((pattern, ()) for pattern in PATTERNS[:4]),
            (r"(.{9,}) and \1", (LogitBias(EOS_TOKEN_ID, 6),)),
        ]
    ]
    expected = [tiny_engine.generate(**settings).token_ids for settings in requests]
    with start_engine(engine_model_directory, speculative_decoding=False) as engine:
        futures = engine.generate_concurrently(requests)
        assert [future.result().token_ids for future in futures] == expected
