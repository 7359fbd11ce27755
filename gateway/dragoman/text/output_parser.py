"""A streaming parser that splits model output into reasoning, answer text and tool calls."""

from collections.abc import Callable

from dragoman.contract.events import Delta, ToolCallDelta
from dragoman.contract.generation import Generation
from dragoman.text.json_scanner import JsonScanner
from dragoman.text.output_format import (
    REASONING_END,
    REASONING_SEPARATOR,
    REASONING_START,
    OutputFormat,
)
from dragoman.text.stop_strings import StopStringScanner


class OutputParser:
    """Parses the raw text of one choice into deltas, and applies stop strings to the answer.

    It is a state machine. Each state is a `_parse_*` method, which consumes a prefix of a chunk
    and returns the remainder for the next state.
    """

    def __init__(
        self, output_format: OutputFormat, generation: Generation, choice_index: int = 0
    ) -> None:
        self.stop_strings_enabled = True
        """The engine sets this to False until the output has `min_tokens` tokens."""
        self._generation = generation
        self._choice_index = choice_index
        self._call_format = call_format = output_format.tool_call_format
        self._call_opening = call_format.start + call_format.name_prefix if call_format else ""
        self._call_headers = tuple(
            call_format.start + call_format.format_call_header(tool.name)
            for tool in generation.callable_tools
            if call_format
        )
        """For each tool, the text from the start of the calls to the first call's arguments."""
        self._tool_name = ""
        self._stop_scanner = StopStringScanner(generation.stop)
        self._delimiter_scanner = StopStringScanner((REASONING_END,))
        """Searches for the delimiters that end the current state."""
        self._arguments_scanner = JsonScanner()
        self._call_count = 0
        self._deltas: list[Delta] = []
        self._state: Callable[[str], str] = self._parse_reasoning
        if output_format.reasoning_mode == "optional":
            self._enter_state(self._parse_reasoning_start)
        elif output_format.reasoning_mode == "never":
            self._enter_body_state()

    @property
    def is_reasoning(self) -> bool:
        return self._state == self._parse_reasoning

    @property
    def matched_stop_string(self) -> str | None:
        """The stop string that ended the answer. Text after it is discarded."""
        return self._stop_scanner.matched_string

    def feed(self, text: str) -> list[Delta]:
        """Parse the next chunk. A suffix that may start a delimiter or stop string is buffered."""
        while text and not self.matched_stop_string:
            text = self._state(text)
        deltas, self._deltas = self._deltas, []
        return deltas

    def finish(self, *, is_truncated: bool) -> list[Delta]:
        """Flush the text that was buffered as a possible prefix of a delimiter or stop string."""
        buffered = self._delimiter_scanner.flush()
        if is_truncated and self._generation.grammar and not self.is_reasoning:
            # It may be the start of a tool call or of reasoning, which the constraint would reject.
            buffered = ""
        if self.is_reasoning:
            self._emit_delta(reasoning=buffered)
        elif self._state == self._parse_tool_name:
            if not is_truncated:  # A malformed call is returned as text.
                self._parse_answer(self._call_opening + self._tool_name + buffered)
        elif not (
            self._state in (self._parse_reasoning_separator, self._parse_after_call)
            or self._requires_call
            or self.matched_stop_string
        ):
            self._parse_answer(buffered)
        if not self.matched_stop_string:
            self._emit_delta(text=self._stop_scanner.flush())
        return self.feed("")

    @property
    def _requires_call(self) -> bool:
        return bool(self._call_format) and self._generation.tool_choice == "required"

    def _enter_state(self, state: Callable[[str], str], *delimiters: str) -> None:
        self._state, self._delimiter_scanner = state, StopStringScanner(delimiters)

    def _enter_body_state(self) -> None:
        """Enter the first state of the part that follows the reasoning."""
        if not self._call_format:
            self._enter_state(self._parse_answer)
        elif self._generation.grammar:
            self._enter_state(self._parse_answer_or_calls)
        else:
            self._enter_text_state()

    def _enter_text_state(self) -> None:
        """Without a marker, text that only resembles a call is told apart by the tool's name."""
        has_marker = self._call_format and self._call_format.markers
        delimiters = (self._call_opening,) if has_marker else self._call_headers
        self._enter_state(self._parse_text_before_calls, *delimiters)

    def _emit_delta(
        self, text: str = "", reasoning: str = "", call: ToolCallDelta | None = None
    ) -> None:
        if text or reasoning or call:
            self._deltas.append(Delta(self._choice_index, text, reasoning, call))

    def _buffer_if_prefix(self, text: str, *delimiters: str) -> bool:
        """Buffer `text` and return True if it is a proper prefix of one of `delimiters`."""
        is_prefix = any(
            len(text) < len(delimiter) and delimiter.startswith(text) for delimiter in delimiters
        )
        self._delimiter_scanner.buffer = text if is_prefix else ""
        return is_prefix

    def _parse_reasoning_start(self, text: str) -> str:
        text = self._delimiter_scanner.buffer + text
        if self._buffer_if_prefix(text, REASONING_START):
            return ""
        if text.startswith(REASONING_START):
            self._enter_state(self._parse_reasoning, REASONING_END)
        else:
            self._enter_body_state()
        return text.removeprefix(REASONING_START)

    def _parse_reasoning(self, text: str) -> str:
        self._emit_delta(reasoning=self._delimiter_scanner.feed(text))
        if not self._delimiter_scanner.matched_string:
            return ""
        remainder = self._delimiter_scanner.buffer
        self._enter_state(self._parse_reasoning_separator)
        return remainder

    def _parse_reasoning_separator(self, text: str) -> str:
        text = self._delimiter_scanner.buffer + text
        if self._buffer_if_prefix(text, REASONING_SEPARATOR):
            return ""
        self._enter_body_state()
        return text.removeprefix("\n").removeprefix("\n")

    def _parse_answer_or_calls(self, text: str) -> str:
        """Recognize a tool call only at offset 0, since a constrained answer may quote one."""
        text = self._delimiter_scanner.buffer + text
        if self._buffer_if_prefix(text, *self._call_headers):
            return ""
        if text.startswith(self._call_headers):
            self._enter_text_state()
        else:
            self._enter_state(self._parse_answer)
        return text

    def _parse_answer(self, text: str) -> str:
        if self.stop_strings_enabled:
            text = self._stop_scanner.feed(text)
        if self.matched_stop_string and self._generation.keep_stop:
            text += self.matched_stop_string
        self._emit_delta(text)
        return ""

    def _parse_text_before_calls(self, text: str) -> str:
        self._parse_answer(self._delimiter_scanner.feed(text))
        header = self._delimiter_scanner.matched_string
        if self.matched_stop_string or not header:
            return ""
        self._emit_delta(self._stop_scanner.flush())
        remainder = header.removeprefix(self._call_opening) + self._delimiter_scanner.buffer
        self._enter_tool_name_state()
        return remainder

    def _enter_tool_name_state(self) -> None:
        assert self._call_format
        self._tool_name = ""
        self._enter_state(self._parse_tool_name, self._call_format.arguments_prefix)

    def _parse_tool_name(self, text: str) -> str:
        """Accept any name, so that verification reports a call to a tool that was not offered."""
        self._tool_name += self._delimiter_scanner.feed(text)
        if not self._delimiter_scanner.matched_string:
            return ""
        self._emit_delta(call=ToolCallDelta(self._call_count, self._tool_name))
        self._call_count += 1
        self._state = self._parse_arguments
        return self._delimiter_scanner.flush()

    def _parse_arguments(self, text: str) -> str:
        end = self._arguments_scanner.find_value_end(text)
        self._emit_delta(call=ToolCallDelta(self._call_count - 1, arguments=text[:end]))
        if end is None:
            return ""
        self._enter_state(self._parse_after_call)
        return text[end:]

    def _parse_after_call(self, text: str) -> str:
        """Parse the delimiters up to the next call's name, or up to text that follows the calls."""
        call_format = self._call_format
        assert call_format
        suffix, text = call_format.arguments_suffix, self._delimiter_scanner.buffer + text
        continuation = suffix + (call_format.separator or "") + call_format.name_prefix
        if self._buffer_if_prefix(text, continuation, suffix + call_format.end):
            return ""
        if text.startswith(continuation):
            self._enter_tool_name_state()
            return text.removeprefix(continuation)
        self._enter_text_state()
        return text.removeprefix(suffix).removeprefix(call_format.end)
