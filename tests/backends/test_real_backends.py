"""Tests against real llama.cpp and Ollama servers. `PEERS` selects other servers by URL."""

import asyncio
import json

import pytest

from dragoman.contract.errors import BackendFailure, ContextLengthExceeded, InvalidRequest
from dragoman.contract.prompt import ChatPrompt, Message, TextPrompt
from dragoman.contract.sampling import LogitBias
from dragoman.server.settings import Settings
from tests.backends import field_report, matrix, real_backends
from tests.backends.factories import (
    CollectedOutput,
    collect_output,
    compile_spec,
    each_streaming_mode,
    make_tool,
    wait_until,
)
from tests.backends.schemas import SCHEMAS
from tests.harness import start_gateway_in_process
from tests.regression_cases import matches_schema

pytestmark = pytest.mark.real_backends

COUNTING_PROMPT = TextPrompt(("one two three one two three one two three one",))


@pytest.fixture(scope="module", params=real_backends.SERVERS)
def url(request):
    with real_backends.start_server(request.param) as (url, _):
        yield url


@pytest.fixture
async def pool(url, create_pool):
    return await create_pool({"url": url})


@pytest.fixture
async def llama_cpp_pool(pool):
    if pool.backends[0].profile_name != "llama.cpp":
        pytest.skip("applies only to llama.cpp")
    return pool


@pytest.fixture
async def gateway(url):
    async with start_gateway_in_process(Settings.from_cli_options([url])) as gateway:
        yield gateway


async def test_probe_detects_profile(pool, request):
    server = request.node.callspec.params["url"]
    assert pool.backends[0].profile_name == server or ("://" in server and pool.is_ready)


@each_streaming_mode
@pytest.mark.parametrize(("dialect", "kind"), matrix.COMBINATIONS)
async def test_every_constraint_in_every_dialect_is_enforced(gateway, dialect, kind, is_streaming):
    path, response = await matrix.post_request(gateway, dialect, kind, is_streaming)
    matrix.assert_conforms(kind, path, response, is_streaming)


async def test_no_regression_case_returns_wrong_200(gateway):
    results = await field_report.send_cases(gateway)
    assert {
        name: body for name, (category, body) in results.items() if category == field_report.WRONG
    } == {}
    assert sum(category == field_report.CORRECT for category, _ in results.values()) >= 55


@pytest.mark.parametrize("name", SCHEMAS)
async def test_schema_sent_without_note_is_enforced_on_first_attempt(url, create_pool, name):
    pool = await create_pool({"url": url}, routing={"attempts": 1})
    grammar = compile_spec("json", SCHEMAS[name])
    output = await collect_output(pool, grammar=grammar, max_tokens=1)
    if "checked afterwards" in output.notes.get("grammar", ""):
        pytest.skip(output.notes["grammar"])
    output = await collect_output(pool, grammar=grammar, temperature=2, seed=1, max_tokens=60)
    assert output.finish_reason == "length" or matches_schema(output.text, SCHEMAS[name])


@each_streaming_mode
async def test_whitespace_around_constrained_output_is_preserved(pool, is_streaming):
    output = await collect_output(
        pool, grammar=compile_spec("regex", r"\n [a-z] \n"), is_streaming=is_streaming
    )
    assert (output.text[:2], output.text[3:]) == ("\n ", " \n")


@each_streaming_mode
async def test_tool_call_can_be_forced(pool, is_streaming):
    tools = (
        make_tool("ring"),
        make_tool("dim", level={"type": "integer", "minimum": 1, "maximum": 3}),
    )
    parameters = {"tool_choice": "required", "tool_name": "dim", "max_tokens": 200}
    output = await collect_output(pool, tools=tools, is_streaming=is_streaming, **parameters)
    [(name, arguments)] = output.tool_calls
    assert (name, json.loads(arguments)["level"] in (1, 2, 3)) == ("dim", True)


async def test_optional_tools_allow_text_output(pool):
    output = await collect_output(pool, tools=(make_tool("ring"),), temperature=0, max_tokens=8)
    assert output.text or output.tool_calls


@each_streaming_mode
async def test_stop_string_matches_inside_token(pool, is_streaming):
    parameters = {"stop": ("hr",), "temperature": 0, "max_tokens": 8, "is_streaming": is_streaming}
    assert (await collect_output(pool, COUNTING_PROMPT, **parameters)).text == " two t"
    with_stop = await collect_output(pool, COUNTING_PROMPT, keep_stop=True, **parameters)
    assert (with_stop.text, with_stop.finish_reason) == (" two thr", "stop")


@each_streaming_mode
async def test_logprobs_have_requested_candidate_count(pool, is_streaming):
    for top_count in (0, 2):
        parameters = {
            "logprobs": top_count,
            "temperature": 0,
            "max_tokens": 2,
            "is_streaming": is_streaming,
        }
        tokens = (await collect_output(pool, COUNTING_PROMPT, **parameters)).tokens
        assert [(token.text, len(token.top_logprobs)) for token in tokens] == [
            (" two", top_count),
            (" three", top_count),
        ]
        assert all(-1 < token.logprob <= 0 for token in tokens)


async def test_server_default_top_k_is_disabled(pool):
    """The server's default `top_k` of 40 would allow at most 40 distinct tokens."""
    output = await collect_output(
        pool, TextPrompt(("The",)), choices=56, temperature=2, max_tokens=1, seed=1
    )
    assert len(set(output.texts.values())) > 40


async def test_repetition_penalty_covers_more_than_server_default_window(pool):
    prompt = TextPrompt(("The secret word is giraffe." + " ." * 80 + " The secret word is",))
    parameters = {"temperature": 0, "max_tokens": 1}
    assert (await collect_output(pool, prompt, **parameters)).text == " giraffe"
    assert (
        await collect_output(pool, prompt, repetition_penalty=2, **parameters)
    ).text != " giraffe"


@each_streaming_mode
@pytest.mark.parametrize(
    "prompt", [TextPrompt(("word " * 9000,)), ChatPrompt((Message("user", "a " * 9000),))]
)
async def test_overlong_prompt_raises_instead_of_silent_truncation(pool, prompt, is_streaming):
    with pytest.raises(ContextLengthExceeded):
        await collect_output(pool, prompt, max_tokens=1, is_streaming=is_streaming)


@each_streaming_mode
async def test_continued_assistant_message_is_not_echoed(llama_cpp_pool, is_streaming):
    chat = ChatPrompt(
        (Message("user", "Count."), Message("assistant", "one two three")), "continue"
    )
    output = await collect_output(
        llama_cpp_pool, chat, temperature=0, max_tokens=2, is_streaming=is_streaming
    )
    assert output.text == " four five"


async def test_input_that_llama_cpp_would_ignore_is_rejected(llama_cpp_pool):
    with pytest.raises(InvalidRequest, match="`bias` must hold ids below 49152"):
        await collect_output(llama_cpp_pool, bias=(LogitBias(50_000, 1),))
    with pytest.raises(InvalidRequest, match="no tokens"):
        await collect_output(llama_cpp_pool, TextPrompt(("",)))


async def test_killing_one_replica_fails_only_started_streams(llama_cpp_pool, create_pool):
    completed, failed = [], []
    with real_backends.start_llama_cpp() as (victim_url, victim_process):
        pool = await create_pool(
            {"url": victim_url}, {"url": str(llama_cpp_pool.backends[0].settings.url)}
        )

        async def run_client(client_index):
            for request_index in range(4):
                output, prompt = (
                    CollectedOutput(),
                    TextPrompt((f"{client_index} and {request_index} are",)),
                )
                try:
                    completed.append(
                        await collect_output(
                            pool, prompt, output, max_tokens=6, is_streaming=client_index % 2
                        )
                    )
                except BackendFailure:
                    failed.append(output)

        clients = asyncio.gather(*map(run_client, range(8)))
        await wait_until(
            lambda: len(completed) >= 8 and pool.backends[0].in_flight_count, timeout_seconds=120
        )
        victim_process.kill()
        await clients
    assert all(output.start_event for output in failed)
    assert (len(completed) + len(failed), pool.backends[0].is_up) == (32, False)
