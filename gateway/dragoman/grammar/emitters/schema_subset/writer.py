"""Converts the DNF of a schema back to JSON Schema, with one kind of constraint per subschema."""

from collections.abc import Iterable, Iterator
from decimal import Decimal
from functools import reduce
from typing import Any

from dragoman.contract.grammar_spec import (
    Alternatives,
    And,
    GrammarSpec,
    JsonSchemaNode,
    Literal,
    Node,
)
from dragoman.grammar.emitters.schema_subset.capabilities import SchemaCapabilities
from dragoman.grammar.emitters.schema_subset.patterns import print_pattern
from dragoman.grammar.ir import ANY_TEXT, analyze_node
from dragoman.grammar.ir.fidelity import compute_fidelity
from dragoman.grammar.ir.transforms import simplify_grammar
from dragoman.grammar.json_schema.json_pointer import split_pointer
from dragoman.grammar.json_schema.normal_form import (
    UNLIMITED,
    ArraySchema,
    Disjunct,
    EnumSchema,
    NumberSchema,
    ObjectSchema,
    StringSchema,
)
from dragoman.grammar.json_schema.numbers import SteppedRange
from dragoman.grammar.json_schema.resolved_schema import ResolvedSchema
from dragoman.grammar.json_schema.satisfiability import SchemaSolver
from dragoman.grammar.json_schema.subschema import Conjunction
from dragoman.grammar.json_schema.values import get_json_type

MAX_INLINE_DEPTH = 8
MAX_INLINE_ENUM_VALUES = 8
MAX_DFA_CONVERSIONS = 32
"""The most patterns per output schema whose intersections or complements are eliminated."""
MAX_ENUMERATED_NUMBERS = 256
MAX_TUPLE_VARIANTS = 8

SchemaObject = dict[str, Any]


def make_closed_object(
    properties: SchemaObject, required: Iterable[str] | None = None
) -> SchemaObject:
    """Return an object schema without additional properties. By default all are required."""
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties if required is None else required),
        "additionalProperties": False,
    }


class SchemaWriter:
    """Builds one output schema from one or more constraints, and records how it approximates them.

    The subschemas that it returns share `$defs`, which `attach_definitions` adds to the root.
    """

    def __init__(self, capabilities: SchemaCapabilities) -> None:
        self.capabilities = capabilities
        self.unenforced_keywords: dict[str, None] = {}
        """An ordered set of the keywords that the backend is not known to enforce."""
        self.has_best_effort_keywords = False
        """Some unenforced keyword was sent anyway, in full or in part."""
        self.is_under_approximation = False
        """The output schema rejects some valid instances."""
        self.is_unusable = False
        """The under-approximation is too severe to use, such as a map that allows no keys."""
        self.definitions: dict[str, SchemaObject] = {}
        self._remaining_dfa_conversions = MAX_DFA_CONVERSIONS

    def write_schema(self, node: JsonSchemaNode) -> SchemaObject:
        return _SubschemaWriter(self, node).write_root()

    def write_string_schema(self, spec: GrammarSpec) -> SchemaObject | None:
        """Return a schema for the strings that `spec` matches, or None if no pattern can."""
        grammar = simplify_grammar(spec)
        alternatives = (
            grammar.start.items if isinstance(grammar.start, Alternatives) else [grammar.start]
        )
        texts = [node.text for node in alternatives if isinstance(node, Literal)]
        schema: SchemaObject | None = None
        if len(texts) == len(alternatives):
            schema = {"type": "string", "enum": texts}
        elif analyze_node(grammar.start).is_regular:
            schema = self.write_pattern_schema(grammar.start)
        if compute_fidelity(spec, widened=False) == "wider":
            self.mark_unenforced("part of the pattern")
        return schema

    def write_pattern_schema(self, language: Node) -> SchemaObject | None:
        self._remaining_dfa_conversions -= not analyze_node(language).is_boolean_free
        is_within_limit = (
            analyze_node(language).is_boolean_free or self._remaining_dfa_conversions >= 0
        )
        if not (is_within_limit and (pattern := print_pattern(language, self.capabilities))):
            return None
        self.is_under_approximation |= pattern.is_under_approximation
        return {"type": "string", "pattern": pattern.text}

    def mark_unenforced(self, *keywords: str) -> None:
        self.unenforced_keywords |= dict.fromkeys(keywords)

    def emit_best_effort(self, keyword: str, value: Any) -> SchemaObject:
        """Mark `keyword` as unenforced, but still return it if the engine may support it."""
        self.mark_unenforced(keyword)
        if (
            value if keyword == "format" else keyword
        ) not in self.capabilities.best_effort_features:
            return {}
        self.has_best_effort_keywords = True
        return {keyword: value}

    def attach_definitions(self, root: SchemaObject) -> SchemaObject:
        return root | {"$defs": self.definitions} if self.definitions else root


class _SubschemaWriter:
    """Converts one JSON Schema node.

    An array or object is inlined at its first use. Further uses, and uses at `MAX_INLINE_DEPTH`
    or deeper, become a `$ref`.
    """

    def __init__(self, writer: SchemaWriter, node: JsonSchemaNode) -> None:
        self._writer, self._capabilities, self._source = writer, writer.capabilities, node.schema
        self._solver = SchemaSolver(ResolvedSchema(node.schema))
        self._always_inlined: dict[Conjunction, SchemaObject] = {}
        self._visited: set[Conjunction] = set()
        self._definition_names: dict[Conjunction, str] = {}
        self._worklist: list[Conjunction] = []
        self._depth = 0

    def write_root(self) -> SchemaObject:
        root = self._write_value(self._solver.root)
        for conjunction in self._worklist:
            self._writer.definitions[self._definition_names[conjunction]] |= self._write_dnf(
                self._solver.get_satisfiable_dnf(conjunction)
            )
        return root

    def _write_value(self, conjunction: Conjunction) -> SchemaObject:
        if conjunction in self._always_inlined:
            return self._always_inlined[conjunction]
        if conjunction not in self._visited:
            self._visited.add(conjunction)
            dnf = self._solver.get_satisfiable_dnf(conjunction)
            if all(
                isinstance(disjunct, StringSchema | NumberSchema) or _is_small_enum(disjunct)
                for disjunct in dnf
            ):
                return self._always_inlined.setdefault(conjunction, self._write_dnf(dnf))
            if self._depth < MAX_INLINE_DEPTH:
                return self._write_dnf(dnf)
        if conjunction not in self._definition_names:
            self._definition_names[conjunction] = name = f"d{len(self._writer.definitions)}"
            self._writer.definitions[name] = {}
            self._worklist.append(conjunction)
        return {"$ref": f"#/$defs/{self._definition_names[conjunction]}"}

    def _write_dnf(self, dnf: list[Disjunct]) -> SchemaObject:
        self._depth += 1
        schema = _make_any_of(
            [branch for disjunct in dnf for branch in self._write_disjunct(disjunct)]
        )
        self._depth -= 1
        return schema

    def _write_disjunct(self, disjunct: Disjunct) -> Iterable[SchemaObject]:
        """Return the `anyOf` branches for `disjunct`."""
        self._writer.mark_unenforced(*(guard.keyword for guard in disjunct.guards))
        match disjunct:
            case EnumSchema():
                return self._write_enum(disjunct.values.values())
            case StringSchema():
                return [self._write_string(disjunct)]
            case NumberSchema():
                return self._write_number(disjunct)
            case ArraySchema():
                return self._write_array(disjunct)
            case ObjectSchema():
                return [self._write_object(disjunct)]

    def _write_enum(self, values: Iterable[Any]) -> Iterator[SchemaObject]:
        """Yield a branch per container and per scalar type.

        Some backends support neither a container in `enum` nor an `enum` without `type`.
        """
        values_by_type: dict[str, list[Any]] = {}
        for value in values:
            if isinstance(value, dict):
                yield make_closed_object(
                    {key: next(self._write_enum([item])) for key, item in value.items()}
                )
            elif isinstance(value, list):
                yield self._write_tuple([next(self._write_enum([item])) for item in value])
            else:
                value = _convert_decimal(value)
                type_name = "integer" if type(value) is int else get_json_type(value)
                values_by_type.setdefault(type_name, []).append(value)
        for type_name, scalars in values_by_type.items():
            covers_type = type_name == "null" or (type_name == "boolean" and len(scalars) == 2)
            yield {"type": type_name} if covers_type else {"type": type_name, "enum": scalars}

    def _write_string(self, disjunct: StringSchema) -> SchemaObject:
        """Merge all constraints into one pattern.

        Backends ignore `minLength` and `maxLength` in a schema that also has `pattern`.
        """
        has_length_bound = disjunct.min_size > 0 or disjunct.max_size < UNLIMITED
        is_format_only = not (
            has_length_bound
            or disjunct.patterns
            or disjunct.negated_patterns
            or disjunct.excluded_values
            or disjunct.formats[1:]
        )
        if is_format_only and self._capabilities.formats.intersection(disjunct.formats):
            return {"type": "string", "format": disjunct.formats[0]}
        if (
            disjunct.patterns
            or disjunct.formats
            or disjunct.negated_patterns
            or disjunct.excluded_values
        ):
            language = self._solver.build_string_language(disjunct)
            if schema := self._writer.write_pattern_schema(language):
                return schema
            if is_format_only and (
                format_keyword := self._writer.emit_best_effort("format", disjunct.formats[0])
            ):
                return {"type": "string", **format_keyword}
            self._writer.mark_unenforced(
                "format" if disjunct.formats else "pattern" if disjunct.patterns else "not"
            )
            # The intersection is too large. Its largest operand is probably the most restrictive.
            operands = language.items if isinstance(language, And) else ()
            largest_operand = max(
                operands,
                key=lambda tree: analyze_node(tree).size * analyze_node(tree).is_boolean_free,
                default=None,
            )
            if largest_operand and (schema := self._writer.write_pattern_schema(largest_operand)):
                self._writer.has_best_effort_keywords = True
                return schema
        return {
            "type": "string",
            **self._write_size_bounds("Length", disjunct.min_size, disjunct.max_size),
        }

    def _write_size_bounds(self, keyword_suffix: str, min_size: int, max_size: int) -> SchemaObject:
        bounds = {f"min{keyword_suffix}": min_size} if min_size else {}
        bounds |= {f"max{keyword_suffix}": max_size} if max_size < UNLIMITED else {}
        limit = self._capabilities.max_repeat_count
        self._writer.mark_unenforced(*(keyword for keyword, size in bounds.items() if size > limit))
        return {keyword: size for keyword, size in bounds.items() if size <= limit}

    def _write_number(self, disjunct: NumberSchema) -> Iterable[SchemaObject]:
        numbers, step = SteppedRange.from_disjunct(disjunct), disjunct.multiple_of
        is_integer = bool(step and step == int(step))
        bounds = {}
        for keyword, bound, units in (
            ("minimum", disjunct.lower, numbers.low),
            ("maximum", disjunct.upper, numbers.high),
        ):
            if is_integer and abs(bound.value) < UNLIMITED:
                bounds[keyword] = _convert_decimal(numbers.to_decimal(units))
            elif abs(bound.value) < UNLIMITED:
                bound_keyword = f"exclusive{keyword.title()}" if bound.is_exclusive else keyword
                bounds[bound_keyword] = _convert_decimal(bound.value)
            elif bound.value.is_finite() and (bound.value > 0) == (keyword == "minimum"):
                self._writer.mark_unenforced(keyword)
        supports_bounds = self._capabilities.numeric_bounds == "numbers" or (
            is_integer and self._capabilities.numeric_bounds == "integers"
        )
        is_exact = (supports_bounds or not bounds) and step in (None, 1)
        if not (is_exact or disjunct.excludes_integers) and numbers.size <= MAX_ENUMERATED_NUMBERS:
            return self._write_enum(numbers.iter_values())
        schema = {
            "type": "integer" if is_integer else "number",
            **(bounds if supports_bounds else {}),
        }
        if step not in (None, 1):
            schema |= self._writer.emit_best_effort("multipleOf", _convert_decimal(step))
        self._writer.mark_unenforced(
            *([] if supports_bounds else bounds), *["not"] * disjunct.excludes_integers
        )
        return [schema]

    def _write_array(self, disjunct: ArraySchema) -> Iterable[SchemaObject]:
        max_items = self._solver.compute_max_items(disjunct)
        if disjunct.unique_items_guard and max_items > 1:
            self._writer.mark_unenforced("uniqueItems")
        if disjunct.contains:
            self._writer.mark_unenforced("contains")
        if max_items and not disjunct.prefix_items:
            bounds = self._write_size_bounds("Items", disjunct.min_size, max_items)
            can_omit_items = (
                not (disjunct.additional_items or bounds)
                and self._capabilities.additional_properties != "never"
            )
            items = (
                {} if can_omit_items else {"items": self._write_value(disjunct.additional_items)}
            )
            return [{"type": "array", **items, **bounds}]
        # No engine supports `prefixItems` together with `items`, so each length is its own tuple.
        min_length = min(disjunct.min_size, len(disjunct.prefix_items) + MAX_TUPLE_VARIANTS)
        max_length = min(
            max_items,
            len(disjunct.prefix_items) + MAX_TUPLE_VARIANTS // 2,
            min_length + MAX_TUPLE_VARIANTS,
        )
        self._writer.is_under_approximation |= max_length < max_items
        if min_length < disjunct.min_size:
            self._writer.mark_unenforced("minItems")
        return [
            self._write_tuple(
                [self._write_value(disjunct.get_item_schemas(index)) for index in range(length)]
            )
            for length in range(min_length, max(max_length, min_length) + 1)
        ]

    def _write_tuple(self, items: list[SchemaObject]) -> SchemaObject:
        bounds = {"minItems": len(items), "maxItems": len(items)}
        if items and self._capabilities.supports_prefix_items:
            return {"type": "array", "prefixItems": items, **bounds}
        if any(item != items[0] for item in items):
            self._writer.mark_unenforced("prefixItems")
        return {"type": "array", "items": _make_any_of(items or [{"type": "null"}]), **bounds}

    def _write_object(self, disjunct: ObjectSchema) -> SchemaObject:
        writer, solver = self._writer, self._solver
        allows_optional = disjunct.max_size > len(disjunct.required)
        properties = {
            key: self._add_description(
                self._write_value(value_schemas), disjunct, "properties", key
            )
            for key, value_schemas in disjunct.properties.items()
            if key in disjunct.required
            or (allows_optional and solver.is_satisfiable(value_schemas))
        }
        optional_schemas = [
            value_schema for key, value_schema in properties.items() if key not in disjunct.required
        ]
        if self._capabilities.supports_optional_properties:
            schema = make_closed_object(
                properties, (key for key in properties if key in disjunct.required)
            )
        else:
            schema = make_closed_object(properties)
            writer.is_under_approximation |= bool(optional_schemas)
            # If a recursive property becomes required, the schema has no finite instance.
            writer.is_unusable |= any("$ref" in value_schema for value_schema in optional_schemas)
        if allows_optional and (
            additional_schema := self._write_additional_properties(disjunct, properties)
        ):
            schema["additionalProperties"] = additional_schema
            if not properties:
                del schema["properties"], schema["required"]
            if disjunct.name_schemas and not properties:
                schema |= writer.emit_best_effort(
                    "propertyNames", self._write_property_names(disjunct)
                )
        writer.mark_unenforced(*(guard.keyword for guard in disjunct.fallback_guards))
        if disjunct.min_size > len(schema.get("required", ())):
            schema |= writer.emit_best_effort("minProperties", disjunct.min_size)
        if disjunct.max_size < (UNLIMITED if schema["additionalProperties"] else len(properties)):
            schema |= writer.emit_best_effort("maxProperties", disjunct.max_size)
        return self._add_description(schema, disjunct)

    def _write_property_names(self, disjunct: ObjectSchema) -> SchemaObject:
        dnf = self._solver.get_satisfiable_dnf(disjunct.name_schemas)
        return _make_any_of(
            [self._write_string(string) for string in dnf if isinstance(string, StringSchema)]
            or [{}]
        )

    def _write_additional_properties(
        self, disjunct: ObjectSchema, properties: SchemaObject
    ) -> SchemaObject | bool:
        """Return the value of `additionalProperties`.

        As in the backends' grammar compilers, it defaults to false if `properties` is declared.
        """
        name_classes = self._solver.property_names.get_name_classes(disjunct)
        support = self._capabilities.additional_properties
        allows_any_name = len(name_classes) == 1 and name_classes[0].language is ANY_TEXT
        is_needed = not properties or disjunct.min_size > len(properties)
        is_explicit = any(
            "additionalProperties" in schema for schema in disjunct.applied_subschemas
        )
        if not name_classes or (allows_any_name and not (is_needed or is_explicit)):
            return False
        is_exact = allows_any_name and len(properties) == len(disjunct.properties)
        if support == "never" or not (is_needed or (is_exact and support == "always")):
            self._writer.is_under_approximation = True
            self._writer.is_unusable |= is_needed
            return False
        if not is_exact:
            self._writer.mark_unenforced(
                "propertyNames" if disjunct.name_schemas else "patternProperties"
            )
        return not all(name_class.value_schemas for name_class in name_classes) or _make_any_of(
            [self._write_value(name_class.value_schemas) for name_class in name_classes]
        )

    def _add_description(
        self, schema: SchemaObject, disjunct: ObjectSchema, *path: str
    ) -> SchemaObject:
        """Copy the `description` at `path` from the source schema. The DNF has no annotations."""
        if not self._capabilities.uses_descriptions or "$ref" in schema:
            return schema
        for subschema in disjunct.applied_subschemas:
            tokens = [*split_pointer(subschema.pointer), *path, "description"]
            description = reduce(_get_child_or_none, tokens, self._source)
            if isinstance(description, str):
                return schema | {"description": description}
        return schema


def _get_child_or_none(value: Any, token: str) -> Any:
    if isinstance(value, list):
        value = {str(index): item for index, item in enumerate(value)}
    return value.get(token) if isinstance(value, dict) else None


def _make_any_of(branches: list[SchemaObject]) -> SchemaObject:
    return branches[0] if len(branches) == 1 else {"anyOf": branches}


def _is_small_enum(disjunct: Disjunct) -> bool:
    return isinstance(disjunct, EnumSchema) and len(disjunct.values) <= MAX_INLINE_ENUM_VALUES


def _convert_decimal(value: Any) -> Any:
    """Convert a Decimal to an int or a float, which are JSON-serializable."""
    if not isinstance(value, Decimal):
        return value
    return int(value) if value == value.to_integral_value() else float(value)
