"""Schemas and specs that the Matcher and Verifier tests share."""

from dragoman.contract.grammar_spec import FreeText, GrammarSpec, Literal, Marker, Repeat, Sequence
from tests.grammar.schemas import compile_json_schema

SIDES_SCHEMA = {"type": "array", "items": {"enum": ["left", "right", "über"]}, "uniqueItems": True}
PERSON_SCHEMA = {
    "properties": {
        "name": {"type": "string", "minLength": 2},
        "nick": {"type": "string"},
        "born": {"type": "string", "format": "date"},
        "sides": SIDES_SCHEMA | {"minItems": 2},
    },
    "required": ["name", "born", "sides"],
}


def embed_schema(schema, marker="</think>"):
    """Return the spec `free_text (marker instance ";")+`, where `instance` matches `schema`."""
    item = Sequence((Marker(marker), compile_json_schema(schema).start, Literal(";")))
    return GrammarSpec(Sequence((FreeText((marker,)), Repeat(item, 1))))
