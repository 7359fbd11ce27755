"""Parses a stored GrammarSpec (JSON) and checks the invariants that the other parsers guarantee."""

import re

from pydantic import ValidationError
from pydantic_core import from_json

from dragoman.contract.errors import InvalidConstraint
from dragoman.contract.grammar_spec import (
    GRAMMAR_SPEC_ADAPTER,
    Chars,
    FreeText,
    GrammarSpec,
    JsonSchemaNode,
    Marker,
    Node,
    Opaque,
    Ref,
    Regex,
    Repeat,
)
from dragoman.grammar.ir import walk_spec
from dragoman.grammar.ir.ranges import MAX_CODE_POINT, merge_ranges
from dragoman.grammar.json_schema.compiler import compile_schema
from dragoman.grammar.json_schema.layout import build_layout
from dragoman.grammar.regex.compiler import parse_regex
from dragoman.grammar.regex.limits import MAX_SCHEMAS, check_limit, validate_spec

MAX_CHARACTERS = 32_000_000
_MAX_COUNT = 2**31 - 1
_REGEX_DIRECTIVE = re.compile(r"%regex (\{.*\})")


def parse_grammar_spec(text: str) -> GrammarSpec:
    check_limit("characters", len(text), MAX_CHARACTERS)
    try:
        spec = GRAMMAR_SPEC_ADAPTER.validate_json(text.removeprefix("\ufeff"), strict=True)
    except ValidationError as error:
        raise InvalidConstraint(f"is not a GrammarSpec: {format_first_error(error)}") from error
    validate_nodes(spec)
    for node in walk_spec(spec):
        if isinstance(node, JsonSchemaNode):
            compile_schema(node.schema, node.layout)
        elif isinstance(node, Regex) and not node.exact and node is not spec.start:
            message = "a `regex` node that is not `exact` must be the `start` node"
            raise InvalidConstraint(f"is not a GrammarSpec: {message}")
    return validate_spec(spec)


def validate_nodes(spec: GrammarSpec) -> None:
    """Raise InvalidConstraint if a node is malformed. Schemas are not compiled."""
    schema_count = sum(isinstance(node, JsonSchemaNode) for node in walk_spec(spec))
    check_limit("schemas", schema_count, MAX_SCHEMAS)
    for node in walk_spec(spec):
        if message := _find_node_error(node, spec):
            raise InvalidConstraint(f"is not a GrammarSpec: a `{node.kind}` node {message}")


def format_first_error(error: ValidationError) -> str:
    """Format the first entry of `error` as "path: message", truncating both."""
    details = error.errors(include_input=False, include_url=False)[0]
    path = ".".join(map(str, details["loc"]))[-200:]
    return f"{path}: {details['msg'][:300]}" if path else details["msg"]


def _find_node_error(node: Node, spec: GrammarSpec) -> str | None:
    """Describe the invariant that `node` violates. An invalid pattern raises instead."""
    match node:
        case Chars(ranges):
            is_in_bounds = all(0 <= low <= high <= MAX_CODE_POINT for low, high in ranges)
            if not (ranges and is_in_bounds and merge_ranges(ranges) == ranges):
                return "needs sorted ranges of code points that neither overlap nor adjoin"
        case Repeat(_, min_count, max_count):
            if not 0 <= min_count <= (_MAX_COUNT if max_count is None else max_count) <= _MAX_COUNT:
                return f"needs 0 <= min <= max <= {_MAX_COUNT}, got {min_count} and {max_count}"
        case Marker(""):
            return "needs a non-empty `text`"
        case FreeText(until) if "" in until:
            return "cannot have an empty string in `until`"
        case Regex(pattern, _, False):
            parse_regex(pattern)
        case JsonSchemaNode(_, layout):
            build_layout(layout.whitespace_pattern, compact=False)
        case Ref(name) if name not in spec.rules:
            return f"refers to `{name[:80]}`, which is not defined"
        case Opaque(lark) if not _is_regex_directive(lark):
            return "must be `%regex` and a JSON object, on one line"
    return None


def _is_regex_directive(lark: str) -> bool:
    try:
        return bool((match := _REGEX_DIRECTIVE.fullmatch(lark)) and from_json(match[1]))
    except ValueError:
        return False
