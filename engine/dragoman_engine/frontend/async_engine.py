"""The asyncio interface of the engine, whose core runs on a dedicated thread."""

import asyncio
import math
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager, closing, contextmanager
from pathlib import Path
from typing import Any, Self

import torch

from dragoman.contract.errors import InvalidRequest, Overloaded, Unavailable
from dragoman.contract.events import Event, StartEvent
from dragoman.contract.generation import Generation
from dragoman.contract.model_card import ModelCard
from dragoman.sandbox.pool import TaskLimits, WorkerPool
from dragoman.sandbox.service import ConstraintService
from dragoman.text.prompt_builder import supports_reasoning, tokenize_prompt
from dragoman.text.prompt_report import build_prompt_event
from dragoman.text.tokenizer import Tokenizer
from dragoman_engine.config import EngineConfig
from dragoman_engine.core.engine_core import EngineCore, SequenceOutput
from dragoman_engine.core.offload import WorkerClient
from dragoman_engine.core.request import EngineRequest
from dragoman_engine.core.sequence import Sequence
from dragoman_engine.frontend import worker_tasks
from dragoman_engine.frontend.grammar_cache import GrammarCache
from dragoman_engine.frontend.input_processor import InputProcessor
from dragoman_engine.frontend.output_processor import OutputProcessor, build_start_event
from dragoman_engine.model_runner import ModelRunner
from dragoman_engine.spec_decode.acceptance_model import create_prior_weights

CPU_QUOTA_PATH = Path("/sys/fs/cgroup/cpu.max")
MAX_INLINE_OUTPUT_TOKENS = 256
"""More tokens, as of a long forced text, are detokenized outside the event loop."""
MAX_INLINE_JSON_VALUES = 20_000
"""A body with more values is parsed in a worker, because parsing it holds the GIL."""

OutputQueue = asyncio.Queue[list[SequenceOutput]]
"""One request's outputs, one list per step. An empty list signals that the core has stopped."""


class AsyncEngine:
    """Submits requests to an EngineCore and streams their events. Create one with `open`."""

    def __init__(
        self,
        model_name: str,
        core: EngineCore,
        tokenizer: Tokenizer,
        config: EngineConfig,
        worker_pool: WorkerPool,
    ) -> None:
        runner, chat_template = core.runner, tokenizer.chat_template
        self.model_card = ModelCard(
            name=model_name,
            context_tokens=core.context_tokens,
            vocabulary_size=runner.vocabulary_size,
            architecture=runner.architecture,
            parameter_count=runner.parameter_count,
            dtype=runner.dtype,
            device=runner.device,
            chat_template=chat_template.source if chat_template else None,
            bos_token=tokenizer.bos_token,
            eos_token=tokenizer.eos_token,
            supports_reasoning=supports_reasoning(chat_template),
            cache_tokens=runner.page_count * runner.page_tokens,
            max_requests=config.max_sequences,
        )
        self.metrics = core.metrics
        self.tokenizer = tokenizer
        self.stopped = asyncio.Event()
        """Set when the core's loop has exited, on shutdown or after a device failure."""
        self._core = core
        self._config = config
        self._input_processor = InputProcessor(tokenizer, core.context_tokens)
        self._worker_pool = worker_pool
        self._grammar_cache = GrammarCache(ConstraintService(worker_pool), tokenizer)
        self._draft_weights = create_prior_weights() if config.speculative_decoding else None
        self._output_queues: dict[EngineRequest, OutputQueue] = {}
        self._sequence_count = 0

    @classmethod
    @asynccontextmanager
    async def open(
        cls, model_name: str, model_directory: Path, config: EngineConfig
    ) -> AsyncIterator[Self]:
        """Load the model, and run the core's loop until the context exits."""
        loop = asyncio.get_running_loop()
        worker_pool = WorkerPool(TaskLimits(), [worker_tasks.__name__])

        def call_in_worker(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
            task = worker_pool.run_task(worker_tasks.measure_call, function, *arguments)
            return asyncio.run_coroutine_threadsafe(task, loop)

        # All PyTorch calls use one thread, because each calling thread gets its own OpenMP pool.
        # With more workers than cores, OpenMP sleeps at every barrier, which doubles the step time.
        with closing(worker_pool), ThreadPoolExecutor(1, "engine") as executor:
            await worker_pool.warm_up()
            core, tokenizer = await asyncio.gather(
                loop.run_in_executor(executor, _load_core, model_directory, config, call_in_worker),
                asyncio.to_thread(Tokenizer, model_directory),
            )
            _check_vocabulary(tokenizer, core.runner)
            engine = cls(model_name, core, tokenizer, config, worker_pool)
            core_future = loop.run_in_executor(
                executor,
                core.run_loop,
                lambda outputs: loop.call_soon_threadsafe(engine._dispatch_outputs, outputs),
            )
            core_future.add_done_callback(engine._on_core_exit)
            try:
                yield engine
            finally:
                core.stop()
                await core_future

    async def parse_generation(self, body: bytearray) -> Generation:
        if body.count(b",") <= MAX_INLINE_JSON_VALUES:
            return worker_tasks.parse_generation(body)
        return await self._worker_pool.run_task(worker_tasks.parse_large_generation, body)

    async def render_prompt(self, generation: Generation) -> StartEvent:
        """Return the prompt's text and tokens after templating, without running the model."""

        def build_event() -> StartEvent:
            prompt = tokenize_prompt(generation, self.tokenizer, self._core.context_tokens)
            return build_prompt_event(prompt, self.tokenizer)

        return await asyncio.to_thread(build_event)

    async def generate(self, generation: Generation) -> AsyncGenerator[list[Event]]:
        """Yield events in batches, as they are ready. Closing the generator aborts the request."""
        with self._reserve_sequences(generation.choices):
            request = await asyncio.to_thread(self._input_processor.process_input, generation)
            async with (
                self._grammar_cache.attach_grammar(request),
                aclosing(self._generate_events(request)) as batches,
            ):
                async for events in batches:
                    yield events

    async def _generate_events(self, request: EngineRequest) -> AsyncGenerator[list[Event]]:
        generation = request.generation
        sequences = await asyncio.to_thread(self._create_sequences, request)
        processors = [OutputProcessor(sequence) for sequence in sequences]
        with self._submit_request(request, sequences) as queue:
            # The start event includes the prompt's logprobs, which exist only after prefill.
            is_scored = generation.prompt_logprobs is not None
            outputs = await self._receive_outputs(queue) if is_scored else []
            if is_scored or generation.report_prompt:
                yield [await asyncio.to_thread(build_start_event, request)]
            else:
                yield [build_start_event(request)]
            while True:
                if sum(len(output.tokens) for output in outputs) > MAX_INLINE_OUTPUT_TOKENS:
                    events = await asyncio.to_thread(_process_outputs, processors, outputs)
                else:
                    events = _process_outputs(processors, outputs)
                if events:
                    yield events
                if all(processor.is_finished for processor in processors):
                    return
                outputs = await self._receive_outputs(queue)

    @contextmanager
    def _reserve_sequences(self, choice_count: int) -> Iterator[None]:
        """Count a request's choices against `max_sequences` until the context exits."""
        limit = self._config.max_sequences
        if choice_count > limit:
            message = f"must be at most {limit} on this engine, got {choice_count}"
            raise InvalidRequest(message, field="choices")
        if self._sequence_count + choice_count > limit:
            self.metrics.rejected_requests += 1
            raise Overloaded(f"the engine's queue is full: the limit is {limit} sequences")
        self._sequence_count += choice_count
        try:
            yield
        finally:
            self._sequence_count -= choice_count

    @contextmanager
    def _submit_request(
        self, request: EngineRequest, sequences: list[Sequence]
    ) -> Iterator[OutputQueue]:
        """Add `sequences` to the core, and abort them when the context exits."""
        queue = self._output_queues[request] = OutputQueue()
        self._core.add_sequences(sequences)
        try:
            yield queue
        finally:
            del self._output_queues[request]
            self._core.abort_sequences(sequences)

    def _create_sequences(self, request: EngineRequest) -> list[Sequence]:
        return [
            Sequence(request, choice_index, self._core.page_pool, self._draft_weights)
            for choice_index in range(request.generation.choices)
        ]

    async def _receive_outputs(self, queue: OutputQueue) -> list[SequenceOutput]:
        """Wait for at least one step's outputs, then drain `queue`."""
        if self.stopped.is_set() or not (outputs := await queue.get()):
            raise Unavailable("the engine has stopped")
        while not queue.empty():
            outputs += queue.get_nowait()
        return outputs

    def _dispatch_outputs(self, outputs: list[SequenceOutput]) -> None:
        outputs_by_request: dict[EngineRequest, list[SequenceOutput]] = {}
        for output in outputs:
            outputs_by_request.setdefault(output.sequence.request, []).append(output)
        for request, request_outputs in outputs_by_request.items():
            if request in self._output_queues:
                self._output_queues[request].put_nowait(request_outputs)

    def _on_core_exit(self, _: object) -> None:
        self.stopped.set()
        for queue in self._output_queues.values():
            queue.put_nowait([])


def _process_outputs(
    processors: list[OutputProcessor], outputs: list[SequenceOutput]
) -> list[Event]:
    events: list[Event] = []
    for output in outputs:
        processor = processors[output.sequence.choice_index]
        if not processor.is_finished:
            events += processor.process_output(output)
    return events


def _load_core(
    model_directory: Path, config: EngineConfig, worker_client: WorkerClient
) -> EngineCore:
    torch.set_num_threads(config.thread_count or _count_usable_cpus())
    runner = ModelRunner.load(
        model_directory,
        device=config.device,
        dtype=config.dtype,
        kv_cache_tokens=config.kv_cache_tokens,
    )
    return EngineCore(runner, config, worker_client)


def _check_vocabulary(tokenizer: Tokenizer, runner: ModelRunner) -> None:
    """Reject a tokenizer with ids that have no embedding: one such id would fail every request."""
    if tokenizer.vocab_size > runner.vocabulary_size:
        raise InvalidRequest(
            f"the tokenizer has {tokenizer.vocab_size} tokens, and the model embeds only "
            f"{runner.vocabulary_size}: resize its embeddings, or remove the added tokens"
        )


def _count_usable_cpus() -> int:
    """Return PyTorch's default thread count, limited to the cgroup CPU quota that it ignores."""
    quota, period = CPU_QUOTA_PATH.read_text().split() if CPU_QUOTA_PATH.exists() else ("max", "")
    cpu_count = torch.get_num_threads()
    return cpu_count if quota == "max" else min(cpu_count, math.ceil(int(quota) / int(period)))
