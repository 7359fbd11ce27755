"""Stop strings beside reasoning, `min_tokens` beside a constraint, and signs of truncation."""

import pytest
from aiohttp import web
from pydantic_core import to_json

from dragoman.backends.adapters import llamacpp, openai
from dragoman.contract.errors import UnsupportedParameter
from dragoman.contract.events import Usage
from dragoman.server.settings import Settings
from tests.backends.factories import (
    TEXT,
    collect_output,
    compile_spec,
    each_streaming_mode,
    make_job,
    make_tool,
)
from tests.backends.fake_backends import (
    Dynamo,
    FakeBackend,
    Nim,
    OldNim,
    OldVllm,
    OpenAI,
    Sglang,
    Tgi,
    Vllm,
    encode_sse_events,
)
from tests.backends.scripted_backend import (
    DONE_EVENT,
    STOP_EVENT,
    ScriptedBackend,
    make_chunk,
)
from tests.harness import assert_success, parse_events, start_gateway_in_process

CHAT_BACKENDS = [FakeBackend, OpenAI, Vllm, OldVllm, Nim, OldNim, Sglang, Dynamo, Tgi]
REASONING_OUTPUT = "<think>Hm.\n\nSo.</think>\n\nYes.\n\nMore."


class HiddenReasoningBackend(FakeBackend):
    """Omits 20 reasoning tokens from its response, and matches every stop string in them."""

    async def handle_completion(self, request, body):
        if "stop" not in body:
            return await super().handle_completion(request, body)
        self.requests.append(body)
        chunk = make_chunk("", "stop") | {"usage": {"completion_tokens": 20}}
        if body.get("stream"):
            return web.Response(body=encode_sse_events(chunk, "[DONE]"))
        return web.json_response(chunk)


def get_token_counts(output):
    usage = output.finish_events[0].usage
    return usage.prompt_tokens, usage.completion_tokens


def list_has_stop(backend):
    return ["stop" in body for body in backend.requests]


@each_streaming_mode
@pytest.mark.parametrize("backend_type", CHAT_BACKENDS)
async def test_backend_applies_stop_string_without_reasoning(
    create_pool, backend_type, is_streaming
):
    backend = backend_type("one two three")
    pool = await create_pool(backend)
    output = await collect_output(pool, stop=(" two",), is_streaming=is_streaming)
    assert (output.text, output.notes, list_has_stop(backend)) == ("one", {}, [True])
    assert get_token_counts(output) == (7, 2 if backend_type is Tgi else 1)


@each_streaming_mode
@pytest.mark.parametrize("backend_type", CHAT_BACKENDS)
async def test_stop_string_does_not_match_in_reasoning(create_pool, backend_type, is_streaming):
    backend = backend_type(REASONING_OUTPUT)
    pool = await create_pool(backend)
    for _ in range(2):
        output = await collect_output(pool, stop=("\n\n",), is_streaming=is_streaming)
        assert (output.text, output.finish_reason, output.notes) == ("Yes.", "stop", {})
        assert get_token_counts(output) == (7, 7)
    assert list_has_stop(backend) == [True, False, False]
    assert (pool.backends[0].consecutive_failures, pool.backends[0].in_flight_count) == (0, 0)


@each_streaming_mode
async def test_stop_string_does_not_match_in_hidden_reasoning(create_pool, is_streaming):
    backend = HiddenReasoningBackend("Yes.\nMore.")
    pool = await create_pool(backend)
    for _ in range(2):
        assert (await collect_output(pool, stop=("\n",), is_streaming=is_streaming)).text == "Yes."
    assert list_has_stop(backend) == [True, False, False]


async def test_empty_answer_does_not_mark_model_as_reasoning(create_pool):
    backend = Vllm("\nYes.")
    pool = await create_pool(backend)
    assert (await collect_output(pool, stop=("\n",))).text == ""
    await collect_output(pool, stop=(".",))
    assert list_has_stop(backend) == [True, False, True]


@each_streaming_mode
@pytest.mark.parametrize("stop", [">", "\n\n"])
async def test_reasoning_in_second_choice_is_detected(create_pool, stop, is_streaming):
    pool = await create_pool(Vllm("No.", REASONING_OUTPUT))
    output = await collect_output(pool, stop=(stop, "\n"), choices=2, is_streaming=is_streaming)
    assert output.texts == {0: "Yes.", 1: "Yes."}


@pytest.mark.parametrize(
    "reasoning_chunks",
    [
        [{"choices": [{"delta": {"reasoning_content": "Hm.\n\nSo."}}]}],
        [make_chunk(text) for text in ("<", "th", "ink>", "Hm.\n\nSo.</think>")],
    ],
)
async def test_streamed_reasoning_and_its_separator_do_not_match(create_pool, reasoning_chunks):
    chunks = [*reasoning_chunks, *map(make_chunk, ("\n", "\nYes.", "\n\nMore."))]
    backend = ScriptedBackend(*map(encode_sse_events, chunks), STOP_EVENT, DONE_EVENT)
    output = await collect_output(await create_pool(backend), stop=("\n\n",), is_streaming=True)
    assert (output.text, output.finish_reason) == ("Yes.", "stop")
    assert list_has_stop(backend) == [True, False]


@each_streaming_mode
@pytest.mark.parametrize(
    ("backend_type", "has_continuous_usage"),
    [(Vllm, True), (Sglang, True), (Sglang, False), (FakeBackend, False)],
)
async def test_usage_is_exact_after_gateway_side_stop_string(
    create_pool, backend_type, has_continuous_usage, is_streaming
):
    backend = backend_type("<think>Hm.</think>one two three four")
    backend.supports_continuous_usage = has_continuous_usage
    pool = await create_pool(backend)
    output = await collect_output(pool, stop=(" two",), strict=True, is_streaming=is_streaming)
    assert (output.text, get_token_counts(output)) == ("one", (7, 6 if has_continuous_usage else 8))


async def test_usage_has_note_only_if_output_is_unbounded(create_pool):
    stop = ("a", "b", "c", "d", " two")  # One more than the backend accepts.
    pool = await create_pool(FakeBackend("one two three"))
    output = await collect_output(pool, TEXT, stop=stop, max_tokens=9)
    assert (output.text, output.notes, get_token_counts(output)) == ("one", {}, (7, 3))
    assert "stop" in (await collect_output(pool, TEXT, stop=stop)).notes


def test_llamacpp_reports_usage_in_every_chunk():
    timings = {"cache_n": 3, "prompt_n": 4, "predicted_n": 2}
    text_chunk = {"content": "a", "tokens_evaluated": 7, "tokens_predicted": 2}
    for adapter, job, chunk in [
        (openai, make_job(), make_chunk("a")),
        (llamacpp, make_job(TEXT), text_chunk),
    ]:
        request = adapter.encode_request(job.generation, {openai.TIMINGS_FIELD: True}, True)
        [delta] = request.create_parser().parse_frame(to_json(chunk | {"timings": timings}))
        assert delta.usage == Usage(7, 2, 3)


async def test_stop_string_is_sent_for_raw_prompt(create_pool):
    dry_run = await (await create_pool(Vllm())).explain_job(make_job(TEXT, stop=("x",)))
    assert dry_run.body["stop"] == ["x"]


async def test_min_tokens_has_note_if_constraint_can_end_output(create_pool):
    pool = await create_pool(Vllm())
    for values, has_note in [
        ({"grammar": compile_spec("choice", ["a"])}, True),
        ({"grammar": compile_spec("regex", "[a-z]+!|a+")}, True),
        ({"grammar": compile_spec("json", {"type": "boolean"})}, True),
        ({"tools": (make_tool("ring"),), "parallel_tool_calls": False}, True),
        ({"grammar": compile_spec("regex", "A: [a-z]+|b+")}, False),
        ({"grammar": compile_spec("grammar", 'root ::= "A" rest\nrest ::= [a-z]+')}, False),
        ({}, False),
    ]:
        dry_run = await pool.explain_job(make_job(min_tokens=5, **values))
        assert any(note.field == "min_tokens" for note in dry_run.notes) is has_note, values
    with pytest.raises(UnsupportedParameter, match="min_tokens"):
        await collect_output(pool, grammar=compile_spec("choice", ["a"]), min_tokens=5, strict=True)


async def test_tgi_reports_truncation_of_constrained_output(start_backend):
    backend = await start_backend(Vllm("1234567890"))
    grammar = {"type": "regex", "value": "[0-9]{10}"}
    async with start_gateway_in_process(Settings.from_cli_options([backend.url])) as gateway:
        for max_tokens, expected in [(1, "length"), (9, "eos_token")]:
            body = {
                "inputs": "N:",
                "parameters": {"max_new_tokens": max_tokens, "grammar": grammar},
            }
            response = await gateway.post("/generate", json=body)
            assert response.headers["x-dragoman-finish-reason"] == expected
            results = [
                assert_success(response),
                assert_success(await gateway.post("/", json=body))[0],
                parse_events(await gateway.post("/generate_stream", json=body))[-1],
            ]
            assert [result["details"]["finish_reason"] for result in results] == [expected] * 3
        assert "logprobs" not in backend.requests[0]
        assert "details" not in assert_success(
            await gateway.post("/generate", json={"inputs": "N"})
        )
