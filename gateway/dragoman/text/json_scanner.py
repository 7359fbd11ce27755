"""Incremental scanning of streamed JSON text, without parsing or validating it."""

from collections.abc import Iterator

JSON_WHITESPACE = " \t\n\r"


class JsonScanner:
    """Tracks string literals across the chunks of one stream. Pass each chunk to one method."""

    def __init__(self) -> None:
        self._depth = 0
        self._is_in_string = self._is_escaped = False

    def find_value_end(self, chunk: str) -> int | None:
        """Return the offset in `chunk` just after the top-level object or array, if it ends."""
        for offset, character in self._iter_outside_strings(chunk):
            if character in "{[":
                self._depth += 1
            elif character in "}]":
                self._depth -= 1
                if not self._depth:
                    return offset + 1
        return None

    def remove_whitespace(self, chunk: str) -> str:
        """Return `chunk` without the whitespace that lies outside string literals."""
        characters = list(chunk)
        for offset, character in self._iter_outside_strings(chunk):
            if character in JSON_WHITESPACE:
                characters[offset] = ""
        return "".join(characters)

    def _iter_outside_strings(self, chunk: str) -> Iterator[tuple[int, str]]:
        for offset, character in enumerate(chunk):
            if self._is_escaped:
                self._is_escaped = False
            elif character == '"':
                self._is_in_string = not self._is_in_string
            elif self._is_in_string:
                self._is_escaped = character == "\\"
            else:
                yield offset, character
