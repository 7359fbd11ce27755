"""Conformance cases: a constraint, with labelled valid and invalid instances."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace

from dragoman.contract.generation import Generation, Tool
from dragoman.contract.grammar_spec import GrammarSpec, Schema
from dragoman.grammar.compiler import Constraint


class SetupError(Exception):
    """The run cannot start: a file or an option is invalid, or a server is unusable."""


@dataclass(frozen=True, slots=True)
class Instance:
    """A text, labelled with whether it satisfies the constraint of its case."""

    text: str
    is_valid: bool


@dataclass(frozen=True, slots=True)
class Function:
    """A tool definition, whose `parameters` are the JSON Schema of its arguments."""

    name: str
    description: str
    parameters: Schema

    @property
    def arguments_constraint(self) -> Constraint:
        return Constraint("json", json.dumps(self.parameters))


@dataclass(frozen=True, slots=True)
class ToolCallConstraint:
    """Requires the output to call one of `functions`, or `required_name` if that is set."""

    functions: tuple[Function, ...]
    required_name: str | None = None
    allows_parallel_calls: bool = True

    def apply_to_generation(
        self, generation: Generation, specs: Iterable[GrammarSpec]
    ) -> Generation:
        """Return `generation` with these tools. `specs` has the grammar of each function."""
        tools = tuple(
            Tool(function.name, function.description, function.parameters, spec)
            for function, spec in zip(self.functions, specs, strict=False)
        )
        return replace(
            generation,
            tools=tools,
            tool_choice="required",
            tool_name=self.required_name,
            parallel_tool_calls=self.allows_parallel_calls,
        )


@dataclass(frozen=True, slots=True)
class Case:
    """One constraint to test. `name` is its key in reports and baselines."""

    name: str
    constraint: Constraint | ToolCallConstraint
    instances: tuple[Instance, ...] = ()
    prompts: tuple[str, ...] = ()
    """Sent before the adversarial prompts that are generated from invalid instances."""
    equivalent_regex: str | None = None
    """A regex for a grammar's language, so that validation does not use Dragoman's parser."""
