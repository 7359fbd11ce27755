"""Analysis of an object's additional properties: their possible names, and their value schemas.

Partition refinement splits the names into classes that match the same `patternProperties`.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import islice
from typing import NamedTuple, Protocol

from dragoman.contract.grammar_spec import Alternatives, Literal, Node
from dragoman.grammar.ir import (
    ANY_TEXT,
    NOTHING,
    analyze_node,
    make_alternatives,
    make_complement,
    make_intersection,
)
from dragoman.grammar.ir.analysis import UNBOUNDED
from dragoman.grammar.ir.budget import Budget, BudgetExceeded
from dragoman.grammar.ir.dfa import is_empty
from dragoman.grammar.json_schema.contains_automaton import ContainsAutomaton, is_within_state_limit
from dragoman.grammar.json_schema.intersection import PROPERTY_KEYWORDS, Intersector, add_guard
from dragoman.grammar.json_schema.normal_form import (
    UNLIMITED,
    ArraySchema,
    ContainsConstraint,
    Disjunct,
    EnumSchema,
    ObjectSchema,
    PresenceClause,
    StringSchema,
)
from dragoman.grammar.json_schema.property_automaton import PropertyAutomaton
from dragoman.grammar.json_schema.resolved_schema import TYPE_SCHEMAS, ResolvedSchema
from dragoman.grammar.json_schema.subschema import (
    FALSE_SCHEMA,
    TRUE_SCHEMA,
    Conjunction,
    Subschema,
    conjoin,
)
from dragoman.grammar.regex.lexer import build_lexeme

MAX_NAME_CLASSES = 32
MAX_ENUMERATED_NAMES = 24
MAX_WITNESS_DISJUNCTS = 32

_MAX_ENUMERATED_NAME_LENGTH = 64
_UNDECLARED_PROPERTY_KEYWORDS = ("patternProperties", "additionalProperties")


class Solver(Protocol):
    """The queries on nested schemas that the analysis needs. `SchemaSolver` implements them."""

    @property
    def resolved_schema(self) -> ResolvedSchema: ...

    def get_dnf(self, conjunction: Conjunction) -> list[Disjunct]: ...

    def is_satisfiable(self, conjunction: Conjunction) -> bool: ...

    def has_instance(self, disjunct: Disjunct) -> bool: ...

    def build_string_language(self, disjunct: StringSchema) -> Node: ...


class PropertyNameClass(NamedTuple):
    """A regular language of names that match the same patterns, and the schemas of their values."""

    language: Node
    value_schemas: Conjunction


class PropertyNameAnalyzer:
    """Partitions additional property names, and builds the automata that depend on the result."""

    def __init__(self, solver: Solver, intersector: Intersector, budget: Budget) -> None:
        self._solver = solver
        self._intersector = intersector
        self._budget = budget
        self._partitions: dict[tuple[Conjunction, Conjunction], list[PropertyNameClass] | None] = {}

    def get_name_classes(
        self, disjunct: ObjectSchema, witness_ids: Conjunction = ()
    ) -> list[PropertyNameClass]:
        """Return the satisfiable classes of additional properties.

        The classes satisfy each witness whose guard schema is in `witness_ids`. Their languages
        still include the declared names.
        """
        name_schemas, witness_schemas = disjunct.name_schemas, list[Subschema]()
        for witness in disjunct.witnesses:
            if witness.guard.schema in witness_ids:
                name_schemas = conjoin(name_schemas, witness.name_schema)
                witness_schemas.append(witness.value_schema)
        classes = self._get_partition(disjunct.applied_subschemas, name_schemas)
        if classes is None:
            classes = self._get_partition((), name_schemas) or []
        classes = [
            PropertyNameClass(language, reduce(conjoin, witness_schemas, value_schemas))
            for language, value_schemas in classes
        ]
        return [
            name_class
            for name_class in classes
            if self._solver.is_satisfiable(name_class.value_schemas)
            and self._has_undeclared_name(disjunct, name_class)
        ]

    def build_property_automaton(self, disjunct: ObjectSchema) -> PropertyAutomaton:
        allowed_keys = {
            key
            for key, value_schemas in disjunct.properties.items()
            if self._solver.is_satisfiable(value_schemas)
        }
        if not self.get_name_classes(disjunct):
            return PropertyAutomaton(
                disjunct, allowed_keys, additional_counts=range(0 if disjunct.witnesses else 1)
            )
        candidate_counts = range(1, len(disjunct.witnesses) + 1)
        sufficient_counts = (
            count
            for count in candidate_counts
            if self.build_witness_automaton(disjunct, range(count + 1)).is_satisfiable
        )
        min_count = next(sufficient_counts, UNLIMITED + 1) if disjunct.witnesses else 0
        return PropertyAutomaton(
            disjunct, allowed_keys, additional_counts=range(min_count, UNLIMITED + 1)
        )

    def build_witness_automaton(
        self, disjunct: ObjectSchema, additional_counts: range
    ) -> ContainsAutomaton:
        """Return the automaton for sequences of additional properties that satisfy all witnesses.

        Its transitions are labelled with `witness_ids` for `get_name_classes`.
        """
        array = _model_witnesses_as_array(disjunct, additional_counts.start, additional_counts[-1])
        return ContainsAutomaton(
            array,
            array.max_size,
            lambda witness_ids: bool(self.get_name_classes(disjunct, witness_ids)),
        )

    def legalize_object(self, disjunct: ObjectSchema, pointer: str) -> list[ObjectSchema]:
        """Rewrite `disjunct` to equivalent disjuncts that lowering supports.

        Small finite sets of names become declared properties, the remaining witnesses refer to
        additional properties only, and whatever exceeds a limit becomes a guard.
        """
        witness_name_schemas = (
            (*disjunct.name_schemas, witness.name_schema) for witness in disjunct.witnesses
        )
        for name_schemas in filter(None, [disjunct.name_schemas, *witness_name_schemas]):
            name_dnf = self._get_name_dnf(name_schemas)
            enum_names = [
                key
                for enum in name_dnf
                if isinstance(enum, EnumSchema)
                for key in enum.values.values()
            ]
            disjunct = self._intersector.declare_properties(disjunct, enum_names)
            if any(name_disjunct.guards for name_disjunct in name_dnf):
                guard_schema = Subschema(
                    {"propertyNames": Subschema({"allOf": [TRUE_SCHEMA, *disjunct.name_schemas]})},
                    pointer,
                )
                disjunct = _move_dependencies_to_guards(
                    add_guard(disjunct, "propertyNames", guard_schema), pointer
                )
        classes = self._get_partition(disjunct.applied_subschemas, disjunct.name_schemas)
        for language, _ in classes or ():
            disjunct = self._intersector.declare_properties(
                disjunct, _enumerate_small_language(language)
            )
        if classes is None:
            for schema in disjunct.applied_subschemas:
                disjunct = add_guard(
                    disjunct, "patternProperties", schema.select_keywords(*PROPERTY_KEYWORDS)
                )
        try:
            dnf = self._expand_witnesses(disjunct)
            for expanded in dnf:
                if expanded.has_interdependent_properties:  # Built only to check the state limit.
                    PropertyAutomaton(
                        expanded, expanded.properties, additional_counts=range(UNLIMITED + 1)
                    )
        except BudgetExceeded:
            dnf = [_move_dependencies_to_guards(disjunct, pointer)]
        return dnf

    def _expand_witnesses(self, disjunct: ObjectSchema) -> list[ObjectSchema]:
        """Split on which property satisfies each witness: a declared one, or an additional one."""
        dnf = [replace(disjunct, witnesses=())] if disjunct.witnesses else [disjunct]
        for witness in disjunct.witnesses:
            classes = self._get_partition(
                disjunct.applied_subschemas, conjoin(disjunct.name_schemas, witness.name_schema)
            )
            if classes is None or not is_within_state_limit(
                _model_witnesses_as_array(disjunct, disjunct.min_size, disjunct.max_size)
            ):
                raise BudgetExceeded
            keys = [
                key
                for key in disjunct.properties
                if self._solver.resolved_schema.is_valid((witness.name_schema,), key)
            ]
            can_be_additional = any(
                self._has_undeclared_name(disjunct, name_class) for name_class in classes
            )
            if keys and not (can_be_additional or witness.value_schema):
                clause = PresenceClause(frozenset(), frozenset(keys), witness.guard)
                dnf = [self._intersector.add_clause(branch, clause, keys) for branch in dnf]
                continue
            if len(dnf) * (len(keys) + can_be_additional) > MAX_WITNESS_DISJUNCTS:
                raise BudgetExceeded
            dnf = [
                *(
                    self._intersector.require_property(branch, key, witness.value_schema)
                    for branch in dnf
                    for key in keys
                ),
                *(
                    replace(branch, witnesses=(*branch.witnesses, witness))
                    for branch in dnf
                    if can_be_additional
                ),
            ]
        return dnf

    def _has_undeclared_name(self, disjunct: ObjectSchema, name_class: PropertyNameClass) -> bool:
        if analyze_node(name_class.language).max_length == UNBOUNDED:
            return True
        declared_names = Alternatives(tuple(map(Literal, disjunct.properties)))
        return not is_empty(
            make_intersection(name_class.language, make_complement(declared_names)), self._budget
        )

    def _get_name_dnf(self, name_schemas: Conjunction) -> list[Disjunct]:
        return self._solver.get_dnf((TYPE_SCHEMAS["string"], *name_schemas))

    def _build_name_language(self, name_schemas: Conjunction) -> Node:
        """Return the valid names, except for enum values, which become declared properties."""
        if not name_schemas:
            return ANY_TEXT
        strings = (
            disjunct
            for disjunct in self._get_name_dnf(name_schemas)
            if isinstance(disjunct, StringSchema)
        )
        return make_alternatives(
            *map(self._solver.build_string_language, filter(self._solver.has_instance, strings))
        )

    def _get_partition(
        self, schemas: Conjunction, name_schemas: Conjunction
    ) -> list[PropertyNameClass] | None:
        """Return None if a pattern is not regular, or if there are too many classes."""
        schemas = tuple(
            [
                schema
                for schema in schemas
                if not schema.keys().isdisjoint(_UNDECLARED_PROPERTY_KEYWORDS)
            ]
        )
        if (schemas, name_schemas) not in self._partitions:
            self._partitions[schemas, name_schemas] = self._partition_names(
                self._build_name_language(name_schemas), schemas
            )
        return self._partitions[schemas, name_schemas]

    def _partition_names(
        self, language: Node, schemas: Conjunction
    ) -> list[PropertyNameClass] | None:
        classes = [PropertyNameClass(language, ())] if language is not NOTHING else []
        for schema in schemas:
            unmatched, matched = classes, list[PropertyNameClass]()
            for pattern, value_schema in schema.get("patternProperties", {}).items():
                regex = self._solver.resolved_schema.patterns[pattern]
                if not regex.exact or len(unmatched) + len(matched) > MAX_NAME_CLASSES:
                    return None
                matching = list(
                    self._restrict_classes([*unmatched, *matched], regex.tree, value_schema)
                )
                complement = make_complement(regex.tree)
                unmatched = list(self._restrict_classes(unmatched, complement, TRUE_SCHEMA))
                matched = [*self._restrict_classes(matched, complement, TRUE_SCHEMA), *matching]
            additional_schema = schema.get("additionalProperties", TRUE_SCHEMA)
            classes = [*matched, *self._restrict_classes(unmatched, ANY_TEXT, additional_schema)]
        return classes

    def _restrict_classes(
        self, classes: list[PropertyNameClass], names: Node, value_schema: Subschema
    ) -> Iterator[PropertyNameClass]:
        """Intersect each class with `names` and `value_schema`, and drop the empty results."""
        for language, value_schemas in classes if value_schema is not FALSE_SCHEMA else ():
            restricted = make_intersection(language, names)
            if names is ANY_TEXT or not is_empty(restricted, self._budget):
                yield PropertyNameClass(restricted, conjoin(value_schemas, value_schema))


def _enumerate_small_language(language: Node) -> list[str]:
    """Return every name in `language` if there are at most `MAX_ENUMERATED_NAMES`, else none.

    An object could exhaust so few names, and a rule for additional properties cannot detect that.
    """
    if analyze_node(language).max_length <= _MAX_ENUMERATED_NAME_LENGTH:
        with suppress(BudgetExceeded):
            lexeme = build_lexeme(language)
            names = list(islice(lexeme.iter_suffixes(lexeme.start), MAX_ENUMERATED_NAMES + 1))
            if len(names) <= MAX_ENUMERATED_NAMES:
                return names
    return []


def _model_witnesses_as_array(disjunct: ObjectSchema, min_size: int, max_size: int) -> ArraySchema:
    """Return an array with one item per additional property, and one `contains` per witness."""
    return ArraySchema(
        min_size=min_size,
        max_size=max_size,
        contains=tuple(ContainsConstraint(witness.guard.schema) for witness in disjunct.witnesses),
    )


def _move_dependencies_to_guards(disjunct: ObjectSchema, pointer: str) -> ObjectSchema:
    """Replace the size bounds, clauses and witnesses of `disjunct` by guards."""
    if disjunct.min_size or disjunct.max_size < UNLIMITED:
        size_schema = Subschema(
            {"minProperties": disjunct.min_size, "maxProperties": disjunct.max_size}, pointer
        )
        disjunct = add_guard(
            disjunct, "minProperties" if disjunct.min_size else "maxProperties", size_schema
        )
    guards = (*disjunct.guards, *disjunct.fallback_guards)
    return replace(
        disjunct, guards=guards, clauses=(), witnesses=(), min_size=0, max_size=UNLIMITED
    )
