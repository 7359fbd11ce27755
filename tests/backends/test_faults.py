"""Fault injection: backends that stall, reset, fragment events or send invalid output."""

import asyncio
import json
from contextlib import aclosing

import pytest
from prometheus_client import REGISTRY

from dragoman.contract.errors import (
    BackendFailure,
    BackendTimeout,
    ConstraintViolated,
    ContextLengthExceeded,
    InvalidRequest,
    Overloaded,
    Unavailable,
)
from dragoman.contract.prompt import ChatPrompt, Message
from dragoman.server.settings import Settings
from tests.backends.factories import (
    TEXT,
    CollectedOutput,
    collect_output,
    compile_spec,
    each_streaming_mode,
    make_job,
    make_object_schema,
    make_tool,
    wait_until,
)
from tests.backends.fake_backends import FakeBackend, Tgi, Vllm, encode_sse_events
from tests.backends.scripted_backend import (
    DONE_EVENT,
    HELLO_EVENTS,
    RESET,
    STALL,
    STOP_EVENT,
    ScriptedBackend,
    make_chunk,
)
from tests.harness import make_user_messages, start_gateway_in_process

ERROR_BODY = {"error": {"message": "the device is lost"}}


@pytest.mark.parametrize(
    ("steps", "error", "message_pattern"),
    [
        ([], BackendFailure, "before every choice had finished"),
        ([STOP_EVENT], BackendFailure, "before every choice had finished"),
        ([DONE_EVENT], BackendFailure, "before every choice had finished"),
        ([RESET], BackendFailure, "before the response was complete"),
        ([STALL], BackendTimeout, "stalled"),
        ([b": ping\n\n", STALL], BackendTimeout, "stalled"),
        ([encode_sse_events(ERROR_BODY), DONE_EVENT], BackendFailure, "the device is lost"),
        (
            [STOP_EVENT, encode_sse_events(ERROR_BODY), DONE_EVENT],
            BackendFailure,
            "the device is lost",
        ),
        ([b"event: error\n: lost\n\n", STOP_EVENT, DONE_EVENT], BackendFailure, "failed"),
        ([b'error: {"message": "lost"}\n\n'], BackendFailure, "lost"),
        ([encode_sse_events(make_chunk("", "abort")), DONE_EVENT], BackendFailure, "abort"),
        ([b"data: \xff\xfe\n\n", STOP_EVENT, DONE_EVENT], BackendFailure, "malformed response"),
        (
            [encode_sse_events(make_chunk(7)), STOP_EVENT, DONE_EVENT],
            BackendFailure,
            "malformed response",
        ),
        (
            [encode_sse_events({"choices": [{"index": 5, "text": "x"}]})],
            BackendFailure,
            "not requested",
        ),
        ([b"data: " + b"x" * 5000], BackendFailure, "more than 4096 bytes"),
    ],
)
async def test_mid_stream_failure_raises_without_finish_event_or_failover(
    create_pool, steps, error, message_pattern
):
    output, other_replica = CollectedOutput(), FakeBackend()
    backend = ScriptedBackend(HELLO_EVENTS, lambda: output.text, *steps)
    idle_timeout = 0.1 if error is BackendTimeout else 60
    pool = await create_pool(
        backend, other_replica, timeouts={"idle": idle_timeout}, limits={"reply_bytes": 4096}
    )
    pool.backends[1].in_flight_count = 100
    with pytest.raises(error, match=message_pattern):
        await collect_output(pool, into=output, is_streaming=True)
    assert (output.text, output.finish_events, other_replica.requests) == ("Hello", {}, [])


EARLY_FAILURES = [
    (ScriptedBackend(b""), BackendFailure),
    (ScriptedBackend(b"<html>Welcome</html>"), BackendFailure),
    (ScriptedBackend(b"[1, 2]"), BackendFailure),
    (ScriptedBackend(b'{"choices": []}'), BackendFailure),
    (ScriptedBackend(b'{"choices": [{"message": {}}]}'), BackendFailure),
    (ScriptedBackend(b"[" * 100_000), BackendFailure),
    (ScriptedBackend(json.dumps(ERROR_BODY).encode()), BackendFailure),
    (ScriptedBackend(b'{"choices": [{"mess', RESET), BackendFailure),
    (ScriptedBackend(RESET), BackendFailure),
    (ScriptedBackend(STALL), BackendTimeout),
    (ScriptedBackend(encode_sse_events(make_chunk("")), STALL), BackendTimeout),
    (ScriptedBackend(b"<html>Bad gateway</html>", status=502), BackendFailure),
    (ScriptedBackend(b"", status=302, headers={"Location": "/v1/models"}), BackendFailure),
    (ScriptedBackend(b"", status=401), BackendFailure),
    (ScriptedBackend(b"", status=429), Overloaded),
    (ScriptedBackend(b"", status=503), Unavailable),
]


def get_timeouts(backend):
    return {"first_token": 0.3, "whole_reply": 0.3} if STALL in backend.steps else {}


@each_streaming_mode
@pytest.mark.parametrize(("backend", "error"), EARLY_FAILURES)
async def test_failure_before_first_token_raises_without_start_event(
    create_pool, backend, error, is_streaming
):
    output = CollectedOutput()
    pool = await create_pool(backend, timeouts=get_timeouts(backend))
    with pytest.raises(error, match="backend-0") as error_info:
        await collect_output(pool, into=output, is_streaming=is_streaming)
    assert (error_info.value.code, output.start_event) == (error.code, None)


@each_streaming_mode
@pytest.mark.parametrize("backend", [backend for backend, _ in EARLY_FAILURES[6:]])
async def test_failure_before_first_token_fails_over_to_another_replica(
    create_pool, backend, is_streaming
):
    pool = await create_pool(backend, FakeBackend("fine"), timeouts=get_timeouts(backend))
    pool.backends[1].in_flight_count = 100
    assert (await collect_output(pool, is_streaming=is_streaming)).text == "fine"
    assert backend.requests


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        ({"error": {"message": "no such role"}}, InvalidRequest),
        (
            {"object": "error", "message": "maximum context length is 8 tokens"},
            ContextLengthExceeded,
        ),
    ],
)
async def test_backend_400_is_client_error_and_not_retried(create_pool, error, expected):
    backends = [ScriptedBackend(json.dumps(error).encode(), status=400) for _ in range(2)]
    with pytest.raises(expected, match=error.get("message", "no such role")):
        await collect_output(await create_pool(*backends))
    assert sum(len(backend.requests) for backend in backends) == 1


async def test_validation_error_with_status_200_is_client_error(create_pool):
    with pytest.raises(InvalidRequest, match="max_new_tokens"):
        await collect_output(await create_pool(Tgi()), TEXT, max_tokens=5000, is_streaming=True)


async def test_stream_split_at_every_byte_gives_same_text(create_pool):
    body = encode_sse_events(make_chunk("né "), make_chunk("🦩"), make_chunk("", "stop"), "[DONE]")
    body = body.replace(b"\\u00e9", "é".encode())
    pool = await create_pool(
        ScriptedBackend(*(bytes([byte]) for byte in body.replace(b"\n", b"\r\n")))
    )
    assert (await collect_output(pool, is_streaming=True)).text == "né 🦩"


async def test_closing_stream_cancels_every_upstream_request(create_pool):
    pool = await create_pool(backend := ScriptedBackend(HELLO_EVENTS, STALL))
    async with aclosing(pool.generate(make_job(choices=3, is_streaming=True))) as events:
        await anext(events)
        await wait_until(lambda: len(backend.requests) == 3)
    await wait_until(lambda: backend.disconnect_count == 3)
    assert pool.backends[0].in_flight_count == 0


async def test_cancelling_non_streaming_job_cancels_upstream_request(create_pool):
    pool = await create_pool(backend := ScriptedBackend(STALL))
    task = asyncio.create_task(collect_output(pool))
    await wait_until(lambda: backend.requests)
    task.cancel()
    await wait_until(lambda: backend.disconnect_count)
    assert pool.backends[0].in_flight_count == 0


async def test_slow_client_does_not_trigger_idle_timeout(create_pool):
    output = CollectedOutput()
    backend = ScriptedBackend(HELLO_EVENTS, lambda: output.start_event, STOP_EVENT, DONE_EVENT)
    pool = await create_pool(backend, timeouts={"idle": 0.1})
    async for event in pool.generate(make_job(is_streaming=True)):
        output.add_event(event)
        await asyncio.sleep(0.1)
    assert (output.text, output.finish_reason) == ("Hello", "eos")


async def test_error_redacts_key_address_and_prompt(
    create_pool, start_backend, monkeypatch, caplog
):
    monkeypatch.setenv("UPSTREAM_KEY", "sk-very-secret")
    prompt = "My diagnosis is nobody's business but my own"
    backend = await start_backend(ScriptedBackend(status=500))
    message = f"sk-very-secret failed at {backend.url}/v1 (10.1.2.3:8000) on input {prompt}"
    backend.steps = [json.dumps({"error": message}).encode()]
    pool = await create_pool({"url": backend.url, "key_env": "UPSTREAM_KEY"})
    with pytest.raises(BackendFailure, match="failed at") as error_info:
        await collect_output(pool, ChatPrompt((Message("user", prompt),)))
    for secret in ("very-secret", "127.0.0.1", str(backend.port), "10.1.2.3", "diagnosis"):
        assert secret not in str(error_info.value) + caplog.text


async def test_no_route_or_log_exposes_backend_key_or_address(start_backend, monkeypatch, caplog):
    caplog.set_level("DEBUG", "dragoman")
    monkeypatch.setenv("UPSTREAM_KEY", "sk-very-secret")
    backend = await start_backend(FakeBackend())
    sections = {"backends": [{"url": backend.url, "key_env": "UPSTREAM_KEY"}]}
    chat_body, responses = {"model": "default", "messages": make_user_messages("Hello")}, []
    async with start_gateway_in_process(Settings.parse(sections, "the test")) as gateway:
        for _ in ("up", "down"):
            for path in ("/v1/chat/completions", "/dragoman/explain/v1/chat/completions"):
                responses.append(await gateway.post(path, json=chat_body))
            for path in ("/dragoman/info", "/v1/models", "/info", "/props", "/health", "/metrics"):
                responses.append(await gateway.get(path))
            await backend.stop()
    assert {200, 503} == {response.status_code for response in responses}
    text = "".join(response.text + str(response.headers) for response in responses)
    text += "".join(
        record.getMessage() for record in caplog.records if record.name.startswith("dragoman")
    )
    assert ("very-secret" in text, f":{backend.port}" in text) == (False, False)


YES_OR_NO = ("choice", ["yes", "no"])


def get_counter_value(metric, **labels):
    return REGISTRY.get_sample_value(f"dragoman_{metric}_total", labels) or 0


async def test_constraint_violation_fails_after_three_attempts(create_pool, start_backend):
    backend = await start_backend(Vllm("perhaps"))
    pool = await create_pool({"url": backend.url, "name": "nonconforming"})
    with pytest.raises(ConstraintViolated, match="`grammar` was violated by nonconforming"):
        await collect_output(pool, grammar=compile_spec(*YES_OR_NO), seed=7)
    assert len({request["seed"] for request in backend.requests}) == len(backend.requests) == 3
    assert get_counter_value("verification_failures", backend="nonconforming") == 3
    assert get_counter_value("retries", backend="nonconforming", cause="constraint_violated") == 2
    assert pool.backends[0].is_up


async def test_greedy_job_is_retried_only_on_another_replica(create_pool):
    pool = await create_pool(backend := Vllm("perhaps"))
    with pytest.raises(ConstraintViolated):
        await collect_output(pool, grammar=compile_spec(*YES_OR_NO), temperature=0)
    assert len(backend.requests) == 1

    pool = await create_pool(Vllm("perhaps"), Vllm("yes"))
    pool.backends[1].in_flight_count = 100
    output = await collect_output(pool, grammar=compile_spec(*YES_OR_NO), temperature=0)
    assert output.text == "yes"


async def test_only_invalid_choices_are_retried(create_pool):
    pool = await create_pool(backend := Vllm("yes", "eh", "no", "eh", "eh", "no", "yes"))
    output = await collect_output(pool, grammar=compile_spec(*YES_OR_NO), choices=4)
    assert output.texts == {0: "yes", 1: "yes", 2: "no", 3: "no"}
    assert len(backend.requests) == 7


async def test_stream_that_violates_constraint_has_no_finish_event(create_pool):
    output = CollectedOutput()
    pool = await create_pool(
        ScriptedBackend(HELLO_EVENTS, lambda: output.text, STOP_EVENT, DONE_EVENT)
    )
    with pytest.raises(ConstraintViolated):
        await collect_output(
            pool,
            into=output,
            grammar=compile_spec("json", make_object_schema(a={})),
            is_streaming=True,
        )
    assert (output.text, output.finish_events) == ("Hello", {})


@each_streaming_mode
@pytest.mark.parametrize("stop_condition", [{"max_tokens": 1}, {"stop": (": ",)}])
async def test_truncated_constrained_output_finishes_with_length(
    create_pool, stop_condition, is_streaming
):
    grammar = compile_spec("json", make_object_schema(lit={"type": "boolean"}))
    for backend in (Vllm('{"lit": true}'), FakeBackend('{"lit": true}')):
        output = await collect_output(
            await create_pool(backend), grammar=grammar, is_streaming=is_streaming, **stop_condition
        )
        assert output.finish_reason == "length"


@each_streaming_mode
@pytest.mark.parametrize(
    "parameters",
    [
        {"grammar": compile_spec(*YES_OR_NO)},
        {"grammar": compile_spec("json", make_object_schema(lit={"type": "boolean"}))},
        {"tools": (make_tool("ring"),), "tool_choice": "required"},
    ],
)
async def test_truncated_output_with_invalid_prefix_is_violation(
    create_pool, parameters, is_streaming
):
    with pytest.raises(ConstraintViolated):
        await collect_output(
            await create_pool(Vllm("Well, it depends")),
            max_tokens=2,
            is_streaming=is_streaming,
            **parameters,
        )


def make_tool_call_backend(*calls):
    tool_calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    choice = {"message": {"content": None, "tool_calls": tool_calls}, "finish_reason": "tool_calls"}
    return ScriptedBackend(json.dumps({"choices": [choice]}).encode())


@pytest.mark.parametrize(
    ("backend", "message_pattern"),
    [
        (make_tool_call_backend(), "none was made"),
        (make_tool_call_backend(("explode", "{}")), "'explode' is not a tool"),
        (make_tool_call_backend(("dim", '{"level": "low"}')), "arguments of 'dim'"),
        (
            make_tool_call_backend(("dim", '{"level": 1}'), ("dim", '{"level": 2}')),
            "one is allowed",
        ),
    ],
)
async def test_native_tool_calls_are_verified(create_pool, backend, message_pattern):
    tools = (make_tool("dim", level={"type": "integer"}),)
    with pytest.raises(ConstraintViolated, match=message_pattern):
        await collect_output(
            await create_pool(backend),
            tools=tools,
            tool_choice="required",
            parallel_tool_calls=False,
        )


@pytest.mark.parametrize("ping", [b"data: \n\n", b"event: ping\r\ndata: 12:00\r\n\r\n"])
async def test_ping_event_with_data_is_ignored(create_pool, ping):
    pool = await create_pool(
        ScriptedBackend(ping, HELLO_EVENTS, ping, b"event: message\n", STOP_EVENT, DONE_EVENT)
    )
    assert (await collect_output(pool, is_streaming=True)).text == "Hello"


@each_streaming_mode
async def test_tool_calls_may_omit_arguments_and_index(create_pool, is_streaming):
    def make_tool_call_chunk(**function):
        return {"choices": [{"delta": {"tool_calls": [{"function": function}]}}]}

    chunks = (
        make_tool_call_chunk(name="dim", arguments='{"level"'),
        make_tool_call_chunk(arguments=": 1}"),
    )
    streaming_backend = ScriptedBackend(
        encode_sse_events(*chunks, make_tool_call_chunk(name="ring", arguments="")),
        STOP_EVENT,
        DONE_EVENT,
    )
    pool = await create_pool(
        streaming_backend
        if is_streaming
        else make_tool_call_backend(("dim", '{"level": 1}'), ("ring", ""))
    )
    tools = (make_tool("dim", level={"type": "integer"}), make_tool("ring"))
    output = await collect_output(pool, tools=tools, is_streaming=is_streaming)
    assert output.tool_calls == [["dim", '{"level": 1}'], ["ring", "{}"]]
