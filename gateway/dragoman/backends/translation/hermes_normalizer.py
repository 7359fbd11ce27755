"""Rewrites the tool calls of an unconstrained model to the exact Hermes format."""

import re
from collections.abc import Callable

from pydantic_core import from_json, to_json

from dragoman.text.json_scanner import JsonScanner
from dragoman.text.stop_strings import StopStringScanner
from dragoman.text.tool_formats import HERMES

_START_TAG, _END_TAG = HERMES.markers
_match_header = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"arguments"\s*:\s*(?=\{)').match


class HermesNormalizer:
    """A stream filter for calls with any whitespace or key order, or without the end tag.

    The output parser matches the format's delimiters literally. As in that parser, each state is
    a method that consumes a prefix of a chunk and returns the remainder.
    """

    def __init__(self) -> None:
        self._state: Callable[[str], str] = self._scan_text
        self._tag_scanner = StopStringScanner((_START_TAG,))
        self._json_scanner = JsonScanner()
        self._buffer = self._output = ""
        self._follows_call = False
        """Only whitespace has followed the last call."""

    def feed(self, text: str) -> str:
        """Return the output that `text` makes available."""
        while text:
            text = self._state(text)
        output, self._output = self._output, ""
        return output

    def flush(self, is_complete: bool) -> str:
        """Return the buffered text. A truncated call is dropped, and a malformed one is text."""
        if self._state in (self._scan_call_start, self._scan_call_object):
            return _START_TAG + self._buffer if is_complete else ""
        return self._tag_scanner.flush()

    def _scan_text(self, text: str) -> str:
        preceding_text = self._tag_scanner.feed(text)
        self._output += preceding_text
        self._follows_call = self._follows_call and not preceding_text
        if not self._tag_scanner.matched_string:
            return ""
        self._state, self._tag_scanner.matched_string = self._scan_call_start, None
        return self._tag_scanner.flush()

    def _scan_call_start(self, text: str) -> str:
        content = text.lstrip()
        self._buffer += text[: len(text) - len(content)]
        if content.startswith("{"):
            self._state, self._buffer = self._scan_call_object, ""
        elif content:  # The tag is mentioned in prose.
            self._output += _START_TAG + self._buffer
            self._state, self._buffer, self._follows_call = self._scan_text, "", False
        return content

    def _scan_call_object(self, text: str) -> str:
        """Stream the arguments if the name precedes them, and else buffer the entire object."""
        self._buffer += text
        if match := _match_header(self._buffer):
            self._start_call(match[1])
            remainder, self._buffer = self._buffer[match.end() :], ""
            self._state, self._json_scanner = self._scan_arguments, JsonScanner()
            return remainder
        if (end := self._json_scanner.find_value_end(text)) is None:
            return ""
        name, arguments = _parse_call(self._buffer.removesuffix(text[end:]))
        self._start_call(name)
        self._output += arguments + HERMES.arguments_suffix
        self._state, self._buffer = self._scan_call_end, ""
        return text[end:]

    def _start_call(self, name: str) -> None:
        opening = HERMES.separator if self._follows_call else HERMES.start
        self._output += f"{opening}{HERMES.format_call_header(name)}"
        self._follows_call = True

    def _scan_arguments(self, text: str) -> str:
        end = self._json_scanner.find_value_end(text)
        self._output += text[:end]
        if end is None:
            return ""
        self._output += HERMES.arguments_suffix
        self._state = self._scan_call_end
        return text[end:]

    def _scan_call_end(self, text: str) -> str:
        """Skip the closing brace, the end tag and whitespace, each of which may be missing."""
        text, self._buffer = (self._buffer + text).lstrip("} \t\r\n"), ""
        if text.startswith(_END_TAG):
            return text.removeprefix(_END_TAG)
        if _END_TAG.startswith(text):
            self._buffer = text
            return ""
        self._state = self._scan_text
        return text


def _parse_call(text: str) -> tuple[str, str]:
    """Return a call's name and arguments. A malformed call gets a name that no tool can have."""
    try:
        call = from_json(text)
        arguments = call.get("arguments", call.get("parameters")) or {}
        if isinstance(arguments, str):
            arguments = from_json(arguments)
        if isinstance(call.get("name"), str) and isinstance(arguments, dict):
            return to_json(call["name"]).decode()[1:-1], to_json(arguments).decode()
    except ValueError:
        pass
    return "(malformed call)", "{}"
