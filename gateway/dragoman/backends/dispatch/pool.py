"""BackendPool: the lifecycle of all backends, and the interface that the server uses."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any, Self

from pydantic_core import from_json

from dragoman.backends.config import Config, ConfigError
from dragoman.backends.discovery.backend import Backend
from dragoman.backends.discovery.catalog import Catalog
from dragoman.backends.dispatch.generation import generate_events
from dragoman.backends.dispatch.merge import merge_job_events
from dragoman.backends.dispatch.retry import run_with_failover
from dragoman.backends.dispatch.routing import route_job
from dragoman.backends.dispatch.tokenization import Tokenization
from dragoman.contract.errors import DragomanError, Unavailable
from dragoman.contract.events import Event, Note, StartEvent
from dragoman.contract.job import Job
from dragoman.contract.model_card import ModelCard
from dragoman.sandbox.service import ConstraintService
from dragoman.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

FIRST_CHECK_TIMEOUT_SECONDS = 3


@dataclass(frozen=True, slots=True)
class DryRunResult:
    """The first upstream request that a job would send, and the job's notes."""

    backend_name: str
    path: str
    body: Any
    notes: tuple[Note, ...]


class BackendPool:
    """All configured backends. Health checks and supervised engines run inside `async with`."""

    def __init__(self, config: Config, constraints: ConstraintService | None = None) -> None:
        self.config = config
        self.constraints = constraints or ConstraintService()
        self.backends: list[Backend] = []
        self._tokenizers: dict[str, Tokenizer] = {}
        self._state_changed = asyncio.Event()
        self._startup_error: Unavailable | None = None

    async def __aenter__(self) -> Self:
        await self._load_tokenizers()
        async with AsyncExitStack() as stack:
            for _, instance_id, settings in self.config.iter_backends():
                backend = Backend(settings, instance_id, self.config, self._rebuild_catalog)
                self.backends.append(backend)
                stack.callback(backend.client.close)
            self._rebuild_catalog()
            tasks: list[asyncio.Task[Any]] = [
                asyncio.create_task(backend.monitor_health()) for backend in self.backends
            ]
            tasks += [asyncio.create_task(self._run_engine(backend)) for backend in self.backends]
            stack.push_async_callback(_cancel_tasks, tasks)
            first_checks = [
                asyncio.create_task(backend.first_check_done.wait()) for backend in self.backends
            ]
            tasks += first_checks
            await asyncio.wait(first_checks, timeout=FIRST_CHECK_TIMEOUT_SECONDS)
            self._exit_stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._exit_stack.aclose()

    @property
    def is_ready(self) -> bool:
        """Whether any model has a replica that is up."""
        models = self._catalog.models.values()
        return any(replica.backend.is_up for model in models for replica in model.replicas)

    async def wait_until_ready(self) -> None:
        """Wait for `is_ready`. Raise Unavailable if a supervised engine fails to start first."""
        while not self.is_ready:
            if self._startup_error:
                raise self._startup_error
            self._state_changed.clear()
            await self._state_changed.wait()

    def get_model_card(self, model: str) -> ModelCard:
        return self._catalog[model].card

    def list_model_cards(self) -> list[ModelCard]:
        return [model.card for model in self._catalog.models.values() if model.replicas]

    def build_worker_config[C: Config](self, config: C) -> C:
        """Return `config` for worker processes, which use this pool's engines and start none."""
        backend_configs = (backend.get_worker_config() for backend in self.backends)
        models = {
            name: model.model_copy(
                update={"replicas": [next(backend_configs) for _ in model.replicas]}
            )
            for name, model in config.models.items()
        }
        return config.model_copy(update={"models": models, "backends": list(backend_configs)})

    async def fetch_engine_metrics(self) -> dict[str, str]:
        """Return the Prometheus exposition text of each engine that is up, by backend name."""
        texts = await asyncio.gather(*(backend.fetch_engine_metrics() for backend in self.backends))
        return {
            backend.name: text for backend, text in zip(self.backends, texts, strict=True) if text
        }

    async def explain_job(self, job: Job) -> DryRunResult:
        """Route and translate `job` without generating."""
        model = self._catalog[job.model]
        if not (decision := await route_job(job, model, excluded=frozenset())):
            raise model.make_unavailable_error()
        replica, request = decision.replica, decision.translation.requests[0]
        notes = tuple(decision.translation.notes)
        if replica.target.profile.uses_native_protocol:  # The engine adds notes while templating.
            notes += (await replica.target.tokenize_prompt(job.generation)).notes
        return DryRunResult(replica.backend.name, request.path, from_json(request.body), notes)

    async def tokenize_prompt(self, job: Job) -> StartEvent:
        """Return the templated text and the tokens of the job's prompt."""
        return await run_with_failover(Tokenization(self._catalog[job.model], job.generation))

    def generate(self, job: Job) -> AsyncGenerator[Event]:
        """Yield the verified events of `job`, with retries and failover before the first event."""
        return generate_events(job, self._catalog[job.model], self.config.routing.max_attempts)

    def generate_batch(self, jobs: Sequence[Job]) -> AsyncGenerator[Event]:
        """Run `jobs` concurrently, and yield each job's StartEvent in order, then the other events.

        Choices are numbered across the jobs, which must all have the same number of choices.
        """
        if len(jobs) == 1:
            return self.generate(jobs[0])
        return merge_job_events([self.generate(job) for job in jobs], jobs[0].generation.choices)

    def _rebuild_catalog(self) -> None:
        self._catalog = Catalog(self.config, self.backends, self._tokenizers, self.constraints)
        self._state_changed.set()

    async def _load_tokenizers(self) -> None:
        for name, model in self.config.models.items():
            if not model.tokenizer:
                continue
            try:
                self._tokenizers[name] = await asyncio.to_thread(Tokenizer.load, model.tokenizer)
            except DragomanError as error:
                raise ConfigError(f"`models.{name}.tokenizer`: {error}") from error

    async def _run_engine(self, backend: Backend) -> None:
        """Run the backend's supervised engine, if it has one, and record a failure to start."""
        if backend.supervisor:
            status = await backend.supervisor.run_with_restarts(backend.mark_unreachable)
            message = f"{backend.name} could not start: exit status {status}"
            self._startup_error = Unavailable(message)
            log.error("%s", message)
            self._state_changed.set()


async def _cancel_tasks(tasks: list[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
