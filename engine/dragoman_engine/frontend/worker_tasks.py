"""The frontend's tasks that run in worker processes. This module must not import PyTorch."""

import time
from codecs import BOM_UTF8
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self

from pydantic import ValidationError

from dragoman.contract.errors import InvalidRequest
from dragoman.contract.generation import GENERATION_ADAPTER, Generation, Tool
from dragoman.contract.grammar_spec import GrammarSpec, Literal
from dragoman.contract.prompt import TextPrompt
from dragoman.grammar.compiler import ConstraintCompiler
from dragoman.grammar.runtime.matcher import MatcherSource, check_lark
from dragoman.text.output_format import OutputFormat
from dragoman_engine.spec_decode.schema_keys import collect_schema_keys


class GrammarKey(NamedTuple):
    """Everything that determines the grammar of an output. Specs are serialized."""

    output_format: OutputFormat
    answer_spec: bytes | None
    tool_specs: tuple[tuple[str, bytes], ...]
    """The name and the spec of each callable tool."""
    requires_call: bool
    allows_parallel_calls: bool
    declared_keys_only: bool

    @classmethod
    def from_generation(cls, generation: Generation, output_format: OutputFormat) -> Self:
        return cls(
            output_format,
            generation.grammar.serialized if generation.grammar else None,
            tuple((tool.name, tool.grammar.serialized) for tool in generation.callable_tools),
            generation.tool_choice == "required",
            generation.parallel_tool_calls,
            generation.declared_keys_only,
        )

    @property
    def size_bytes(self) -> int:
        return len(self.answer_spec or b"") + sum(len(spec) for _, spec in self.tool_specs)


class WorkerGrammar(NamedTuple):
    """The result of `compile_grammar`."""

    source: MatcherSource
    schema_keys: bytes
    llguidance_seconds: float
    """The CPU time that llguidance took to compile `source`."""


def compile_grammar(
    compiler: ConstraintCompiler, key: GrammarKey, special_tokens: dict[str, int]
) -> WorkerGrammar:
    """Validate and lower the specs of `key`, and prove that llguidance can compile the result."""

    def load_spec(serialized: bytes) -> GrammarSpec:
        return compiler.load_untrusted_spec(serialized, key.declared_keys_only)

    generation = Generation(
        prompt=TextPrompt(()),
        grammar=load_spec(key.answer_spec) if key.answer_spec else None,
        tools=tuple(Tool(name, "", True, load_spec(spec)) for name, spec in key.tool_specs),
        tool_choice="required" if key.requires_call else "auto",
        parallel_tool_calls=key.allows_parallel_calls,
    )
    grammar = key.output_format.build_grammar(generation)
    assert grammar
    source = MatcherSource.from_spec(grammar, special_tokens, exact=False)
    start_time = time.process_time()
    check_lark(source.lark)
    return WorkerGrammar(source, collect_schema_keys(grammar), time.process_time() - start_time)


def measure_call(
    _: ConstraintCompiler, function: Callable[..., Any], *arguments: Any
) -> tuple[Any, float]:
    """Return the result of `function` and its CPU time in seconds."""
    start_time = time.process_time()
    return function(*arguments), time.process_time() - start_time


def parse_generation(body: bytes | bytearray) -> Generation:
    try:
        return GENERATION_ADAPTER.validate_json(body.removeprefix(BOM_UTF8))
    except ValidationError as exc:
        first_error = exc.errors(include_url=False)[0]
        field = ".".join(map(str, first_error["loc"])).removeprefix("sampling.") or "body"
        raise InvalidRequest(f"is not valid: {first_error['msg']}", field=field) from exc


def parse_large_generation(_: ConstraintCompiler, body: bytes | bytearray) -> Generation:
    """Parse `body`, and keep only `serialized` of each spec: the engine reads nothing else."""

    def strip_nodes(spec: GrammarSpec) -> GrammarSpec:
        vars(stripped := GrammarSpec(Literal("")))["serialized"] = spec.serialized
        return stripped

    generation = parse_generation(body)
    return replace(
        generation,
        grammar=generation.grammar and strip_nodes(generation.grammar),
        tools=tuple(replace(tool, grammar=strip_nodes(tool.grammar)) for tool in generation.tools),
    )
