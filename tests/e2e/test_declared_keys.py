"""The engine generates only declared keys by default, while `/dragoman/check` allows others."""

import pytest

from tests.e2e.client import COMPLETIONS, get_text
from tests.harness import assert_success

SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}


@pytest.mark.parametrize("option", [None, False])
def test_model_that_prefers_commas_adds_keys_only_if_allowed(gateway, option):
    [comma] = assert_success(gateway.post("/tokenize", json={"content": ","}))["tokens"]
    outputs = {"json": SCHEMA, "disable_additional_properties": option}
    text = get_text(gateway, COMPLETIONS, structured_outputs=outputs, logit_bias={comma: 100})
    assert text.startswith('{"a": 1,' if option is False else '{"a": 1}')


def test_check_follows_the_schema_as_written(gateway):
    body = {"guided_json": SCHEMA, "texts": ['{"a": 1, "z": 2}']}
    [result] = assert_success(gateway.post("/dragoman/check", json=body))["results"]
    assert result["accepted"]
