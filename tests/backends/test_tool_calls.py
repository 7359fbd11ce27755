"""In no dialect does a backend's tool call look complete before it is verified."""

import json
import tracemalloc
from collections import defaultdict
from contextlib import suppress

import pytest
from aiohttp import web

from dragoman.contract.errors import ConstraintViolated
from dragoman.server.settings import Settings
from tests.backends.factories import (
    collect_output,
    compile_spec,
    each_streaming_mode,
    make_object_schema,
    make_tool,
)
from tests.backends.fake_backends import FakeBackend, encode_sse_events
from tests.backends.scripted_backend import DONE_EVENT, ScriptedBackend, make_chunk
from tests.harness import make_user_messages, parse_events, start_gateway_in_process

CHAT, RESPONSES, OLLAMA = "/v1/chat/completions", "/v1/responses", "/api/chat"
AGE_SCHEMA = {"type": "integer", "maximum": 30}
SCHEMA = make_object_schema(age=AGE_SCHEMA)
TOOLS = (make_tool("f", age=AGE_SCHEMA),)
FIRST, SECOND = ("f", '{"age":1}'), ("f", '{"age":2}')
INVALID, TRUNCATED, UNOFFERED = ("f", '{"age":99}'), ("f", '{"age":'), ("rm", "{}")
FINISH_REASONS = ("tool_calls", "stop", "length", "content_filter")


class ToolCallBackend(ScriptedBackend):
    """Returns `calls`. A stream has one write per half of a call's arguments."""

    def set_response(self, calls, finish_reason="tool_calls", content=None, is_interleaved=False):
        self.message = {
            "content": content,
            "tool_calls": [{"function": {"name": name, "arguments": text}} for name, text in calls],
        }
        self.finish_reason = finish_reason
        fragments = [
            {"index": index, "function": function}
            for index, (name, text) in enumerate(calls)
            for function in ({"name": name, "arguments": text[:3]}, {"arguments": text[3:]})
        ]
        if is_interleaved:
            fragments = fragments[::2] + fragments[1::2]
        chunks = [{"choices": [{"delta": {"tool_calls": [fragment]}}]} for fragment in fragments]
        chunks = [make_chunk(content), *chunks, make_chunk("", finish_reason)]
        self.steps = [*map(encode_sse_events, chunks), DONE_EVENT]
        return self

    async def handle_completion(self, request, body):
        if body.get("stream"):
            return await super().handle_completion(request, body)
        self.requests.append(body)
        choice = {"message": self.message, "finish_reason": self.finish_reason}
        return web.json_response({"choices": [choice]})


@pytest.fixture
async def backend(start_backend):
    return await start_backend(ToolCallBackend())


@pytest.fixture
async def gateway(backend):
    sections = {"backends": [{"url": backend.url}], "routing": {"attempts": 1}}
    async with start_gateway_in_process(Settings.parse(sections, "the test")) as client:
        yield client


def iter_objects(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from iter_objects(child)


def get_executable_calls(path, events):
    """Return each call that some client of the dialect would treat as complete."""
    objects = list(iter_objects(events))
    if path == OLLAMA:
        functions = [item["function"] for item in objects if "function" in item]
        return [
            (call["name"], json.dumps(call["arguments"]).replace(" ", "")) for call in functions
        ]
    if path == RESPONSES:
        return list(
            dict.fromkeys(
                (item["name"], item["arguments"])
                for item in objects
                if item.get("type") == "response.function_call_arguments.done"
                or (item.get("type") == "function_call" and item["status"] == "completed")
            )
        )
    calls = defaultdict(lambda: ["", ""])
    for item in (item for item in objects if "function" in item):
        call = calls[item.get("index", item.get("id"))]
        call[0] += item["function"].get("name", "")
        call[1] += item["function"]["arguments"]
    if not calls:
        return []
    *executable, last = map(tuple, calls.values())  # The start of a call ends the previous one.
    with suppress(ValueError):
        if not any(item.get("finish_reason") == "tool_calls" for item in objects):
            json.loads(last[1])
        executable.append(last)
    return executable


async def request_calls(gateway, path, is_streaming, tool_fields=(), **fields):
    """Return the calls that look complete, and whether the response ends with an error."""
    function = {"name": "f", "parameters": SCHEMA, **dict(tool_fields)}
    if path == RESPONSES:
        body = {"input": "Hello", "tools": [{"type": "function", **function}]}
    else:
        tool = {"type": "function", "function": function}
        body = {"messages": make_user_messages("Hello"), "tools": [tool]}
    response = await gateway.post(path, json=body | {"stream": is_streaming} | fields)
    if response.status_code == 502:
        return [], True
    events = parse_events(response) if is_streaming else [response.json()]
    assert response.status_code == 200, response.text
    return get_executable_calls(path, events), bool(events[-1].get("error"))


each_dialect = pytest.mark.parametrize("path", [CHAT, RESPONSES, OLLAMA])


@each_dialect
@each_streaming_mode
async def test_invalid_call_never_looks_complete(gateway, backend, path, is_streaming):
    invalid_sequences = [
        [INVALID],
        [UNOFFERED],
        [("f", "7")],
        [INVALID, FIRST],
        [TRUNCATED, FIRST],
        [("f", ""), FIRST],
        [FIRST, UNOFFERED, SECOND],
        [FIRST, INVALID],
    ]
    for finish_reason in FINISH_REASONS:
        for calls in invalid_sequences:
            backend.set_response(calls, finish_reason)
            executable, has_error = await request_calls(gateway, path, is_streaming)
            assert (set(executable) - {FIRST}, has_error) == (set(), True), (calls, finish_reason)


@each_dialect
@each_streaming_mode
async def test_valid_calls_are_complete_and_truncated_call_is_not(
    gateway, backend, path, is_streaming
):
    for is_interleaved in (False, True):
        backend.set_response([FIRST, SECOND], is_interleaved=is_interleaved)
        assert await request_calls(gateway, path, is_streaming) == ([FIRST, SECOND], False)
    for finish_reason in ("length", "content_filter"):
        for last_call in (TRUNCATED, ("f", ""), ("f", '{"age":99')):
            backend.set_response([FIRST, last_call], finish_reason)
            assert await request_calls(gateway, path, is_streaming) == ([FIRST], False)
    backend.set_response([TRUNCATED])
    assert await request_calls(gateway, path, is_streaming) == ([], True)


@each_dialect
@each_streaming_mode
async def test_only_strict_false_waives_argument_verification(gateway, backend, path, is_streaming):
    for strict, call, expected in [
        (False, INVALID, ([INVALID], False)),
        (False, UNOFFERED, ([], True)),
        (True, INVALID, ([], True)),
        (None, INVALID, ([], True)),
    ]:
        backend.set_response([call])
        assert await request_calls(gateway, path, is_streaming, {"strict": strict}) == expected
        assert backend.requests[-1]["tools"][0]["function"].get("strict") is strict


async def test_arguments_are_verified_against_schema_as_written(gateway, backend):
    backend.set_response([call := ("f", '{"age":1,"name":"Ann"}')])
    open_tool = {"parameters": {"type": "object", "properties": {"age": AGE_SCHEMA}}}
    assert await request_calls(gateway, CHAT, False, open_tool) == ([call], False)
    assert await request_calls(gateway, CHAT, False) == ([], True)
    backend.set_response([INVALID])
    assert await request_calls(gateway, CHAT, False, open_tool) == ([], True)


@each_dialect
@each_streaming_mode
async def test_call_without_callable_tools_is_violation(gateway, backend, path, is_streaming):
    backend.set_response([FIRST], content="Hello")
    assert await request_calls(gateway, path, is_streaming, tools=None) == ([], True)
    if path != OLLAMA:
        assert await request_calls(gateway, path, is_streaming, tool_choice="none") == ([], True)


@each_streaming_mode
async def test_ollama_reports_unverified_arguments_that_it_cannot_render(
    gateway, backend, is_streaming
):
    backend.set_response([("f", "{bad")])
    assert await request_calls(gateway, OLLAMA, is_streaming, {"strict": False}) == ([], True)


@each_streaming_mode
async def test_text_beside_call_must_match_constraint(create_pool, is_streaming):
    pool = await create_pool(backend := ToolCallBackend())
    values = {"tools": TOOLS, "grammar": compile_spec("json", SCHEMA), "is_streaming": is_streaming}
    for content in (None, "\n\n", '{"age": 5}'):
        backend.set_response([FIRST], content=content)
        assert (await collect_output(pool, **values)).tool_calls == [list(FIRST)]
    backend.set_response([FIRST], content="not json")
    with pytest.raises(ConstraintViolated, match="`grammar` was violated"):
        await collect_output(pool, **values)


async def test_streamed_calls_with_same_index_are_distinguished_by_id(create_pool):
    calls = [
        {"index": 0, "id": text, "function": {"name": name, "arguments": text}}
        for name, text in (FIRST, SECOND)
    ]
    chunks = [{"choices": [{"delta": {"tool_calls": [call]}}]} for call in calls]
    backend = ScriptedBackend(encode_sse_events(*chunks, make_chunk("", "stop"), "[DONE]"))
    output = await collect_output(await create_pool(backend), tools=TOOLS, is_streaming=True)
    assert output.tool_calls == [list(FIRST), list(SECOND)]


async def test_streamed_refusal_is_not_violation(create_pool):
    refusal = {"choices": [{"delta": {"refusal": "I cannot help."}}]}
    backend = ScriptedBackend(encode_sse_events(refusal, make_chunk(None, "stop"), "[DONE]"))
    grammar = compile_spec("json", SCHEMA)
    output = await collect_output(await create_pool(backend), grammar=grammar, is_streaming=True)
    assert (output.text, output.finish_reason) == ("I cannot help.", "content_filter")


EXACT_CALL = '<tool_call>\n{"name": "f", "arguments": {"age":1}}\n</tool_call>'


@pytest.fixture
async def parse_text_calls(create_pool, start_backend):
    """Return a function that runs a job on a backend that returns its calls as text."""
    backend = await start_backend(FakeBackend())
    pool = await create_pool({"url": backend.url, "tools": False})

    async def run_job(text, is_streaming):
        backend.outputs = [text]
        output = await collect_output(pool, tools=TOOLS, is_streaming=is_streaming)
        return output.text, [tuple(call) for call in output.tool_calls]

    return run_job


@each_streaming_mode
async def test_text_calls_are_parsed_in_any_layout(parse_text_calls, is_streaming):
    for call in [
        '<tool_call>{"name":"f","arguments":{"age":2}}</tool_call>',
        '\n\n<tool_call> {\r\n "name" : "f" ,\n "arguments" : {"age":2}\n }\n\n</tool_call>\n',
        '<tool_call>{"arguments": {"age": 2}, "name": "f"}</tool_call>',
        '<tool_call>{"name": "f", "parameters": {"age": 2}}</tool_call>',
        r'<tool_call>{"name": "f", "arguments": "{\"age\": 2}"}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"age":2}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"age":2}}',
    ]:
        assert await parse_text_calls(EXACT_CALL + call, is_streaming) == ("", [FIRST, SECOND])
        text = f"A.{call.strip()}B.{EXACT_CALL}\nC."
        assert await parse_text_calls(text, is_streaming) == ("A.B.C.", [SECOND, FIRST])
    for text in ("Write <tool_call> first.", '<tool_call>{"name": "f'):
        assert await parse_text_calls(text, is_streaming) == (text, [])


@each_streaming_mode
async def test_invalid_text_call_is_violation(parse_text_calls, is_streaming):
    for call in (
        EXACT_CALL.replace('"f"', '"rm"'),
        "<tool_call>{f}",
        EXACT_CALL.replace("1", "99"),
    ):
        for text in (call, EXACT_CALL + call):
            with pytest.raises(ConstraintViolated):
                await parse_text_calls(text, is_streaming)


@pytest.mark.parametrize(
    ("tool_choice", "text"),
    [
        ("auto", EXACT_CALL + '<tool_call>{"name":"f","arguments":{"age":2}}</tool_call>'),
        ("required", '{ "tool_calls": [ {"f": {"age": 1} } ,\n{"f": {"age": 2}} ] }'),
    ],
)
async def test_text_calls_are_parsed_with_encoding_from_worker(start_backend, tool_choice, text):
    backend = await start_backend(FakeBackend(text))
    settings = Settings.parse({"backends": [{"url": backend.url, "tools": False}]}, "the test")
    async with start_gateway_in_process(settings) as gateway:
        result = await request_calls(gateway, CHAT, False, tool_choice=tool_choice)
    assert result == ([FIRST, SECOND], False)


def make_call_chunk(**call):
    return {"choices": [{"delta": {"tool_calls": [call]}}]}


@pytest.mark.parametrize("finish_reason", ["length", "content_filter"])
async def test_text_does_not_complete_truncated_call(backend, gateway, finish_reason):
    backend.set_response([FIRST, TRUNCATED], finish_reason)
    backend.steps.insert(-2, encode_sse_events(make_chunk("Done.")))
    assert await request_calls(gateway, RESPONSES, True) == ([FIRST], False)


async def test_interleaved_calls_without_index_are_matched_by_id(create_pool):
    chunks = [
        make_call_chunk(id="a", function={"name": "f", "arguments": '{"age":'}),
        make_call_chunk(id="b", function={"name": "f", "arguments": '{"age":'}),
        make_call_chunk(id="a", function={"arguments": "1}"}),
        make_call_chunk(id="b", function={"arguments": "2}"}),
    ]
    backend = ScriptedBackend(encode_sse_events(*chunks, make_chunk("", "tool_calls"), "[DONE]"))
    output = await collect_output(await create_pool(backend), tools=TOOLS, is_streaming=True)
    assert output.tool_calls == [list(FIRST), list(SECOND)]


@each_streaming_mode
async def test_blank_arguments_are_an_empty_object(create_pool, is_streaming):
    pool = await create_pool(ToolCallBackend().set_response([("ring", " ")]))
    output = await collect_output(pool, tools=(make_tool("ring"),), is_streaming=is_streaming)
    assert json.loads(output.tool_calls[0][1]) == {}


async def test_memory_does_not_grow_with_calls_times_schema_size(gateway, backend):
    parameters = {"properties": {"age": AGE_SCHEMA | {"description": "d" * 500_000}}}
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    backend.set_response([FIRST] * 200)
    tracemalloc.start()
    try:
        body = {"messages": make_user_messages("hi"), "tools": [tool]}
        response = await gateway.post(CHAT, json=body)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(response.json()["choices"][0]["message"]["tool_calls"]) == 200
    assert peak_bytes < 50 << 20
