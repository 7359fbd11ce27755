"""Static cost analysis of a JSON Schema, to decide whether validation needs a worker process.

The cost of a schema bounds the work for one character of an instance. It is the heaviest path from
the root to a node of the instance, where every subschema that applies on the way adds its weight.
It therefore also bounds the validator's stack depth. Patterns must compile, within a size limit,
for a regex engine that runs in linear time.

Numbers have a second cost, computed in the same way. They are compared exactly, in time that
depends on their digits in positional notation, so the six characters of `1e-999` cost a thousand.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from graphlib import TopologicalSorter
from typing import Any

from jsonschema_rs import Draft202012Validator, RegexOptions
from pydantic_core import to_json

from dragoman.contract.grammar_spec import GrammarSpec, JsonSchemaNode
from dragoman.grammar.json_schema.compiler import get_resolved_schema
from dragoman.grammar.json_schema.resolved_schema import ResolvedSchema
from dragoman.grammar.json_schema.subschema import Subschema, collect_reachable, to_plain_data
from dragoman.grammar.json_schema.values import MAX_DEPTH, format_positional
from dragoman.grammar.runtime.json_validator import JsonValidator

MAX_COST = 1_000
MAX_WORK = 500_000
"""The limit on cost times characters. A unit of work takes at most some tens of nanoseconds."""
MAX_NUMBER_WORK = 15_000
"""The limit on number cost times the instance's number weight. A unit takes about a microsecond."""
MAX_CHARACTERS = 32 << 10
MAX_SCHEMA_BYTES = 64 << 10
MAX_PATTERNS = 32
MAX_TOTAL_PATTERN_CHARACTERS = 2048

_PATTERN_BYTES = 32 << 10
"""The limit on a compiled pattern, and again on the cache of its lazy DFA."""
_PATTERN_WEIGHT = 100
"""Without its DFA, a pattern of that size visits up to about 1,000 NFA states per character."""
_ARITHMETIC_WEIGHT = 10
"""For a keyword that may need arbitrary precision, a format's parser or a hash of every item."""
_ARITHMETIC_KEYWORDS = frozenset({"multipleOf", "format", "uniqueItems"})
_LISTED_BYTES_PER_WEIGHT = 64
_UNBOUNDED_KEYWORDS = frozenset({"unevaluatedItems", "unevaluatedProperties"})
"""These evaluate their sibling applicators again, which the analysis does not model."""
_UNBOUNDED_FORMATS = frozenset({"regex", "idn-hostname", "idn-email"})
_COMPARING_KEYWORDS = (
    *("enum", "const", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
)
_UNIQUE_ITEMS_COMPARISONS = 7
"""Per item. The validator compares all pairs in an array of up to 15 items, and hashes others."""
_DIGITS_PER_WEIGHT = 12
_MAX_WEIGHT_PER_CHARACTER = 17
"""That of `1e999`. The parser rejects a number whose exponent is greater than 1,000."""
_FLOAT_DIGITS = 15
"""Longer numbers may be distinct and still round to the same float, which is what gets hashed."""
_NUMBER_PATTERN = re.compile(r"(?<![^\s\[,:])-?([0-9.]+)(?:[eE][-+]?0*([0-9]{0,5}))?")
"""Captures the mantissa and the exponent of every JSON number, and of some text in strings."""


@dataclass(frozen=True, slots=True)
class InlinePlan:
    """A schema that is cheap to build and to evaluate, as plain data that can be pickled."""

    schema: dict[str, Any]
    max_characters: int
    """The longest instance whose validation is within `MAX_WORK`."""
    size_bytes: int
    """An upper estimate of the validator's memory."""
    number_cost: int
    """The highest weight of the comparisons that apply to one number of an instance."""
    has_unique_items: bool

    def is_cheap(self, text: str) -> bool:
        """Return whether `is_valid` is within the limits for `text`. An error report may not be."""
        if len(text) > self.max_characters:
            return False
        max_collisions = self.has_unique_items * len(text) // _FLOAT_DIGITS
        max_work = self.number_cost * _MAX_WEIGHT_PER_CHARACTER * len(text) * (1 + max_collisions)
        if max_work <= MAX_NUMBER_WORK:
            return True
        weight = collision_count = 0
        for mantissa, exponent in _NUMBER_PATTERN.findall(text):
            digit_count = len(mantissa) + int(exponent or 0)
            weight += 1 + digit_count // _DIGITS_PER_WEIGHT
            collision_count += self.has_unique_items and digit_count > _FLOAT_DIGITS
        return self.number_cost * weight * (1 + collision_count) <= MAX_NUMBER_WORK

    def build_validator(self) -> JsonValidator:
        options = RegexOptions(size_limit=_PATTERN_BYTES, dfa_size_limit=_PATTERN_BYTES)
        return JsonValidator(
            Draft202012Validator(
                self.schema, offline=True, validate_formats=True, pattern_options=options
            )
        )


def plan_inline_validation(spec: GrammarSpec) -> InlinePlan | None:
    """Return a plan if `spec` is one JSON Schema whose validation is provably cheap."""
    if not isinstance(spec.start, JsonSchemaNode):
        return None
    resolved_schema = get_resolved_schema(spec.start)
    return plan_subschema_validation(resolved_schema, resolved_schema.root)


def plan_subschema_validation(
    resolved_schema: ResolvedSchema, root: Subschema
) -> InlinePlan | None:
    schema_json = to_json(bundle := resolved_schema.bundle_definitions(root))
    if len(schema_json) > MAX_SCHEMA_BYTES:
        return None
    subschemas = collect_reachable([root], Subschema.iter_children)
    patterns = [pattern for schema in subschemas for pattern in _list_patterns(schema)]
    if (
        len(patterns) > MAX_PATTERNS
        or sum(map(len, patterns)) > MAX_TOTAL_PATTERN_CHARACTERS
        or (cost := _compute_cost(root, subschemas, _compute_weight)) > MAX_COST
    ):
        return None
    plan = InlinePlan(
        to_plain_data(bundle),
        min(MAX_WORK // cost, MAX_CHARACTERS),
        32 * len(schema_json) + 3 * _PATTERN_BYTES * len(patterns),
        _compute_cost(root, subschemas, _compute_number_weight),
        any(schema.get("uniqueItems") for schema in subschemas),
    )
    try:
        plan.build_validator()
    except ValueError:  # A pattern is too large, or needs backtracking.
        return None
    return plan


def _compute_cost(
    root: Subschema, subschemas: tuple[Subschema, ...], compute_weight: Callable[[Subschema], int]
) -> int:
    """Return the cost of `root`, by dynamic programming over the depth of the instance."""
    in_place_children = {schema: schema.get_in_place_children() for schema in subschemas}
    order = list(TopologicalSorter(in_place_children).static_order())
    weights = {schema: compute_weight(schema) for schema in order}
    previous_costs = dict.fromkeys(order, 0)
    for _ in range(MAX_DEPTH + 1):
        costs: dict[Subschema, int] = {}
        for schema in order:
            costs[schema] = (
                weights[schema]
                + sum(costs[child] for child in in_place_children[schema])
                + _compute_member_cost(schema, previous_costs)
            )
        if costs == previous_costs or costs[root] > MAX_NUMBER_WORK:
            break
        previous_costs = costs
    return costs[root]


def _compute_member_cost(schema: Subschema, costs: dict[Subschema, int]) -> int:
    """Return the highest cost that `schema` applies to one property or item."""
    exclusive = [
        *schema.get("properties", {}).values(),
        *schema.get("prefixItems", ()),
        *(schema[keyword] for keyword in ("additionalProperties", "items") if keyword in schema),
    ]
    cumulative = [
        *schema.get("patternProperties", {}).values(),
        *(schema[keyword] for keyword in ("contains", "propertyNames") if keyword in schema),
    ]
    return max(map(costs.__getitem__, exclusive), default=0) + sum(
        map(costs.__getitem__, cumulative)
    )


def _compute_weight(schema: Subschema) -> int:
    """Return the work of the keywords of `schema`, without its subschemas."""
    if schema.keys() & _UNBOUNDED_KEYWORDS or schema.get("format") in _UNBOUNDED_FORMATS:
        return MAX_COST + 1
    listed_values = [
        *(schema.get(keyword) for keyword in ("enum", "const", "required", "dependentRequired")),
        *schema.get("properties", ()),
    ]
    return (
        1
        + _PATTERN_WEIGHT * len(_list_patterns(schema))
        + _ARITHMETIC_WEIGHT * len(schema.keys() & _ARITHMETIC_KEYWORDS)
        + len(to_json(listed_values)) // _LISTED_BYTES_PER_WEIGHT
    )


def _compute_number_weight(schema: Subschema) -> int:
    """Return the work of the keywords of `schema` for one short number."""
    weight = ("integer" in schema.get("type", ())) + _UNIQUE_ITEMS_COMPARISONS * bool(
        schema.get("uniqueItems")
    )
    values = [schema.get(keyword) for keyword in _COMPARING_KEYWORDS]
    for value in values:
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int | float | Decimal) and not isinstance(value, bool):
            weight += 1 + len(format_positional(value)) // _DIGITS_PER_WEIGHT
    return weight


def _list_patterns(schema: Subschema) -> list[str]:
    own_patterns = [schema["pattern"]] if "pattern" in schema else []
    return [*own_patterns, *schema.get("patternProperties", ())]
