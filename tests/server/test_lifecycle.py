"""The gateway as a process: logs, metrics, workers and signals."""

import asyncio
import json
import os
import signal
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.backends.factories import wait_until
from tests.harness import (
    assert_success,
    find_engine_pid,
    get_descendant_pids,
    make_user_messages,
    run_cli,
    start_gateway,
)
from tests.server.conftest import BLOCKING_REQUEST, CHAT_ROUTE, HELLO_REQUEST


@asynccontextmanager
async def start_gateway_async(*arguments, env=None):
    """Yield the gateway and an async client that opens a new connection for each request."""
    stack = ExitStack()
    try:
        gateway = await asyncio.to_thread(stack.enter_context, start_gateway(*arguments, env=env))
        options = {"headers": {"connection": "close"}, "timeout": 60, "trust_env": False}
        async with httpx.AsyncClient(base_url=gateway.url, **options) as client:
            yield gateway, client
    finally:
        await asyncio.to_thread(stack.close)


def parse_samples(exposition):
    families = text_string_to_metric_families(exposition)
    return [sample for family in families for sample in family.samples]


def sum_samples(exposition, name, **labels):
    return sum(
        sample.value
        for sample in parse_samples(exposition)
        if sample.name == name and labels.items() <= sample.labels.items()
    )


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and ") Z " not in stat.read_text()


async def test_request_id_and_traceparent_are_propagated(create_gateway, backend):
    gateway, trace = await create_gateway(), f"00-{'a' * 32}-{'b' * 16}-01"
    valid_id_response = await gateway.post(
        CHAT_ROUTE, json=HELLO_REQUEST, headers={"x-request-id": "r-1", "traceparent": trace}
    )
    assert valid_id_response.headers["x-request-id"] == backend.headers[0]["x-request-id"] == "r-1"
    assert backend.headers[0]["traceparent"] == trace
    invalid_id_response = await gateway.get("/nowhere", headers={"x-request-id": "no\tgood"})
    assert invalid_id_response.headers["x-request-id"].isalnum()


async def test_logs_and_metrics_contain_no_key_address_or_prompt(backend):
    options = "--backend", backend.url, "--log-format", "json", "--log-level", "debug"
    env = {"DRAGOMAN_API_KEY": "secret-key"}
    async with start_gateway_async(*options, env=env) as (gateway, client):
        client.headers["authorization"] = "Bearer secret-key"
        body = {"messages": make_user_messages("secret-prompt")}
        backend.outputs = ["secret-output"]
        responses = [
            await client.post(CHAT_ROUTE, json=body | extra_fields, headers={"x-request-id": "r-1"})
            for extra_fields in ({}, {"n": "secret-value"}, {"guided_choice": ["secret-choice"]})
        ]
        assert [response.status_code for response in responses] == [200, 400, 502]
        await client.get("/secret-path")
        exposition = (await client.get("/metrics")).text
        log = gateway.log
    assert "secret" not in log + exposition
    response_texts = "".join(response.text for response in responses)
    assert f":{backend.port}" not in log + exposition + response_texts
    lines = [json.loads(line) for line in log.splitlines()]
    assert {line.get("request_id") for line in lines if CHAT_ROUTE in line["message"]} == {"r-1"}
    labels = {"route": CHAT_ROUTE, "status": "502"}
    assert sum_samples(exposition, "dragoman_request_seconds_count", **labels) == 1
    assert sum_samples(exposition, "dragoman_verification_failures_total") == 3
    assert sum_samples(exposition, "dragoman_tokens_total", kind="prompt") == 7


def test_gateway_exports_engine_metrics(gateway):
    gateway.post(CHAT_ROUTE, json=HELLO_REQUEST | {"max_tokens": 1, "stream": True})
    exposition = gateway.get("/metrics").text
    assert sum_samples(exposition, "dragoman_first_token_seconds_count")
    engine_samples = [
        sample for sample in parse_samples(exposition) if sample.name.startswith("dragoman_engine_")
    ]
    assert {sample.labels["backend"] for sample in engine_samples} == {"backend-0"}


async def test_workers_share_limits_aggregate_metrics_and_are_restarted(backend, tmp_path):
    config = tmp_path / "dragoman.toml"
    key_section = '[[keys]]\nname = "ann"\nkey_env = "ANN"\nrequests_per_minute = 5'
    config.write_text(f'[[backends]]\nurl = "{backend.url}"\n{key_section}')
    env = {"ANN": "ann", "DRAGOMAN_API_KEY": "operator"}
    options = "--config", config, "--workers", 2
    async with start_gateway_async(*options, env=env) as (gateway, client):

        async def post_with_key(key):
            response = await client.post(CHAT_ROUTE, json=HELLO_REQUEST, headers={"x-api-key": key})
            return response.status_code

        def get_worker_pids():
            pids = get_descendant_pids(gateway.process.pid)
            return [
                pid for pid in pids if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes()
            ]

        # The gateway may announce its readiness before it has spawned both workers.
        await wait_until(lambda: len(get_worker_pids()) == 2)
        worker_pids = get_worker_pids()
        statuses = []
        for paused_pid in worker_pids:  # Pause each in turn, so that each serves four requests.
            os.kill(paused_pid, signal.SIGSTOP)
            statuses += [await post_with_key("ann") for _ in range(4)]
            os.kill(paused_pid, signal.SIGCONT)
        assert statuses == [200] * 5 + [429] * 3

        for worker_pid in worker_pids:
            os.kill(worker_pid, signal.SIGKILL)
        assert await post_with_key("operator") == 200
        exposition = (await client.get("/metrics", headers={"x-api-key": "operator"})).text
        assert sum_samples(exposition, "dragoman_request_seconds_count", route=CHAT_ROUTE) == 9
        child_pids = get_descendant_pids(gateway.process.pid)
    await wait_until(lambda: not any(map(is_running, child_pids)))


@pytest.mark.parametrize(
    ("drain_seconds", "expected_last_line"), [(60, "[DONE]"), (1, "is shutting down")]
)
async def test_sigterm_lets_streams_finish_until_the_deadline(
    backend, tmp_path, drain_seconds, expected_last_line
):
    config = tmp_path / "dragoman.toml"
    config.write_text(
        f'[[backends]]\nurl = "{backend.url}"\n[limits]\ndrain_seconds = {drain_seconds}'
    )
    async with start_gateway_async("--config", config) as (gateway, client):
        request_task = asyncio.create_task(
            client.post(CHAT_ROUTE, json=BLOCKING_REQUEST | {"stream": True})
        )
        await wait_until(lambda: backend.blocked_count)
        gateway.process.terminate()
        await wait_until(lambda: "draining" in gateway.log)
        if expected_last_line == "[DONE]":
            backend.release_event.set()
        assert expected_last_line in (await request_task).text.strip().splitlines()[-1]
        assert await asyncio.to_thread(gateway.process.wait) == 0


@pytest.mark.parametrize("use_sigkill", [False, True], ids=["Ctrl-C", "SIGKILL"])
async def test_no_child_outlives_the_gateway(tiny_model_directory, use_sigkill):
    with start_gateway("--model", tiny_model_directory) as gateway:
        engine_pid = find_engine_pid(gateway.process.pid)
        descendant_pids = get_descendant_pids(gateway.process.pid)
        os.killpg(gateway.process.pid, signal.SIGKILL if use_sigkill else signal.SIGINT)
        assert gateway.process.wait() == -signal.SIGKILL * use_sigkill
        await wait_until(lambda: not is_running(engine_pid), 30 * use_sigkill)
        await wait_until(lambda: not any(map(is_running, descendant_pids)))
        assert "Traceback" not in gateway.log


def test_startup_failure_reports_its_cause(gateway, tmp_path):
    port_in_use = run_cli("serve", "--backend", gateway.url, "--port", gateway.base_url.port)
    assert port_in_use.returncode == 1
    assert "Address already in use" in port_in_use.stderr
    invalid_model = run_cli("serve", "--model", tmp_path, "--port", 0)
    assert invalid_model.returncode == 1
    assert f"{tmp_path}/config.json" in invalid_model.stderr
    assert "Traceback" not in invalid_model.stderr


def test_openapi_describes_request_body(gateway):
    document = assert_success(gateway.get("/openapi.json"))
    body = document["paths"]["/generate"]["post"]["requestBody"]["content"]["application/json"]
    request = document["components"]["schemas"][body["schema"]["$ref"].rpartition("/")[2]]
    assert request["required"] == ["inputs"]
