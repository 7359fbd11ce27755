"""No constraint can crash, block or exhaust the gateway, or delay other clients' constraints."""

import asyncio
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.backends.factories import wait_until
from tests.harness import assert_success, start_gateway
from tests.server.conftest import CHAT_ROUTE, HELLO_REQUEST

CHECK_ROUTE = "/dragoman/check"
BACKTRACKING_PATTERN = r"^(a|aa|a*)*\1b$"
BACKTRACKING_TEXT = "a" * 60
AMBIGUOUS_CHECK = {
    "guided_grammar": 'root ::= root "+" root | [0-9]',
    "texts": ["+".join("1" * 20_000)],
}
CHOICE_CHECK = {"guided_choice": ["a"], "texts": ["a"]}


def make_reference_chain(length):
    definitions = {
        f"d{index}": {"$ref": f"#/$defs/d{index + 1}", "maxItems": 5} for index in range(length)
    }
    definitions[f"d{length}"] = {"type": "array", "items": {"$ref": "#/$defs/d0"}}
    return {"$defs": definitions, "$ref": "#/$defs/d0"}


def make_unicode_patterns(count):
    patterns = {
        f"p{index}": {"pattern": rf"^[\p{{L}} ]{{1,100}}{index}$"} for index in range(count)
    }
    return {"type": "object", "properties": patterns}


def assert_limit_error(response, field, message):
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "resource_limit_exceeded"), error
    assert error["param"] == field
    assert message in error["message"]


def count_running_workers(gateway_pid=None):
    """Count the running grandchildren, since workers are children of the fork server."""
    count = 0
    for child in psutil.Process(gateway_pid).children():
        for worker in child.children():
            count += psutil.pid_exists(worker.pid) and worker.status() == psutil.STATUS_RUNNING
    return count


@pytest.mark.parametrize(
    ("schema", "value", "message"),
    [
        (make_reference_chain(1990), json.loads("[" * 95 + "]" * 95), "stack limit"),
        ({"pattern": BACKTRACKING_PATTERN}, BACKTRACKING_TEXT, "time limit of 1 s"),
        ({"not": {"pattern": BACKTRACKING_PATTERN}}, BACKTRACKING_TEXT, "time limit of 1 s"),
    ],
    ids=["reference chain", "backtracking", "negated backtracking"],
)
async def test_expensive_validation_is_the_clients_error(
    create_gateway, backend, schema, value, message
):
    gateway = await create_gateway(limits={"constraint_seconds": 1})
    backend.outputs = [json.dumps(value)]
    verification, compilation = await asyncio.gather(
        gateway.post(CHAT_ROUTE, json=HELLO_REQUEST | {"guided_json": schema}),
        gateway.post(CHECK_ROUTE, json={"guided_json": schema | {"enum": [value]}, "texts": []}),
    )
    assert_limit_error(verification, "guided_json", message)
    assert len(backend.requests) == 1
    assert_limit_error(compilation, "guided_json", message)
    assert_success(await gateway.post(CHECK_ROUTE, json=CHOICE_CHECK))


async def test_valid_output_that_needs_much_backtracking_is_served(create_gateway, backend):
    backend.outputs = [json.dumps(" ".join(f"w{index * 7919 % 1009}" for index in range(300)))]
    schema = {"type": "string", "pattern": r"^(?!.*(.{3,})\1{4})"}
    gateway = await create_gateway()
    assert_success(await gateway.post(CHAT_ROUTE, json=HELLO_REQUEST | {"guided_json": schema}))


async def test_memory_limit_applies_to_native_code(create_gateway):
    gateway = await create_gateway(limits={"constraint_memory_bytes": 128 << 20})
    body = HELLO_REQUEST | {"guided_json": make_unicode_patterns(100)}
    response = await gateway.post(CHAT_ROUTE, json=body)
    assert_limit_error(response, "guided_json", "memory limit of 128 MiB")


async def test_disconnect_stops_the_work(create_gateway):
    gateway = await create_gateway(limits={"constraint_seconds": 600})
    request = asyncio.create_task(gateway.post(CHECK_ROUTE, json=AMBIGUOUS_CHECK))
    await asyncio.sleep(0.5)
    await wait_until(count_running_workers)
    request.cancel()
    await wait_until(lambda: not count_running_workers())


async def test_one_key_cannot_occupy_every_worker(create_gateway, monkeypatch):
    monkeypatch.setenv("KEY_A", "secret-a")
    monkeypatch.setenv("KEY_B", "secret-b")
    gateway = await create_gateway(
        keys=[{"name": "a", "key_env": "KEY_A"}, {"name": "b", "key_env": "KEY_B"}],
        limits={"constraint_seconds": 600},
    )

    def post_check(secret, body):
        return gateway.post(CHECK_ROUTE, json=body, headers={"x-api-key": secret})

    slow_requests = [asyncio.create_task(post_check("secret-a", AMBIGUOUS_CHECK)) for _ in range(8)]
    await asyncio.sleep(0.5)
    assert_success(await post_check("secret-b", CHOICE_CHECK))
    assert all(request.cancel() for request in slow_requests)


async def test_sigterm_ends_running_work_at_the_drain_deadline(backend, tmp_path):
    config = tmp_path / "dragoman.toml"
    limits = "[limits]\ndrain_seconds = 1\nconstraint_seconds = 600"
    config.write_text(f'[[backends]]\nurl = "{backend.url}"\n{limits}')

    def check_during_shutdown():
        with start_gateway("--config", config) as gateway, ThreadPoolExecutor() as executor:
            response = executor.submit(gateway.post, CHECK_ROUTE, json=AMBIGUOUS_CHECK)
            time.sleep(1)
            workers = psutil.Process(gateway.process.pid).children(recursive=True)
            os.killpg(gateway.process.pid, signal.SIGTERM)
            assert response.result().status_code == 503
            assert gateway.process.wait(30) == 0
            _, survivors = psutil.wait_procs(workers, timeout=2)
            assert all(process.status() == psutil.STATUS_ZOMBIE for process in survivors)

    await asyncio.to_thread(check_during_shutdown)
