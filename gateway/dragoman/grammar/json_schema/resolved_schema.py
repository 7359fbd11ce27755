"""The first pass: validate a client's schema, convert it to draft 2020-12, resolve references."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from itertools import islice
from typing import Any, NoReturn

from jsonschema_rs import Draft202012Validator, FancyRegexOptions, Validator, known_formats
from pydantic_core import from_json, to_json

from dragoman.contract.errors import InvalidConstraint
from dragoman.contract.grammar_spec import Regex, Schema
from dragoman.grammar.ir import NOTHING
from dragoman.grammar.ir.budget import Budget
from dragoman.grammar.json_schema import keywords
from dragoman.grammar.json_schema.format_conflicts import find_contradicted_formats
from dragoman.grammar.json_schema.json_pointer import resolve_pointer
from dragoman.grammar.json_schema.misspellings import find_misspellings, find_misspelt_formats
from dragoman.grammar.json_schema.nullable import ReferenceTargets, expand_nullable
from dragoman.grammar.json_schema.references import DynamicScope, RefResolver, SchemaLocation
from dragoman.grammar.json_schema.subschema import (
    FALSE_SCHEMA,
    SCHEMA_KEYWORDS,
    SCHEMA_LIST_KEYWORDS,
    SCHEMA_MAP_KEYWORDS,
    TRUE_SCHEMA,
    Conjunction,
    Subschema,
    collect_reachable,
)
from dragoman.grammar.json_schema.values import MAX_DEPTH, convert_large_floats
from dragoman.grammar.regex.compiler import parse_regex
from dragoman.grammar.regex.printer import print_regex

MAX_REF_TARGETS = 2_000
MAX_SUBSCHEMAS = 50_000
MAX_KEYWORD_ENTRIES = 1_000
MAX_ENUM_VALUES = 20_000
MAX_TOTAL_ENUM_VALUES = 50_000
MAX_PATTERN_LENGTH = 16_384
MAX_PATTERNS = 2_000
MAX_NOTES = 10
"""For each kind of note about one schema."""

_MAX_ERROR_REPORT_PATHS = 2_000
_INCOMPATIBLE_REGEX_SYNTAX = re.compile(r"\\[bB<>]|\[:")
"""The validator reads the four escapes as Unicode word boundaries, and has no POSIX classes."""
_KNOWN_FORMATS = frozenset(known_formats(20))
_LITERAL_KEYWORDS = frozenset({"type", "const", "minimum", "maximum", "multipleOf"})
"""Common keywords whose values contain no subschema and have no limit to check."""
_STABLE_KEYWORDS = _LITERAL_KEYWORDS | {
    "properties",
    "required",
    "additionalProperties",
    "enum",
    "pattern",
}
"""Common keywords that need no conversion to draft 2020-12."""
TYPE_SCHEMAS = {type_name: Subschema({"type": type_name}) for type_name in keywords.TYPE_NAMES}
"""Shared by all subschemas that have only `type`, so that each is normalized once."""


class ResolvedSchema:
    """A client's schema as a graph of `Subschema`s, with a cached validator for each of them.

    The constructor raises InvalidConstraint if the schema is malformed or exceeds a limit.
    """

    def __init__(self, schema: Schema) -> None:
        self.draft = keywords.detect_draft(schema)
        self._parse_schema(schema)
        self.notes = [
            f"has the unknown keyword `{key}` at {pointer}, which has no effect: "
            f"did you mean `{keyword}`?"
            for pointer, key, keyword in islice(find_misspellings(self._sources), MAX_NOTES)
        ]
        """Warnings for the client. Each completes a sentence that starts with the field's name."""
        self.notes += [
            f"has the unknown format `{name}` at {pointer}, which has no effect: "
            f"did you mean `{format_name}`?"
            for pointer, name, format_name in islice(
                find_misspelt_formats(self._sources), MAX_NOTES
            )
        ]
        self.notes += islice(self._describe_ignored_keywords(), MAX_NOTES)
        self.standard_schema = self._standardize_schema(schema)
        """The equivalent of `schema` without `nullable: true` or a contradicted `format`."""
        if self.standard_schema is not schema:
            self._parse_schema(self.standard_schema)
        self._reject_in_place_cycles()

    def _describe_ignored_keywords(self) -> Iterator[str]:
        """Yield a note for each keyword that has no effect only because of the schema's draft."""
        later_keywords = (
            keywords.KEYWORD_VALUE_CHECKS.keys() - keywords.KEYWORDS_BY_DRAFT[self.draft]
        )
        for pointer, source in self._sources.items() if later_keywords else ():
            if self.draft <= 7 and "$ref" in source:
                target = self._sources.get(self._references.get((pointer, "$ref"), ""), {})
                ignored = [
                    f"`{key}` beside `$ref`"
                    for key, value in source.items()
                    if key in keywords.KEYWORD_VALUE_CHECKS
                    and key != "$ref"
                    and (key not in target or target[key] != value)
                ]
            else:
                ignored = [f"`{key}`" for key in source if key in later_keywords]
            for keyword in ignored:
                yield (
                    f"has the keyword {keyword} at {pointer}, which has no effect in the draft "
                    "that `$schema` names: remove `$schema` to enforce it"
                )

    def _standardize_schema(self, schema: Schema) -> Schema:
        """Return a rewritten copy of the parsed `schema`, or `schema` itself if it is standard."""
        nullable_pointers = [
            pointer for pointer, source in self._sources.items() if source.get("nullable") is True
        ]
        format_pointers = (
            list(find_contradicted_formats(self._subschemas, self.patterns))
            if self.patterns
            else []
        )
        if not (nullable_pointers or format_pointers):
            return schema
        result: Schema = from_json(to_json(schema))  # deepcopy would keep shared objects shared.
        for index, pointer in enumerate(format_pointers):
            format_name = resolve_pointer(result, pointer).pop("format")
            if index < MAX_NOTES:
                self.notes.append(
                    f"has a `pattern` that contradicts the format `{format_name}` at {pointer}: "
                    "only the pattern applies"
                )
        expand_nullable(result, self.draft, nullable_pointers, self._references)
        return result

    def _parse_schema(self, schema: Schema, *, track_dynamic_scope: bool = False) -> None:
        self.patterns: dict[str, Regex] = {}
        """The parsed regexes, by the pattern text that the subschemas hold."""
        self._sources: dict[str, dict[str, Any]] = {}
        """The schema objects that are reachable from the root, by pointer."""
        self._subschemas: dict[str, Subschema] = {}
        self._references: ReferenceTargets = {}
        self._resolver = RefResolver(schema, self.draft)
        self._track_dynamic_scope = track_dynamic_scope
        self._regex_budget = Budget(1_000_000)
        self._validator_patterns: dict[str, str] = {}
        self._validators: dict[Subschema | str, Validator] = {}
        self._enum_value_count = self._subschema_count = 0
        self._ref_targets: dict[tuple[str, DynamicScope], tuple[str, Subschema]] = {}
        self._definition_names: set[str] = set()
        self._worklist: list[tuple[Subschema, SchemaLocation, DynamicScope]] = []
        _, self.root = self._register_ref_target(self._resolver.root, ())
        try:
            for subschema, location, scope in self._worklist:
                self._populate_subschema(subschema, location, scope)
        except _DynamicScopeRequired:
            self._parse_schema(schema, track_dynamic_scope=True)

    def is_valid(self, conjunction: Conjunction, value: Any) -> bool:
        return all(self.get_validator(schema).is_valid(value) for schema in conjunction)

    def matches_pattern(self, pattern: str, text: str) -> bool:
        return self._validators[pattern].is_valid(text)

    def get_validator(self, schema: Subschema) -> Validator:
        if schema not in self._validators:
            self._validators[schema] = build_validator(self.bundle_definitions(schema))
        return self._validators[schema]

    def bundle_definitions(self, schema: Subschema) -> dict[str, Any]:
        """Return `schema` with every reachable reference target in `$defs`."""
        reachable = (
            collect_reachable([schema], Subschema.iter_children) if self._definition_names else ()
        )
        definitions = {
            subschema["$ref"].removeprefix("#/$defs/"): subschema.ref_target
            for subschema in reachable
            if "$ref" in subschema
        }
        return {**schema, "$defs": definitions} if definitions else dict(schema)

    @cached_property
    def max_error_report_depth(self) -> int:
        """The largest instance depth for which the validator reports an error in bounded time.

        The validator memoizes validity but not errors, so reporting an error follows every path
        through the references. This counts those paths for each depth, by dynamic programming.
        """
        in_place_children = {
            schema: schema.get_in_place_children()
            for schema in collect_reachable([self.root], Subschema.iter_children)
        }
        order = list(TopologicalSorter(in_place_children).static_order())
        nested_children = {
            schema: set(schema.iter_children()).difference(in_place_children[schema])
            for schema in order
        }
        previous_counts = dict.fromkeys(order, 0)
        for depth in range(MAX_DEPTH):
            path_counts: dict[Subschema, int] = {}
            for schema in order:
                declared = set(schema.get("properties", {}).values())
                path_counts[schema] = (
                    sum(map(path_counts.__getitem__, in_place_children[schema]))
                    + sum(map(previous_counts.__getitem__, nested_children[schema] - declared))
                    + max(map(previous_counts.__getitem__, declared), default=0)
                ) or 1
            if path_counts[self.root] > _MAX_ERROR_REPORT_PATHS:
                return depth - 1
            if path_counts == previous_counts:
                break
            previous_counts = path_counts
        return MAX_DEPTH

    def _register_ref_target(
        self, location: SchemaLocation, scope: DynamicScope
    ) -> tuple[str, Subschema]:
        """Return the `$defs` name and the subschema for `location`.

        A new subschema is populated later from the worklist, so that a chain of references does
        not consume stack.
        """
        if self._track_dynamic_scope:
            scope = self._resolver.extend_scope(scope, location.base_uri)
        if (key := (location.pointer, scope)) not in self._ref_targets:
            _check_limit(
                MAX_REF_TARGETS, len(self._ref_targets), "reference targets", location.pointer
            )
            last_token = location.pointer.rpartition("/")[2]
            name = last_token if last_token.isascii() and last_token.isidentifier() else "part"
            while name in self._definition_names:
                name += f"_{len(self._ref_targets)}"
            self._definition_names.add(name)
            self._ref_targets[key] = name, Subschema({}, location.pointer)
            self._worklist.append((self._ref_targets[key][1], location, scope))
        return self._ref_targets[key]

    def _parse_subschema(self, location: SchemaLocation, scope: DynamicScope) -> Subschema:
        if self._track_dynamic_scope:
            scope = self._resolver.extend_scope(scope, location.base_uri)
        type_name = location.value.get("type") if type(location.value) is dict else None
        if (
            type_name in keywords.TYPE_NAMES
            and len(keywords.KEYWORDS_BY_DRAFT[self.draft].intersection(location.value)) == 1
        ):
            self._record_subschema(location, TYPE_SCHEMAS[type_name])
            return TYPE_SCHEMAS[type_name]
        self._populate_subschema(schema := Subschema({}, location.pointer), location, scope)
        return FALSE_SCHEMA if schema.get("not") is TRUE_SCHEMA else schema or TRUE_SCHEMA

    def _populate_subschema(
        self, schema: Subschema, location: SchemaLocation, scope: DynamicScope
    ) -> None:
        self._subschema_count += 1
        _check_limit(MAX_SUBSCHEMAS, self._subschema_count, "subschemas", location.pointer)
        if isinstance(location.value, bool):
            schema |= TRUE_SCHEMA if location.value else FALSE_SCHEMA
            return
        if not isinstance(location.value, dict):
            _reject_value(location.pointer, "must be a schema", location.value)
        self._record_subschema(location, schema)
        source = location.value
        if self.draft <= 7 and "$ref" in source:
            source = {"$ref": source["$ref"]}
        for keyword in filter(keywords.KEYWORDS_BY_DRAFT[self.draft].__contains__, source):
            is_valid_value, expected = keywords.KEYWORD_VALUE_CHECKS[keyword]
            if not is_valid_value(source[keyword]):
                pointer = f"{location.pointer}/{keyword}"
                _reject_value(pointer, f"must be {expected}", source[keyword])
            schema[keyword] = (
                convert_large_floats(source[keyword])
                if keyword in _LITERAL_KEYWORDS
                else self._parse_keyword(keyword, location, scope)
            )
        if _STABLE_KEYWORDS.issuperset(schema):
            return
        keywords.convert_legacy_keywords(schema)
        if "format" in schema and schema["format"] not in _KNOWN_FORMATS:
            del schema["format"]
        for keyword in keywords.REFERENCE_KEYWORDS:
            if isinstance(schema.get(keyword), Subschema):
                self._attach_reference(schema, schema.pop(keyword))

    def _record_subschema(self, location: SchemaLocation, schema: Subschema) -> None:
        if location.pointer[0] == "#":  # Any other pointer is in a meta-schema.
            self._sources[location.pointer] = location.value
            self._subschemas[location.pointer] = schema

    def _attach_reference(self, schema: Subschema, reference: Subschema) -> None:
        """Store the first reference of `schema` as `$ref`, and any further one in `allOf`."""
        if schema.ref_target is None:
            schema["$ref"], schema.ref_target = reference["$ref"], reference.ref_target
        else:
            schema["allOf"] = [reference, *schema.get("allOf", ())]

    def _parse_keyword(self, keyword: str, location: SchemaLocation, scope: DynamicScope) -> Any:
        value = location.value[keyword]

        def parse_child(*tokens: str | int) -> Subschema:
            child = self._resolver.get_child(location, keyword, *tokens)
            return self._parse_subschema(child, scope)

        pointer = f"{location.pointer}/{keyword}"
        if keyword in SCHEMA_MAP_KEYWORDS or keyword == "dependencies":
            _check_limit(MAX_KEYWORD_ENTRIES, len(value), "entries", pointer)
            if keyword == "patternProperties":
                return {self._register_pattern(key, pointer): parse_child(key) for key in value}
            allows_name_lists = keyword == "dependencies"
            return {
                key: list(dict.fromkeys(entry))
                if allows_name_lists and keywords.is_string_list(entry)
                else parse_child(key)
                for key, entry in value.items()
            }
        if keyword in SCHEMA_LIST_KEYWORDS or (keyword == "items" and isinstance(value, list)):
            _check_limit(MAX_KEYWORD_ENTRIES, len(value), "entries", pointer)
            if not value and keyword in ("anyOf", "oneOf"):
                _reject_value(pointer, "must contain at least one schema", value)
            return [parse_child(index) for index in range(len(value))]
        if keyword in SCHEMA_KEYWORDS or keyword == "additionalItems":
            return parse_child()
        if keyword in keywords.REFERENCE_KEYWORDS:
            return self._parse_reference(keyword, location, scope)
        if keyword == "pattern":
            return self._register_pattern(value, pointer)
        if keyword == "required":
            _check_limit(MAX_KEYWORD_ENTRIES, len(value), "entries", pointer)
            return list(dict.fromkeys(value))
        if keyword == "dependentRequired":
            _check_limit(MAX_KEYWORD_ENTRIES, sum(map(len, value.values())), "entries", pointer)
            return {key: list(dict.fromkeys(names)) for key, names in value.items()}
        if keyword == "enum":
            _check_limit(MAX_ENUM_VALUES, len(value), "values", pointer)
            self._enum_value_count += len(value)
            _check_limit(
                MAX_TOTAL_ENUM_VALUES, self._enum_value_count, "enum values in total", pointer
            )
        if keyword in keywords.COUNT_KEYWORDS:
            return min(int(value), 2**53)
        return convert_large_floats(value)

    def _parse_reference(
        self, keyword: str, location: SchemaLocation, scope: DynamicScope
    ) -> Subschema:
        uri = location.value[keyword]
        if keyword == "$ref":
            target_location = self._resolver.resolve_ref(uri, location.base_uri)
        elif self._track_dynamic_scope:
            target_location = self._resolver.resolve_dynamic_ref(uri, location.base_uri, scope)
        else:
            raise _DynamicScopeRequired
        if not target_location:
            requirement = "must point inside the schema (remote references are not fetched)"
            _reject_value(f"{location.pointer}/{keyword}", requirement, uri)
        if location.pointer in self._sources:
            self._references[location.pointer, keyword] = target_location.pointer
        name, target = self._register_ref_target(target_location, scope)
        reference = Subschema({"$ref": f"#/$defs/{name}"}, location.pointer)
        reference.ref_target = target
        return reference

    def _register_pattern(self, pattern: str, pointer: str) -> str:
        """Parse `pattern`, and return an equivalent that the validator accepts (usually itself)."""
        if pattern not in self._validator_patterns:
            _check_limit(MAX_PATTERN_LENGTH, len(pattern), "characters in a pattern", pointer)
            _check_limit(
                MAX_PATTERNS, len(self._validator_patterns) + 1, "patterns in total", pointer
            )
            try:
                regex = parse_regex(pattern, search=True, budget=self._regex_budget)
            except InvalidConstraint as error:
                raise InvalidConstraint(f"at {pointer}: the pattern {error.message}") from error
            for candidate in _iter_equivalent_patterns(regex):
                with suppress(ValueError):
                    self._validators[candidate] = build_validator({"pattern": candidate})
                    self._validator_patterns[pattern], self.patterns[candidate] = candidate, regex
                    break
            else:
                requirement = "must be an ECMA-262 regex within the validator's size limit"
                _reject_value(pointer, requirement, pattern)
        return self._validator_patterns[pattern]

    def _reject_in_place_cycles(self) -> None:
        """Reject references that would recurse without descending into the instance."""
        targets = [
            schema for _, schema in self._ref_targets.values() if schema.get_in_place_children()
        ]
        if not targets:
            return
        graph = {
            schema: children
            for schema in collect_reachable(targets, Subschema.get_in_place_children)
            if (children := schema.get_in_place_children())
        }
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            pointer = error.args[1][0].pointer
            message = "the schema refers to itself with no array or object in between"
            raise InvalidConstraint(f"at {pointer}: {message}") from None


class _DynamicScopeRequired(Exception):
    """Restarts parsing with dynamic scope tracking, which is off because few schemas need it."""


def _iter_equivalent_patterns(regex: Regex) -> Iterator[str]:
    """Yield pattern texts to try on the validator, in order of preference."""
    if not (regex.exact and _INCOMPATIBLE_REGEX_SYNTAX.search(regex.pattern)):
        yield regex.pattern
    if regex.exact and regex.tree is NOTHING:
        yield r"[^\s\S]"
    elif regex.exact and (text := print_regex(regex.tree)) is not None:
        yield f"^{text}$"
    yield regex.pattern


def build_validator(schema: dict[str, Any]) -> Validator:
    # At its backtrack limit the validator reports a mismatch, which `not` or `anyOf` would turn
    # into a wrong result. So there is no such limit, and the worker's time limit applies instead.
    options = FancyRegexOptions(backtrack_limit=sys.maxsize)
    return Draft202012Validator(
        schema, offline=True, validate_formats=True, pattern_options=options
    )


def _check_limit(limit: int, count: int, unit: str, pointer: str) -> None:
    if count > limit:
        raise InvalidConstraint(f"at {pointer}: at most {limit} {unit} are allowed, got {count}")


def _reject_value(pointer: str, requirement: str, value: Any) -> NoReturn:
    raise InvalidConstraint(f"at {pointer}: the value {requirement}, got {repr(value)[:80]}")
