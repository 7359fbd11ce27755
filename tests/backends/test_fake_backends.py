"""Every profile whose server CI cannot run, tested against its fake backend."""

import pytest

from dragoman.contract.errors import InvalidRequest
from dragoman.contract.prompt import TextPrompt
from dragoman.server.settings import Settings
from tests.backends import fake_backends, matrix
from tests.backends.factories import (
    TEXT,
    TOKENIZER,
    collect_output,
    compile_spec,
    each_streaming_mode,
    make_job,
    make_object_schema,
    make_tool,
)
from tests.backends.schemas import SCHEMAS
from tests.harness import assert_success, make_user_messages, start_gateway_in_process
from tests.regression_cases import matches_schema

FAKE_BACKENDS = {
    "vllm": fake_backends.Vllm,
    "vllm-0.11": fake_backends.OldVllm,
    "sglang": fake_backends.Sglang,
    "dynamo": fake_backends.Dynamo,
    "nim": fake_backends.Nim,
    "nim-1": fake_backends.OldNim,
    "tgi": fake_backends.Tgi,
    "tgi-1": fake_backends.OldTgi,
    "openai": fake_backends.OpenAI,
    "openai-compatible": fake_backends.FakeBackend,
}
CHAT_ONLY_PROFILES = {"openai", "openai-compatible"}
ENFORCING_PROFILES = [profile for profile in FAKE_BACKENDS if profile != "tgi-1"]

DIM_TOOL = make_tool("dim", level={"type": "integer", "minimum": 1, "maximum": 3})
RING_TOOL = make_tool("ring")


@pytest.mark.parametrize("profile", FAKE_BACKENDS)
async def test_probe_detects_profile_without_generating(create_pool, profile):
    pool = await create_pool(server := FAKE_BACKENDS[profile]())
    assert (pool.backends[0].profile_name, pool.is_ready, server.requests) == (profile, True, [])


@pytest.mark.parametrize("profile", FAKE_BACKENDS)
async def test_every_constraint_in_every_dialect_is_enforced_or_rejected(start_backend, profile):
    server = await start_backend(FAKE_BACKENDS[profile]())
    async with start_gateway_in_process(Settings.from_cli_options([server.url])) as gateway:
        for dialect, constraint in matrix.COMBINATIONS:
            for is_streaming in (False, True):
                server.requests.clear()
                path, response = await matrix.post_request(
                    gateway, dialect, constraint, is_streaming
                )
                if profile == "tgi-1" or (
                    profile in CHAT_ONLY_PROFILES and dialect not in ("chat", "ollama")
                ):
                    assert (response.is_client_error, server.requests) == (True, [])
                else:
                    matrix.assert_conforms(constraint, path, response, is_streaming)
                    assert len(server.requests) == 1


@pytest.mark.parametrize("profile", ["vllm", "tgi", "openai"])
async def test_schema_sent_without_note_is_enforced_on_random_output(create_pool, profile):
    pool = await create_pool(FAKE_BACKENDS[profile](), routing={"attempts": 1})
    enforced_count = 0
    for name, schema in SCHEMAS.items():
        grammar = compile_spec("json", schema)
        dry_run = await pool.explain_job(make_job(grammar=grammar))
        if "json_object" not in str(dry_run.body) and "checked afterwards" not in str(
            dry_run.notes
        ):
            enforced_count += 1
            output = await collect_output(pool, grammar=grammar, choices=3)
            assert all(matches_schema(text, schema) for text in output.texts.values()), name
    assert enforced_count >= len(SCHEMAS) - 8


@pytest.mark.parametrize("parses_tools", [False, True])
async def test_vllm_receives_tools_only_with_tool_parser(create_pool, parses_tools):
    server = fake_backends.Vllm()
    server.parses_tools = parses_tools
    dry_run = await (await create_pool(server)).explain_job(make_job(tools=(RING_TOOL,)))
    assert ("tools" in dry_run.body, server.requests) == (parses_tools, [])


@each_streaming_mode
@pytest.mark.parametrize(
    "profile", [profile for profile in ENFORCING_PROFILES if profile not in CHAT_ONLY_PROFILES]
)
async def test_tool_calls_can_be_forced_on_backends_that_enforce_json(
    create_pool, profile, is_streaming
):
    pool = await create_pool(FAKE_BACKENDS[profile]())
    parameters = {
        "tools": (DIM_TOOL, RING_TOOL),
        "tool_choice": "required",
        "is_streaming": is_streaming,
    }
    output = await collect_output(pool, **parameters)
    schemas = {"dim": DIM_TOOL.parameters, "ring": RING_TOOL.parameters}
    assert (output.text, bool(output.tool_calls), output.finish_reason) == ("", True, "eos")
    assert all(matches_schema(arguments, schemas[name]) for name, arguments in output.tool_calls)
    output = await collect_output(pool, tool_name="dim", **parameters)
    assert [name for name, _ in output.tool_calls] == ["dim"]


@pytest.mark.parametrize("profile", ["vllm", "tgi"])
async def test_tools_with_schema_give_either_tool_calls_or_json(create_pool, profile):
    pool = await create_pool(FAKE_BACKENDS[profile]())
    schema = make_object_schema(lit={"type": "boolean"})
    parameters = {
        "tools": (DIM_TOOL,),
        "grammar": compile_spec("json", schema),
        "is_streaming": True,
    }
    outputs = [await collect_output(pool, **parameters) for _ in range(12)]
    assert {
        (bool(output.tool_calls), matches_schema(output.text, schema)) for output in outputs
    } == {
        (True, False),
        (False, True),
    }


async def test_optional_tool_call_is_parsed_from_text(create_pool):
    text = 'Sure.<tool_call>\n{"name": "dim", "arguments": {"level": 2}}\n</tool_call>'
    pool = await create_pool(server := fake_backends.OldTgi(text), tokenizer=TOKENIZER)
    output = await collect_output(pool, tools=(DIM_TOOL,), is_streaming=True)
    assert (output.text, output.tool_calls) == ("Sure.", [["dim", '{"level": 2}']])
    assert server.requests[0]["inputs"].startswith("<|im_start|>system\nYou can use these tools")


@each_streaming_mode
@pytest.mark.parametrize("profile", FAKE_BACKENDS)
async def test_stop_strings_behave_identically_on_every_backend(create_pool, profile, is_streaming):
    pool = await create_pool(FAKE_BACKENDS[profile]())
    for stop, expected_text in [
        (("hr",), "one two t"),
        (("o th",), "one tw"),
        ((*"ABCDE", "two"), "one "),
    ]:
        parameters = {"stop": stop, "max_tokens": 20, "is_streaming": is_streaming}
        assert (await collect_output(pool, TEXT, **parameters)).text == expected_text
        output = await collect_output(pool, TEXT, keep_stop=True, **parameters)
        assert (output.text, output.finish_reason) == (expected_text + stop[-1], "stop")
        assert output.finish_events[0].stop_reason == stop[-1]
    unmatched = await collect_output(
        pool, TEXT, stop=("five!",), keep_stop=True, max_tokens=20, is_streaming=is_streaming
    )
    assert (unmatched.text, unmatched.finish_reason) == (fake_backends.DEFAULT_TEXT, "eos")


@each_streaming_mode
@pytest.mark.parametrize("profile", FAKE_BACKENDS)
async def test_every_backend_serves_multiple_choices(create_pool, profile, is_streaming):
    pool = await create_pool(FAKE_BACKENDS[profile](*"abcdefghijk"))
    output = await collect_output(
        pool, TEXT, choices=11, max_tokens=5, seed=-1, is_streaming=is_streaming
    )
    assert "".join(sorted(output.texts.values())) == "abcdefghijk"
    greedy = await collect_output(pool, TEXT, choices=2, temperature=0, max_tokens=5)
    assert len(greedy.texts) == 2


@pytest.mark.parametrize("profile", FAKE_BACKENDS)
async def test_server_default_max_tokens_is_disabled(create_pool, profile):
    long_text = "word " * 200
    assert (
        await collect_output(await create_pool(FAKE_BACKENDS[profile](long_text)), TEXT)
    ).text == long_text


@pytest.mark.parametrize("profile", FAKE_BACKENDS)
async def test_zero_max_tokens_generates_nothing(create_pool, profile):
    output = await collect_output(await create_pool(FAKE_BACKENDS[profile]()), TEXT, max_tokens=0)
    assert (output.text, output.finish_reason, output.finish_events[0].usage.completion_tokens) == (
        "",
        "length",
        0,
    )


async def test_chat_uses_text_endpoint_for_parameter_that_chat_lacks(create_pool):
    pool = await create_pool(fake_backends.Tgi())
    assert (await pool.explain_job(make_job())).path == "/v1/chat/completions"
    dry_run = await pool.explain_job(make_job(top_k=3))
    assert (dry_run.path, dry_run.body["inputs"]) == ("/generate", "[user]Hello")


async def test_client_credentials_are_not_forwarded(start_backend):
    server = await start_backend(fake_backends.FakeBackend())
    async with start_gateway_in_process(Settings.from_cli_options([server.url])) as gateway:
        body = {"model": "default", "messages": make_user_messages("Hello")}
        headers = {"Authorization": "Bearer client-secret", "Cookie": "client-secret=1"}
        assert_success(await gateway.post("/v1/chat/completions", json=body, headers=headers))
    assert "client-secret" not in str(server.headers)


async def test_gateway_can_be_backend_of_another_gateway(start_backend, create_pool):
    server = await start_backend(fake_backends.Vllm())
    async with start_gateway_in_process(Settings.from_cli_options([server.url])) as inner_gateway:
        pool = await create_pool({"url": str(inner_gateway.base_url)})
        output = await collect_output(
            pool, grammar=compile_spec("regex", "a{3}"), top_k=3, logprobs=None
        )
        assert (pool.backends[0].profile_name, output.text) == ("dragoman", "aaa")
        assert (await collect_output(pool, TEXT, stop=("two",), keep_stop=True)).text == "one two"
        penalty_parameters = {"repetition_penalty": 2, "penalty_window": 8}
        output = await collect_output(pool, **penalty_parameters)
        assert "`repeat_last_n` is the entire context" in output.notes["model"]
        with pytest.raises(InvalidRequest, match="strict"):
            await collect_output(pool, strict=True, **penalty_parameters)


@pytest.mark.parametrize(("word_count", "kept_token_count"), [(99, 99), (100, 75)])
async def test_truncate_fit_applies_only_when_context_is_exceeded(
    create_pool, start_backend, word_count, kept_token_count
):
    server = await start_backend(fake_backends.Sglang())
    pool = await create_pool({"url": server.url, "context_tokens": 100}, tokenizer=TOKENIZER)
    output = await collect_output(
        pool, TextPrompt((" word" * word_count,)), truncate="fit", report_prompt=True
    )
    assert (len(output.start_event.tokens), "truncate" in output.notes) == (kept_token_count, False)


async def test_gateway_side_stop_string_respects_min_tokens(create_pool):
    pool = await create_pool(fake_backends.Vllm("one, " * 30))
    parameters = {"tools": (DIM_TOOL,), "stop": (",",), "max_tokens": 60}
    assert (await collect_output(pool, **parameters)).text.count("one") == 1
    assert (await collect_output(pool, min_tokens=20, **parameters)).text.count("one") == 21
