"""Verifies tool calls while they stream, because clients execute a call once it looks complete."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace

from dragoman.contract.events import Delta, ToolCallDelta
from dragoman.contract.generation import Generation, Tool
from dragoman.contract.grammar_spec import GrammarSpec, JsonSchemaNode
from dragoman.text.json_scanner import JSON_WHITESPACE, JsonScanner

FindViolation = Callable[[GrammarSpec, str, bool], Awaitable[str | None]]
"""Takes a spec, a text and whether the text is truncated. Returns why the text is invalid."""


class InvalidToolCall(Exception):
    """The message says which rule a choice's tool calls violate."""


@dataclass(slots=True)
class _ToolCall:
    name: str
    grammar: GrammarSpec | None
    """None if the tool waives the verification of its arguments."""
    chunks: list[str] = field(default_factory=list)
    scanner: JsonScanner = field(default_factory=JsonScanner)
    has_arguments: bool = False
    is_complete: bool = False
    """The arguments have ended, and are verified."""
    buffered_deltas: list[Delta] = field(default_factory=list)
    """Deltas that arrived while an earlier call was incomplete."""


class ToolCallVerifier:
    """Releases the deltas of one choice in an order in which no unverified call looks complete.

    A call's first delta is released after its name is verified, and the delta that closes its
    arguments after they are verified. Other output is buffered while a call is incomplete, since
    clients also treat the start of the next item as the end of a call.
    """

    def __init__(
        self,
        generation: Generation,
        find_violation: FindViolation,
        client_specs: dict[str, GrammarSpec],
        *,
        allows_waiver: bool,
    ) -> None:
        """`client_specs` is a cache by tool name for all choices: each spec holds its own JSON."""
        self._generation, self._find_violation = generation, find_violation
        self._client_specs, self._allows_waiver = client_specs, allows_waiver
        self._calls: list[_ToolCall] = []
        self._open_index = 0
        """The index of the first incomplete call."""
        self._buffered_text_deltas: list[Delta] = []

    async def add_delta(self, delta: Delta) -> list[Delta]:
        """Return the deltas that the client may now get, or raise InvalidToolCall."""
        if not (call_delta := delta.tool_call):
            self._buffered_text_deltas.append(delta)
        elif call_delta.index < self._open_index:
            return [self._check_trailing_delta(delta, call_delta)]
        else:
            if call_delta.index == len(self._calls):
                self._start_call(call_delta.name or "")
            call = self._calls[call_delta.index]
            call.buffered_deltas.append(delta)
            await self._add_arguments(call, call_delta.arguments)
        return self._release_deltas()

    async def finish(self, *, is_truncated: bool) -> list[Delta]:
        """Verify the incomplete calls, and return the remaining deltas.

        Only the last call may be truncated. After InvalidToolCall, this may be called again.
        """
        for call in self._calls:
            if not call.is_complete:
                await self._verify_arguments(call, is_truncated and call is self._calls[-1])
        calls = self._calls[self._open_index :]
        deltas = [delta for call in calls for delta in call.buffered_deltas]
        return deltas + self._buffered_text_deltas

    def _start_call(self, name: str) -> None:
        generation = self._generation
        tool = next((tool for tool in generation.callable_tools if tool.name == name), None)
        if not tool:
            raise InvalidToolCall(f"{name[:64]!r} is not a tool that may be called")
        if self._calls and not generation.parallel_tool_calls:
            raise InvalidToolCall("a second call was made where one is allowed")
        if name not in self._client_specs:
            self._client_specs[name] = _get_client_spec(tool)
        is_waived = self._allows_waiver and tool.strict is False
        self._calls.append(_ToolCall(name, None if is_waived else self._client_specs[name]))

    async def _add_arguments(self, call: _ToolCall, chunk: str) -> None:
        call.chunks.append(chunk)
        if not (content := chunk.lstrip(JSON_WHITESPACE)):
            return
        # A scalar has no closing bracket, so it would look complete before it is verified.
        if call.grammar and not (call.has_arguments or content.startswith("{")):
            raise InvalidToolCall(f"the arguments of {call.name!r} are not a JSON object")
        call.has_arguments = True
        if call.is_complete or call.scanner.find_value_end(chunk) is not None:
            await self._verify_arguments(call, is_truncated=False)
            call.is_complete = True

    async def _verify_arguments(self, call: _ToolCall, is_truncated: bool) -> None:
        if call.grammar and (
            violation := await self._find_violation(
                call.grammar, "".join(call.chunks), is_truncated
            )
        ):
            raise InvalidToolCall(f"the arguments of {call.name!r}: {violation}")

    def _check_trailing_delta(self, delta: Delta, call_delta: ToolCallDelta) -> Delta:
        """Return what the client gets of a delta for a call that was released as complete."""
        call = self._calls[call_delta.index]
        if not call_delta.arguments.strip(JSON_WHITESPACE):
            delta.tool_call = None
        elif call.grammar or call is not self._calls[-1]:
            raise InvalidToolCall(f"the arguments of {call.name!r} continue after their end")
        return delta

    def _release_deltas(self) -> list[Delta]:
        deltas: list[Delta] = []
        for call in self._calls[self._open_index :]:
            deltas += call.buffered_deltas
            call.buffered_deltas.clear()
            if not call.is_complete:
                return deltas
            self._open_index += 1
        deltas += self._buffered_text_deltas
        self._buffered_text_deltas.clear()
        return deltas


def _get_client_spec(tool: Tool) -> GrammarSpec:
    """Return the tool's grammar without the ban on undeclared keys that is added for generation."""
    node, keyword = tool.grammar.start, "additionalProperties"
    if (
        isinstance(node, JsonSchemaNode)
        and isinstance(node.schema, dict)
        and isinstance(tool.parameters, dict)
        and keyword in node.schema.keys() - tool.parameters.keys()
    ):
        schema = {key: value for key, value in node.schema.items() if key != keyword}
        return GrammarSpec(replace(node, schema=schema))
    return tool.grammar
