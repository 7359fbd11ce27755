"""The stream merger, and the merged events of several jobs."""

import asyncio
from contextlib import closing

import pytest

from dragoman.backends.dispatch.merge import StreamMerger, merge_job_events
from dragoman.contract.errors import BackendFailure
from dragoman.contract.events import Delta, FinishEvent, StartEvent
from tests.backends.factories import each_streaming_mode, make_job, wait_until
from tests.backends.fake_backends import FakeBackend
from tests.backends.scripted_backend import HELLO_EVENTS, STALL, ScriptedBackend


async def test_merger_limits_concurrency_and_keeps_each_stream_in_order():
    running_streams, max_running_count = set(), 0

    async def iter_numbers(stream_index):
        nonlocal max_running_count
        running_streams.add(stream_index)
        max_running_count = max(max_running_count, len(running_streams))
        for number in range(3):
            await asyncio.sleep(0)
            yield number
        running_streams.remove(stream_index)

    with closing(StreamMerger([iter_numbers(index) for index in range(5)], 2)) as merger:
        items = [item async for item in merger]
    assert max_running_count == 2
    assert sorted(items, key=lambda item: item[0]) == [
        (index, number) for index in range(5) for number in range(3)
    ]


async def test_exception_cancels_other_streams_and_reaches_consumer():
    stream_closed = asyncio.Event()

    async def yield_then_block():
        try:
            yield "first"
            await asyncio.Event().wait()
        finally:
            stream_closed.set()

    async def yield_then_fail():
        yield "second"
        raise BackendFailure("failed")

    with closing(StreamMerger([yield_then_block(), yield_then_fail()], 2)) as merger:
        await wait_until(stream_closed.is_set)
        assert [await anext(merger), await anext(merger)] == [(0, "first"), (1, "second")]
        with pytest.raises(BackendFailure):
            await anext(merger)


async def test_start_events_come_first_and_in_job_order():
    second_job_finished = asyncio.Event()

    async def run_slow_job():
        await second_job_finished.wait()
        yield StartEvent(prompt="slow")
        yield Delta(1, "a")

    async def run_fast_job():
        yield StartEvent(prompt="fast")
        yield Delta(1, "b")
        second_job_finished.set()

    events = merge_job_events([run_slow_job(), run_fast_job()], choices_per_job=2)
    assert [event async for event in events] == [
        StartEvent(prompt="slow"),
        StartEvent(prompt="fast"),
        Delta(3, "b"),
        Delta(1, "a"),
    ]


@each_streaming_mode
async def test_batch_numbers_choices_across_jobs(create_pool, is_streaming):
    pool = await create_pool(FakeBackend())
    jobs = [make_job(choices=2, is_streaming=is_streaming) for _ in range(3)]
    events = [event async for event in pool.generate_batch(jobs)]
    assert all(isinstance(event, StartEvent) for event in events[:3])
    finish_indices = [event.choice_index for event in events if isinstance(event, FinishEvent)]
    assert sorted(finish_indices) == list(range(6))
    assert pool.backends[0].in_flight_count == 0


async def test_closing_batch_cancels_every_upstream_request(create_pool):
    pool = await create_pool(backend := ScriptedBackend(HELLO_EVENTS, STALL))
    events = pool.generate_batch([make_job(choices=2, is_streaming=True) for _ in range(2)])
    await anext(events)
    await wait_until(lambda: len(backend.requests) == 4)
    await events.aclose()
    await wait_until(lambda: backend.disconnect_count == 4)
    assert pool.backends[0].in_flight_count == 0
