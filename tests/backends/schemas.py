"""Schemas that some grammar engine misinterprets, under-enforces or rejects unless rewritten."""

from tests.backends.factories import make_object_schema

DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def make_string_schema(**keywords):
    return {"type": "string", **keywords}


SCHEMAS = {
    "shorthand classes": make_string_schema(pattern=r"^\d{2}-\w\s$"),
    "groups": make_string_schema(pattern=r"^(?:ab|é+c){2}\.?$", maxLength=8),
    "unanchored pattern": make_string_schema(pattern="Q[0-9]", minLength=3, maxLength=4),
    "lookahead": make_string_schema(pattern=r"^(?!0)\d{2}$"),
    "any character": make_string_schema(pattern="^.{2}$"),
    "escapes in pattern": make_string_schema(pattern=r'^["\\\n\]^-]{4}$'),
    "repetition with length bounds": make_string_schema(
        pattern="^[a-z]+$", minLength=2, maxLength=100
    ),
    "length bounds": make_string_schema(minLength=2, maxLength=3),
    "date format": make_string_schema(format="date"),
    "email format": make_string_schema(format="email"),
    "ipv4 format": make_string_schema(format="ipv4"),
    "escapes in constants": {"enum": ['3.5" disk', "D:\\tmp\n"]},
    "escapes in keys": make_object_schema(**{'a"\\b': {"type": "null"}}),
    "constants of every type": {"enum": [[1, "a"], {"b": [2.5]}, [], {}]},
    "exclusive integer bounds": {
        "type": "integer",
        "exclusiveMinimum": -3.5,
        "exclusiveMaximum": -1,
    },
    "wide integer range": make_object_schema(
        year={"type": "integer", "minimum": 1900, "maximum": 2999}
    ),
    "fractional bounds": make_object_schema(
        share={"type": "number", "minimum": 0.25, "maximum": 0.5}
    ),
    "multipleOf": {"type": "integer", "minimum": 1, "maximum": 99, "multipleOf": 33},
    "type list": {"type": ["integer", "null"], "minimum": 7, "maximum": 8},
    "$ref with siblings": {"$defs": {"d": DIGIT}, "$ref": "#/$defs/d", "minimum": 8},
    "allOf": {"allOf": [make_object_schema(a=DIGIT), {"properties": {"a": {"maximum": 1}}}]},
    "oneOf": {"oneOf": [DIGIT, DIGIT | {"minimum": 1}]},
    "not": DIGIT | {"not": {"maximum": 8}},
    "if": make_object_schema(a={"type": "boolean"}, b=DIGIT)
    | {"if": {"properties": {"a": {"const": True}}}, "then": {"properties": {"b": {"const": 1}}}},
    "required without properties": {
        "type": "object",
        "required": ["a"],
        "additionalProperties": DIGIT,
    },
    "optional property": make_object_schema(a=DIGIT, b=DIGIT) | {"required": ["b"]},
    "additionalProperties schema": {"type": "object", "additionalProperties": DIGIT},
    "patternProperties": {
        "type": "object",
        "patternProperties": {"^x[0-9]$": DIGIT},
        "additionalProperties": False,
    },
    "closed tuple": {"type": "array", "prefixItems": [DIGIT, {"const": "a"}], "items": False},
    "tuple with additional items": {
        "type": "array",
        "prefixItems": [{"const": "a"}],
        "items": DIGIT,
        "minItems": 3,
    },
    "empty array": make_object_schema(a={"type": "array", "maxItems": 0}),
    "item counts without items": {"type": "array", "minItems": 1, "maxItems": 1},
    "recursion": {
        "$defs": {
            "node": make_object_schema(next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})
        },
        "$ref": "#/$defs/node",
    },
    "unconstrained property": make_object_schema(a=True),
    "any object": {"type": "object"},
}
