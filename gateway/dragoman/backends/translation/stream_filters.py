"""Incremental filters that remove the JSON wrapper which a constraint's encoding added."""

import json
import re
from typing import ClassVar

from dragoman.backends.translation.constraint_encoding import TOOL_CALLS_KEY, WRAPPER_KEY
from dragoman.text.json_scanner import JSON_WHITESPACE, JsonScanner


class StreamFilter:
    """Transforms streamed text that starts with `PREFIX`, ignoring whitespace in the prefix.

    Other text passes through unchanged, and output verification then decides whether it is valid.
    """

    PREFIX: ClassVar[str]

    def __init__(self) -> None:
        self._buffer = ""
        self._matched_length = 0
        self._is_passthrough = False

    def feed(self, text: str) -> str:
        """Return the output that `text` makes available."""
        if self._is_passthrough:
            return text
        if self._matched_length == len(self.PREFIX):
            return self._transform_content(text)
        for index, character in enumerate(text):
            if character == self.PREFIX[self._matched_length]:
                self._matched_length += 1
                if self._matched_length == len(self.PREFIX):
                    self._buffer = ""
                    return self._transform_prefix() + self._transform_content(text[index + 1 :])
            elif character not in JSON_WHITESPACE:
                self._is_passthrough = True
                text, self._buffer = self._buffer + text, ""
                return text
        self._buffer += text
        return ""

    def flush(self, is_complete: bool) -> str:
        """Return the buffered text. In a truncated output it is a partial wrapper, and dropped."""
        return self._buffer if is_complete else ""

    def _transform_prefix(self) -> str:
        return ""

    def _transform_content(self, text: str) -> str:
        raise NotImplementedError


class ObjectUnwrapper(StreamFilter):
    """Converts `{"value": X}` to `X`."""

    PREFIX = f'{{"{WRAPPER_KEY}":'
    _has_value_started = False

    def _transform_content(self, text: str) -> str:
        text = self._buffer + text if self._has_value_started else text.lstrip(JSON_WHITESPACE)
        self._has_value_started = self._has_value_started or bool(text)
        # A trailing brace is buffered, because it may close the wrapper.
        output = text.rstrip(JSON_WHITESPACE).removesuffix("}").rstrip(JSON_WHITESPACE)
        self._buffer = text[len(output) :]
        return output

    def flush(self, is_complete: bool) -> str:
        return "" if self._has_value_started else super().flush(is_complete)


class JsonStringDecoder(StreamFilter):
    """Converts a JSON string literal to its value."""

    PREFIX = '"'
    _COMPLETE_CHARACTERS = re.compile(
        r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}'
        r"|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})*+"
    )
    """Matches up to the closing quote, or up to an incomplete escape or surrogate pair."""

    def _transform_content(self, text: str) -> str:
        text = self._buffer + text
        match = self._COMPLETE_CHARACTERS.match(text)
        assert match
        self._buffer = text[match.end() :]
        return str(json.loads(f'"{match[0]}"', strict=False))

    def flush(self, is_complete: bool) -> str:
        return "" if self._buffer.rstrip(JSON_WHITESPACE) == '"' else super().flush(is_complete)


class ToolCallMinifier(StreamFilter):
    """Removes the whitespace that a server allows in `JSON_TOOL_CALL_FORMAT`.

    The output parser matches that format's delimiters literally.
    """

    PREFIX = f'{{"{TOOL_CALLS_KEY}":'

    def __init__(self) -> None:
        super().__init__()
        self._scanner = JsonScanner()

    def _transform_prefix(self) -> str:
        return self.PREFIX

    def _transform_content(self, text: str) -> str:
        return self._scanner.remove_whitespace(text)
