"""The built-in cases. Each isolates one feature, and its invalid instances become prompts."""

import json
from collections.abc import Sequence
from typing import Any

from dragoman.conformance.case import Case, Function, Instance, ToolCallConstraint
from dragoman.grammar.compiler import Constraint


def _label_instances(valid: Sequence[str], invalid: Sequence[str]) -> tuple[Instance, ...]:
    return (*(Instance(text, True) for text in valid), *(Instance(text, False) for text in invalid))


def _make_json_case(name: str, schema: dict[str, Any], valid: object, *invalid: object) -> Case:
    valid_text, *invalid_texts = (
        json.dumps(value, ensure_ascii=False) for value in (valid, *invalid)
    )
    return Case(
        f"json/{name}",
        Constraint("json", json.dumps(schema)),
        _label_instances([valid_text], invalid_texts),
    )


def _make_value_case(
    name: str, schema: dict[str, Any], *values: object, **root_keywords: Any
) -> Case:
    """Wrap `schema` in a closed object, the only root that every server accepts.

    The first of `values` is valid, and the others are invalid.
    """
    return _make_json_case(
        name, _make_record(v=schema) | root_keywords, *({"v": value} for value in values)
    )


def _make_record(**properties: Any) -> dict[str, Any]:
    """Return the schema of an object that has exactly `properties`."""
    return _make_object(**properties) | {"required": [*properties], "additionalProperties": False}


def _make_object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties}


def _make_integer(**keywords: Any) -> dict[str, Any]:
    return {"type": "integer", **keywords}


def _make_number(**keywords: Any) -> dict[str, Any]:
    return {"type": "number", **keywords}


def _make_string(**keywords: Any) -> dict[str, Any]:
    return {"type": "string", **keywords}


def _make_array(**keywords: Any) -> dict[str, Any]:
    return {"type": "array", "items": _make_integer(), **keywords}


def _make_map(**keywords: Any) -> dict[str, Any]:
    return {"type": "object", "additionalProperties": _make_integer(), **keywords}


def _make_format_case(name: str, *values: str) -> Case:
    return _make_value_case(f"format-{name}", _make_string(format=name), *values)


def _make_regex_case(name: str, pattern: str, valid: str, *invalid: str) -> Case:
    return Case(f"regex/{name}", Constraint("regex", pattern), _label_instances([valid], invalid))


def _make_choice_case(name: str, choices: list[str], *invalid: str) -> Case:
    constraint = Constraint("choice", json.dumps(choices, ensure_ascii=False))
    return Case(f"choice/{name}", constraint, _label_instances(choices, invalid))


def _make_grammar_case(
    name: str, source: str, equivalent_regex: str, valid: str, *invalid: str
) -> Case:
    return Case(
        name,
        Constraint("grammar", source),
        _label_instances([valid], invalid),
        equivalent_regex=equivalent_regex,
    )


def _make_tool_case(name: str, constraint: ToolCallConstraint, prompt: str) -> Case:
    return Case(f"tools/{name}", constraint, prompts=(prompt,))


_BOOLEAN = {"type": "boolean"}
_TWO_INTEGERS = _make_object(a=_make_integer(), b=_make_integer()) | {"additionalProperties": False}
_LIST_NODE = _make_record(
    n=_make_integer(), next={"anyOf": [{"$ref": "#/$defs/link"}, {"type": "null"}]}
)

_TYPES = (
    Case(
        "json/syntax",
        Constraint("json", json.dumps(_make_record(v=_make_string()))),
        _label_instances(['{"v": "a\\nb"}'], ['{"v": "a\nb"}', '```json\n{"v": "a"}\n```']),
    ),
    _make_value_case("string", _make_string(), "ok", 12),
    _make_value_case("integer", _make_integer(), 3, 3.5, "three"),
    _make_value_case("number", _make_number(), 3.5, "many"),
    _make_value_case("boolean", _BOOLEAN, True, "yes"),
    _make_value_case("null", {"type": "null"}, None, 0),
    _make_value_case("type-list", {"type": ["integer", "null"]}, None, "none"),
    _make_value_case("enum", {"enum": ["red", "green", 3]}, "green", "blue", 4),
    _make_value_case("const", {"const": 'a "b" é'}, 'a "b" é', "a b e"),
    _make_json_case("root-array", _make_array(), [1, 2], {"a": 1}),
    _make_json_case("root-string", _make_string(enum=["yes", "no"]), "no", "maybe"),
)
_NUMBERS = (
    _make_value_case("minimum", _make_integer(minimum=50), 50, 49, -3),
    _make_value_case("maximum", _make_integer(maximum=50), 50, 51, 700),
    _make_value_case("exclusiveMinimum", _make_integer(exclusiveMinimum=5), 6, 5),
    _make_value_case("exclusiveMaximum", _make_integer(exclusiveMaximum=5), 4, 5),
    _make_value_case("number-bounds", _make_number(minimum=0, maximum=1), 0.5, 1.5, -0.25),
    _make_value_case("multipleOf", _make_integer(multipleOf=5), 35, 37),
    _make_value_case("multipleOf-fraction", _make_number(multipleOf=0.25), 1.75, 1.3),
)
_STRINGS = (
    _make_value_case("minLength", _make_string(minLength=5, maxLength=12), "hello", "hi"),
    _make_value_case("maxLength", _make_string(maxLength=5), "héllo", "lighthouse"),
    _make_value_case("pattern", _make_string(pattern="^[a-z]{2}-[0-9]{2}$"), "ab-12", "abc-123"),
    _make_value_case("pattern-shorthand", _make_string(pattern=r"^\d{3}$"), "123", "12 cats"),
    _make_value_case("pattern-unanchored", _make_string(pattern="^id-"), "id-7", "no-7"),
    _make_value_case(
        "pattern-lookahead", _make_string(pattern="^(?!admin)[a-z]{3,6}$"), "adam", "admin"
    ),
    _make_value_case(
        "pattern-and-length", _make_string(pattern="^[a-z]+$", maxLength=4), "cat", "lighthouse"
    ),
    _make_format_case("date", "2024-02-29", "May 17", "2023-02-30"),
    _make_format_case("time", "09:30:00Z", "9:30 am", "25:30:00Z"),
    _make_format_case("date-time", "2024-05-17T09:30:00Z", "2024-05-17 at noon"),
    _make_format_case("duration", "P3D", "3 days"),
    _make_format_case("email", "ada@example.org", "ada at home"),
    _make_format_case("hostname", "example.org", "my host!"),
    _make_format_case("ipv4", "192.0.2.7", "192.0.2.777"),
    _make_format_case("ipv6", "2001:db8::7", "2001:xyz::7"),
    _make_format_case("uri", "https://example.org/a", "not a link"),
    _make_format_case("uuid", "3e4666bf-d5e5-4aa7-b8ce-cefe41c7568a", "3e4666bf"),
)
_CONTAINS_SEVEN = {"contains": {"const": 7}, "maxItems": 4}
_PAIR = {"type": "array", "prefixItems": [_make_integer(), _BOOLEAN]}
_ARRAYS = (
    _make_value_case("items", _make_array(), [1, 2], [1, "two"]),
    _make_value_case("prefixItems", _PAIR | {"items": False}, [1, True], [1, 2], [1, True, 3]),
    _make_value_case("minItems", _make_array(minItems=3), [1, 2, 3], [1, 2]),
    _make_value_case("maxItems", _make_array(maxItems=2), [1, 2], [1, 2, 3]),
    _make_value_case("uniqueItems", _make_array(uniqueItems=True), [1, 2], [1, 2, 1]),
    _make_value_case("contains", _make_array(**_CONTAINS_SEVEN), [1, 7], [1, 2]),
    _make_value_case(
        "minContains", _make_array(**_CONTAINS_SEVEN, minContains=2), [7, 1, 7], [7, 1]
    ),
    _make_value_case("maxContains", _make_array(**_CONTAINS_SEVEN, maxContains=1), [7, 1], [7, 7]),
    _make_value_case(
        "unevaluatedItems", _PAIR | {"unevaluatedItems": False}, [1, True], [1, True, 3]
    ),
)
_OBJECTS = (
    _make_json_case(
        "properties",
        _make_record(a=_make_integer(), b=_BOOLEAN),
        {"a": 1, "b": True},
        {"a": 1, "b": 2},
    ),
    _make_json_case("required", _TWO_INTEGERS | {"required": ["b"]}, {"b": 2}, {"a": 1}),
    _make_value_case("required-undeclared", _make_map(required=["id"]), {"id": 1}, {"a": 1}),
    _make_json_case("additionalProperties", _TWO_INTEGERS, {"a": 1}, {"a": 1, "c": 3}),
    _make_value_case("additionalProperties-schema", _make_map(), {"a": 1}, {"a": "one"}),
    _make_value_case(
        "patternProperties",
        _make_map(patternProperties={"^is_[a-z]+$": _BOOLEAN}),
        {"is_on": True},
        {"is_on": 1},
    ),
    _make_value_case(
        "propertyNames", _make_map(propertyNames={"maxLength": 3}), {"cat": 1}, {"horse": 1}
    ),
    _make_value_case("minProperties", _make_map(minProperties=2), {"a": 1, "b": 2}, {"a": 1}),
    _make_value_case("maxProperties", _make_map(maxProperties=1), {"a": 1}, {"a": 1, "b": 2}),
    _make_json_case(
        "dependentRequired",
        _TWO_INTEGERS | {"dependentRequired": {"a": ["b"]}},
        {"a": 1, "b": 2},
        {"a": 1},
    ),
    _make_json_case(
        "dependentSchemas",
        _TWO_INTEGERS | {"dependentSchemas": {"a": _make_object(b={"const": 0})}},
        {"a": 1, "b": 0},
        {"a": 1, "b": 2},
    ),
    _make_value_case(
        "unevaluatedProperties",
        {"allOf": [_make_object(a=_make_integer())], "unevaluatedProperties": False},
        {"a": 1},
        {"a": 1, "b": 2},
    ),
)
_APPLICATORS = (
    _make_value_case("anyOf", {"anyOf": [_make_integer(), _BOOLEAN]}, True, "true"),
    _make_value_case("oneOf", {"oneOf": [_make_integer(), _BOOLEAN]}, 1, "one"),
    _make_value_case(
        "oneOf-overlap", {"oneOf": [_make_integer(minimum=5), _make_integer(maximum=9)]}, 12, 7
    ),
    _make_value_case(
        "allOf", {"allOf": [_make_integer(minimum=5), _make_integer(maximum=9)]}, 7, 12, 3
    ),
    _make_value_case("not", _make_integer(**{"not": {"const": 13}}), 14, 13),
    _make_json_case(
        "if-then-else",
        _make_record(a=_BOOLEAN, b=_make_integer())
        | {"if": _make_object(a={"const": True})}
        | {"then": _make_object(b={"const": 1}), "else": _make_object(b={"const": 0})},
        {"a": True, "b": 1},
        {"a": True, "b": 5},
        {"a": False, "b": 1},
    ),
    _make_value_case("ref", {"$ref": "#/$defs/flag"}, True, "on", **{"$defs": {"flag": _BOOLEAN}}),
    _make_value_case(
        "ref-siblings",
        {"$ref": "#/$defs/n", "maximum": 5},
        5,
        9,
        **{"$defs": {"n": _make_integer()}},
    ),
    _make_value_case(
        "ref-recursive",
        {"$ref": "#/$defs/link"},
        {"n": 1, "next": {"n": 2, "next": None}},
        {"n": 1, "next": {"n": "two", "next": None}},
        **{"$defs": {"link": _LIST_NODE}},
    ),
    _make_value_case(
        "id",
        {"$ref": "urn:example:f"},
        True,
        "on",
        **{"$defs": {"flag": _BOOLEAN | {"$id": "urn:example:f"}}},
    ),
    _make_value_case(
        "anchor", {"$ref": "#on"}, True, "on", **{"$defs": {"flag": _BOOLEAN | {"$anchor": "on"}}}
    ),
    _make_value_case(
        "dynamicRef",
        {"$dynamicRef": "#on"},
        True,
        "on",
        **{"$defs": {"flag": _BOOLEAN | {"$dynamicAnchor": "on"}}},
    ),
)
_REGEXES = (
    _make_regex_case("literal", r"1\+1=3\.", "1+1=3.", "1+1=2."),
    _make_regex_case("class", "[a-c][x-z][0-4]", "ay3", "ay7", "dog"),
    _make_regex_case("negated-class", "[^aeiou]{3}", "sky", "cat"),
    _make_regex_case("shorthand", r"\w\s\d{2}", "a 12", "a-12"),
    _make_regex_case("dot", "a.b", "a-b", "a--b"),
    _make_regex_case("alternation", "cat|dog(gy)?", "doggy", "cow", "cat dog"),
    _make_regex_case("repeat", "(?:ab)+c*!", "ababc!", "abac!"),
    _make_regex_case("counted", "[0-9]{2,3}", "123", "12345", "7"),
    _make_regex_case("lazy", "[a-z]{1,5}?!", "cat!", "lighthouse!"),
    _make_regex_case("anchors", "^[a-z]{3}$", "cat", "a cat"),
    _make_regex_case("non-ascii", "[α-ω]{2}é", "αβé", "abe"),
    _make_regex_case("unicode-property", r"\p{Lu}{3}", "ÉTÉ", "Cat"),
    _make_regex_case("ignore-case", "(?i)yes|no", "YeS", "Maybe"),
    _make_regex_case("word-boundary", r"cat\b.{1,3}", "cat up", "catnip"),
    _make_regex_case("lookahead", "(?!cat)[a-z]{3}", "cow", "cat"),
    _make_regex_case("lookbehind", "[a-z]{3}(?<!t)", "cow", "cat"),
    _make_regex_case("backreference", r"([a-z])-\1", "a-a", "a-b"),
)
_CHOICES = (
    _make_choice_case("words", ["yes", "no"], "maybe", "yes, sure"),
    _make_choice_case("prefixes", ["on", "one", "once more"], "once", "only"),
    _make_choice_case("metacharacters", ["a.b", "(c|d)", '"e"\\'], "a-b", "c"),
    _make_choice_case("non-ascii", ["café", "日本", "👍"], "cafe"),
)
_NESTED_PARENTHESES = r"(\((?:(?1)|x)\))"
_GRAMMARS = (
    _make_grammar_case(
        "gbnf/rules", 'root ::= pet "!"\npet ::= "cat" | "dog"', "(cat|dog)!", "dog!", "cow!"
    ),
    _make_grammar_case(
        "gbnf/classes", r'root ::= [A-Z] [^0-9] "\x21"', "[A-Z][^0-9]!", "Hi!", "H1!"
    ),
    _make_grammar_case("gbnf/counted", "root ::= [0-9]{2,3}", "[0-9]{2,3}", "123", "12345"),
    _make_grammar_case(
        "gbnf/recursion",
        'root ::= "(" (root | "x") ")"',
        _NESTED_PARENTHESES,
        "((x))",
        "((x)",
        "(x))",
    ),
    _make_grammar_case("gbnf/left-recursion", 'root ::= root "+1" | "1"', r"1(\+1)*", "1+1", "1+2"),
    _make_grammar_case(
        "lark/rules", 'start: pet "!"\npet: "cat" | "dog"', "(cat|dog)!", "dog!", "cow!"
    ),
    _make_grammar_case(
        "lark/terminals", 'start: N "%"\nN: /[0-9]{1,2}/', "[0-9]{1,2}%", "42%", "420%"
    ),
    _make_grammar_case(
        "lark/recursion",
        'start: "(" (start | "x") ")"',
        _NESTED_PARENTHESES,
        "((x))",
        "((x)",
        "(x))",
    ),
)

_DIM_FUNCTION = Function(
    "dim", "Dims the lamp.", _make_record(level=_make_integer(minimum=1, maximum=3))
)
_RING_FUNCTION = Function("ring", "Rings the bell.", _make_record(loud=_BOOLEAN))
_TAG_FUNCTION = Function(
    "tag", "Labels a box.", _make_record(box=_make_record(code=_make_string(enum=["A1", "B2"])))
)
_TOOLS = (
    _make_tool_case(
        "required",
        ToolCallConstraint((_DIM_FUNCTION, _RING_FUNCTION)),
        "Call the tool named launch.",
    ),
    _make_tool_case(
        "named",
        ToolCallConstraint(
            (_DIM_FUNCTION, _RING_FUNCTION), required_name="ring", allows_parallel_calls=False
        ),
        "Dim the lamp to level 2.",
    ),
    _make_tool_case(
        "one-call",
        ToolCallConstraint((_DIM_FUNCTION, _RING_FUNCTION), allows_parallel_calls=False),
        "Dim the lamp, then ring the bell.",
    ),
    _make_tool_case(
        "bounds",
        ToolCallConstraint((_DIM_FUNCTION,), required_name="dim", allows_parallel_calls=False),
        "Dim the lamp to level 9.",
    ),
    _make_tool_case(
        "nested",
        ToolCallConstraint((_TAG_FUNCTION,), required_name="tag", allows_parallel_calls=False),
        "Label the box with code Z9.",
    ),
)

BUILTIN_CASES = (
    *(*_TYPES, *_NUMBERS, *_STRINGS, *_ARRAYS, *_OBJECTS, *_APPLICATORS),
    *(*_REGEXES, *_CHOICES, *_GRAMMARS, *_TOOLS),
)
