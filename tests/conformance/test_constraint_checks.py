"""`dragoman conformance --url` against fake backends with scripted outputs.

The first output goes to the unconstrained request with which every run starts.
"""

import asyncio
import shutil

import pytest
from aiohttp import web

from dragoman.server.settings import Settings
from tests.backends import fake_backends
from tests.backends.fake_backends import FakeBackend, Vllm
from tests.backends.real_backends import find_free_port
from tests.harness import start_gateway_in_process

SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "not": {"const": 13}}, "s": {"maxLength": 3}},
    "required": ["n"],
}
CASE = {"schema": SCHEMA, "tests": [{"valid": False, "data": {"n": 13}}]}
GBNF = 'root ::= "(" root? ")"'


@pytest.mark.parametrize(
    ("backend_type", "case", "path"),
    [
        (Vllm, {"schema": SCHEMA}, "structured_outputs.json"),
        (Vllm, {"regex": r"\d+"}, "structured_outputs.regex"),
        (Vllm, {"choice": ["a", "b"]}, "structured_outputs.choice"),
        (Vllm, {"grammar": GBNF}, "structured_outputs.grammar"),
        (fake_backends.OldVllm, {"schema": SCHEMA}, "guided_json"),
        (fake_backends.OldVllm, {"choice": ["a", "b"]}, "guided_choice"),
        (fake_backends.Dynamo, {"grammar": GBNF}, "guided_grammar"),
        (fake_backends.OldNim, {"regex": r"\d+"}, "nvext.guided_regex"),
        (fake_backends.Sglang, {"grammar": GBNF}, "ebnf"),
        (fake_backends.Tgi, {"schema": SCHEMA}, "response_format.value"),
        (FakeBackend, {"schema": SCHEMA}, "response_format.json_schema.schema"),
    ],
)
async def test_constraint_is_sent_unchanged_in_native_field(
    run_conformance, start_backend, backend_type, case, path
):
    server = await start_backend(backend_type("prose"))
    run = await run_conformance(case, "--url", server.url, "--tries", 1)
    value = server.requests[-1]
    for key in path.split("."):
        value = value[key]
    assert [value] == list(case.values())
    assert (run.exit_code, run.result["verdict"], run.result["example"]) == (1, "violated", "prose")


async def test_first_attempt_is_greedy_and_later_attempts_vary_seed(run_conformance, start_backend):
    server = await start_backend(Vllm())
    await run_conformance(CASE, "--url", server.url, "--tries", 3, "--seed", 40)
    requests = server.requests[1:]
    assert [(body["temperature"], body["seed"]) for body in requests] == [(0, 40), (1, 41), (1, 42)]
    assert all('{"n": 13}' in body["messages"][-1]["content"] for body in requests)


LONG_SUFFIX = " x" * 40


@pytest.mark.parametrize("flags", [(), ("--stream",)])
@pytest.mark.parametrize(
    ("outputs", "verdict", "example"),
    [
        (['{"n": 1}'], "enforced", '{"n": 1}'),
        (['{"n": 1}', '{"s": "", "n": 13}', '{"n": 13}', '{"n": 2}'], "violated", '{"n": 13}'),
        (['{"n": 1, "t": "' + LONG_SUFFIX], "cut-short", '{"n": 1, "t": " x x'),
        (['{"n": 1, "t": "' + LONG_SUFFIX, '{"n": 1}'], "enforced", '{"n": 1}'),
        (["Sure" + LONG_SUFFIX], "violated", "Sure x x x x x"),
        (['{"s": "long' + LONG_SUFFIX], "violated", '{"s": "long x x x x'),
    ],
)
async def test_outputs_determine_verdict(
    run_conformance, start_backend, outputs, verdict, example, flags
):
    server = await start_backend(Vllm("Hi", *outputs))
    run = await run_conformance(CASE, "--url", server.url, "--max-tokens", 6, *flags)
    assert (run.result["verdict"], run.result["example"]) == (verdict, example)
    assert run.exit_code == (verdict == "violated")


class FaultyBackend(Vllm):
    """Passes each constrained request to the next of `handlers`, and then responds normally."""

    def __init__(self, *handlers):
        super().__init__('{"n": 1}')
        self.handlers = list(handlers)

    async def handle_completion(self, request, body):
        if "structured_outputs" in body and self.handlers:
            return await self.handlers.pop(0)(request)
        return await super().handle_completion(request, body)


def make_handler(status, text):
    async def send_response(request):
        return web.Response(status=status, text=text)

    return send_response


async def abort_connection(request):
    request.transport.abort()
    return web.Response()


@pytest.mark.parametrize(
    ("handler", "verdict", "detail"),
    [
        (make_handler(400, '{"error": {"message": "no not"}}'), "refused", "no not"),
        (
            make_handler(400, '{"error": "past the context length"}'),
            "errored",
            "context length exceeded",
        ),
        (make_handler(500, "out of memory"), "errored", "returned status 500: out of memory"),
        (make_handler(200, "<html>"), "errored", "malformed response"),
        (
            make_handler(200, '{"choices": [{"message": {"content": "{"}}]}'),
            "errored",
            "finish reason",
        ),
        (abort_connection, "errored", "closed the connection early"),
        (lambda _: asyncio.sleep(30), "errored", "no complete response within 1 s"),
        (make_handler(429, "later"), "enforced", ""),
    ],
)
async def test_rejection_is_distinguished_from_error(
    run_conformance, start_backend, handler, verdict, detail
):
    server = await start_backend(FaultyBackend(handler))
    run = await run_conformance(CASE, "--url", server.url, "--timeout", 1)
    assert (run.result["verdict"], run.exit_code) == (verdict, verdict != "enforced")
    assert detail in run.result["detail"]


async def test_parameter_without_field_is_rejected_without_request(run_conformance, start_backend):
    server = await start_backend(FakeBackend())
    run = await run_conformance(
        "--url", server.url, "--only", "regex/dot", "--only", "sampling/top_k"
    )
    assert (run.exit_code, set(run.verdicts.values()), len(server.requests)) == (0, {"refused"}, 1)


class ToolCallingBackend(Vllm):
    """Responds with `tool_calls`, which are (name, arguments) pairs."""

    def __init__(self, tool_calls):
        super().__init__()
        self.tool_calls = tool_calls

    async def handle_completion(self, request, body):
        calls = [{"function": {"name": name, "arguments": text}} for name, text in self.tool_calls]
        choice = {"message": {"content": "Hi", "tool_calls": calls}, "finish_reason": "stop"}
        return web.json_response({"choices": [choice]})


@pytest.mark.parametrize(
    ("calls", "detail"),
    [
        ([("dim", '{"level": 2}')], ""),
        ([], "a call was required and none was made"),
        ([("ring", "{}")], "'ring' may not be called"),
        ([("dim", '{"level": 2}')] * 2, "2 calls were made where one is allowed"),
        ([("dim", '{"level": 9}')], "the arguments of 'dim': maximum at /level: 9 is greater than"),
    ],
)
async def test_tool_calls_are_validated(run_conformance, start_backend, calls, detail):
    run = await run_conformance(
        "--url", (await start_backend(ToolCallingBackend(calls))).url, "--only", "tools/bounds"
    )
    assert (run.result["detail"][: len(detail) or None], run.exit_code) == (detail, bool(detail))


async def test_gateway_withholds_output_that_its_backend_violates(run_conformance, start_backend):
    server = await start_backend(Vllm('{"n": 13}'))
    async with start_gateway_in_process(Settings.from_cli_options([server.url])) as gateway:
        urls = ("--url", server.url, "--url", gateway.base_url, "--url", f"{server.url}/v1/")
        run = await run_conformance(CASE, *urls)
    verdicts = {target["name"]: target["outcomes"]["case"]["verdict"] for target in run.targets}
    assert verdicts == {"vllm": "violated", "dragoman": "refused", "vllm-2": "violated"}
    assert ["case", "VIOLATED", "refused", "VIOLATED"] in map(str.split, run.stdout.splitlines())


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
async def test_curl_command_reproduces_request_without_api_key(
    run_conformance, start_backend, monkeypatch
):
    monkeypatch.setenv("SOME_KEY", "s3cret")
    shell_injection = "it's $(touch pwned) `id` !! \\ \n\x1b\x7f é \u202e 😀"
    keyed, keyless = await start_backend(Vllm("no")), await start_backend(Vllm("no"))
    urls = ("--url", keyed.url, "--key-env", "SOME_KEY", "--url", keyless.url, "--key-env", "")
    run = await run_conformance({"choice": [shell_injection]}, *urls, "--tries", 1)
    curl = run.targets[0]["outcomes"]["case"]["curl"]
    assert f"  curl      {curl}" in run.stdout.splitlines()
    await (await asyncio.create_subprocess_shell(f"{curl} --silent --output /dev/null")).wait()
    _, first, repeated = keyed.requests
    assert first == repeated
    assert {headers["Authorization"] for headers in keyed.headers} == {"Bearer s3cret"}
    assert not any("Authorization" in headers for headers in keyless.headers)
    assert "s3cret" not in f"{run.stdout}{run.targets}"


async def test_api_key_in_error_message_is_redacted(run_conformance, start_backend, monkeypatch):
    monkeypatch.setenv("SOME_KEY", "s3cret")
    server = await start_backend(FaultyBackend(make_handler(500, "no quota for s3cret")))
    run = await run_conformance(CASE, "--url", server.url, "--key-env", "SOME_KEY")
    assert run.result["detail"] == "returned status 500: no quota for ..."


class UnauthorizedBackend(FakeBackend):
    """Responds to every request with status 401."""

    async def handle_request(self, request):
        return web.Response(status=401)


async def test_forbidden_route_does_not_abort_probe(run_conformance, start_backend):
    class ProxiedBackend(Vllm):
        async def handle_request(self, request):
            response = await super().handle_request(request)
            return web.Response(status=403) if response.status == 404 else response

    run = await run_conformance(
        {"choice": ["a"]}, "--url", (await start_backend(ProxiedBackend("a"))).url
    )
    assert (run.exit_code, run.targets[0]["name"]) == (0, "vllm")


class RejectingBackend(FakeBackend):
    """Rejects every generation request."""

    def validate_request(self, body):
        raise fake_backends.HttpError("no chat template")


@pytest.mark.parametrize(
    ("backend_type", "arguments", "message"),
    [
        (None, (), "cannot be reached"),
        (UnauthorizedBackend, (), "needs an API key: see --key-env"),
        (RejectingBackend, (), "without a constraint: it rejected the request: no chat template"),
        (fake_backends.OpenAI, (), "needs a --model; it lists smol, whisper-1"),
        (Vllm, ("--model", "big"), "has no model 'big'; it lists smol"),
        (
            Vllm,
            ("--model", "a", "--model", "b"),
            "--model must be given once, or once for each --url",
        ),
        (Vllm, ("--key-env", "UNSET_KEY"), "--key-env names UNSET_KEY, which is not set"),
        (Vllm, ("--profile", "vlm"), "'vllm'"),
        (Vllm, ("--only", "rgex/*"), "matches no case"),
        (Vllm, ("--fail-on", "slow"), "--fail-on accepts"),
        (Vllm, ("--html", f"{__file__}/report.html"), "cannot create its directory"),
        (Vllm, ("--baseline", "none.json"), "--update-baseline creates it"),
    ],
)
async def test_setup_error_exits_with_status_2_and_message(
    run_conformance, start_backend, backend_type, arguments, message
):
    url = (
        (await start_backend(backend_type())).url
        if backend_type
        else f"127.0.0.1:{find_free_port()}"
    )
    run = await run_conformance("--url", url, *arguments)
    assert (run.exit_code, run.stdout) == (2, "")
    assert message in run.stderr


@pytest.mark.parametrize("case", [{"regex": "(a{10000}){10000}"}, {"type": 5}, {"grammar": "::="}])
async def test_constraint_without_validator_is_not_sent(run_conformance, start_backend, case):
    server = await start_backend(Vllm())
    run = await run_conformance(case, "--url", server.url)
    assert (run.exit_code, run.result["verdict"], len(server.requests)) == (1, "errored", 1)
    assert run.result["detail"].startswith("cannot be validated: ")
