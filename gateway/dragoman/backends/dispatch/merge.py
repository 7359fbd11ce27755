"""Merges concurrent async streams into one (fan-in), with back pressure through a bounded queue."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Self

from dragoman.contract.events import Event, StartEvent


class StreamMerger[T]:
    """Iterates over the items of `streams` in arrival order, as `(stream index, item)` pairs.

    At most `max_concurrency` streams run at a time. The first exception of a stream cancels the
    other streams and is raised to the consumer. The consumer must call `close`.
    """

    def __init__(self, streams: Sequence[AsyncGenerator[T]], max_concurrency: int) -> None:
        self._pending_streams = enumerate(streams)
        self._unfinished_count = len(streams)
        # None marks the end of one stream.
        self._queue = asyncio.Queue[tuple[int, T] | Exception | None](max_concurrency)
        worker_count = min(len(streams), max_concurrency)
        self._workers = [asyncio.create_task(self._run_worker()) for _ in range(worker_count)]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, T]:
        while self._unfinished_count:
            entry = await self._queue.get()
            if isinstance(entry, Exception):
                raise entry
            if entry is not None:
                return entry
            self._unfinished_count -= 1
        raise StopAsyncIteration

    def close(self) -> None:
        """Cancel the streams that are still running."""
        for worker in self._workers:
            if worker is not asyncio.current_task():
                worker.cancel()

    async def _run_worker(self) -> None:
        try:
            for stream_index, stream in self._pending_streams:
                async with aclosing(stream):
                    async for item in stream:
                        await self._queue.put((stream_index, item))
                await self._queue.put(None)
        except Exception as error:
            # Cancel immediately, so that one client request counts as one backend failure.
            self.close()
            await self._queue.put(error)


async def merge_job_events(
    streams: Sequence[AsyncGenerator[Event]], choices_per_job: int
) -> AsyncGenerator[Event]:
    """Yield each job's StartEvent in job order, then all other events in arrival order.

    Choice `c` of job `j` gets the index `j * choices_per_job + c`.
    """
    start_events: dict[int, Event] = {}
    buffered_events: list[Event] = []
    merger = StreamMerger(streams, len(streams))
    try:
        async for job_index, event in merger:
            if isinstance(event, StartEvent):
                start_events[job_index] = event
                if len(start_events) == len(streams):
                    buffered_events[:0] = (start_events[index] for index in range(len(streams)))
            else:
                event.choice_index += job_index * choices_per_job
                buffered_events.append(event)
            if len(start_events) == len(streams):
                for buffered_event in buffered_events:
                    yield buffered_event
                buffered_events.clear()
    finally:
        merger.close()
