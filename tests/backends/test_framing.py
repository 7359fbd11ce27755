"""Body decoders accept a byte order mark and every line ending, at any chunk boundary."""

from codecs import BOM_UTF8

import pytest

from dragoman.backends.http.framing import BODY_DECODERS


@pytest.mark.parametrize("prefix", [b"", BOM_UTF8])
@pytest.mark.parametrize("line_ending", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize(
    ("framing", "body", "expected"),
    [
        ("sse", b"data: {}\n\ndata: {\ndata:}\n\n", [b"{}", b"{}"]),
        ("sse", b"event: ping\ndata: 1\n\ndata: {}\n\n", [b"{}"]),
        ("ndjson", b"{}\n[]\n", [b"{}", b"[]"]),
        ("json", b"{}", [b"{}"]),
    ],
)
def test_frames_are_decoded(framing, body, expected, line_ending, prefix):
    data = prefix + body.replace(b"\n", line_ending)
    for size in range(1, len(data) + 1):
        decoder = BODY_DECODERS[framing]()
        chunks = [data[offset : offset + size] for offset in range(0, len(data), size)]
        assert [
            frame for chunk in chunks for frame in decoder.feed(chunk)
        ] + decoder.flush() == expected
