"""Encodes a constraint in the language in which an endpoint enforces it most exactly.

Candidate encodings are generated lazily, in order of preference, until one is exact. If none is,
the one with the fewest unenforced features is used, and output verification checks the rest.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from pydantic_core import to_json

from dragoman.backends.adapters.endpoint import EndpointCapabilities
from dragoman.contract.generation import Generation, Tool
from dragoman.contract.grammar_spec import GrammarSpec, JsonLayout, JsonSchemaNode, Opaque
from dragoman.contract.prompt import TextPrompt
from dragoman.grammar.compiler import ConstraintCompiler
from dragoman.grammar.emitters.gbnf import to_gbnf
from dragoman.grammar.emitters.inline_json import inline_json_nodes
from dragoman.grammar.emitters.lark import to_lark
from dragoman.grammar.emitters.schema_subset import (
    SchemaCapabilities,
    SchemaWriter,
    make_closed_object,
)
from dragoman.grammar.ir import walk_spec
from dragoman.grammar.ir.budget import BudgetExceeded
from dragoman.grammar.ir.fidelity import EmitResult
from dragoman.grammar.regex.printer import to_regex
from dragoman.sandbox.service import ConstraintService, estimate_memory_bytes
from dragoman.text.output_format import OutputFormat
from dragoman.text.tool_formats import HERMES, ToolCallFormat

WRAPPER_KEY = "value"
TOOL_CALLS_KEY = "tool_calls"
JSON_TOOL_CALL_FORMAT = ToolCallFormat(f'{{"{TOOL_CALLS_KEY}":[', '{"', '":', "}", ",", "]}")
"""Tool calls as one JSON document: `{"tool_calls":[{"<name>":<arguments>},...]}`.

Each of these objects has one key, so the format does not depend on a server's key order.
"""

MAX_INLINED_CHARACTERS = 256 << 10
"""The size limit of a schema converted to GBNF or a regex. A larger one compiles too slowly."""


@dataclass(frozen=True, slots=True)
class EncodedConstraint:
    """A constraint in a form that one endpoint accepts."""

    language: str | None
    """The endpoint's parameter that carries `value`. None if nothing is sent."""
    value: object = None
    unenforced: tuple[str, ...] = ()
    """The features that the backend does not enforce. Output verification checks them."""
    is_under_approximation: bool = False
    """The encoding excludes some outputs that the constraint allows."""
    has_best_effort_keywords: bool = False
    """Some of the `unenforced` keywords are sent anyway, and the backend may enforce them."""
    is_wrapped: bool = False
    """The output is the value of `WRAPPER_KEY` in a JSON object."""
    is_quoted: bool = False
    """The output is encoded as a JSON string."""
    tool_call_format: ToolCallFormat | None = None


class _EncodingSource(NamedTuple):
    """Everything that an encoding depends on. It is both a cache key and a worker's input."""

    constraint_languages: frozenset[str]
    schema_capabilities: SchemaCapabilities | None
    answer_spec: bytes | None
    tool_specs: tuple[tuple[str, bytes], ...]
    is_call_required: bool
    allows_parallel_calls: bool

    def load_generation(self, compiler: ConstraintCompiler) -> Generation:
        return Generation(
            prompt=TextPrompt(()),
            grammar=compiler.load_spec(self.answer_spec) if self.answer_spec else None,
            tools=tuple(
                Tool(name, "", True, compiler.load_spec(spec)) for name, spec in self.tool_specs
            ),
            tool_choice="required" if self.is_call_required else "auto",
            parallel_tool_calls=self.allows_parallel_calls,
        )


async def encode_constraint(
    generation: Generation, endpoint: EndpointCapabilities, constraints: ConstraintService
) -> EncodedConstraint | None:
    """Encode the grammar and the callable tools. Return None if `endpoint` cannot enforce them."""
    source = _EncodingSource(
        endpoint.constraint_languages,
        endpoint.schema_capabilities,
        generation.grammar.serialized if generation.grammar else None,
        tuple((tool.name, tool.grammar.serialized) for tool in generation.callable_tools),
        generation.tool_choice == "required",
        generation.parallel_tool_calls and not generation.tool_name,
    )
    return await constraints.get_cached(
        source, partial(constraints.run_task, _select_encoding, source)
    )


def _select_encoding(
    compiler: ConstraintCompiler, source: _EncodingSource
) -> tuple[EncodedConstraint | None, int]:
    """Return the best encoding, and the bytes of memory that it and `source` retain."""
    generation = source.load_generation(compiler)
    candidates = []
    iter_encodings = _iter_tool_encodings if generation.callable_tools else _iter_answer_encodings
    with suppress(BudgetExceeded, RecursionError):
        for candidate in filter(None, iter_encodings(generation, source)):
            candidates.append(candidate)
            if not (candidate.unenforced or candidate.is_under_approximation):
                break
    best = min(candidates, key=_rank_encoding, default=None)
    if not (best or generation.grammar or generation.tool_choice == "required"):
        best = EncodedConstraint(None, unenforced=("the arguments",), tool_call_format=HERMES)
    specs = [generation.grammar, *(tool.grammar for tool in generation.callable_tools)]
    key_bytes = sum(len(spec.serialized) for spec in specs if spec)
    return best, key_bytes + estimate_memory_bytes(to_json(best and best.value))


def _rank_encoding(encoding: EncodedConstraint) -> tuple[int, bool, bool]:
    """Return a sort key that is lower for a better encoding.

    An under-approximation ranks before an over-approximation, because it never causes a retry. On
    a tie, a grammar ranks before a schema, which omits an unenforced keyword entirely where a
    grammar still enforces part of it.
    """
    omits_keywords = (
        encoding.language == "json"
        and bool(encoding.unenforced)
        and not encoding.has_best_effort_keywords
    )
    return len(encoding.unenforced), encoding.is_under_approximation, omits_keywords


def _iter_answer_encodings(
    generation: Generation, source: _EncodingSource
) -> Iterator[EncodedConstraint | None]:
    """Yield the candidates for a request without callable tools."""
    spec, languages = generation.grammar, source.constraint_languages
    assert spec
    writer = SchemaWriter(source.schema_capabilities or SchemaCapabilities())
    if not isinstance(node := spec.start, JsonSchemaNode):
        yield from _iter_grammar_encodings(spec, languages)
        if "json" in languages and (string_schema := writer.write_string_schema(spec)):
            yield _encode_as_schema(writer, string_schema, is_quoted=True)
        return
    unenforced_layout = () if node.layout == JsonLayout() else ("whitespace",)
    if "any_object" in languages and node.schema == {"type": "object"}:
        yield EncodedConstraint("any_object", unenforced=unenforced_layout)
    if "json" in languages and not source.schema_capabilities:
        yield EncodedConstraint("json", node.schema, unenforced_layout)
    elif "json" in languages:
        writer.mark_unenforced(*unenforced_layout)
        yield _encode_as_schema(writer, writer.write_schema(node))
    yield from _iter_grammar_encodings(spec, languages)
    if writer.is_unusable and "json_hint" in languages:
        yield EncodedConstraint("json_hint", node.schema, ("this schema",))


def _iter_tool_encodings(
    generation: Generation, source: _EncodingSource
) -> Iterator[EncodedConstraint | None]:
    """Yield the candidates for tool calls: one JSON document, then Hermes-format grammars."""
    languages = source.constraint_languages
    is_call_required = generation.tool_choice == "required"
    answer_spec = None if is_call_required else generation.grammar
    is_json_only = is_call_required or (
        answer_spec and isinstance(answer_spec.start, JsonSchemaNode)
    )
    if "json" in languages and is_json_only:
        writer = SchemaWriter(source.schema_capabilities or SchemaCapabilities())
        call_schemas = [
            make_closed_object({tool.name: _write_json_spec(writer, tool.grammar)})
            for tool in generation.callable_tools
        ]
        item_schema = {"anyOf": call_schemas} if len(call_schemas) > 1 else call_schemas[0]
        array_schema = {"type": "array", "items": item_schema, "minItems": 1}
        if not generation.parallel_tool_calls:
            array_schema["maxItems"] = 1
        schema = make_closed_object({TOOL_CALLS_KEY: array_schema})
        if answer_spec:
            schema = {"anyOf": [schema, _write_json_spec(writer, answer_spec)]}
        yield _encode_as_schema(writer, schema, tool_call_format=JSON_TOOL_CALL_FORMAT)
    output_spec = OutputFormat(tool_call_format=HERMES).build_grammar(generation)
    assert output_spec
    if not (is_json_only or answer_spec):
        languages -= {"regex"}  # A regex for free text before a call is large and compiles slowly.
    for encoding in _iter_grammar_encodings(output_spec, languages):
        yield replace(encoding, tool_call_format=HERMES)


def _write_json_spec(writer: SchemaWriter, spec: GrammarSpec) -> dict[str, Any]:
    assert isinstance(spec.start, JsonSchemaNode)
    return writer.write_schema(spec.start)


def _encode_as_schema(
    writer: SchemaWriter,
    schema: dict[str, Any],
    *,
    is_quoted: bool = False,
    tool_call_format: ToolCallFormat | None = None,
) -> EncodedConstraint | None:
    """Complete `schema`, which `writer` produced. Return None if the backend cannot use it."""
    if writer.is_unusable:
        return None
    is_wrapped = writer.capabilities.requires_object_root and "properties" not in schema
    root_schema = make_closed_object({WRAPPER_KEY: schema}) if is_wrapped else schema
    return EncodedConstraint(
        "json",
        writer.attach_definitions(root_schema),
        unenforced=tuple(writer.unenforced_keywords),
        is_under_approximation=writer.is_under_approximation,
        has_best_effort_keywords=writer.has_best_effort_keywords,
        is_wrapped=is_wrapped,
        is_quoted=is_quoted,
        tool_call_format=tool_call_format,
    )


def _iter_grammar_encodings(
    spec: GrammarSpec, languages: frozenset[str]
) -> Iterator[EncodedConstraint]:
    """Yield `spec` as Lark, or as a regex and GBNF, as far as `languages` includes them."""
    if any(isinstance(node, Opaque) for node in walk_spec(spec)):
        if "lark" in languages:
            yield _wrap_emit_result("lark", to_lark(spec))
        return
    if languages.isdisjoint({"regex", "gbnf"}):
        return
    inlined_spec, guarded_keywords = inline_json_nodes(spec)
    has_json = inlined_spec is not spec
    emitters = {"regex": to_regex, "gbnf": to_gbnf}
    # The automaton of a regex for a JSON document is slow to build, so JSON prefers GBNF.
    for language in reversed(emitters) if has_json else emitters:
        result = emitters[language](inlined_spec) if language in languages else None
        if result and (not has_json or len(result.text) <= MAX_INLINED_CHARACTERS):
            yield _wrap_emit_result(language, result, guarded_keywords)


def _wrap_emit_result(
    language: str, result: EmitResult, unenforced: tuple[str, ...] = ()
) -> EncodedConstraint:
    if result.fidelity == "wider":
        unenforced += ("part of the pattern",)
    return EncodedConstraint(language, result.text, unenforced, result.fidelity == "narrower")
