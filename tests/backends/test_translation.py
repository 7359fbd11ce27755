"""The upstream request for each profile, as `dragoman translate` prints it."""

import json
import re
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from dragoman.backends.profiles.registry import PROFILES
from dragoman.cli import app
from tests.backends.factories import TOKENIZER, make_object_schema
from tests.backends.schemas import SCHEMAS
from tests.harness import make_user_messages

CHAT = {"model": "m", "messages": make_user_messages("Hello")}
TEXT = {"model": "m", "prompt": "Hello"}


def run_translate(profile, body, dialect="openai", *flags):
    arguments = ["translate", "--from", dialect, "--to", profile, *flags]
    return CliRunner().invoke(app, arguments, input=json.dumps(body), catch_exceptions=False)


def translate_request(*arguments):
    """Return the upstream request bodies, and the notes joined into one string."""
    result = run_translate(*arguments)
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    return [request["body"] for request in report["calls"]], " ".join(report["notes"])


def get_upstream_fields(*arguments):
    """Return the one upstream body, with `options` and `parameters` flattened into it."""
    [body], _ = translate_request(*arguments)
    return body | body.get("options", {}) | body.get("parameters", {})


LLAMA_CPP_NEUTRAL_VALUES = {
    "temperature": 1,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "repeat_penalty": 1,
}
VLLM_NEUTRAL_VALUES = {
    "temperature": 1,
    "top_k": -1,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
}


@pytest.mark.parametrize(
    ("profile", "expected"),
    [
        (
            "llama.cpp",
            LLAMA_CPP_NEUTRAL_VALUES
            | {"n_predict": -1, "mirostat": 0, "samplers": ["temperature"]},
        ),
        (
            "ollama",
            LLAMA_CPP_NEUTRAL_VALUES | {"num_predict": -1, "truncate": False, "shift": False},
        ),
        *((profile, VLLM_NEUTRAL_VALUES) for profile in ("vllm", "vllm-0.11", "sglang", "dynamo")),
    ],
)
def test_neutral_values_override_server_defaults(profile, expected):
    assert get_upstream_fields(profile, CHAT).items() >= expected.items()


@pytest.mark.parametrize(
    ("profile", "fields", "expected"),
    [
        ("tgi", {"temperature": 1, "top_p": 1}, {"do_sample": True, "top_p": None}),
        ("tgi", {"temperature": 0}, {"do_sample": False, "temperature": None}),
        ("tgi", {"seed": -2}, {"seed": 2**64 - 2}),
        ("vllm", {"seed": -2}, {"seed": 2**63 - 2}),
        ("vllm", {"top_p": 0}, {"top_p": 1e-9}),
        ("vllm", {"ignore_eos": True}, {"ignore_eos": True}),
        ("llama.cpp", {"seed": 2**32 - 1}, {"seed": 0}),
        ("llama.cpp", {"logprobs": 0}, {"n_probs": 1}),
        ("llama.cpp", {"logit_bias": {"5": 2}}, {"logit_bias": [[5, 2]]}),
        ("llama.cpp", {"top_p": 0.5, "temperature": 2}, {"samplers": ["temperature", "top_p"]}),
        ("llama.cpp", {"repetition_penalty": 2}, {"repeat_penalty": 2, "repeat_last_n": 131072}),
        ("llama.cpp", {"prompt": [1, 2]}, {"prompt": [1, 2]}),
        ("ollama", {}, {"raw": True, "num_predict": 16, "stop": []}),
        ("nim-1", {"top_k": 3}, {"nvext": {"top_k": 3, "repetition_penalty": 1}}),
        ("dynamo", {"nvext": {"top_k": 3}}, {"top_k": 3, "nvext": None}),
    ],
)
def test_parameter_is_converted_to_backend_semantics(profile, fields, expected):
    body = get_upstream_fields(profile, TEXT | fields)
    assert {key: body.get(key) for key in expected} == expected


@pytest.mark.parametrize("profile", ["llama.cpp", "ollama", "tgi", "sglang", "vllm"])
def test_prompt_gets_exactly_one_bos_token(profile):
    body = get_upstream_fields(profile, TEXT | {"prompt": "<s>[INST] Hi"})
    prompt = body.get("prompt") or body["inputs"]
    assert prompt.count("<s>") + body.get("add_special_tokens", True) == 1


def test_fan_out_choices_get_distinct_seeds():
    bodies, _ = translate_request("llama.cpp", TEXT | {"n": 3, "seed": 5})
    assert [body["seed"] for body in bodies] == [5, 6, 7]


@pytest.mark.parametrize(
    ("profile", "body", "message"),
    [
        ("ollama", TEXT | {"logit_bias": {"5": 2}}, "`logit_bias` is not supported on ollama"),
        ("ollama", TEXT | {"prompt": [1, 2]}, "`prompt` cannot be tokenized by ollama"),
        ("ollama", TEXT | {"prompt": ""}, "`prompt` is empty"),
        ("tgi", TEXT | {"presence_penalty": 1}, "`presence_penalty` is not supported on tgi"),
        ("tgi", TEXT | {"temperature": 0, "typical_p": 0.5}, "`typical_p` makes this backend"),
        ("tgi-1", TEXT | {"guided_regex": "a"}, "`guided_regex` cannot be enforced by tgi-1"),
        ("tgi-1", CHAT, "`messages` cannot be tokenized by tgi-1: configure a `tokenizer`"),
        ("openai", CHAT | {"nvext": {"top_k": 3}}, "`nvext.top_k` is not supported on openai"),
        ("dynamo", CHAT | {"repetition_penalty": 3}, "must be between 0 and 2, got 3"),
        ("ollama", CHAT | {"guided_grammar": 'root ::= "(" root? ")"'}, "cannot be enforced"),
        ("engine", CHAT | {"mirostat": 2}, "`mirostat` is not supported on engine"),
        ("vllm", CHAT | {"mirostat": 2}, "`mirostat` is not supported on vllm"),
        ("sglang", CHAT | {"seed": 1, "dragoman": {"strict": True}}, "`seed` needs deterministic"),
        ("vlm", CHAT, "--to must be one of dragoman, engine"),
    ],
)
def test_unsupported_parameter_is_rejected_by_wire_name(profile, body, message):
    result = run_translate(profile, body)
    assert result.exit_code
    assert message in result.stderr


@pytest.mark.parametrize(
    ("profile", "dialect", "body", "message"),
    [
        (
            "openai",
            "llama.cpp",
            {"prompt": "Hi"},
            "`top_k` is not supported on openai, and is omitted",
        ),
        (
            "vllm",
            "llama.cpp",
            {"prompt": "Hi", "repeat_penalty": 2},
            "`repeat_last_n` is the entire context",
        ),
        ("ollama", "openai", CHAT | {"top_p": 0.5, "temperature": 2}, "top_p, temperature on"),
        ("llama.cpp", "openai", CHAT | {"presence_penalty": 1}, "counts the prompt on llama.cpp"),
        (
            "tgi",
            "openai",
            TEXT | {"frequency_penalty": 1},
            "is divided by the sequence length on tgi",
        ),
        (
            "vllm",
            "openai",
            CHAT | {"guided_regex": "a", "guided_decoding_backend": "x"},
            "is omitted",
        ),
    ],
)
def test_semantic_difference_adds_note(profile, dialect, body, message):
    assert message in translate_request(profile, body, dialect)[1]


@pytest.mark.parametrize("profile", ["vllm", "llama.cpp", "ollama", "tgi", "openai", "engine"])
def test_common_request_has_no_notes(profile):
    assert (
        translate_request(profile, CHAT | {"temperature": 0.5, "max_tokens": 9, "seed": 1})[1] == ""
    )


@pytest.mark.parametrize(
    ("profile", "field", "expected"),
    [
        ("vllm", "structured_outputs", {"regex": "[0-9]{2}"}),
        ("vllm-0.11", "guided_regex", "[0-9]{2}"),
        ("sglang", "regex", "[0-9]{2}"),
        ("tgi", "grammar", {"type": "regex", "value": "[0-9]{2}"}),
        ("llama.cpp", "grammar", "root ::= [0-9]{2}\n"),
        ("ollama", "format", {"type": "string", "pattern": "^[0-9]{2}$"}),
    ],
)
def test_regex_is_encoded_in_format_that_backend_enforces(profile, field, expected):
    assert get_upstream_fields(profile, TEXT | {"guided_regex": r"\d{2}"})[field] == expected


def translate_schema(profile, schema):
    """Return the upstream schema or grammar, the notes and the upstream body."""
    [body], notes = translate_request(profile, CHAT | {"guided_json": schema})
    json_schema = body.get("response_format", {}).get("json_schema", {})
    return body.get("format") or json_schema.get("schema") or body.get("grammar"), notes, body


def test_llama_cpp_schema_merges_ref_pattern_and_length():
    code = {"$ref": "#/$defs/code", "maxLength": 3}
    schema = make_object_schema(code=code) | {
        "$defs": {"code": {"type": "string", "pattern": r"^\d+$"}}
    }
    expected = make_object_schema(code={"type": "string", "pattern": "^[0-9]{1,3}$"})
    assert translate_schema("llama.cpp", schema)[:2] == (expected, "")


def test_unsupported_keyword_is_sent_as_grammar_or_noted():
    fraction_schema = {"type": "number", "minimum": 0, "maximum": 1}
    grammar, notes, _ = translate_schema("llama.cpp", fraction_schema)
    assert (grammar.startswith("root ::="), notes) == (True, "")
    schema, notes, _ = translate_schema("ollama", fraction_schema)
    assert (schema, "does not enforce minimum, maximum" in notes) == ({"type": "number"}, True)


def test_possibly_enforced_keyword_is_forwarded_with_note():
    schema = {"type": "integer", "multipleOf": 5}
    _, notes, body = translate_schema("vllm", schema)
    assert (body["structured_outputs"], "multipleOf" in notes) == ({"json": schema}, True)


@pytest.mark.parametrize("name", SCHEMAS)
def test_ollama_schema_has_no_unsupported_regex_syntax(name):
    serialized = json.dumps(translate_schema("ollama", SCHEMAS[name])[0])
    assert not re.search(r"\(\?|\\\\[dwsDWS]", serialized)


def test_format_with_several_patterns_keeps_main_pattern():
    schema, notes, _ = translate_schema("llama.cpp", {"type": "string", "format": "email"})
    matches = re.compile(schema["pattern"]).fullmatch
    assert (bool(matches("ada@example.org")), matches("ada at home")) == (True, None)
    assert "does not enforce format" in notes


def test_openai_strict_schema_keeps_descriptions():
    name = {"type": "string", "description": "In full"}
    schema, notes, _ = translate_schema("openai", {"type": "object", "properties": {"name": name}})
    assert (schema, "is narrowed" in notes) == (make_object_schema(name=name), True)


def test_openai_gets_non_strict_schema_if_strict_mode_would_forbid_all_properties():
    map_schema = {"type": "object", "additionalProperties": {"type": "integer"}}
    schema, notes, body = translate_schema("openai", map_schema)
    assert (schema, body["response_format"]["json_schema"]["strict"]) == (map_schema, False)
    assert "checked afterwards" in notes
    assert translate_schema("openai", {"type": "object"})[2]["response_format"] == {
        "type": "json_object"
    }


def test_dragoman_backend_receives_dragoman_options():
    body = CHAT | {"dragoman": {"on_length": "close"}, "guided_regex": "a"}
    assert get_upstream_fields("dragoman", body)["dragoman"] == {"on_length": "close"}


def test_request_file_may_have_byte_order_mark(tmp_path):
    (path := tmp_path / "request.json").write_text(
        json.dumps(CHAT, indent=1), "utf-8-sig", newline="\r\n"
    )
    assert (
        run_translate("vllm", None, "OpenAI", str(path)).stdout
        == run_translate("vllm", CHAT).stdout
    )


def test_local_tokenizer_applies_template_and_truncation():
    flags = "openai", "--tokenizer", TOKENIZER
    assert get_upstream_fields("tgi-1", CHAT, *flags)["inputs"].endswith(
        "Hello<|im_end|>\n<|im_start|>assistant\n"
    )
    body = TEXT | {"prompt": "one two three", "truncate_prompt_tokens": 2}
    assert get_upstream_fields("ollama", body, *flags)["prompt"] == " two three"


def test_possibly_unnecessary_truncation_adds_note():
    _, notes = translate_request("vllm", TEXT | {"truncate_prompt_tokens": -1})
    assert "though more may fit" in notes


def test_logprobs_are_served_when_chat_cannot_be_tokenized():
    [body], notes = translate_request("ollama", CHAT | {"logprobs": True, "return_token_ids": True})
    assert body["logprobs"]
    assert "`return_token_ids` returns no prompt on ollama" in notes


@pytest.mark.parametrize("profile", ["llama.cpp", "ollama"])
@pytest.mark.parametrize(
    ("effort", "expected_notes"),
    [("high", "`reasoning_effort` has no effect: the model does not reason"), ("none", "")],
)
def test_reasoning_effort_gets_a_note_if_the_model_does_not_reason(
    monkeypatch, profile, effort, expected_notes
):
    monkeypatch.setitem(PROFILES, profile, replace(PROFILES[profile], supports_reasoning=False))
    _, notes = translate_request(profile, CHAT | {"reasoning_effort": effort})
    assert notes == expected_notes
