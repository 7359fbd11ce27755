"""The asynchronous interface to the constraint compiler, with a single-flight cache of results."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from cachetools import LRUCache

from dragoman.contract.errors import Overloaded
from dragoman.contract.grammar_spec import GrammarSpec
from dragoman.grammar.compiler import CompiledConstraint, Constraint, ConstraintCompiler
from dragoman.grammar.runtime.inline_validation import InlinePlan, plan_inline_validation
from dragoman.grammar.runtime.json_validator import JsonValidator
from dragoman.grammar.runtime.verifier import find_matcher_violations
from dragoman.sandbox.pool import Task, WorkerPool
from dragoman.sandbox.scheduler import TASK_OWNER

CACHE_BYTES = 128 << 20
MAX_PENDING_PER_KEY = 256
_ENTRY_OVERHEAD_BYTES = 2048
_MAX_INLINE_SECONDS = 0.005
"""Validation yields to the event loop this often, since one response may have many outputs."""


def estimate_memory_bytes(json_text: bytes) -> int:
    """Return an upper estimate of the memory of `json_text` and the objects that it parses to."""
    container_count = json_text.count(b"{") + json_text.count(b"[")
    return 5 * len(json_text) + 128 * container_count + 64 * json_text.count(b",")


@dataclass(slots=True)
class _Flight:
    """A computation in progress. It is cancelled when no request waits for it any more."""

    task: asyncio.Task[Any]
    waiter_count: int = 0


class ConstraintService:
    """Compiles constraints and verifies output in `pool`, and caches results in this process.

    Without a pool, tasks run in threads and have no limits, which suits a local user's own input.
    """

    def __init__(self, pool: WorkerPool | None = None, cache_bytes: int = CACHE_BYTES) -> None:
        self._pool = pool
        self._local_compiler = ConstraintCompiler()
        self._cache = LRUCache[Hashable, tuple[Any, int]](cache_bytes, lambda entry: entry[1])
        self._flights: dict[str | None, dict[Hashable, _Flight]] = {}
        """By API key, so that no client waits for a task that is queued behind another's."""
        self._inline_seconds = 0.0

    async def compile_constraint(self, constraint: Constraint) -> CompiledConstraint:
        if entry := self._find_entry(constraint):
            compiled: CompiledConstraint = entry[0]
            return compiled

        async def compute_entry() -> tuple[CompiledConstraint, int]:
            compiled = await self.run_task(ConstraintCompiler.compile, constraint)
            spec_bytes = estimate_memory_bytes(compiled.spec.serialized)
            return compiled, sys.getsizeof(constraint.source) + spec_bytes

        return await self.get_cached(constraint, compute_entry)

    async def find_violation(
        self, spec: GrammarSpec, text: str, *, is_truncated: bool
    ) -> str | None:
        """Return why `text` is invalid, or None. A truncated text only has to be a valid prefix."""
        if not is_truncated:
            entry = self._find_entry(spec)
            inline = entry[0] if entry else await self._plan_validation(spec)
            # Only a worker describes a violation: it collects the errors of every `anyOf` branch.
            if inline and await self._try_validate_inline(inline[0], inline[1], text):
                return None
        return await self.run_task(_find_violation, spec.serialized, text, is_truncated)

    async def find_matcher_violations(
        self, spec: GrammarSpec, texts: Sequence[str]
    ) -> list[str | None]:
        """Return, for each text, why the engine could not generate it, or None if it could."""
        return await self.run_task(_find_matcher_violations, spec.serialized, texts)

    async def run_task[**Arguments, Result](
        self, task: Task[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        if self._pool:
            return await self._pool.run_task(task, *args, **kwargs)
        return await asyncio.to_thread(task, self._local_compiler, *args, **kwargs)

    async def get_cached[Value](
        self, key: Hashable, compute_entry: Callable[[], Awaitable[tuple[Value, int]]]
    ) -> Value:
        """Return the cached value of `key`, computing it once for all concurrent callers.

        `compute_entry` returns the value, and the bytes of memory that it and `key` retain.
        """
        entry: tuple[Value, int] | None = self._find_entry(key)
        if entry:
            return entry[0]
        flights = self._flights.setdefault(TASK_OWNER.get().key_name, {})
        if not (flight := flights.get(key)):
            if len(flights) >= MAX_PENDING_PER_KEY:
                raise Overloaded(f"{MAX_PENDING_PER_KEY} constraints are waiting to be compiled")
            flight = flights[key] = _Flight(
                asyncio.create_task(self._compute_and_store(key, compute_entry))
            )
        flight.waiter_count += 1
        try:
            value: Value = await asyncio.shield(flight.task)
            return value
        finally:
            flight.waiter_count -= 1
            if not flight.waiter_count:
                del flights[key]
                flight.task.cancel()

    def resize_entry(self, key: Hashable, value: object, size_bytes: int | None) -> None:
        """If `value` is cached under `key`, update its size, or evict it if that is None."""
        if (entry := self._cache.get(key)) and entry[0] is value:
            del self._cache[key]
            if size_bytes is not None and size_bytes <= self._cache.maxsize:
                self._cache[key] = value, size_bytes

    def _find_entry(self, key: Hashable) -> tuple[Any, int] | None:
        try:
            return self._cache[key]  # `get` would hash and compare `key` once more.
        except KeyError:
            return None

    async def _compute_and_store[Value](
        self, key: Hashable, compute_entry: Callable[[], Awaitable[tuple[Value, int]]]
    ) -> Value:
        value, size_bytes = await compute_entry()
        if (size_bytes := size_bytes + _ENTRY_OVERHEAD_BYTES) <= self._cache.maxsize:
            self._cache[key] = value, size_bytes
        return value

    async def _try_validate_inline(
        self, plan: InlinePlan, validator: JsonValidator, text: str
    ) -> bool:
        """Return whether `text` is both cheap to validate and valid."""
        start_time = perf_counter()
        is_valid = plan.is_cheap(text) and validator.is_valid(text)
        self._inline_seconds += perf_counter() - start_time
        if self._inline_seconds > _MAX_INLINE_SECONDS:
            self._inline_seconds = 0
            await asyncio.sleep(0)
        return is_valid

    async def _plan_validation(self, spec: GrammarSpec) -> tuple[InlinePlan, JsonValidator] | None:
        """Return the plan and its validator, if some outputs may be validated on the event loop."""

        async def compute_entry() -> tuple[tuple[InlinePlan, JsonValidator] | None, int]:
            key_bytes = estimate_memory_bytes(spec.serialized)
            if not (plan := await self.run_task(_plan_inline_validation, spec.serialized)):
                return None, key_bytes
            return (plan, plan.build_validator()), 2 * key_bytes + plan.size_bytes

        return await self.get_cached(spec, compute_entry)


def _find_violation(
    compiler: ConstraintCompiler, serialized_spec: bytes, text: str, is_truncated: bool
) -> str | None:
    verifier = compiler.get_verifier(serialized_spec)
    return verifier.find_prefix_violation(text) if is_truncated else verifier.find_violation(text)


def _find_matcher_violations(
    compiler: ConstraintCompiler, serialized_spec: bytes, texts: Sequence[str]
) -> list[str | None]:
    return find_matcher_violations(compiler.load_spec(serialized_spec), texts)


def _plan_inline_validation(
    compiler: ConstraintCompiler, serialized_spec: bytes
) -> InlinePlan | None:
    return plan_inline_validation(compiler.load_spec(serialized_spec))
