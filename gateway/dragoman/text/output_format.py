"""The structure of a model's output (reasoning, then an answer or tool calls), and its grammar."""

import re
from dataclasses import dataclass
from typing import Literal as OneOf

from dragoman.contract.generation import Generation
from dragoman.contract.grammar_spec import (
    Alternatives,
    FreeText,
    GrammarSpec,
    Literal,
    Marker,
    Node,
    Ref,
    Repeat,
    Sequence,
)
from dragoman.grammar.ir import prefix_rule_names
from dragoman.text.tool_formats import ToolCallFormat

REASONING_START = "<think>"
REASONING_END = "</think>"
REASONING_SEPARATOR = "\n\n"
"""Follows `REASONING_END`, and belongs to neither the reasoning nor the answer."""


@dataclass(frozen=True, slots=True)
class OutputFormat:
    """What the output may contain besides the answer."""

    reasoning_mode: OneOf["never", "optional", "started"] = "never"
    """`optional`: the output may start with reasoning. `started`: the prompt ends inside it."""
    tool_call_format: ToolCallFormat | None = None

    @property
    def markers(self) -> tuple[str, ...]:
        """Special tokens that the output parser needs even under `skip_special_tokens`."""
        markers = () if self.reasoning_mode == "never" else (REASONING_START, REASONING_END)
        return markers + (self.tool_call_format.markers if self.tool_call_format else ())

    def is_constrained(self, generation: Generation) -> bool:
        """Return whether `build_grammar` returns a grammar."""
        return bool(self.tool_call_format or generation.grammar)

    def build_grammar(self, generation: Generation) -> GrammarSpec | None:
        """Return the grammar of the complete output, or None if the output is unconstrained."""
        if not self.tool_call_format and (self.reasoning_mode == "never" or not generation.grammar):
            return generation.grammar
        rules: dict[str, Node] = {}
        body = _embed_spec(generation.grammar, "answer", rules) if generation.grammar else None
        if self.tool_call_format:
            triggers = self.tool_call_format.get_triggers(generation.callable_tools)
            calls = _build_tool_calls(self.tool_call_format, generation, triggers, rules)
            if generation.tool_choice == "required":
                body = calls
            elif body:
                body = Alternatives((calls, body))
            else:
                if self.reasoning_mode == "optional":
                    triggers += (REASONING_START,)
                body = Sequence((FreeText(triggers), Repeat(calls, 0, 1)))
        assert body
        return GrammarSpec(Sequence((*self._build_reasoning_nodes(), body)), rules)

    def _build_reasoning_nodes(self) -> tuple[Node, ...]:
        nodes = (FreeText((REASONING_END,)), Marker(REASONING_END), Literal(REASONING_SEPARATOR))
        match self.reasoning_mode:
            case "never":
                return ()
            case "started":
                return nodes
            case "optional":
                return (Repeat(Sequence((Marker(REASONING_START), *nodes)), 0, 1),)


def _build_tool_calls(
    call_format: ToolCallFormat,
    generation: Generation,
    triggers: tuple[str, ...],
    rules: dict[str, Node],
) -> Node:
    """Return the node for one or more tool calls, and add the rules that it uses to `rules`."""
    markers = call_format.markers or triggers
    marker_pattern = f"({'|'.join(map(re.escape, markers))})"

    def split_markers(text: str) -> list[Node]:
        segments = filter(None, re.split(marker_pattern, text))
        return [Marker(segment) if segment in markers else Literal(segment) for segment in segments]

    branches: list[Node] = []
    for index, tool in enumerate(generation.callable_tools):
        header = split_markers(call_format.format_call_header(tool.name))
        branches.append(Sequence((*header, _embed_spec(tool.grammar, f"t{index}", rules))))
    rules["call"] = Alternatives(tuple(branches))

    call = (Ref("call"), *split_markers(call_format.arguments_suffix))
    nodes = [*split_markers(call_format.start), *call]
    if call_format.separator is not None and generation.parallel_tool_calls:
        nodes.append(Repeat(Sequence((*split_markers(call_format.separator), *call))))
    return Sequence((*nodes, *split_markers(call_format.end)))


def _embed_spec(spec: GrammarSpec, prefix: str, rules: dict[str, Node]) -> Node:
    """Add the rules of `spec` to `rules` under `prefix`, and return its start node."""
    start, prefixed_rules = prefix_rule_names(spec, prefix)
    rules.update(prefixed_rules)
    return start
