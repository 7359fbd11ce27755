"""Memoized DNF and satisfiability (non-emptiness) for the subschemas of one schema.

Satisfiability of a recursive schema is a least fixed point, computed by depth-first search: a
conjunction is assumed to be unsatisfiable while it is on the search stack. Guards are ignored.
"""

from collections.abc import Iterator
from dataclasses import replace

from dragoman.contract.grammar_spec import Alternatives, Literal, Node
from dragoman.grammar.ir import (
    ANY_CHAR,
    NOTHING,
    analyze_node,
    make_complement,
    make_intersection,
    make_repeat,
)
from dragoman.grammar.ir.budget import Budget
from dragoman.grammar.ir.dfa import is_empty
from dragoman.grammar.json_schema.contains_automaton import ContainsAutomaton, is_within_state_limit
from dragoman.grammar.json_schema.formats import FORMATS
from dragoman.grammar.json_schema.intersection import add_guard, restrict_size
from dragoman.grammar.json_schema.normal_form import (
    UNCONSTRAINED_DNF,
    UNLIMITED,
    ArraySchema,
    Disjunct,
    EnumSchema,
    NumberSchema,
    ObjectSchema,
    StringSchema,
)
from dragoman.grammar.json_schema.normalizer import DnfNormalizer
from dragoman.grammar.json_schema.numbers import SteppedRange
from dragoman.grammar.json_schema.property_names import PropertyNameAnalyzer
from dragoman.grammar.json_schema.resolved_schema import TYPE_SCHEMAS, ResolvedSchema
from dragoman.grammar.json_schema.subschema import (
    FALSE_SCHEMA,
    Conjunction,
    Subschema,
    collect_reachable,
    conjoin,
    get_pointer,
)

MAX_EXPANSION_STEPS = 300_000
MAX_LEXER_STRING_LENGTH = 65_536
"""The lexer needs one state per length, so a larger `maxLength` becomes a guard."""
MAX_ENUMERATED_MULTIPLES = 400

_NULL_SCHEMA = TYPE_SCHEMAS["null"]


class SchemaSolver:
    """Computes the DNF of conjunctions on demand, and decides which of them have an instance."""

    def __init__(
        self, resolved_schema: ResolvedSchema, max_expansion_steps: int = MAX_EXPANSION_STEPS
    ) -> None:
        self.resolved_schema = resolved_schema
        self.root = conjoin((), resolved_schema.root)
        self.normalizer = DnfNormalizer(
            resolved_schema, self._is_provably_empty, max_expansion_steps
        )
        self._dnf_cache: dict[Conjunction, list[Disjunct] | None] = {}
        """The value is None while the conjunction is being normalized."""
        self._satisfiability_cache: dict[Conjunction, bool] = {}
        self._assumed_unsatisfiable: set[Conjunction] = set()
        """Conjunctions that are unsatisfiable unless one in `_in_progress` is satisfiable."""
        self._in_progress: set[Conjunction] = set()
        self._string_emptiness_cache: dict[object, bool] = {}
        self._automaton_budget = Budget(300_000)
        self.property_names = PropertyNameAnalyzer(
            self, self.normalizer.intersector, self._automaton_budget
        )

    def get_satisfiable_dnf(self, conjunction: Conjunction) -> list[Disjunct]:
        """Return the disjuncts to generate: those that have an instance, and the implied type."""
        dnf = self.get_dnf(conjunction)
        if len(dnf) != 1 or not self._satisfiability_cache.get(conjunction):
            dnf = list(filter(self.has_instance, dnf))
        allows_every_type = len({disjunct.json_type for disjunct in dnf}) == len(UNCONSTRAINED_DNF)
        if allows_every_type and _implies_object_type(conjunction):
            objects: list[Disjunct] = [item for item in dnf if isinstance(item, ObjectSchema)]
            has_null = any(isinstance(item, EnumSchema) and None in item.values for item in dnf)
            if has_null and any(_NULL_SCHEMA in union for union in _list_unions(conjunction)):
                return [*objects, EnumSchema({None: None})]
            return objects
        return dnf

    def is_satisfiable(self, conjunction: Conjunction) -> bool:
        if conjunction in self._satisfiability_cache:
            return self._satisfiability_cache[conjunction]
        if conjunction in self._in_progress or conjunction in self._assumed_unsatisfiable:
            return False
        dnf = self.get_dnf(conjunction)
        self._in_progress.add(conjunction)
        # Reversed, so that scalars are tested before containers and the search rarely recurses.
        is_satisfiable = any(map(self.has_instance, reversed(dnf)))
        self._in_progress.remove(conjunction)
        if is_satisfiable:
            self._satisfiability_cache[conjunction] = True
            self._assumed_unsatisfiable.clear()
        elif self._in_progress:
            self._assumed_unsatisfiable.add(conjunction)
        else:
            self._satisfiability_cache |= dict.fromkeys(
                (conjunction, *self._assumed_unsatisfiable), False
            )
        return is_satisfiable

    def explain_unsatisfiability(self, conjunction: Conjunction) -> str:
        """Return the reason, with the pointer of the innermost unsatisfiable subschema."""
        visited, pointer, reason = {conjunction}, get_pointer(conjunction), "no value satisfies it"
        while True:
            dnf = self.get_dnf(conjunction)
            containers = [
                disjunct for disjunct in dnf if isinstance(disjunct, ArraySchema | ObjectSchema)
            ]
            children = (
                _iter_required_children(containers[0]) if len(containers) == len(dnf) == 1 else ()
            )
            conjunction = next((child for child in children if not self.is_satisfiable(child)), ())
            if conjunction in visited:
                reason = "it requires an infinitely nested value"
            elif conjunction == (FALSE_SCHEMA,):
                reason = "it requires a property or an item that it also forbids"
            elif conjunction:
                visited.add(conjunction)
                pointer = pointer if get_pointer(conjunction) == "#" else get_pointer(conjunction)
                continue
            return f"at {pointer}: {reason}"

    def build_string_language(self, disjunct: StringSchema) -> Node:
        """Return the regular language of the string's values, without quotes and escapes."""
        patterns = self.resolved_schema.patterns
        operands = [patterns[pattern].tree for pattern in disjunct.patterns]
        operands += (FORMATS[name].tree for name in disjunct.formats)
        implied_min = max((analyze_node(tree).min_length for tree in operands), default=0)
        implied_max = min((analyze_node(tree).max_length for tree in operands), default=UNLIMITED)
        max_length = (
            disjunct.max_size
            if disjunct.max_size < implied_max and disjunct.max_size <= MAX_LEXER_STRING_LENGTH
            else None
        )
        if max_length is not None or disjunct.min_size > implied_min:
            operands.append(make_repeat(ANY_CHAR, disjunct.min_size, max_length))
        operands += (
            make_complement(patterns[pattern].tree) for pattern in disjunct.negated_patterns
        )
        if disjunct.excluded_values:
            operands.append(
                make_complement(Alternatives(tuple(map(Literal, disjunct.excluded_values))))
            )
        return make_intersection(*operands)

    def get_dnf(self, conjunction: Conjunction) -> list[Disjunct]:
        """Return the legalized DNF of `conjunction`, including disjuncts without an instance."""
        if conjunction not in self._dnf_cache:
            self._dnf_cache[conjunction] = None
            dnf, pointer = (
                self.normalizer.normalize_conjunction(conjunction),
                get_pointer(conjunction),
            )
            self._dnf_cache[conjunction] = [
                result for disjunct in dnf for result in self._legalize_disjunct(disjunct, pointer)
            ]
        return self._dnf_cache[conjunction] or []

    def _is_provably_empty(self, disjunct: Disjunct, depth: int = 3) -> bool:
        """Test emptiness to a nesting `depth`. Unlike `has_instance`, safe during normalization."""
        if isinstance(disjunct, EnumSchema):
            return False
        if isinstance(disjunct, NumberSchema):
            return _is_number_empty(disjunct)
        if disjunct.min_size > disjunct.max_size:
            return True
        if isinstance(disjunct, StringSchema):
            return (
                bool(disjunct.patterns or disjunct.negated_patterns)
                and not disjunct.formats
                and self._is_string_empty(disjunct)
            )
        return any(
            self._is_provably_unsatisfiable(child, depth - 1)
            for child in _iter_required_children(disjunct)
        )

    def _is_provably_unsatisfiable(self, conjunction: Conjunction, depth: int) -> bool:
        if conjunction == (FALSE_SCHEMA,):
            return True
        if not depth or self._dnf_cache.get(conjunction, ()) is None:
            return False
        return all(
            self._is_provably_empty(disjunct, depth) for disjunct in self.get_dnf(conjunction)
        )

    def _is_string_empty(self, disjunct: StringSchema) -> bool:
        """Return whether no string satisfies `disjunct`. Simple cases need no automaton."""
        trees = [self.resolved_schema.patterns[pattern].tree for pattern in disjunct.patterns]
        trees += (FORMATS[name].tree for name in disjunct.formats)
        if len(trees) <= 1 and not (disjunct.negated_patterns or disjunct.excluded_values):
            if not trees:
                return False
            analysis = analyze_node(trees[0])
            is_conclusive = (
                analysis.is_boolean_free or disjunct.formats or disjunct.max_size == UNLIMITED
            )
            if is_conclusive and disjunct.min_size <= analysis.min_length <= disjunct.max_size:
                return trees[0] is NOTHING
        if (key := disjunct.cache_key) not in self._string_emptiness_cache:
            self._string_emptiness_cache[key] = is_empty(
                self.build_string_language(disjunct), self._automaton_budget
            )
        return self._string_emptiness_cache[key]

    def has_instance(self, disjunct: Disjunct) -> bool:
        if isinstance(disjunct, EnumSchema):
            return bool(disjunct.values)
        if isinstance(disjunct, NumberSchema):
            return not _is_number_empty(disjunct)
        if disjunct.min_size > disjunct.max_size:
            return False
        if isinstance(disjunct, StringSchema):
            return not self._is_string_empty(disjunct)
        if not all(map(self.is_satisfiable, _iter_required_children(disjunct))):
            return False
        if isinstance(disjunct, ArraySchema):
            if not (disjunct.min_size or disjunct.contains):
                return True
            max_items = self.compute_max_items(disjunct)
            return (
                ContainsAutomaton(disjunct, max_items, self.is_satisfiable).is_satisfiable
                if disjunct.contains
                else max_items >= disjunct.min_size
            )
        return (
            not disjunct.has_interdependent_properties
            or self.property_names.build_property_automaton(disjunct).is_satisfiable
        )

    def compute_max_items(self, disjunct: ArraySchema) -> int:
        """Return the bound implied by `maxItems`, unsatisfiable items and `uniqueItems`."""
        item_schemas = [*disjunct.prefix_items, disjunct.additional_items]
        max_items = next(
            (
                index
                for index, conjunction in enumerate(item_schemas)
                if not self.is_satisfiable(conjunction)
            ),
            UNLIMITED,
        )
        if (
            disjunct.unique_items_guard
            and (value_count := self._count_instances(disjunct.additional_items)) < UNLIMITED
        ):
            max_items = min(max_items, len(disjunct.prefix_items) + value_count)
        return min(max_items, disjunct.max_size)

    def _count_instances(self, conjunction: Conjunction) -> int:
        return sum(map(self.count_values, self.get_dnf(conjunction)))

    @staticmethod
    def count_values(disjunct: Disjunct) -> int:
        """Return an upper bound on the number of distinct instances."""
        if isinstance(disjunct, EnumSchema):
            return len(disjunct.values)
        if isinstance(disjunct, NumberSchema):
            return SteppedRange.from_disjunct(disjunct).size
        return UNLIMITED

    def _legalize_disjunct(self, disjunct: Disjunct, pointer: str) -> list[Disjunct]:
        """Replace the constraints that would make the grammar too large by guards."""
        match disjunct:
            case StringSchema() if MAX_LEXER_STRING_LENGTH < disjunct.max_size < UNLIMITED:
                guard_schema = Subschema({"maxLength": disjunct.max_size}, pointer)
                return [add_guard(disjunct, "maxLength", guard_schema)]
            case NumberSchema() if (
                disjunct.multiple_of and (numbers := SteppedRange.from_disjunct(disjunct)).step > 1
            ):
                return [_legalize_multiple_of(disjunct, numbers, pointer)]
            case ArraySchema() if disjunct.contains and not is_within_state_limit(disjunct):
                for schema, min_count, max_count in disjunct.contains:
                    keywords = {
                        "contains": schema,
                        "minContains": min_count,
                        "maxContains": max_count,
                    }
                    disjunct = add_guard(disjunct, "contains", Subschema(keywords, pointer))
                min_size = max(constraint.min_count for constraint in disjunct.contains)
                return [replace(restrict_size(disjunct, min_size), contains=())]
            case ObjectSchema():
                return list(self.property_names.legalize_object(disjunct, pointer))
        return [disjunct]


def _iter_required_children(disjunct: ArraySchema | ObjectSchema) -> Iterator[Conjunction]:
    """Yield the schemas of the properties or items that every instance has."""
    if isinstance(disjunct, ObjectSchema):
        return (schemas for key, schemas in disjunct.properties.items() if key in disjunct.required)
    return map(
        disjunct.get_item_schemas, range(min(disjunct.min_size, len(disjunct.prefix_items) + 1))
    )


def _implies_object_type(conjunction: Conjunction) -> bool:
    """Detect `properties` without `type`. Every non-object is valid, but an object is intended."""
    schemas = collect_reachable(conjunction, Subschema.iter_conjuncts)
    return any("properties" in schema and "type" not in schema for schema in schemas) or any(
        all(branch is _NULL_SCHEMA or _implies_object_type((branch,)) for branch in union)
        for union in _list_unions(conjunction)
    )


def _list_unions(conjunction: Conjunction) -> list[list[Subschema]]:
    """Return the branches of each `anyOf` and `oneOf` that always applies."""
    schemas = collect_reachable(conjunction, Subschema.iter_conjuncts)
    return [
        schema[keyword] for schema in schemas for keyword in ("anyOf", "oneOf") if keyword in schema
    ]


def _is_number_empty(disjunct: NumberSchema) -> bool:
    numbers = SteppedRange.from_disjunct(disjunct)
    has_only_integers = numbers.step % 10**numbers.scale == 0 or (
        numbers.size == 1 and numbers.low % 10**numbers.scale == 0
    )
    return not numbers.size or (disjunct.excludes_integers and has_only_integers)


def _legalize_multiple_of(disjunct: NumberSchema, numbers: SteppedRange, pointer: str) -> Disjunct:
    """Enumerate the multiples if there are few, and otherwise add a guard."""
    if numbers.size > MAX_ENUMERATED_MULTIPLES or disjunct.guards:
        return add_guard(
            disjunct, "multipleOf", Subschema({"multipleOf": disjunct.multiple_of}, pointer)
        )
    values = (
        value
        for value in numbers.iter_values()
        if not disjunct.excludes_integers or value != int(value)
    )
    return EnumSchema(
        {value: int(value) if disjunct.has_integer_type else value for value in values}
    )
