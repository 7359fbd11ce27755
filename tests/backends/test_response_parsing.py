"""Response parsers, on recordings of llama.cpp and on mutations of each server's last frame."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dragoman.backends.adapters.base import PARSE_ERRORS, ResponseParser
from dragoman.backends.http.framing import BODY_DECODERS, SseDecoder
from dragoman.backends.profiles.registry import PROFILES
from dragoman.contract.errors import ContextLengthExceeded, DragomanError, InvalidRequest
from dragoman.contract.events import Delta, FinishEvent
from tests.backends.factories import CHAT, TEXT, make_job
from tests.backends.fake_backends import encode_sse_events

RECORDED_EXCHANGES = {
    exchange["name"]: exchange
    for exchange in json.loads(Path(__file__).with_name("llamacpp-exchanges.json").read_text())
}


def parse_response(profile, prompt, chunks, is_streaming=True):
    endpoint = PROFILES[profile].chat if prompt is CHAT else PROFILES[profile].text
    request = endpoint.encode(make_job(prompt, logprobs=1).generation, {"model": "m"}, is_streaming)
    decoder, parser = BODY_DECODERS[request.framing](), request.create_parser()
    frames = [frame for chunk in chunks for frame in decoder.feed(chunk)] + decoder.flush()
    return [event for frame in frames for event in parser.parse_frame(frame)]


def split_bytes(data, size):
    return [data[offset : offset + size] for offset in range(0, len(data), size)]


def get_recorded_body(name):
    return RECORDED_EXCHANGES[name]["response"].encode()


def summarize_events(events):
    *deltas, finish_event = events
    return "".join(delta.text for delta in deltas), finish_event.finish_reason


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, exchange in RECORDED_EXCHANGES.items()
        if ", non-streaming" in name and exchange["status"] == 200
    ],
)
def test_recorded_stream_equals_non_streaming_response_for_any_chunk_size(name):
    prompt = CHAT if name.startswith("chat") else TEXT
    expected = summarize_events(
        parse_response("llama.cpp", prompt, [get_recorded_body(name)], is_streaming=False)
    )
    stream = get_recorded_body(name.replace("non-streaming", "streaming"))
    assert expected[0]
    assert {
        summarize_events(parse_response("llama.cpp", prompt, split_bytes(stream, size)))
        for size in (1, 7, 999)
    } == {expected}


@pytest.mark.parametrize(
    "name", [name for name, exchange in RECORDED_EXCHANGES.items() if exchange["status"] == 400]
)
def test_recorded_400_is_client_error(name):
    expected = ContextLengthExceeded if "too long" in name else InvalidRequest
    assert type(ResponseParser.parse_error_response(400, get_recorded_body(name))) is expected


@settings(max_examples=200)
@given(
    st.lists(
        st.sampled_from(
            [b"data:", b"data: {}\n\n", b"event: error", b":", b"{", b" x", b"\n", b"\r\n"]
        )
    ),
    st.integers(1, 12),
)
def test_sse_decoding_is_independent_of_chunk_boundaries(parts, size):
    def decode_frames(chunks):
        decoder = SseDecoder()
        return [frame for data in chunks for frame in decoder.feed(data)] + decoder.flush()

    data = b"".join(parts)
    assert (
        decode_frames(split_bytes(data, size))
        == decode_frames(parts)
        == decode_frames(split_bytes(data, 1))
    )


_LOGPROB_ENTRY = {
    "id": 1,
    "token": "a",
    "logprob": -1,
    "bytes": [97],
    "top_logprobs": [{"token": "b", "logprob": -2}],
}
_TOKEN = {"id": 1, "text": "a", "logprob": -1, "special": False}
_TOOL_CALLS = [{"index": 0, "function": {"name": "f", "arguments": {}}}]
_CHOICE = {
    "index": 0,
    "delta": {"content": "a", "tool_calls": _TOOL_CALLS},
    "finish_reason": "stop",
}
FINAL_FRAMES = [
    (
        "vllm",
        CHAT,
        {
            "choices": [_CHOICE | {"logprobs": {"content": [_LOGPROB_ENTRY]}}],
            "usage": {"prompt_tokens": 1},
        },
    ),
    (
        "llama.cpp",
        TEXT,
        {
            "content": "a",
            "completion_probabilities": [_LOGPROB_ENTRY],
            "stop": True,
            "stop_type": "eos",
            "timings": {"cache_n": 1},
        },
    ),
    (
        "ollama",
        CHAT,
        {
            "message": {"content": "a", "tool_calls": _TOOL_CALLS},
            "logprobs": [_LOGPROB_ENTRY],
            "done": True,
            "done_reason": "stop",
        },
    ),
    (
        "tgi",
        TEXT,
        {
            "token": _TOKEN,
            "top_tokens": [_TOKEN],
            "generated_text": "a",
            "details": {"finish_reason": "length", "generated_tokens": 1},
        },
    ),
]
INVALID_VALUES = [
    None,
    True,
    -1,
    1.5,
    10**400,
    float("nan"),
    float("inf"),
    "",
    "x",
    [],
    [[]],
    {},
    {"x": 1},
]


def iter_mutations(value):
    """Yield each copy of `value` that has one node replaced by one of INVALID_VALUES."""
    yield from INVALID_VALUES
    if isinstance(value, dict):
        yield from (
            value | {key: mutation} for key in value for mutation in iter_mutations(value[key])
        )
    elif isinstance(value, list):
        yield from ([mutation] for mutation in iter_mutations(value[0]))


@pytest.mark.parametrize(("profile", "prompt", "frame"), FINAL_FRAMES)
def test_mutated_frame_gives_valid_events_or_handled_error(profile, prompt, frame):
    def parse_frame(frame):
        line = json.dumps(frame)
        terminators = ["[DONE]"] * (profile == "vllm")
        body = line.encode() if profile == "ollama" else encode_sse_events(line, *terminators)
        return parse_response(profile, prompt, [body])

    assert isinstance(parse_frame(frame)[-1], FinishEvent)
    for mutation in iter_mutations(frame):
        events = []
        with suppress(DragomanError, *PARSE_ERRORS):
            events = parse_frame(mutation)
        for event in events:
            assert type(event.choice_index) is int, mutation
            if isinstance(event, Delta):
                assert (type(event.text), type(event.reasoning)) == (str, str), mutation
                assert all(-9999 <= (token.logprob or 0) < 9999 for token in event.tokens), mutation
            else:
                assert 0 <= event.usage.prompt_tokens + event.usage.completion_tokens < 2**63, (
                    mutation
                )
