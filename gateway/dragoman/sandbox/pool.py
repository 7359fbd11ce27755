"""A pool of worker processes that limits each task's CPU time and resident memory.

Workers are forked from a fork server that has imported their modules, so replacing one takes
milliseconds.
"""

import asyncio
import multiprocessing
import pickle
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import Concatenate, Self

import psutil

from dragoman.contract.errors import DragomanError, ResourceLimitExceeded, Unavailable
from dragoman.grammar.compiler import ConstraintCompiler
from dragoman.sandbox.offload import offload_if_large
from dragoman.sandbox.scheduler import TASK_OWNER, FairScheduler
from dragoman.sandbox.worker import HEADER, encode_message, run_worker

WORKER_COUNT = 3
MAX_IDLE_WORKER_BYTES = 128 << 20
"""A worker that is larger after a task is replaced. This bounds its caches by real memory."""
SPARE_WORKER_SECONDS = 10
"""After this long without a task, at most one worker remains."""
_MAX_SPARE_BYTES = 64 << 20
_POLL_SECONDS = 0.01
_WALL_TIME_FACTOR = 10
"""A task may take this multiple of its CPU limit in wall time, on a machine that is overloaded."""
_EXTERNAL_EXIT_CODES = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGHUP, 255)
"""No task causes these. `multiprocessing` reports 255 if the fork server has died."""

_FORK_SERVER = multiprocessing.get_context("forkserver")

type Task[**Arguments, Result] = Callable[Concatenate[ConstraintCompiler, Arguments], Result]
"""A module-level function, which gets the worker's compiler as its first argument."""


@dataclass(frozen=True, slots=True)
class TaskLimits:
    """The limits of one task."""

    cpu_seconds: float = 15
    memory_bytes: int = 448 << 20
    """The worker's resident memory, which includes about 50 MiB of interpreter and libraries."""


class WorkerPool:
    """Runs tasks in worker processes, which start on demand. Use it from one event loop."""

    def __init__(self, limits: TaskLimits, preloaded_modules: Sequence[str] = ()) -> None:
        self._limits = limits
        self._preloaded_modules = ["__main__", __name__, *preloaded_modules]
        self._scheduler = FairScheduler(WORKER_COUNT)
        self._workers: set[_Worker] = set()
        self._idle_workers: list[_Worker] = []
        self._idle_timer: asyncio.TimerHandle | None = None

    async def run_task[**Arguments, Result](
        self, task: Task[Arguments, Result], *args: Arguments.args, **_: Arguments.kwargs
    ) -> Result:
        """Return the task's result, or raise its DragomanError or ResourceLimitExceeded.

        Cancelling this call kills the worker.
        """
        async with self._scheduler.acquire_slot(TASK_OWNER.get()):
            worker = await self._acquire_worker()
            try:
                payload = await worker.exchange_message(encode_message((task, args)))
            except BaseException:
                self._remove_worker(worker)
                raise
            self._release_worker(worker)
        result: Result
        result, error = await offload_if_large(len(payload), pickle.loads, payload)
        if error:
            raise error
        return result

    async def warm_up(self) -> None:
        """Start the fork server and one worker, so that the first task does not wait for them."""
        self._release_worker(await self._acquire_worker())

    def close(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        while self._idle_workers:
            self._remove_worker(self._idle_workers.pop())
        for worker in self._workers:
            worker.kill()  # The task that waits for the worker then fails and removes it.

    async def _acquire_worker(self) -> _Worker:
        while self._idle_workers:
            # The most recently used worker is the likeliest to have cached the task's constraint.
            if (worker := self._idle_workers.pop()).is_alive:
                return worker
            self._remove_worker(worker)
        _FORK_SERVER.set_forkserver_preload(self._preloaded_modules)
        self._workers.add(worker := await _Worker.start(self._limits))
        return worker

    def _release_worker(self, worker: _Worker) -> None:
        if worker.get_resident_bytes() > MAX_IDLE_WORKER_BYTES:
            self._remove_worker(worker)
            return
        self._idle_workers.append(worker)
        if self._idle_timer:
            self._idle_timer.cancel()
        loop = asyncio.get_running_loop()
        self._idle_timer = loop.call_later(SPARE_WORKER_SECONDS, self._remove_spare_workers)

    def _remove_spare_workers(self) -> None:
        workers = self._idle_workers
        while workers and (len(workers) > 1 or workers[0].get_resident_bytes() > _MAX_SPARE_BYTES):
            self._remove_worker(workers.pop(0))

    def _remove_worker(self, worker: _Worker) -> None:
        self._workers.discard(worker)
        worker.close()


class _Worker:
    """The parent's end of one worker process."""

    def __init__(self, process: BaseProcess, connection: socket.socket, limits: TaskLimits) -> None:
        self._process, self._connection, self._limits = process, connection, limits
        self._loop = asyncio.get_running_loop()
        self._watchdog: asyncio.TimerHandle | None = None
        self._limit_error: ResourceLimitExceeded | None = None
        # If the fork server dies, `process` reports an exit, and then sends no signals.
        self._handle: psutil.Process | None = None
        """None once the worker is killed."""
        with suppress(psutil.NoSuchProcess):
            self._handle = psutil.Process(process.pid)

    @classmethod
    async def start(cls, limits: TaskLimits) -> Self:
        connection, child_connection = socket.socketpair()
        process = _FORK_SERVER.Process(
            target=run_worker, args=(child_connection, limits.cpu_seconds)
        )

        def start_process() -> None:
            with child_connection:
                process.start()  # Blocks while the fork server imports its modules.

        try:
            await asyncio.shield(asyncio.to_thread(start_process))
        except BaseException:
            connection.close()  # If the process still starts, it reads end of file and exits.
            raise
        connection.setblocking(False)
        return cls(process, connection, limits)

    @property
    def is_alive(self) -> bool:
        return self._handle is not None and self._process.is_alive()

    def get_resident_bytes(self) -> int:
        try:
            resident_bytes: int = self._handle.memory_info().rss if self._handle else 0
        except psutil.NoSuchProcess:
            return 0
        return resident_bytes

    async def exchange_message(self, message: bytes) -> bytearray:
        """Send a task, and return the pickle of its outcome."""
        deadline = self._loop.time() + _WALL_TIME_FACTOR * self._limits.cpu_seconds
        self._watchdog = self._loop.call_later(_POLL_SECONDS, self._enforce_limits, deadline)
        try:
            await self._loop.sock_sendall(self._connection, message)
            return await self._receive_bytes(*HEADER.unpack(await self._receive_bytes(HEADER.size)))
        except ConnectionError:
            raise await self._explain_exit() from None
        finally:
            self._watchdog.cancel()

    def kill(self) -> None:
        if handle := self._handle:
            self._handle = None
            with suppress(psutil.NoSuchProcess):
                handle.kill()

    def close(self) -> None:
        self.kill()
        self._connection.close()
        # This closes its two pipes. A traceback's reference cycle may keep `self` alive for long.
        del self._process

    async def _receive_bytes(self, size: int) -> bytearray:
        buffer = bytearray(size)
        remaining = memoryview(buffer)
        while remaining:
            if not (count := await self._loop.sock_recv_into(self._connection, remaining)):
                raise ConnectionResetError
            remaining = remaining[count:]
        return buffer

    def _enforce_limits(self, deadline: float) -> None:
        if self.get_resident_bytes() > self._limits.memory_bytes:
            limit = f"{self._limits.memory_bytes >> 20} MiB"
            self._limit_error = ResourceLimitExceeded(f"exceeds the memory limit of {limit}")
        elif self._loop.time() > deadline:
            self._limit_error = self._make_time_limit_error()
        else:
            self._watchdog = self._loop.call_later(_POLL_SECONDS, self._enforce_limits, deadline)
            return
        self.kill()

    async def _explain_exit(self) -> DragomanError:
        while self._process.is_alive():
            await asyncio.sleep(_POLL_SECONDS)
        if self._limit_error:
            return self._limit_error
        if self._process.exitcode == -signal.SIGPROF:
            return self._make_time_limit_error()
        if self._process.exitcode in _EXTERNAL_EXIT_CODES:
            return Unavailable("a constraint worker was killed; retry the request")
        return ResourceLimitExceeded("exceeds the stack limit of the validator or grammar engine")

    def _make_time_limit_error(self) -> ResourceLimitExceeded:
        return ResourceLimitExceeded(f"exceeds the time limit of {self._limits.cpu_seconds:g} s")
