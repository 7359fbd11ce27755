"""Incremental decoders that split a response body into frames: JSON, NDJSON or SSE.

A frame is one JSON document. The result does not depend on how the network splits the bytes.
A byte order mark is ignored, and a line may end with LF, CRLF or CR.
"""

import re
from codecs import BOM_UTF8
from typing import Literal

Framing = Literal["json", "sse", "ndjson"]
"""The format of a response body. `json` is a non-streaming response."""

_CR = ord("\r")
_match_single_event = re.compile(rb"data: (\{.*\})\n\n").fullmatch
"""The fast path: nearly every read of a live stream contains exactly one event."""


class BodyDecoder:
    """Decodes a non-streaming body, which is a single frame."""

    def __init__(self) -> None:
        self.buffer = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """Return the frames that `data` completes."""
        self.buffer += data
        return []

    def flush(self) -> list[bytes]:
        """Return the frames that the end of the body completes."""
        body, self.buffer = self.buffer, bytearray()
        return [bytes(body).removeprefix(BOM_UTF8)] if body else []


class NdjsonDecoder(BodyDecoder):
    """Decodes newline-delimited JSON: one frame per non-empty line."""

    _ends_with_cr = False
    """The previous chunk ended with CR, so a leading LF completes that line ending."""

    def feed(self, data: bytes) -> list[bytes]:
        return [line for line in self._split_lines(data) if line]

    def flush(self) -> list[bytes]:
        return self.feed(b"\n")

    def _split_lines(self, data: bytes) -> list[bytes]:
        if data and (self._ends_with_cr or _CR in data):
            is_split_crlf = self._ends_with_cr and data.startswith(b"\n")
            self._ends_with_cr = data.endswith(b"\r")
            data = data[is_split_crlf:].replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if b"\n" not in data:
            self.buffer += data
            return []
        if self.buffer:
            data = bytes(self.buffer) + data
            self.buffer.clear()
        *lines, partial_line = data.split(b"\n")
        self.buffer += partial_line
        return [line.removeprefix(BOM_UTF8) for line in lines]


class SseDecoder(NdjsonDecoder):
    """Decodes server-sent events: one frame per event's data.

    Pings and comments, such as Dynamo's annotations, are skipped.
    """

    def __init__(self) -> None:
        super().__init__()
        self._event_data = bytearray()
        self._event_type = b""

    def feed(self, data: bytes) -> list[bytes]:
        is_between_events = not (self.buffer or self._event_data or self._event_type)
        if is_between_events and _CR not in data and (match := _match_single_event(data)):
            return [match[1]]
        frames = []
        for line in self._split_lines(data):
            if line.startswith(b"data:"):
                self._event_data += line[5:]
            elif not line:
                if frame := self._dispatch_event():
                    frames.append(frame)
            elif line.startswith(b"error:"):  # Sent by llama.cpp before late 2025.
                self._event_data += line[6:]
                self._event_type = b"error"
            elif line.startswith(b"event:"):
                self._event_type = line[6:].strip()
            elif line.startswith(b"{"):  # An error sent with status 200 and without SSE framing.
                frames.append(line)
        return frames

    def flush(self) -> list[bytes]:
        return self.feed(b"\n\n")

    def _dispatch_event(self) -> bytes:
        """Return the buffered event's frame, with an error event as `{"error": ...}`."""
        frame, event_type = bytes(self._event_data).strip(), self._event_type
        self._event_data.clear()
        self._event_type = b""
        if event_type == b"error" and not frame.startswith(b'{"error"'):
            return b'{"error": %s}' % (frame if frame.startswith(b"{") else b'"error event"')
        return b"" if event_type == b"ping" else frame


BODY_DECODERS: dict[Framing, type[BodyDecoder]] = {
    "json": BodyDecoder,
    "ndjson": NdjsonDecoder,
    "sse": SseDecoder,
}
