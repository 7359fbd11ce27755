"""The disjunctive normal form (DNF) of a schema: a union of disjuncts.

A disjunct is a finite set of values, or a set of constraints on one JSON type. It has no boolean
applicators. The schemas of its items and properties stay conjunctions, and are normalized lazily.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, ClassVar, NamedTuple

from dragoman.grammar.json_schema.subschema import Conjunction, Subschema, conjoin

UNLIMITED = 2**53


class Guard(NamedTuple):
    """A constraint that token masks cannot express. It is validated when the value is complete."""

    keyword: str
    schema: Subschema

    @property
    def pointer(self) -> str:
        return f"{self.schema.pointer}/{self.keyword}"


@dataclass(slots=True, eq=False)
class EnumSchema:
    """A finite set of values of any types, keyed by `make_equality_key`."""

    json_type: ClassVar[str] = "enum"
    values: dict[Hashable, Any]
    guards: tuple[Guard, ...] = ()


@dataclass(slots=True, eq=False)
class StringSchema:
    """Constraints on a string. Its size is counted in code points."""

    json_type: ClassVar[str] = "string"
    min_size: int = 0
    max_size: int = UNLIMITED
    patterns: tuple[str, ...] = ()
    formats: tuple[str, ...] = ()
    negated_patterns: tuple[str, ...] = ()
    excluded_values: tuple[str, ...] = ()
    guards: tuple[Guard, ...] = ()

    @property
    def cache_key(self) -> Hashable:
        return (
            self.min_size,
            self.max_size,
            self.patterns,
            self.formats,
            self.negated_patterns,
            self.excluded_values,
        )


class Bound(NamedTuple):
    """One end of a numeric range."""

    value: Decimal
    is_exclusive: bool = False


@dataclass(slots=True, eq=False)
class NumberSchema:
    """Constraints on a number."""

    json_type: ClassVar[str] = "number"
    lower: Bound = field(default=Bound(Decimal("-Infinity")))
    upper: Bound = field(default=Bound(Decimal("Infinity")))
    multiple_of: Decimal | None = None
    """`type: integer` counts as `multipleOf: 1`."""
    has_integer_type: bool = False
    """The schema has `type: integer`, which in draft 4 also rejects the literal 1.0."""
    excludes_integers: bool = False
    guards: tuple[Guard, ...] = ()


class ContainsConstraint(NamedTuple):
    """Bounds on the number of array items that match `schema`."""

    schema: Subschema
    min_count: int = 1
    max_count: int = UNLIMITED

    def constrain_item(self, item_schemas: Conjunction, *, is_match: bool) -> Conjunction:
        """Return `item_schemas` for an item that is, or is not, counted as a match.

        Without a `max_count`, an uncounted item may match too, so it needs no negation.
        """
        if is_match:
            return conjoin(item_schemas, self.schema)
        if self.max_count < UNLIMITED:
            return conjoin(item_schemas, self.schema.negation)
        return item_schemas


@dataclass(slots=True, eq=False)
class ArraySchema:
    """Constraints on an array."""

    json_type: ClassVar[str] = "array"
    prefix_items: tuple[Conjunction, ...] = ()
    additional_items: Conjunction = ()
    min_size: int = 0
    max_size: int = UNLIMITED
    unique_items_guard: Guard | None = None
    contains: tuple[ContainsConstraint, ...] = ()
    applied_subschemas: Conjunction = ()
    """The subschemas whose `prefixItems` and `items` have been applied."""
    guards: tuple[Guard, ...] = ()

    def get_item_schemas(self, index: int) -> Conjunction:
        return self.prefix_items[index] if index < len(self.prefix_items) else self.additional_items


class PresenceClause(NamedTuple):
    """Satisfied if any of `absent_keys` is absent, or any of `present_keys` is present."""

    absent_keys: frozenset[str]
    present_keys: frozenset[str]
    guard: Guard
    """The equivalent guard, used if the clauses need too many automaton states."""
    is_complemented: bool = False
    """If true, the clause is satisfied by any present key that is not in `present_keys`."""


class Witness(NamedTuple):
    """Requires at least one property whose name and value match these schemas.

    It results from negating `propertyNames`, `patternProperties` or `additionalProperties`.
    """

    name_schema: Subschema
    value_schema: Subschema
    guard: Guard
    """The equivalent guard. Its schema also identifies the witness in a `ContainsAutomaton`."""


@dataclass(slots=True, eq=False)
class ObjectSchema:
    """Constraints on an object. Declared properties are generated first, in order."""

    json_type: ClassVar[str] = "object"
    properties: dict[str, Conjunction] = field(default_factory=dict)
    """The declared properties: all that any keyword names. The others are additional properties."""
    required: frozenset[str] = frozenset()
    applied_subschemas: Conjunction = ()
    """The subschemas whose property keywords have been applied. They constrain any further key."""
    name_schemas: Conjunction = ()
    """The values of `propertyNames`."""
    min_size: int = 0
    max_size: int = UNLIMITED
    clauses: tuple[PresenceClause, ...] = ()
    witnesses: tuple[Witness, ...] = ()
    guards: tuple[Guard, ...] = ()

    @property
    def has_interdependent_properties(self) -> bool:
        """Whether the presence of one property can depend on the presence of others."""
        has_size_bound = self.min_size > len(self.required) or self.max_size < UNLIMITED
        return has_size_bound or bool(self.fallback_guards)

    @property
    def fallback_guards(self) -> tuple[Guard, ...]:
        """The guards that are equivalent to `clauses` and `witnesses`."""
        return tuple(clause.guard for clause in self.clauses) + tuple(
            witness.guard for witness in self.witnesses
        )


Disjunct = EnumSchema | StringSchema | NumberSchema | ArraySchema | ObjectSchema

UNCONSTRAINED_DNF: tuple[Disjunct, ...] = (
    ObjectSchema(),
    ArraySchema(),
    StringSchema(),
    NumberSchema(),
    EnumSchema({None: None, (bool, True): True, (bool, False): False}),
)
"""The DNF of the schema `true`."""
