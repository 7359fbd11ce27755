"""Incremental search for stop strings in streamed text."""

from collections.abc import Collection


class StopStringScanner:
    """Finds the stop string that ends first. The result does not depend on chunk boundaries."""

    def __init__(self, stop_strings: Collection[str]) -> None:
        self._stop_strings = stop_strings
        self.buffer = ""
        """Before a match, the suffix that may start a stop string. After it, the following text."""
        self.matched_string: str | None = None

    def feed(self, chunk: str) -> str:
        """Scan `chunk`, and return the new text that is known to precede any stop string."""
        text = self.buffer + chunk
        matches = [
            (offset + len(stop_string), offset, stop_string)
            for stop_string in self._stop_strings
            if (offset := text.find(stop_string)) >= 0
        ]
        if matches:
            end, start, self.matched_string = min(matches)
        else:
            end = start = min(
                (_find_partial_match(text, stop_string) for stop_string in self._stop_strings),
                default=len(text),
            )
        self.buffer = text[end:]
        return text[:start]

    def flush(self) -> str:
        """Return and clear the buffer."""
        buffered, self.buffer = self.buffer, ""
        return buffered


def _find_partial_match(text: str, stop_string: str) -> int:
    """Return the offset of the longest suffix of `text` that is a prefix of `stop_string`."""
    offset = text.find(stop_string[0], max(len(text) - len(stop_string) + 1, 0))
    while offset >= 0 and not stop_string.startswith(text[offset:]):
        offset = text.find(stop_string[0], offset + 1)
    return len(text) if offset < 0 else offset
