"""Keeps slow constraint work out of the step.

A request's constraint work runs inline for up to `INLINE_SECONDS` per step. A sequence that is
interrupted there is offloaded: from then on, a thread of its request validates its tokens and
computes its bitmasks, and the sequence joins a step only when its bitmask is ready. Sampling
depends only on the seed and the position, so repeating the interrupted position is safe.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, NoReturn, Protocol

from dragoman.contract.errors import ResourceLimitExceeded, Unavailable
from dragoman.grammar.ir.supervisor import SUPERVISOR, OffloadRequired
from dragoman.grammar.runtime.matcher import InlineLimitExceeded
from dragoman.sandbox.scheduler import TASK_OWNER
from dragoman_engine.constraints.resample import DeviceCaller
from dragoman_engine.core.request import EngineRequest
from dragoman_engine.core.sequence import Sequence

INLINE_SECONDS = 0.06
"""The CPU time per step of all choices of one request."""
MAX_SECONDS_PER_TOKEN = 15
"""An offloaded sequence fails if one token takes longer: CPU time, plus the time in workers."""
_TIME_SLICE_SECONDS = 0.005
_ABORT_POLL_SECONDS = 0.05

Job = Callable[[DeviceCaller], None]
"""The constraint work of an offloaded sequence between two of its steps."""


class WorkerClient(Protocol):
    """Calls a function in a worker process, and returns a future of its result and CPU seconds.

    Cancelling the future kills the worker.
    """

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]: ...


class InlineSupervisor:
    """Interrupts the constraint work of a request that has used its time in the current step."""

    def __init__(self) -> None:
        self._used_seconds: dict[EngineRequest, float] = {}
        self._cpu_deadline = self._next_check_time = 0.0

    def reset_usage(self) -> None:
        self._used_seconds.clear()

    def run_method[*Ts](
        self, sequence: Sequence, method: Callable[[*Ts], None], *arguments: *Ts
    ) -> None:
        """Call `method`, and offload `sequence` if the call is interrupted."""
        request, start_time = sequence.request, time.thread_time()
        if not (grammar := request.grammar):
            method(*arguments)
            return
        used_seconds = self._used_seconds.get(request, 0)
        self._cpu_deadline = start_time + INLINE_SECONDS - used_seconds
        self._next_check_time = time.perf_counter() + INLINE_SECONDS - used_seconds
        try:
            with SUPERVISOR.set(self):
                method(*arguments)
        except OffloadRequired as interruption:
            grammar.is_exhausted |= isinstance(interruption, InlineLimitExceeded)
            sequence.start_offloading()
        finally:
            elapsed_seconds = time.thread_time() - start_time
            self._used_seconds[request] = used_seconds + elapsed_seconds
            grammar.count_work(elapsed_seconds)

    def check_limits(self) -> None:
        # `thread_time` is a system call, and `perf_counter` is not.
        if (now := time.perf_counter()) > self._next_check_time:
            if (remaining_seconds := self._cpu_deadline - time.thread_time()) <= 0:
                raise OffloadRequired
            self._next_check_time = now + remaining_seconds

    def allow_blocking(self) -> NoReturn:
        raise OffloadRequired

    def run_in_worker[*Ts](self, function: Callable[[*Ts], Any], *arguments: *Ts) -> NoReturn:
        raise OffloadRequired


class Offloader:
    """Runs the jobs of offloaded sequences, on one thread per request."""

    def __init__(
        self, call_soon: Callable[[Callable[[], None]], None], worker_client: WorkerClient
    ) -> None:
        """`call_soon` schedules a callback on the engine thread."""
        self.call_soon = call_soon
        self.worker_client = worker_client
        self.running_sequences: set[Sequence] = set()
        self.is_stopped = False

    def submit_job(self, sequence: Sequence, job: Job) -> Future[None]:
        def run_job() -> None:
            supervisor = _JobSupervisor(self, sequence)
            self.running_sequences.add(sequence)
            try:
                with SUPERVISOR.set(supervisor), TASK_OWNER.set(request.task_owner):
                    supervisor.raise_if_aborted()
                    job(supervisor.call_on_engine_thread)
            finally:
                self.running_sequences.discard(sequence)

        request = sequence.request
        request.executor = request.executor or ThreadPoolExecutor(1, "constraint")
        return request.executor.submit(run_job)

    def release_request(self, sequences: list[Sequence]) -> None:
        """End the thread of a request's aborted `sequences`, and free their matchers on it.

        Garbage collection is not enough: tracebacks form cycles, and an idle engine never collects.
        """

        def free_matchers() -> None:
            request.offloaded_matcher = None
            for sequence in sequences:
                sequence.constraints.matcher = None

        request = sequences[0].request
        if request.executor:
            with suppress(RuntimeError):  # The process cannot start another thread.
                request.executor.submit(free_matchers)
            request.executor.shutdown(wait=False)


class _JobSupervisor:
    """Ends a job that is aborted or exceeds its time limit, and limits its share of the GIL."""

    def __init__(self, offloader: Offloader, sequence: Sequence) -> None:
        self._offloader = offloader
        self._sequence = sequence
        self._cpu_deadline = time.thread_time() + MAX_SECONDS_PER_TOKEN
        self._time_slice_end = time.perf_counter() + _TIME_SLICE_SECONDS

    def check_limits(self) -> None:
        if time.perf_counter() < self._time_slice_end:
            return
        self.raise_if_aborted()
        if time.thread_time() > self._cpu_deadline:
            message = f"exceeds the time limit of {MAX_SECONDS_PER_TOKEN} s for one token"
            raise ResourceLimitExceeded(message, field="grammar")
        # Together, all jobs then compete for the GIL like one thread.
        time.sleep(_TIME_SLICE_SECONDS * (len(self._offloader.running_sequences) - 1))
        self._time_slice_end = time.perf_counter() + _TIME_SLICE_SECONDS

    def allow_blocking(self) -> None:
        self.check_limits()

    def run_in_worker[*Ts](self, function: Callable[[*Ts], Any], *arguments: *Ts) -> Any:
        try:
            future = self._offloader.worker_client(function, *arguments)
            result, cpu_seconds = self._wait_for_result(future)
        except ResourceLimitExceeded as error:
            error.field = "grammar"
            raise
        self._cpu_deadline -= cpu_seconds
        self.check_limits()
        return result

    def call_on_engine_thread[Result](self, function: Callable[[], Result]) -> Result:
        future = Future[Result]()

        def set_result() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as exc:
                    future.set_exception(exc)

        self._offloader.call_soon(set_result)
        return self._wait_for_result(future)

    def raise_if_aborted(self) -> None:
        if self._sequence.is_aborted or self._offloader.is_stopped:
            raise Unavailable("the request was aborted")

    def _wait_for_result[Result](self, future: Future[Result]) -> Result:
        try:
            while not wait([future], _ABORT_POLL_SECONDS).done:
                self.raise_if_aborted()
            return future.result()
        finally:
            future.cancel()
