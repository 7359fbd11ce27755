"""The engine's default of generating only the keys that an object's schema declares.

It narrows the disjuncts of the finished DNF, in which negations are already expanded. So every
remaining instance satisfies the schema as written, also under `not`, `if` and `oneOf`.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from math import prod

from dragoman.contract.grammar_spec import GrammarSpec, JsonSchemaNode, Node
from dragoman.grammar.ir import analyze_node, get_children, walk_spec
from dragoman.grammar.ir.constructors import replace_children
from dragoman.grammar.json_schema.additional_properties import collect_conditions
from dragoman.grammar.json_schema.normal_form import UNLIMITED, ArraySchema, Disjunct, ObjectSchema
from dragoman.grammar.json_schema.satisfiability import SchemaSolver
from dragoman.grammar.json_schema.subschema import (
    FALSE_SCHEMA,
    Conjunction,
    Subschema,
    collect_reachable,
    conjoin,
)

_CLOSED_SCHEMA = Subschema({"additionalProperties": FALSE_SCHEMA})
_MAX_COUNTED_DEPTH = 4
_UNDECLARED_KEY_KEYWORDS = frozenset(
    {"additionalProperties", "unevaluatedProperties", "patternProperties", "propertyNames"}
    | {"minProperties", "maxProperties", "const", "enum"}
)
"""The keywords whose result can depend on a key that they do not name as a property."""


def restrict_to_declared_keys(spec: GrammarSpec) -> GrammarSpec:
    """Return `spec` with `declared_keys_only` set on every JSON Schema node."""

    def restrict_node(node: Node) -> Node:
        if isinstance(node, JsonSchemaNode):
            return replace(node, declared_keys_only=True)
        if analyze_node(node).is_regular:
            return node
        return replace_children(node, list(map(restrict_node, get_children(node))))

    if not any(isinstance(node, JsonSchemaNode) for node in walk_spec(spec)):
        return spec
    rules = {name: restrict_node(body) for name, body in spec.rules.items()}
    return GrammarSpec(restrict_node(spec.start), rules)


class ObjectCloser:
    """Forbids undeclared keys in the object disjuncts of one schema that do not need them."""

    def __init__(self, solver: SchemaSolver) -> None:
        self._solver = solver
        self._instance_counts: dict[tuple[Conjunction, int], int] = {}
        self._unions: dict[Conjunction, Subschema] = {}
        """Interned, so that a recursive schema has finitely many conjunctions."""

    def close_objects(self, conjunction: Conjunction, dnf: list[Disjunct]) -> list[Disjunct]:
        """Return a satisfiable subset of `dnf`, the satisfiable disjuncts of `conjunction`."""
        closed = {
            disjunct: result
            for disjunct in dnf
            if isinstance(disjunct, ObjectSchema)
            and (result := self._close_object(conjunction, disjunct))
        }
        # Negating a closed `oneOf` branch yields one disjunct that differs from that branch by an
        # undeclared key. It is redundant if another disjunct differs by declared keys.
        witnessed = [item for item in dnf if isinstance(item, ObjectSchema) and item.witnesses]
        closable_schemas = {
            disjunct.applied_subschemas
            for disjunct in (closed if witnessed else ())
            if not self._find_recursive_keys(disjunct, disjunct.required)
        }
        redundant = {item for item in witnessed if item.applied_subschemas in closable_schemas}
        return [
            closed.get(disjunct, disjunct) if isinstance(disjunct, ObjectSchema) else disjunct
            for disjunct in dnf
            if disjunct not in redundant
        ]

    def may_close_members(self, disjunct: Disjunct) -> bool:
        """Return False if a guard of `disjunct` may need undeclared keys in a nested value."""
        if isinstance(disjunct, ArraySchema) and disjunct.unique_items_guard:
            indexes = range(min(disjunct.min_size, len(disjunct.prefix_items) + 1))
            if any(
                self._count_closed_instances(disjunct.get_item_schemas(index)) < disjunct.min_size
                for index in indexes
            ):
                return False
        return not disjunct.guards

    @cached_property
    def _conditions(self) -> frozenset[Subschema]:
        root = self._solver.resolved_schema.root
        return frozenset(collect_conditions(collect_reachable([root], Subschema.iter_children)))

    def _close_object(
        self, conjunction: Conjunction, disjunct: ObjectSchema
    ) -> ObjectSchema | None:
        """Return `disjunct` without undeclared keys, or None if it must stay open."""
        applied = disjunct.applied_subschemas
        if (
            _may_guards_need_undeclared_keys(disjunct)
            or disjunct.witnesses
            or disjunct.name_schemas
            or any(
                "additionalProperties" in item or "patternProperties" in item for item in applied
            )
            or not any(item.get("properties") and item not in self._conditions for item in applied)
        ):
            return None
        components = self._collect_components(conjunction, disjunct)
        if any("unevaluatedProperties" in component for component in components):
            return None
        closed = replace(
            disjunct,
            properties=disjunct.properties | self._collect_sibling_properties(disjunct, components),
            applied_subschemas=(*applied, _CLOSED_SCHEMA),
        )
        if not closed.has_interdependent_properties:
            return closed
        # A recursive property cannot meet `minProperties`, because its value would need it again.
        optional_keys = closed.properties.keys() - closed.required
        recursive_keys = self._find_recursive_keys(closed, optional_keys)
        finite = replace(
            closed, properties=closed.properties | dict.fromkeys(recursive_keys, (FALSE_SCHEMA,))
        )
        return closed if self._solver.has_instance(finite) else None

    def _collect_components(self, conjunction: Conjunction, disjunct: ObjectSchema) -> Conjunction:
        """Return the subschemas that describe the same object as `disjunct`, applied or not.

        The other branches of a union of whole objects, such as `Cat | Dog`, describe other objects.
        """

        def get_components(schema: Subschema) -> list[Subschema]:
            other_objects = {
                branch
                for branch in (*schema.get("anyOf", ()), *schema.get("oneOf", ()))
                if ("properties" not in schema and ("type" in branch or "$ref" in branch))
                or self._solver.normalizer.differs_by_discriminator(disjunct, branch)
            }
            return [item for item in schema.iter_annotating_children() if item not in other_objects]

        return collect_reachable((*conjunction, *disjunct.applied_subschemas), get_components)

    def _collect_sibling_properties(
        self, disjunct: ObjectSchema, components: Conjunction
    ) -> dict[str, Conjunction]:
        """Return the properties that only branches declare which `disjunct` does not apply."""
        schemas_by_key = defaultdict[str, Conjunction](tuple)
        for component in components:
            for key, value_schema in component.get("properties", {}).items():
                if key not in disjunct.properties:
                    schemas_by_key[key] += (value_schema,)
        return {
            key: conjoin((), self._unions.setdefault(schemas, Subschema({"anyOf": list(schemas)})))
            for key, schemas in schemas_by_key.items()
        }

    def _find_recursive_keys(self, disjunct: ObjectSchema, keys: Iterable[str]) -> list[str]:
        applied = set(disjunct.applied_subschemas)
        return [
            key
            for key in keys
            if not applied.isdisjoint(
                collect_reachable(disjunct.properties[key], Subschema.iter_children)
            )
        ]

    def _count_closed_instances(self, conjunction: Conjunction, depth: int = 0) -> int:
        """Estimate the number of distinct instances that have no undeclared key."""

        def count_instances(disjunct: Disjunct) -> int:
            if not isinstance(disjunct, ObjectSchema):
                return self._solver.count_values(disjunct)
            if depth == _MAX_COUNTED_DEPTH:
                return 1
            return prod(
                self._count_closed_instances(schemas, depth + 1) + (key not in disjunct.required)
                for key, schemas in disjunct.properties.items()
            )

        if (conjunction, depth) not in self._instance_counts:
            counts = map(count_instances, self._solver.get_satisfiable_dnf(conjunction))
            self._instance_counts[conjunction, depth] = min(max(counts, default=0), UNLIMITED)
        return self._instance_counts[conjunction, depth]


def _may_guards_need_undeclared_keys(disjunct: ObjectSchema) -> bool:
    """Return whether a guard may need a key outside `disjunct.properties`."""
    guard_schemas = (
        schema
        for guard in disjunct.guards
        for schema in _get_undecided_schemas(guard.schema, disjunct)
    )
    for schema in collect_reachable(guard_schemas, Subschema.get_in_place_children):
        keys = {*schema.get("properties", ()), *schema.get("required", ())}
        keys.update(schema.get("dependentSchemas", ()))
        for key, dependent_keys in schema.get("dependentRequired", {}).items():
            keys.update((key, *dependent_keys))
        if not (_UNDECLARED_KEY_KEYWORDS.isdisjoint(schema) and keys <= disjunct.properties.keys()):
            return True
    return False


def _get_undecided_schemas(guard_schema: Subschema, disjunct: ObjectSchema) -> list[Subschema]:
    """Return the parts of `guard_schema` whose result may need an undeclared key of `disjunct`.

    If `disjunct` applies one branch of a `oneOf`, every other branch must fail. A branch that
    requires an undeclared key does fail once the object is closed.
    """
    if guard_schema.keys() != {"oneOf"}:
        return [guard_schema]
    targets = [target for branch in guard_schema["oneOf"] for target in conjoin((), branch)]
    if not any(target in disjunct.applied_subschemas for target in targets):
        return [guard_schema]
    return [item for item in targets if disjunct.properties.keys() >= {*item.get("required", ())}]
