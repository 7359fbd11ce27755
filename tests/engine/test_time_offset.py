"""Under `format: time`, the engine writes `Z` where the model would omit the offset."""

import json
import re

import pytest

from dragoman.contract.sampling import LogitBias
from tests.engine.harness import compile_schema, start_engine

TIME = {"type": "string", "format": "time"}
DATE_TIME = {"type": "string", "format": "date-time"}
TIMES = {"type": "array", "items": {"anyOf": [TIME, DATE_TIME]}, "minItems": 3, "maxItems": 3}
PREFERS_QUOTE = (LogitBias('"', 60), LogitBias("-", 30))


@pytest.mark.parametrize("sampling", [{}, {"seed": 1}, {"seed": 2, "logprobs": 1, "top_k": 2}])
@pytest.mark.parametrize("schema", [TIME, DATE_TIME, TIMES])
def test_closing_quote_after_the_seconds_becomes_z(tiny_engine, schema, sampling):
    output = tiny_engine.generate(
        grammar=compile_schema(schema), bias=PREFERS_QUOTE, max_tokens=99, **sampling
    )
    assert re.findall(r"\d\d:\d\d:\d\d(.)", output.text) == ["Z"] * schema.get("minItems", 1)


def test_closing_quote_after_fractional_seconds_becomes_z(tiny_engine):
    bias = (*PREFERS_QUOTE, LogitBias(".", 90))
    output = tiny_engine.generate(grammar=compile_schema(TIME), bias=bias, max_tokens=40)
    assert re.fullmatch(r"[\d:]{8}\.\d+Z", json.loads(output.text))


def test_offset_that_the_model_prefers_is_kept(tiny_engine):
    bias = (*PREFERS_QUOTE, LogitBias("+", 90))
    output = tiny_engine.generate(grammar=compile_schema(TIME), bias=bias, max_tokens=40)
    assert re.fullmatch(r"[\d:]{8}\+\d\d:\d\d", json.loads(output.text))


def test_local_time_that_the_schema_allows_gets_no_offset(tiny_engine):
    local_time = {"type": "string", "pattern": r"^\d\d:\d\d:\d\d$"}
    grammar = compile_schema({"anyOf": [TIME, local_time]})
    output = tiny_engine.generate(grammar=grammar, bias=PREFERS_QUOTE, max_tokens=40)
    assert re.fullmatch(r"[\d:]{8}", json.loads(output.text))


@pytest.mark.usefixtures("tiny_engine", "force_overlap")
def test_output_is_the_same_with_drafts_and_deferred_validation(
    tiny_engine, engine_model_directory
):
    settings = {"grammar": compile_schema(TIMES), "bias": PREFERS_QUOTE, "max_tokens": 99}
    requests = [settings, *(settings | {"seed": seed} for seed in range(3))]
    expected = [tiny_engine.generate(**settings).token_ids for settings in requests]
    with start_engine(engine_model_directory, speculative_decoding=False) as engine:
        futures = engine.generate_concurrently(requests)
        assert [future.result().token_ids for future in futures] == expected
