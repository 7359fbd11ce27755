"""Constrained decoding: forced completion, guards, dead ends, token healing and tool calls."""

import json

import jsonschema
import pytest

from dragoman.contract.errors import (
    InvalidConstraint,
)
from dragoman.contract.generation import Tool
from dragoman.contract.prompt import ChatPrompt, Message
from dragoman.contract.sampling import LogitBias
from tests.engine.harness import compile_regex, compile_schema, encode_single_token

CHAT = ChatPrompt((Message("user", "Hello"),))
DOCUMENT_SCHEMA = {
    "type": "object",
    "properties": {
        "title": {"type": "string"},
        "tags": {"type": "array", "items": {"type": "string"}, "minItems": 2},
        "count": {"type": "integer"},
    },
    "required": ["title", "tags", "count"],
}


@pytest.mark.parametrize("logprobs", [None, 0])
@pytest.mark.parametrize("limit", [24, 25, 40])
def test_on_length_close_completes_the_document_within_max_tokens(tiny_engine, limit, logprobs):
    settings = {"grammar": compile_schema(DOCUMENT_SCHEMA), "seed": limit, "max_tokens": limit}
    assert tiny_engine.generate(**settings).text.count('"count"') == 0
    output = tiny_engine.generate(**settings, on_length="close", logprobs=logprobs)
    jsonschema.validate(json.loads(output.text), DOCUMENT_SCHEMA)
    assert output.finish_reason == "length"
    assert limit - 8 < len(output.token_ids) <= limit


def test_on_length_close_does_not_change_an_output_that_fits(tiny_engine):
    settings = {"grammar": compile_regex("[0-9]{5}!"), "seed": 1, "max_tokens": 6}
    output = tiny_engine.generate(**settings, on_length="close")
    assert (output.text, output.finish_reason) == (tiny_engine.generate(**settings).text, "eos")


def test_guard_rejects_a_value_that_the_bitmask_allows(tiny_engine):
    unique_items = {"items": {"enum": [1, 2, 3, 4]}, "minItems": 4, "uniqueItems": True}
    grammar = compile_schema({"type": "array", **unique_items})
    output = tiny_engine.generate(
        grammar=grammar, bias=(LogitBias("1", 50), LogitBias("]", 50)), max_tokens=30
    )
    assert sorted(json.loads(output.text)) == [1, 2, 3, 4]


def test_grammar_dead_end_is_an_error(tiny_engine):
    with pytest.raises(InvalidConstraint, match="`grammar` leaves no token to choose"):
        tiny_engine.generate(
            grammar=compile_regex(r"1|2[a-z]{9}(?>a|ab)c(?<=bc)"), bias=(LogitBias("2", 50),)
        )


def test_token_healing_rejects_a_partial_token_only_if_extensions_cover_the_grammar(tiny_engine):
    allowed_tokens = tuple(
        encode_single_token(tiny_engine, text) for text in (" [", ' ["', " []", '"', "]", "x", " ")
    )

    def sample_first_tokens(pattern):
        settings = {
            "grammar": compile_regex(pattern),
            "allowed_token_ids": allowed_tokens,
            "temperature": 9.0,
        }
        outputs = tiny_engine.generate_choices(seed=1, choices=24, max_tokens=1, **settings)
        return {output.text for output in outputs}

    assert sample_first_tokens(r' \[("x")?\]') == {' ["', " []"}
    assert sample_first_tokens(r' \[("x"|x)?\]') == {" [", ' ["', " []"}


def test_token_healing_resamples_among_extensions(tiny_engine, reference_logprobs):
    partial_token, *other_tokens = (
        encode_single_token(tiny_engine, text) for text in (" [", " null", ' ["', " []")
    )

    def has_required_ranking(prompt):
        logprobs = reference_logprobs(prompt)[-1, [partial_token, *other_tokens]]
        partial_logprob, null_logprob, *extension_logprobs = logprobs
        return partial_logprob > null_logprob > max(extension_logprobs)

    prompt = next(filter(has_required_ranking, ([token_id] for token_id in range(500, 700))))
    grammar = compile_regex(r' \[("x")?\]| null')
    output = tiny_engine.generate(
        prompt, grammar=grammar, allowed_token_ids=(partial_token, *other_tokens), max_tokens=1
    )
    assert output.text.startswith(" [")


def test_tool_choice_controls_which_tools_are_called(tiny_engine):
    parameters = {"properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    parameters |= {"type": "object", "additionalProperties": False}
    tools = tuple(
        Tool(name, "", parameters, compile_schema(parameters)) for name in ("lamp", "fan")
    )

    def generate_call_names(**settings):
        output = tiny_engine.generate(CHAT, tools=tools, max_tokens=70, eos="ban", **settings)
        return [
            delta.tool_call.name
            for delta in output.deltas
            if delta.tool_call and delta.tool_call.name
        ]

    assert generate_call_names(tool_choice="none") == generate_call_names(tool_choice="auto") == []
    assert len(generate_call_names(tool_choice="required")) > 1
    for name in "lamp", "fan":
        settings = {"tool_choice": "required", "tool_name": name, "parallel_tool_calls": False}
        assert generate_call_names(**settings) == [name]
