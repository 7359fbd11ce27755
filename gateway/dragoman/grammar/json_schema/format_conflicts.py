"""Finds each `format` that a `pattern` on the same string contradicts."""

import re
from collections.abc import Iterator, Mapping
from functools import cache

from dragoman.contract.grammar_spec import Node, Regex
from dragoman.grammar.ir import make_complement, make_intersection
from dragoman.grammar.ir.budget import Budget
from dragoman.grammar.ir.dfa import is_empty
from dragoman.grammar.json_schema.formats import FORMATS
from dragoman.grammar.json_schema.subschema import Subschema, collect_reachable
from dragoman.grammar.regex.compiler import parse_regex

_ALL_OF_SUFFIX = re.compile(r"(?:/allOf/\d+)+\Z")
_LOCAL_TIME = r"[0-9]{2}:[0-9]{2}(?::[0-9]{2}(?:[.,][0-9]+)?)?"
_OPTIONAL_OFFSET = "(?:[Zz]|[+-][0-9]{2}(?::?[0-9]{2})?)?"
_LOCAL_PATTERNS = {
    "time": _LOCAL_TIME,
    "date-time": f"[0-9]{{4}}-[0-9]{{2}}-[0-9]{{2}}[Tt ]{_LOCAL_TIME}",
}


def find_contradicted_formats(
    subschemas: Mapping[str, Subschema], patterns: Mapping[str, Regex]
) -> Iterator[str]:
    """Yield the pointer of each subschema whose `format` is contradicted.

    `subschemas` is keyed by pointer. A pattern may also come from `allOf` or `$ref`.
    """
    budget = Budget(300_000)

    @cache
    def is_contradicted(format_name: str, pattern: str) -> bool:
        tree = patterns[pattern].tree
        if is_empty(make_intersection(tree, FORMATS[format_name].tree), budget):
            return True
        return format_name in _LOCAL_PATTERNS and _describes_local_time(tree, format_name, budget)

    for pointer, schema in subschemas.items():
        if format_name := schema.get("format"):
            outermost = subschemas.get(_ALL_OF_SUFFIX.sub("", pointer), schema)
            if any(
                is_contradicted(format_name, conjunct["pattern"])
                for conjunct in collect_reachable([schema, outermost], Subschema.iter_conjuncts)
                if "pattern" in conjunct
            ):
                yield pointer


def _describes_local_time(tree: Node, format_name: str, budget: Budget) -> bool:
    """Return whether `tree` matches only ISO 8601 times, including some without an offset.

    Such a pattern, like that of zod's local date-time, makes optional what the format requires.
    A partial pattern, such as `^2024-`, says nothing about the offset.
    """
    local, non_time = _build_time_languages(format_name)
    return not is_empty(make_intersection(tree, local), budget) and is_empty(
        make_intersection(tree, non_time), budget
    )


@cache
def _build_time_languages(format_name: str) -> tuple[Node, Node]:
    """Return the local times, and the strings that are not a time with or without an offset."""
    pattern = _LOCAL_PATTERNS[format_name]
    return parse_regex(pattern).tree, make_complement(parse_regex(pattern + _OPTIONAL_OFFSET).tree)
