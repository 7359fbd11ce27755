"""The step loop: schedule, plan lookahead, run the forward pass, sample and commit."""

import logging
import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import NamedTuple

import torch
from torch import Tensor

from dragoman.contract.errors import DragomanError
from dragoman.contract.events import FinishReason
from dragoman_engine.config import EngineConfig
from dragoman_engine.core.kv_cache import PagePool
from dragoman_engine.core.metrics import EngineMetrics
from dragoman_engine.core.offload import InlineSupervisor, Job, Offloader, WorkerClient
from dragoman_engine.core.scheduled_sequence import ScheduledSequence
from dragoman_engine.core.scheduler import Scheduler
from dragoman_engine.core.sequence import OutputToken, Sequence
from dragoman_engine.model_runner import ModelRunner
from dragoman_engine.sampler.sampler import SampledToken, sample_tokens
from dragoman_engine.spec_decode.cost_model import (
    compute_acceptance_threshold,
    measure_step_overhead_tokens,
)

logger = logging.getLogger(__name__)

MAX_LOOKAHEAD_PER_SEQUENCE = 32
MAX_LOOKAHEAD_PER_STEP = 512
PAUSED_POLL_SECONDS = 0.02
"""The polling interval while all sequences are paused, since the frontend signals no resume."""
RESAMPLE_BUDGET_SECONDS = 0.01
"""A step may resample for this long, or for as long as it has already taken if that is longer."""


class SequenceOutput(NamedTuple):
    """The tokens that one step appended to a sequence, and its finish reason if it finished."""

    sequence: Sequence
    tokens: list[OutputToken]
    finish_reason: FinishReason | DragomanError | None


class EngineCore:
    """Runs steps on one thread. Other threads may only add or abort sequences, and `stop`."""

    def __init__(
        self, runner: ModelRunner, config: EngineConfig, worker_client: WorkerClient
    ) -> None:
        self.runner = runner
        self.page_pool = PagePool(runner.page_count, runner.page_tokens, runner.copy_page)
        self.context_tokens = min(runner.context_tokens, runner.page_count * runner.page_tokens)
        self.metrics = EngineMetrics(total_pages=runner.page_count)
        max_prefill_tokens = config.max_prefill_tokens or (256 if runner.device == "cpu" else 2048)
        self._scheduler = Scheduler(max_prefill_tokens, self.metrics)
        self._overhead_tokens = config.step_overhead_tokens or measure_step_overhead_tokens(runner)
        self._input_queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        """The callbacks to run between steps. None stops the loop."""
        self._supervisor = InlineSupervisor()
        self._offloader = Offloader(self._input_queue.put, worker_client)
        self._resumed_sequences: list[Sequence] = []
        """The sequences whose job has ended since outputs were last published."""

    def add_sequences(self, sequences: list[Sequence]) -> None:
        self._input_queue.put(lambda: self._scheduler.sequences.extend(sequences))

    def abort_sequences(self, sequences: list[Sequence]) -> None:
        """Release all `sequences` of one request, whether or not they have finished."""
        for sequence in sequences:
            sequence.is_aborted = True
        self._input_queue.put(partial(self._offloader.release_request, sequences))

    def stop(self) -> None:
        self._offloader.is_stopped = True
        self._input_queue.put(None)

    @torch.inference_mode()
    def run_loop(self, publish: Callable[[list[SequenceOutput]], object]) -> None:
        """Run steps until `stop` is called, and pass each step's outputs to `publish`.

        Publishing wakes the frontend thread, which competes for the GIL. With an asynchronous
        device, outputs are therefore published during the next step, while the device is busy.
        """
        batch: list[ScheduledSequence] = []

        def publish_outputs() -> None:
            if outputs := self._collect_outputs(scheduled.sequence for scheduled in batch):
                publish(outputs)

        while self._run_callbacks(block=not batch):
            if outputs := self._collect_outputs(self._resumed_sequences):
                publish(outputs)
            self._resumed_sequences.clear()
            if self.runner.is_asynchronous:
                batch = self._run_step(before_sync=publish_outputs)
            else:
                batch = self._run_step(before_sync=lambda: None)
                publish_outputs()

    def _run_step(self, before_sync: Callable[[], None]) -> list[ScheduledSequence]:
        """Run one step, and call `before_sync` once, before waiting for the device."""
        start_time = time.perf_counter()
        self._scheduler.free_finished()
        batch = self._scheduler.schedule_step()
        if batch:
            acceptance_threshold = compute_acceptance_threshold(self._overhead_tokens, len(batch))
            self._plan_lookahead(batch, acceptance_threshold)
            logits = self.runner.launch_forward([scheduled.chunk for scheduled in batch])
            for scheduled in batch:  # Overlaps the forward pass on an asynchronous device.
                self._run_isolated(scheduled, scheduled.commit_deferred_token)
                self._run_isolated(scheduled, scheduled.fill_bitmasks)
            rows = [row for scheduled in batch for row in scheduled.rows]
            samples = sample_tokens(logits, rows, before_sync)
            self._commit_samples(batch, samples, logits, start_time, acceptance_threshold)
            self._supervisor.reset_usage()
        self._scheduler.free_finished()
        self._update_metrics(batch, time.perf_counter() - start_time)
        if not batch:
            before_sync()
        return batch

    def _run_callbacks(self, *, block: bool) -> bool:
        """Drain the input queue. Return False after `stop`."""
        timeout = PAUSED_POLL_SECONDS if self._scheduler.sequences else None
        with suppress(Empty):
            while (callback := self._input_queue.get(block, timeout)) is not None:
                callback()
                block = False
            return False
        return True

    def _plan_lookahead(self, batch: list[ScheduledSequence], acceptance_threshold: float) -> None:
        """Add lookahead tokens within the available pages, so that they cause no preemption."""
        per_sequence_limit = min(MAX_LOOKAHEAD_PER_SEQUENCE, MAX_LOOKAHEAD_PER_STEP // len(batch))
        for scheduled in batch:
            table = scheduled.sequence.page_table
            max_lookahead = min(per_sequence_limit, table.max_capacity - scheduled.known_end)
            self._run_isolated(
                scheduled, scheduled.plan_lookahead, max_lookahead, acceptance_threshold
            )
            table.reserve_tokens(scheduled.end)

    def _commit_samples(
        self,
        batch: list[ScheduledSequence],
        samples: list[SampledToken],
        logits: Tensor,
        step_start_time: float,
        acceptance_threshold: float,
    ) -> None:
        now = time.perf_counter()
        deadline = now + max(now - step_start_time, RESAMPLE_BUDGET_SECONDS)
        # After n consecutive misses, the next draft is accepted with a probability of about 1 / n.
        defer_after_misses = 1 / acceptance_threshold if self.runner.is_asynchronous else math.inf
        end = 0
        for scheduled in batch:
            start, end = end, end + len(scheduled.rows)
            self._run_isolated(
                scheduled,
                scheduled.commit_samples,
                samples[start:end],
                logits[start:end],
                deadline,
                defer_after_misses,
            )
            if scheduled.sequence.is_offloaded and (
                job := scheduled.create_job(samples[start:end], logits[start:end])
            ):
                self._start_job(scheduled.sequence, job)

    def _run_isolated[*Ts](
        self, scheduled: ScheduledSequence, method: Callable[[*Ts], None], *arguments: *Ts
    ) -> None:
        """Call `method` unless the sequence has finished. An exception fails only that sequence."""
        if (sequence := scheduled.sequence).finish_reason:
            return
        try:
            self._supervisor.run_method(sequence, method, *arguments)
        except Exception as exc:
            sequence.finish_reason = to_client_error(exc)

    def _start_job(self, sequence: Sequence, job: Job) -> None:
        """Pause `sequence` until `job` has run on another thread."""
        self.metrics.offloaded_sequences += not sequence.prepared_position
        try:
            future = self._offloader.submit_job(sequence, job)
        except RuntimeError as exc:  # The process cannot start another thread.
            sequence.finish_reason = to_client_error(exc)
            return
        sequence.has_job = True
        callback = partial(self._finish_job, sequence)
        future.add_done_callback(lambda done: self._input_queue.put(partial(callback, done)))

    def _finish_job(self, sequence: Sequence, future: Future[None]) -> None:
        sequence.has_job = False
        sequence.mark_last_token_uncomputed()
        if exc := future.exception():
            sequence.finish_reason = to_client_error(exc)
            exc.__traceback__ = exc.__cause__ = exc.__context__ = None  # These retain the matcher.
        self._resumed_sequences.append(sequence)

    def _update_metrics(self, batch: list[ScheduledSequence], step_seconds: float) -> None:
        metrics = self.metrics
        metrics.running_sequences = len(batch)
        metrics.waiting_sequences = len(self._scheduler.sequences) - sum(
            not scheduled.sequence.finish_reason and not scheduled.sequence.is_aborted
            for scheduled in batch
        )
        metrics.used_pages = self.page_pool.page_count - self.page_pool.available_page_count
        metrics.steps += bool(batch)
        metrics.step_seconds += step_seconds
        for scheduled in batch:
            metrics.step_tokens += scheduled.end - scheduled.start
            metrics.drafted_tokens += scheduled.drafted_token_count
            metrics.accepted_tokens += scheduled.accepted_token_count
            metrics.deferred_tokens += scheduled.deferred_token_count

    def _collect_outputs(self, sequences: Iterable[Sequence]) -> list[SequenceOutput]:
        outputs = []
        for sequence in sequences:
            if sequence.has_job:
                continue
            tokens, sequence.unpublished_tokens = sequence.unpublished_tokens, []
            self.metrics.generated_tokens += len(tokens)
            self.metrics.forced_tokens += sum(token.is_forced for token in tokens)
            if tokens or sequence.finish_reason:
                outputs.append(SequenceOutput(sequence, tokens, sequence.finish_reason))
        return outputs


def to_client_error(exc: BaseException) -> DragomanError:
    """Return the error to send to the client. An internal error is logged and not disclosed."""
    if isinstance(exc, DragomanError):
        return exc
    logger.error("A request failed", exc_info=exc)
    return DragomanError("the engine failed on this request; see the engine's log for the cause")
