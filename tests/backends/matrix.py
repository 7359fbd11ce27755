"""The test matrix of every dialect with every kind of constraint that it can express."""

import json
import re

from tests.backends.factories import make_object_schema
from tests.harness import assert_success, make_user_messages, parse_events
from tests.regression_cases import extract_text, matches_schema

PROMPT = "Describe the lamp:"
OBJECT_SCHEMA = make_object_schema(
    code={"type": "string", "pattern": r"^\d{2}-[A-F]$"},
    watts={"type": "integer", "minimum": 40, "maximum": 47},
    lit={"type": "boolean"},
)
ARRAY_SCHEMA = {"type": "array", "items": {"enum": ["red", "blue"]}, "minItems": 2, "maxItems": 3}
PATTERN = r'\d{2}:[a-c]\n"é"'
CHOICES = ['say "on"', "C:\\off", "dim\t🦩"]

CONSTRAINTS = {
    "json": (OBJECT_SCHEMA, lambda text: matches_schema(text, OBJECT_SCHEMA)),
    "array": (ARRAY_SCHEMA, lambda text: matches_schema(text, ARRAY_SCHEMA)),
    "regex": (PATTERN, lambda text: re.fullmatch(PATTERN, text, re.ASCII)),
    "choice": (CHOICES, lambda text: text in CHOICES),
    "gbnf": (
        'root ::= state "!"{1,2}\nstate ::= "on" | "off"',
        re.compile("(on|off)!!?").fullmatch,
    ),
    "lark": ('start: "#" HEX\nHEX: /[0-9a-f]{3}/', re.compile("#[0-9a-f]{3}").fullmatch),
}
"""Maps each kind to its source and a predicate that validates an output."""

_FIELD_SUFFIXES = {"json": "json", "array": "json", "gbnf": "grammar", "lark": "grammar"}


def _build_request(dialect, kind):
    """Return the path and body, or None if `dialect` has no field for this `kind`."""
    source = CONSTRAINTS[kind][0]
    field_suffix = _FIELD_SUFFIXES.get(kind, kind)
    match dialect, field_suffix:
        case "chat", _:
            fields = {
                "messages": make_user_messages(PROMPT),
                "nvext": {f"guided_{field_suffix}": source},
            }
            return "/v1/chat/completions", {"model": "default", "max_tokens": 120, **fields}
        case "completions", _:
            fields = {"prompt": PROMPT, "structured_outputs": {field_suffix: source}}
            return "/v1/completions", {"model": "default", "max_tokens": 120, **fields}
        case "tgi", "json" | "regex":
            parameters = {"max_new_tokens": 120, "grammar": {"type": field_suffix, "value": source}}
            return "/generate", {"inputs": PROMPT, "parameters": parameters}
        case "llama", "json":
            return "/completion", {"prompt": PROMPT, "n_predict": 120, "json_schema": source}
        case "llama", "grammar" if kind == "gbnf":
            return "/completion", {"prompt": PROMPT, "n_predict": 120, "grammar": source}
        case "ollama", "json":
            fields = {"messages": make_user_messages(PROMPT), "options": {"num_predict": 120}}
            return "/api/chat", {"model": "default", "format": source, **fields}
    return None


COMBINATIONS = [
    (dialect, kind)
    for dialect in ("chat", "completions", "tgi", "llama", "ollama")
    for kind in CONSTRAINTS
    if _build_request(dialect, kind)
]


async def post_request(gateway, dialect, kind, is_streaming):
    path, body = _build_request(dialect, kind)
    if dialect == "tgi":
        path += "_stream" if is_streaming else ""
    else:
        body["stream"] = is_streaming
    return path, await gateway.post(path, json=body)


def assert_conforms(kind, path, response, is_streaming):
    documents = parse_events(response) if is_streaming else [assert_success(response)]
    assert not any("error" in document for document in documents), documents[-1]
    text = "".join(extract_text(path, document) for document in documents)
    assert CONSTRAINTS[kind][1](text), json.dumps(text)
