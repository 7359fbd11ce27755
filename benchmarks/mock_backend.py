"""A mock vLLM server that returns cached responses, so that a benchmark measures only the gateway.

    python -m benchmarks.mock_backend PORT

The output is a JSON document of `max_tokens` - 1 tokens. A stream sends one token every 10 ms, each
in its own write. If a chat's last message starts with ECHO_PREFIX, the output is the rest of it.
"""

import asyncio
import json
import re
import sys
from functools import cache

import uvloop
from pydantic_core import from_json

MODEL = "mock-model"
TOKEN_INTERVAL_SECONDS = 0.01
ECHO_PREFIX = "Echo: "

_STATIC_BODIES = {
    b"/v1/models": {
        "object": "list",
        "data": [{"id": MODEL, "object": "model", "owned_by": "vllm", "max_model_len": 1 << 30}],
    },
    b"/version": {"version": "0.32.0"},
    b"/health": {},
}
_CONTENT_LENGTH_PATTERN = re.compile(rb"content-length: *(\d+)", re.I)
_MAX_TOKENS_PATTERN = re.compile(rb'"max_(?:completion_)?tokens": ?(\d+)')
_TOP_LOGPROBS_PATTERN = re.compile(rb'"top_logprobs": ?(\d+)')
_STREAM_PATTERN = re.compile(rb'"stream": ?true')


def _make_tokens(max_tokens):
    return [
        '{"name": "Ada", "age": 36, "city": "',
        *(f"word{index % 7} " for index in range(max_tokens - 3)),
        '"}',
    ]


def _encode_response(document, status=b"200 OK"):
    body = json.dumps(document).encode()
    head = b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
    return head % (status, len(body)) + body


def _make_completion(is_chat, key, text, finish_reason=None, **choice_fields):
    """`key` is "message" for a non-streaming response, and "delta" for a stream chunk."""
    role = {"role": "assistant"} if key == "message" else {}
    content = {key: role | {"content": text}} if is_chat else {"text": text}
    kind = "chat.completion" + ".chunk" * (key == "delta") if is_chat else "text_completion"
    choice = {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}
    choices = [choice | choice_fields]
    return {"id": "c-1", "object": kind, "created": 1, "model": MODEL, "choices": choices}


def _make_usage(max_tokens):
    return {"prompt_tokens": 200, "completion_tokens": max_tokens, "total_tokens": 200 + max_tokens}


@cache
def _encode_non_streaming_response(is_chat, max_tokens, top_logprob_count):
    def make_logprob(text):
        return {"token": text, "logprob": -0.25, "bytes": list(text.encode())}

    tokens, choice_fields = _make_tokens(max_tokens), {}
    if top_logprob_count is not None:
        top_logprobs = {"top_logprobs": [make_logprob("word ")] * top_logprob_count}
        logprobs = [make_logprob(token) | top_logprobs for token in tokens]
        choice_fields = {"logprobs": {"content": logprobs}}
    completion = _make_completion(is_chat, "message", "".join(tokens), "stop", **choice_fields)
    return _encode_response(completion | {"usage": _make_usage(max_tokens)})


@cache
def _encode_streaming_response(is_chat, max_tokens):
    """Return the bytes of each socket write: server-sent events in chunked transfer encoding."""
    events = [_make_completion(is_chat, "delta", token) for token in _make_tokens(max_tokens)]
    events += [_make_completion(is_chat, "delta", "", "stop") | {"usage": _make_usage(max_tokens)}]
    frames = [f"data: {data}\n\n".encode() for data in (*map(json.dumps, events), "[DONE]")]
    *chunks, finish, done = (b"%x\r\n%b\r\n" % (len(frame), frame) for frame in frames)
    head = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked"
    return [head + b"\r\n\r\n" + chunks[0], *chunks[1:], finish + done + b"0\r\n\r\n"]


def _encode_echo_response(body):
    text = from_json(body)["messages"][-1]["content"].removeprefix(ECHO_PREFIX)
    completion = _make_completion(True, "message", text, "stop")
    return _encode_response(completion | {"usage": _make_usage(1)})


class MockProtocol(asyncio.Protocol):
    """One keep-alive HTTP/1.1 connection. For speed, requests are matched by regex, not parsed."""

    def connection_made(self, transport):
        self.transport, self.buffer = transport, bytearray()

    def data_received(self, data):
        self.buffer += data
        if (body_start := self.buffer.find(b"\r\n\r\n") + 4) < 4:
            return
        content_length = _CONTENT_LENGTH_PATTERN.search(self.buffer, 0, body_start)
        if len(self.buffer) >= body_start + (int(content_length[1]) if content_length else 0):
            request, self.buffer = self.buffer, bytearray()
            self.send_response(bytes(request[:body_start].split(b" ", 2)[1]), request)

    def send_response(self, path, request):
        if not path.endswith(b"/completions"):
            status = b"200 OK" if path in _STATIC_BODIES else b"404 No"
            self.transport.write(_encode_response(_STATIC_BODIES.get(path), status))
            return
        is_chat, max_tokens = b"chat" in path, int(_MAX_TOKENS_PATTERN.search(request)[1])
        if _STREAM_PATTERN.search(request):
            self.send_next_chunk(iter(_encode_streaming_response(is_chat, max_tokens)))
        elif is_chat and ECHO_PREFIX.encode() in request:
            self.transport.write(_encode_echo_response(request.partition(b"\r\n\r\n")[2]))
        else:
            match = _TOP_LOGPROBS_PATTERN.search(request)
            response = _encode_non_streaming_response(is_chat, max_tokens, match and int(match[1]))
            self.transport.write(response)

    def send_next_chunk(self, chunks):
        if not self.transport.is_closing() and (chunk := next(chunks, None)):
            self.transport.write(chunk)
            loop = asyncio.get_running_loop()
            loop.call_later(TOKEN_INTERVAL_SECONDS, self.send_next_chunk, chunks)


async def main(port):
    server = await asyncio.get_running_loop().create_server(
        MockProtocol, "127.0.0.1", port, backlog=4096
    )
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1])))
