"""The entry point of the constraint compiler: from a client's constraint to a GrammarSpec."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal, assert_never

from cachetools import LRUCache, cachedmethod
from pydantic_core import from_json

from dragoman.contract.errors import InvalidConstraint
from dragoman.contract.grammar_spec import GRAMMAR_SPEC_ADAPTER, GrammarSpec
from dragoman.grammar.json_schema.compiler import compile_schema, get_schema_notes
from dragoman.grammar.json_schema.declared_keys import restrict_to_declared_keys
from dragoman.grammar.json_schema.layout import build_layout
from dragoman.grammar.parsers import parse_grammar
from dragoman.grammar.parsers.choice import parse_choice
from dragoman.grammar.parsers.grammar_spec import validate_nodes
from dragoman.grammar.parsers.structural_tag import parse_structural_tag
from dragoman.grammar.regex.compiler import parse_regex
from dragoman.grammar.regex.limits import check_shortest_match_lengths
from dragoman.grammar.runtime.matcher import BYTE_TOKENIZER, Matcher
from dragoman.grammar.runtime.verifier import Verifier

CACHED_SPEC_COUNT = 2048


@dataclass(frozen=True, slots=True)
class Constraint:
    """A constraint in source form, with the options that affect its compilation."""

    kind: Literal["json", "regex", "choice", "grammar", "structural_tag"]
    source: str
    """The pattern or grammar text; for the other kinds, JSON text."""
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool = False
    """Generate compact JSON, like vLLM's option of this name."""
    disable_additional_properties: bool = False
    """Default `additionalProperties` to false, like vLLM's option of this name."""


@dataclass(frozen=True, slots=True)
class CompiledConstraint:
    """A GrammarSpec, and the compiler's warnings about its source."""

    spec: GrammarSpec
    notes: tuple[str, ...] = ()
    """Each completes a sentence that starts with the name of the constraint's field."""


class ConstraintCompiler:
    """Owns the compiler's caches: recently used specs, by their JSON, and their verifiers.

    A compiled schema is memoized on its node, so it lives as long as its spec. Native memory is
    invisible here, so the caches count entries, and the worker pool bounds the whole process.
    Thread-safe.
    """

    def __init__(self) -> None:
        self._specs = LRUCache[bytes, GrammarSpec](CACHED_SPEC_COUNT)
        self._untrusted_specs = LRUCache[Hashable, GrammarSpec](CACHED_SPEC_COUNT)
        self._verifiers = LRUCache[bytes, Verifier](CACHED_SPEC_COUNT)
        self._lock = threading.Lock()

    def compile(self, constraint: Constraint) -> CompiledConstraint:
        spec = compile_constraint(constraint)
        with self._lock:
            self._specs[spec.serialized] = spec
        return CompiledConstraint(spec, get_schema_notes(spec))

    @cachedmethod(attrgetter("_specs"), key=lambda _, data: data, lock=attrgetter("_lock"))
    def load_spec(self, serialized: bytes) -> GrammarSpec:
        """Return the spec that has the JSON `serialized`, which `compile` must have produced."""
        return GRAMMAR_SPEC_ADAPTER.validate_json(serialized)

    @cachedmethod(attrgetter("_untrusted_specs"), lock=attrgetter("_lock"))
    def load_untrusted_spec(self, serialized: bytes, declared_keys_only: bool) -> GrammarSpec:
        """Return a spec to generate from. Raise InvalidConstraint if a node is malformed."""
        validate_nodes(spec := GRAMMAR_SPEC_ADAPTER.validate_json(serialized))
        check_shortest_match_lengths(spec)
        return restrict_to_declared_keys(spec) if declared_keys_only else spec

    @cachedmethod(attrgetter("_verifiers"), key=lambda _, data: data, lock=attrgetter("_lock"))
    def get_verifier(self, serialized: bytes) -> Verifier:
        return Verifier(self.load_spec(serialized))


def compile_constraint(constraint: Constraint) -> GrammarSpec:
    """Compile `constraint`, or raise InvalidConstraint. Blocking and thread-safe."""
    layout = build_layout(constraint.whitespace_pattern, compact=constraint.disable_any_whitespace)
    is_closed = constraint.disable_additional_properties
    match constraint.kind:
        case "json":
            schema = _parse_json_source(constraint)
            return GrammarSpec(compile_schema(schema, layout, closed=is_closed))
        case "regex":
            spec = GrammarSpec(parse_regex(constraint.source))
        case "choice":
            spec = parse_choice(_require_string_list(_parse_json_source(constraint)))
        case "grammar":
            spec = parse_grammar(constraint.source)
        case "structural_tag":
            spec = parse_structural_tag(constraint.source, layout, closed=is_closed)
        case _:
            assert_never(constraint.kind)
    Matcher.from_spec(spec, BYTE_TOKENIZER, {})  # Raises if the spec exceeds llguidance's limits.
    return spec


def _parse_json_source(constraint: Constraint) -> Any:
    try:
        return from_json(constraint.source.removeprefix("\ufeff"), allow_inf_nan=False)
    except (ValueError, TypeError) as error:
        raise InvalidConstraint(f"is not valid JSON: {error}") from error


def _require_string_list(value: Any) -> list[str]:
    if not (isinstance(value, list) and all(isinstance(item, str) for item in value)):
        raise InvalidConstraint("must be a list of strings")
    return value
