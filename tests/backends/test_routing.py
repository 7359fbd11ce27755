"""Model lookup, replica selection, fallbacks and health checks."""

import asyncio
from collections import Counter

import pytest
from aiohttp import web
from prometheus_client import REGISTRY

from dragoman.contract.errors import InvalidRequest, Unavailable, UnknownModel, UnsupportedParameter
from dragoman.contract.prompt import ChatPrompt, Message
from tests.backends.factories import (
    collect_output,
    compile_spec,
    make_job,
    make_tool,
    wait_until,
)
from tests.backends.fake_backends import Dynamo, FakeBackend, Sglang, Vllm
from tests.backends.real_backends import find_free_port
from tests.backends.scripted_backend import HELLO_EVENTS, STALL, ScriptedBackend

FAST_HEALTH_CHECKS = {"health_seconds": 0.02}


async def test_model_is_resolved_by_name_alias_or_default(create_pool, start_backend):
    first, second, third = [await start_backend(FakeBackend(name, model=name)) for name in "abc"]
    pool = await create_pool(
        models={
            "small": {"replicas": [{"url": first.url + "/v1/"}], "aliases": ["gpt-4o"]},
            "large": {"replicas": [{"url": second.url, "model": "unlisted"}]},
        },
        backends=[{"url": third.url}],
    )
    names = ["default", "tgi", "gpt-4o", "small", "small:latest", "large", "c"]
    assert "".join([(await collect_output(pool, model=name)).text for name in names]) == "aaaaabc"
    assert [card.name for card in pool.list_model_cards()] == ["small", "large", "c"]
    assert (first.requests[0]["model"], second.requests[0]["model"]) == ("a", "unlisted")
    with pytest.raises(UnknownModel, match=r"'huge'.*small, large, c"):
        pool.get_model_card("huge")


async def test_routing_prefers_capable_replica_over_idle_replica(create_pool):
    pool = await create_pool(FakeBackend("generic"), Sglang("sglang"), Vllm("vllm"))
    pool.backends[2].in_flight_count = 100
    assert (await collect_output(pool, repetition_penalty=1.2)).text == "vllm"
    assert (await collect_output(pool, top_k=3)).text == "sglang"
    with pytest.raises(UnsupportedParameter, match="`watermark` is not supported on backend-"):
        await collect_output(pool, watermark=True)


async def test_prefix_affinity_keeps_conversation_on_one_replica(create_pool):
    pool = await create_pool(*(FakeBackend(name) for name in "abc"))

    async def get_replica_name(topic, turn_count):
        later_messages = [Message("assistant", "Yes."), Message("user", "Go on.")] * turn_count
        prompt = ChatPrompt((Message("user", f"About {topic}"), *later_messages))
        return (await collect_output(pool, prompt)).text

    replica_sets = [
        {await get_replica_name(topic, turn_count) for turn_count in range(3)}
        for topic in range(24)
    ]
    assert all(len(replicas) == 1 for replicas in replica_sets)
    assert set.union(*replica_sets) == {"a", "b", "c"}


async def test_prefix_affinity_yields_to_load_bound(create_pool):
    pool = await create_pool(
        *(backends := [ScriptedBackend(HELLO_EVENTS, STALL) for _ in range(2)])
    )
    tasks = [asyncio.create_task(collect_output(pool, is_streaming=True)) for _ in range(20)]
    await wait_until(lambda: sum(len(backend.requests) for backend in backends) == 20)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    assert min(len(backend.requests) for backend in backends) >= 8


async def test_pinned_job_does_not_fail_over(create_pool, start_backend):
    pinned = await start_backend(FakeBackend("pinned"))
    pool = await create_pool(other := FakeBackend(), {"url": pinned.url, "instance_id": 2**63 + 1})
    assert (await collect_output(pool, instance_id=2**63 + 1)).text == "pinned"
    with pytest.raises(InvalidRequest, match="`instance_id` is 7"):
        await collect_output(pool, instance_id=7)
    await pinned.stop()
    with pytest.raises(Unavailable):
        await collect_output(pool, instance_id=2**63 + 1)
    assert not other.requests


async def test_job_can_pin_dynamo_worker(create_pool):
    pool = await create_pool(FakeBackend(), dynamo := Dynamo())
    await collect_output(pool, instance_id=Dynamo.worker_id)
    assert dynamo.requests[0]["nvext"] == {"backend_instance_id": Dynamo.worker_id}


async def test_fallback_model_serves_with_note_only_after_failure(create_pool, start_backend):
    primary, fallback = await start_backend(FakeBackend("main")), await start_backend(Vllm("spare"))
    pool = await create_pool(
        models={
            "main": {"replicas": [{"url": primary.url}], "fallbacks": ["spare"]},
            "spare": {"replicas": [{"url": fallback.url}]},
        }
    )
    assert (await collect_output(pool)).text == "main"
    with pytest.raises(UnsupportedParameter):
        await collect_output(pool, top_k=3)
    await primary.stop()
    output = await collect_output(pool)
    assert (output.text, output.notes) == ("spare", {"model": "fell back to spare"})
    with pytest.raises(Unavailable):
        await collect_output(pool, strict=True)


async def test_restarted_backend_is_probed_again(create_pool, start_backend):
    def is_up():
        return REGISTRY.get_sample_value("dragoman_backend_up", {"backend": "late"})

    port = find_free_port()
    backends = [{"url": f"http://127.0.0.1:{port}", "name": "late"}]
    pool = await create_pool(backends=backends, routing=FAST_HEALTH_CHECKS)
    assert not pool.is_ready
    with pytest.raises(Unavailable):
        await collect_output(pool, model="smol")

    first = await start_backend(FakeBackend("first"), port)
    await pool.wait_until_ready()
    assert ((await collect_output(pool)).text, is_up()) == ("first", 1)

    await first.stop()
    await wait_until(lambda: not pool.is_ready)
    assert is_up() == 0

    await start_backend(Vllm("second"), port)
    await pool.wait_until_ready()
    assert (await collect_output(pool, top_k=3)).text == "second"


async def test_backend_is_ejected_after_consecutive_failures(create_pool):
    pool = await create_pool(failing := ScriptedBackend(b"", status=500), FakeBackend("fine"))
    pool.backends[1].in_flight_count = 100
    assert {(await collect_output(pool)).text for _ in range(10)} == {"fine"}
    assert len(failing.requests) == 3


async def test_failed_fan_out_counts_as_one_backend_failure(create_pool):
    pool = await create_pool(
        ScriptedBackend(STALL), FakeBackend("fine"), timeouts={"first_token": 1}
    )
    pool.backends[1].in_flight_count = 100
    assert (await collect_output(pool, choices=8, is_streaming=True)).text == "fine"
    assert (pool.backends[0].consecutive_failures, pool.backends[0].is_up) == (1, True)


async def test_only_backend_is_still_tried_after_ejection(create_pool):
    pool = await create_pool(backend := ScriptedBackend(b"", status=503))
    for _ in range(5):
        with pytest.raises(Unavailable):
            await collect_output(pool)
    assert len(backend.requests) == 5


class SlowBackend(FakeBackend):
    """Delays each response, so that requests overlap."""

    async def handle_completion(self, request, body):
        await asyncio.sleep(0.01)
        return await super().handle_completion(request, body)


async def test_replica_loss_under_load_fails_no_unstarted_request(create_pool):
    pool = await create_pool(victim := SlowBackend("a"), SlowBackend("b"))
    output_counts = Counter()

    async def run_client(is_streaming):
        for _ in range(12):
            output = await collect_output(pool, is_streaming=is_streaming)
            output_counts[output.text] += 1

    clients = asyncio.gather(*(run_client(client_index % 2 == 0) for client_index in range(16)))
    await wait_until(lambda: output_counts["a"] > 10)
    await victim.stop()
    await clients
    assert output_counts.total() == 16 * 12


async def test_dry_run_sends_no_request(create_pool):
    pool = await create_pool(backend := Vllm())
    dry_run = await pool.explain_job(make_job(top_k=3))
    assert (dry_run.backend_name, dry_run.path, backend.requests) == (
        "backend-0",
        "/v1/chat/completions",
        [],
    )
    await collect_output(pool, top_k=3)
    assert backend.requests == [dry_run.body]


async def test_backend_receives_api_key_and_trace_header(create_pool, start_backend, monkeypatch):
    monkeypatch.setenv("UPSTREAM_KEY", "upstream-key\r\n")
    backend = await start_backend(FakeBackend())
    pool = await create_pool({"url": backend.url, "key_env": "UPSTREAM_KEY"})
    await collect_output(pool, headers={"traceparent": "00-ab"})
    [headers] = backend.headers
    assert (headers["Authorization"], headers["traceparent"]) == ("Bearer upstream-key", "00-ab")


@pytest.mark.parametrize("outputs", [["eh"], ["yes", "eh"]], ids=["all", "some"])
async def test_fallback_for_invalid_choices_adds_note(create_pool, start_backend, outputs):
    primary, fallback = await start_backend(Vllm(*outputs)), await start_backend(Vllm("yes"))
    pool = await create_pool(
        models={
            "main": {"replicas": [{"url": primary.url}], "fallbacks": ["spare"]},
            "spare": {"replicas": [{"url": fallback.url}]},
        }
    )
    output = await collect_output(
        pool, grammar=compile_spec("choice", ["yes"]), temperature=0, choices=2
    )
    assert (output.texts, output.notes) == ({0: "yes", 1: "yes"}, {"model": "fell back to spare"})


async def test_tool_job_prefers_replica_with_tool_parser(create_pool, start_backend):
    without_parser, with_parser = (
        await start_backend(Sglang("without parser")),
        await start_backend(Sglang("with parser")),
    )
    pool = await create_pool({"url": without_parser.url}, {"url": with_parser.url, "tools": True})
    pool.backends[1].in_flight_count = 100
    assert (
        await pool.explain_job(make_job(tools=(make_tool("ring"),)))
    ).backend_name == "backend-1"


class FlakyDynamo(Dynamo):
    """Fails the probe request that identifies Dynamo, once with each of `failure_statuses`."""

    failure_statuses, probe_count, last_path = (), 0, None

    async def handle_request(self, request):
        self.probe_count += request.path == "/dragoman/info"
        previous_path, self.last_path = self.last_path, request.path
        if self.failure_statuses and (previous_path, request.path) == ("/api/version", "/health"):
            return web.Response(status=self.failure_statuses.pop())
        return await super().handle_request(request)


@pytest.mark.parametrize("statuses", [[502], [429, 504]])
async def test_transient_probe_failure_does_not_change_profile(create_pool, statuses):
    pool = await create_pool(server := FlakyDynamo(), routing={"health_seconds": 0.002})
    server.failure_statuses, profile_names = list(statuses), set()
    target_probe_count = server.probe_count + len(statuses) + 2
    await wait_until(
        lambda: (
            profile_names.add(pool.backends[0].profile_name)
            or server.probe_count >= target_probe_count
        )
    )
    assert (profile_names, server.failure_statuses) == ({"dynamo"}, [])
