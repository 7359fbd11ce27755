"""Canonical JSON serialization: the layout, key order and number format of the lowered grammar."""

import json
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from dragoman.contract.grammar_spec import JsonLayout
from dragoman.grammar.json_schema.normal_form import (
    ArraySchema,
    Disjunct,
    EnumSchema,
    NumberSchema,
    ObjectSchema,
)
from dragoman.grammar.json_schema.numbers import SteppedRange
from dragoman.grammar.json_schema.satisfiability import SchemaSolver
from dragoman.grammar.json_schema.subschema import Conjunction, conjoin
from dragoman.grammar.json_schema.values import (
    format_positional,
    get_json_type,
    make_equality_key,
    quote_string,
)


class CanonicalSerializer:
    """Serializes a value as the engine would generate it. An invalid value is serialized too."""

    def __init__(self, solver: SchemaSolver, layout: JsonLayout) -> None:
        self._solver = solver
        self._intersector = solver.normalizer.intersector
        self._layout = layout
        self._dnf_cache: dict[Conjunction, list[Disjunct]] = {}

    def iter_lexemes(self, value: Any, conjunction: Conjunction | None = None) -> Iterator[str]:
        """Yield the text of each lexeme. Without a `conjunction`, keys stay in their order."""
        disjunct = None if conjunction is None else self._select_disjunct(value, conjunction)
        if isinstance(disjunct, EnumSchema) and isinstance(value, dict | list):
            value = disjunct.values[make_equality_key(value)]
        if isinstance(value, dict) and value:
            declared_keys = filter(
                value.__contains__,
                disjunct.properties if isinstance(disjunct, ObjectSchema) else (),
            )
            for index, key in enumerate(dict.fromkeys([*declared_keys, *value])):
                yield self._layout.item_separator if index else "{"
                yield from (quote_string(key), self._layout.key_separator)
                yield from self.iter_lexemes(
                    value[key], self._get_property_schemas(disjunct, key, value[key])
                )
            yield "}"
        elif isinstance(value, list) and value:
            for index, item in enumerate(value):
                yield self._layout.item_separator if index else "["
                yield from self.iter_lexemes(item, self._get_item_schemas(disjunct, index, item))
            yield "]"
        elif get_json_type(value) == "number":
            yield self._format_number(value, disjunct)
        else:
            yield json.dumps(value, ensure_ascii=False)

    def _select_disjunct(self, value: Any, conjunction: Conjunction) -> Disjunct | None:
        if conjunction not in self._dnf_cache:
            self._dnf_cache[conjunction] = self._solver.get_satisfiable_dnf(conjunction)
        candidates = [
            disjunct
            for disjunct in self._dnf_cache[conjunction]
            if (
                make_equality_key(value) in disjunct.values
                if isinstance(disjunct, EnumSchema)
                else disjunct.json_type == get_json_type(value)
            )
        ]
        if len(candidates) > 1:
            candidates = [
                disjunct
                for disjunct in candidates
                if self._intersector.contains_value(disjunct, value)
            ] or candidates
        # In draft 4, 1.0 is not an integer, so prefer a disjunct that allows any number.
        return min(candidates, key=_has_integer_type, default=None)

    def _get_property_schemas(
        self, disjunct: Disjunct | None, key: str, value: Any
    ) -> Conjunction | None:
        if not isinstance(disjunct, ObjectSchema):
            return None
        conjunction = self._intersector.get_property_schemas(disjunct, key)
        is_valid = self._solver.resolved_schema.is_valid
        for witness in () if key in disjunct.properties else disjunct.witnesses:
            if is_valid((witness.name_schema,), key) and is_valid((witness.value_schema,), value):
                conjunction = conjoin(conjunction, witness.value_schema)
        return conjunction

    def _get_item_schemas(
        self, disjunct: Disjunct | None, index: int, item: Any
    ) -> Conjunction | None:
        if not isinstance(disjunct, ArraySchema):
            return None
        conjunction = disjunct.get_item_schemas(index)
        for constraint in disjunct.contains:
            is_match = self._solver.resolved_schema.is_valid((constraint.schema,), item)
            conjunction = constraint.constrain_item(conjunction, is_match=is_match)
        return conjunction

    def _format_number(self, number: int | Decimal, disjunct: Disjunct | None) -> str:
        text = format_positional(number)
        if (
            self._solver.resolved_schema.draft == 4
            and isinstance(number, Decimal)
            and "." not in text
        ):
            enum_value = (
                disjunct.values[make_equality_key(number)]
                if isinstance(disjunct, EnumSchema)
                else None
            )
            if _has_integer_type(disjunct) or isinstance(enum_value, int):
                return f"{text}.0"  # Not an integer in draft 4, so the grammar must reject it.
        if (
            isinstance(disjunct, NumberSchema)
            and len(text) > 20
            and not SteppedRange.from_disjunct(disjunct).can_represent(text)
        ):
            mantissa, exponent = f"{Decimal(text):e}".split("e")
            return f"{format_positional(Decimal(mantissa))}e{int(exponent)}"
        return text


def _has_integer_type(disjunct: Disjunct | None) -> bool:
    return isinstance(disjunct, NumberSchema) and disjunct.has_integer_type
