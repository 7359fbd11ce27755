"""Expansion of `allOf`, `anyOf`, `oneOf`, `not`, `if` and related applicators into DNF.

The disjuncts of a conjunction, together with their guards, accept exactly its valid instances.
DNF can grow exponentially, so a keyword whose expansion exceeds a limit becomes a guard instead.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

from dragoman.grammar.ir.budget import Budget
from dragoman.grammar.json_schema.intersection import (
    Intersector,
    add_guard,
    apply_item_schemas,
    filter_values,
)
from dragoman.grammar.json_schema.keywords import TYPE_NAMES
from dragoman.grammar.json_schema.negation import Negator
from dragoman.grammar.json_schema.normal_form import (
    UNCONSTRAINED_DNF,
    ArraySchema,
    Disjunct,
    EnumSchema,
    ObjectSchema,
)
from dragoman.grammar.json_schema.resolved_schema import ResolvedSchema
from dragoman.grammar.json_schema.subschema import (
    TRUE_SCHEMA,
    Conjunction,
    Subschema,
    collect_reachable,
    conjoin,
)

MAX_NEGATION_DISJUNCTS = 24
"""The most disjuncts that negating one subschema may produce from one disjunct."""
MAX_DNF_WEIGHT = 2_500
"""The limit on `_compute_weight` for the expansion of one keyword."""
MAX_STEPS = 1_500_000

_BRANCHING_KEYWORDS = ("anyOf", "oneOf", "if", "dependentSchemas", "not")
_UNEVALUATED_KEYWORDS = {"object": "unevaluatedProperties", "array": "unevaluatedItems"}
_ADDITIONAL_KEYWORDS = {"object": "additionalProperties", "array": "items"}
_EXPANDED_KEYWORDS = {*_BRANCHING_KEYWORDS, *_UNEVALUATED_KEYWORDS.values()}
_INITIAL_DNF_BY_TYPE = {
    type_name: [disjunct for disjunct in UNCONSTRAINED_DNF if disjunct.json_type == json_type]
    for type_name, json_type in zip(
        TYPE_NAMES, ("enum",) * 2 + ("number",) * 2 + TYPE_NAMES[4:], strict=True
    )
}

Dnf = list[Disjunct]


class _DnfLimitExceeded(Exception):
    """The keyword that is being expanded must become a guard."""


class DnfNormalizer:
    """Converts conjunctions of subschemas to DNF.

    `is_provably_empty` prunes disjuncts. It may miss empty ones, but must never report one that
    has an instance. After `max_expansion_steps`, negations and conditionals become guards. After
    `MAX_STEPS`, BudgetExceeded is raised.
    """

    def __init__(
        self,
        resolved_schema: ResolvedSchema,
        is_provably_empty: Callable[[Disjunct], bool],
        max_expansion_steps: int,
    ) -> None:
        self.intersector = Intersector(resolved_schema)
        self._budget = Budget(MAX_STEPS)
        self._max_expansion_steps = max_expansion_steps
        self._resolved_schema = resolved_schema
        self._negator = Negator(resolved_schema, self.intersector)
        self._is_provably_empty = is_provably_empty
        self._discriminators: dict[Subschema, dict[str, EnumSchema]] = {}

    @property
    def step_count(self) -> int:
        return MAX_STEPS - self._budget.remaining_steps

    def normalize_conjunction(self, conjunction: Conjunction) -> Dnf:
        type_value = conjunction[0].get("type") if conjunction else None
        initial_dnf = (
            _INITIAL_DNF_BY_TYPE[type_value] if isinstance(type_value, str) else UNCONSTRAINED_DNF
        )
        return self._intersect_dnf(list(initial_dnf), conjunction)

    def _intersect_dnf(self, dnf: Dnf, conjunction: Conjunction) -> Dnf:
        """Return the DNF of `dnf` AND `conjunction`.

        Negations are expanded last, because a more constrained disjunct has fewer violations.
        """
        is_flat = len(conjunction) == 1 and conjunction[0].keys().isdisjoint(("$ref", "allOf"))
        schemas = (
            conjunction if is_flat else collect_reachable(conjunction, Subschema.iter_conjuncts)
        )
        for schema in schemas:
            self._budget.spend_steps(_compute_weight(dnf) + len(schema.get("properties", ())))
            dnf = [
                result
                for disjunct in dnf
                if (result := self.intersector.intersect_subschema(disjunct, schema))
            ]
        if all(map(_EXPANDED_KEYWORDS.isdisjoint, schemas)):
            return dnf
        for keyword in _BRANCHING_KEYWORDS:
            for schema in schemas:
                if keyword in schema:
                    dnf = self._apply_branching_keyword(dnf, schema, keyword)
        for schema in schemas:
            if not schema.keys().isdisjoint(_UNEVALUATED_KEYWORDS.values()):
                dnf = [
                    result
                    for disjunct in dnf
                    for result in self._apply_unevaluated_keyword(disjunct, schema)
                ]
        return dnf

    def _apply_branching_keyword(self, dnf: Dnf, schema: Subschema, keyword: str) -> Dnf:
        """Expand `keyword`, or add it as a guard if the expansion exceeds a limit."""
        if keyword == "dependentSchemas" and len(schema[keyword]) > 1:
            for key, dependent_schema in schema[keyword].items():
                dnf = self._apply_branching_keyword(
                    dnf, Subschema({keyword: {key: dependent_schema}}, schema.pointer), keyword
                )
            return dnf
        guard_schema = schema.select_keywords(
            keyword, *(("then", "else") if keyword == "if" else ())
        )
        large_enums = [
            disjunct
            for disjunct in dnf
            if isinstance(disjunct, EnumSchema) and len(disjunct.values) > MAX_NEGATION_DISJUNCTS
        ]
        if large_enums:  # Filtering them with the validator is faster than expanding the keyword.
            others = self._apply_branching_keyword(
                [disjunct for disjunct in dnf if disjunct not in large_enums], schema, keyword
            )
            return others + [
                result
                for disjunct in large_enums
                for result in self._apply_guard(disjunct, keyword, guard_schema)
            ]
        try:
            expanded = _merge_disjuncts(self._expand_keyword(dnf, schema, keyword)) if dnf else []
            if len(dnf) > len(UNCONSTRAINED_DNF) and len(expanded) > len(dnf):
                self._check_dnf_limit(expanded)
        except _DnfLimitExceeded:
            return [
                result
                for disjunct in dnf
                for result in self._apply_guard(disjunct, keyword, guard_schema)
            ]
        return expanded

    def _apply_guard(self, disjunct: Disjunct, keyword: str, schema: Subschema) -> Dnf:
        """Add `schema` as a guard. An enum is filtered immediately instead."""
        if not isinstance(disjunct, EnumSchema):
            return [add_guard(disjunct, keyword, schema)]
        result = filter_values(disjunct, self._resolved_schema.get_validator(schema).is_valid)
        return [result] if result else []

    def _expand_keyword(self, dnf: Dnf, schema: Subschema, keyword: str) -> Iterator[Disjunct]:
        value = schema[keyword]
        match keyword:
            case "anyOf":
                for branch in value:
                    yield from self._intersect_dnf(dnf, (branch,))
            case "oneOf":
                for index, branch in enumerate(value):
                    branch_dnf = self._intersect_dnf(dnf, (branch,))
                    other_branches = value[:index] + value[index + 1 :]
                    yield from self._subtract_branches(
                        branch_dnf, other_branches, "oneOf", schema.select_keywords("oneOf")
                    )
            case "not":
                yield from self._subtract_from_dnf(dnf, value)
            case "if":
                self._check_dnf_limit(dnf)
                yield from self._intersect_dnf(dnf, (value, schema.get("then", TRUE_SCHEMA)))
                yield from self._subtract_from_dnf(
                    self._intersect_dnf(dnf, (schema.get("else", TRUE_SCHEMA),)), value
                )
            case _:  # `dependentSchemas`, with at most one entry.
                self._check_dnf_limit(dnf)
                for disjunct in dnf:
                    if isinstance(disjunct, EnumSchema):
                        yield from self._apply_guard(
                            disjunct, keyword, schema.select_keywords(keyword)
                        )
                        continue
                    if not (isinstance(disjunct, ObjectSchema) and value):
                        yield disjunct
                        continue
                    [(key, dependent_schema)] = value.items()
                    yield from self._intersect_dnf(
                        [self.intersector.require_property(disjunct, key)], (dependent_schema,)
                    )
                    if key not in disjunct.required:
                        yield self.intersector.forbid_property(disjunct, key)

    def _subtract_branches(
        self, dnf: Dnf, branches: list[Subschema], keyword: str, guard_schema: Subschema
    ) -> Iterator[Disjunct]:
        """Yield the DNF of `dnf` minus all `branches`, with `guard_schema` as the fallback."""
        for disjunct in dnf:
            remainder = [disjunct]
            self._budget.spend_steps(len(branches) // 4)
            try:
                for branch in branches:
                    if not self.differs_by_discriminator(disjunct, branch):
                        remainder = self._subtract_from_dnf(remainder, branch)
                        self._check_dnf_limit(remainder, MAX_NEGATION_DISJUNCTS)
            except _DnfLimitExceeded:
                remainder = self._apply_guard(disjunct, keyword, guard_schema)
            yield from remainder

    def differs_by_discriminator(self, disjunct: Disjunct, branch: Subschema) -> bool:
        """Return whether a required property has disjoint constants in `disjunct` and `branch`.

        This is the fast path for a discriminated union, the most common use of `oneOf`.
        """
        if not isinstance(disjunct, ObjectSchema):
            return False
        if branch not in self._discriminators:
            self._discriminators[branch] = {
                key: enum
                for schema in collect_reachable([branch], Subschema.iter_conjuncts)
                for key, value_schema in schema.get("properties", {}).items()
                if (enum := self._find_enum(conjoin((), value_schema)))
            }
        for key, branch_enum in self._discriminators[branch].items():
            enum = self._find_enum(disjunct.properties[key]) if key in disjunct.required else None
            if enum and enum.values.keys().isdisjoint(branch_enum.values.keys()):
                return True
        return False

    def _find_enum(self, conjunction: Conjunction) -> EnumSchema | None:
        for schema in reversed(conjunction):
            if "const" in schema or "enum" in schema:
                return self.intersector.get_enum(schema)
        return None

    def _subtract_from_dnf(self, dnf: Dnf, schema: Subschema) -> Dnf:
        return [
            result for disjunct in dnf for result in self._subtract_from_disjunct(disjunct, schema)
        ]

    def _subtract_from_disjunct(self, disjunct: Disjunct, schema: Subschema) -> Dnf:
        """Return the DNF of `disjunct` AND NOT `schema`."""
        self._check_dnf_limit([disjunct])
        self._budget.spend_steps(2 * _compute_weight([disjunct]))
        overlap = self._intersect_dnf([disjunct], (schema,))
        if isinstance(disjunct, EnumSchema):
            removed = {
                key for enum in overlap if isinstance(enum, EnumSchema) for key in enum.values
            }
            values = {key: value for key, value in disjunct.values.items() if key not in removed}
            return [EnumSchema(values)] if values else []
        if all(map(self._is_provably_empty, overlap)):
            return [disjunct]
        violations = (
            *chain(
                self._negator.negate_assertions(disjunct, conjunct),
                self._negate_applicators(disjunct, conjunct),
            )
            for conjunct in collect_reachable([schema], Subschema.iter_conjuncts)
        )
        dnf = list(islice(filter(self._may_have_instance, violations), MAX_NEGATION_DISJUNCTS + 1))
        if disjunct in dnf:
            return [disjunct]
        if len(dnf) <= MAX_NEGATION_DISJUNCTS:
            return dnf
        return [add_guard(disjunct, "not", schema.negation)]

    def _may_have_instance(self, disjunct: Disjunct) -> bool:
        self._budget.spend_steps(_compute_weight([disjunct]))
        return not self._is_provably_empty(disjunct)

    def _negate_applicators(self, disjunct: Disjunct, schema: Subschema) -> Iterator[Disjunct]:
        """Yield the subsets of `disjunct` that violate a keyword that `Negator` does not handle."""
        for keyword in "anyOf", "oneOf":
            if branches := schema.get(keyword):
                no_branch_matches = Subschema({"anyOf": branches}, schema.pointer).negation
                yield from self._subtract_branches([disjunct], branches, "not", no_branch_matches)
        for index, branch in enumerate(branches := schema.get("oneOf", ())):
            branch_dnf = self._intersect_dnf([disjunct], (branch,))
            for other_branch in branches[:index]:
                self._check_dnf_limit(branch_dnf)
                yield from self._intersect_dnf(branch_dnf, (other_branch,))
        if "not" in schema:
            yield from self._intersect_dnf([disjunct], (schema["not"],))
        if "if" in schema and "then" in schema:
            yield from self._subtract_from_dnf(
                self._intersect_dnf([disjunct], (schema["if"],)), schema["then"]
            )
        if "if" in schema and "else" in schema:
            yield from self._subtract_from_dnf(
                self._subtract_from_dnf([disjunct], schema["if"]), schema["else"]
            )
        if isinstance(disjunct, ObjectSchema):
            for key, dependent_schema in schema.get("dependentSchemas", {}).items():
                yield from self._subtract_from_dnf(
                    [self.intersector.require_property(disjunct, key)], dependent_schema
                )
        if schema.get(_UNEVALUATED_KEYWORDS.get(disjunct.json_type, "")):
            yield add_guard(disjunct, "not", schema.negation)

    def _check_dnf_limit(self, dnf: Dnf, max_disjuncts: int = MAX_DNF_WEIGHT) -> None:
        exceeds_weight = len(dnf) > 1 and _compute_weight(dnf) > MAX_DNF_WEIGHT
        if (
            exceeds_weight
            or len(dnf) > max_disjuncts
            or self.step_count > self._max_expansion_steps
        ):
            raise _DnfLimitExceeded

    def _apply_unevaluated_keyword(self, disjunct: Disjunct, schema: Subschema) -> Dnf:
        """Rewrite `unevaluatedProperties` or `unevaluatedItems` to a static constraint.

        If the evaluated properties or items depend on the instance, the static constraint is an
        over-approximation and a guard is added.
        """
        if isinstance(disjunct, EnumSchema):
            return self._apply_guard(disjunct, "unevaluatedProperties", schema)
        keyword = _UNEVALUATED_KEYWORDS.get(disjunct.json_type, "")
        if not (
            isinstance(disjunct, ArraySchema | ObjectSchema)
            and (unevaluated_schema := schema.get(keyword))
        ):
            return [disjunct]
        annotating = collect_reachable([schema], Subschema.iter_annotating_children)
        unconditional = collect_reachable([schema], Subschema.iter_conjuncts)
        has_contains = isinstance(disjunct, ArraySchema) and any(
            "contains" in subschema for subschema in annotating
        )
        if has_contains or len(unconditional) < len(annotating):
            disjunct = add_guard(disjunct, keyword, schema)
        if has_contains or any(keyword in subschema for subschema in annotating[1:]):
            return [disjunct]
        # Every matching `anyOf` branch evaluates properties, not only this disjunct's own branch.
        any_of_branches = (*subschema.get("anyOf", ()) for subschema in annotating)
        possibly_matching = {
            *collect_reachable(any_of_branches, Subschema.iter_annotating_children),
            *unconditional,
            *disjunct.applied_subschemas,
        }
        evaluating = [subschema for subschema in annotating if subschema in possibly_matching]
        if any(_ADDITIONAL_KEYWORDS[disjunct.json_type] in subschema for subschema in evaluating):
            return [disjunct]
        if isinstance(disjunct, ArraySchema):
            prefix_length = max(len(subschema.get("prefixItems", ())) for subschema in evaluating)
            return [apply_item_schemas(disjunct, [TRUE_SCHEMA] * prefix_length, unevaluated_schema)]
        static_schema = Subschema({"additionalProperties": unevaluated_schema}, schema.pointer)
        for map_keyword in "properties", "patternProperties":
            if keys := [key for subschema in evaluating for key in subschema.get(map_keyword, ())]:
                static_schema[map_keyword] = dict.fromkeys(keys, TRUE_SCHEMA)
        return [self.intersector.apply_property_keywords(disjunct, static_schema)]


def _merge_disjuncts(disjuncts: Iterable[Disjunct]) -> Dnf:
    """Remove duplicates (by identity), and merge all enums into one."""
    distinct = dict.fromkeys(disjuncts)
    enum_items = [enum.values.items() for enum in distinct if isinstance(enum, EnumSchema)]
    others: Dnf = [disjunct for disjunct in distinct if not isinstance(disjunct, EnumSchema)]
    return [*others, EnumSchema(dict(chain(*enum_items)))] if enum_items else others


def _compute_weight(dnf: Dnf) -> int:
    """Estimate the cost of processing `dnf`, from its disjuncts, properties and enum values."""
    property_counts = [
        len(disjunct.properties) for disjunct in dnf if type(disjunct) is ObjectSchema
    ]
    value_counts = [len(disjunct.values) for disjunct in dnf if type(disjunct) is EnumSchema]
    return 4 * len(dnf) + (sum(property_counts) + sum(value_counts)) // 4
