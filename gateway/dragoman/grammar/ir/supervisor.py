"""Cooperative interruption of matching, for a caller that must not block, such as the engine.

Without a supervisor, as in a worker process, nothing is interrupted.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Protocol

from dragoman.grammar.ir.budget import Budget


class OffloadRequired(Exception):
    """An operation is too slow for the current thread. The Matcher that raised it is unusable."""


class Supervisor(Protocol):
    """Limits the work of the current thread. Any method may raise to abandon that work."""

    def check_limits(self) -> None:
        """Called between operations whose time is bounded."""

    def allow_blocking(self) -> None:
        """Called before a slow operation that does not call `check_limits`."""

    def run_in_worker[*Ts, Result](
        self, function: Callable[[*Ts], Result], *arguments: *Ts
    ) -> Result:
        """Call a module-level function, whose time, stack or memory is unbounded."""


SUPERVISOR: ContextVar[Supervisor | None] = ContextVar("supervisor", default=None)


class InterruptibleBudget(Budget):
    """A Budget that also lets the supervisor interrupt the algorithm."""

    __slots__ = ()

    def spend_steps(self, step_count: int = 1) -> None:
        super().spend_steps(step_count)
        check_limits()


def check_limits() -> None:
    if supervisor := SUPERVISOR.get():
        supervisor.check_limits()


def allow_blocking() -> None:
    if supervisor := SUPERVISOR.get():
        supervisor.allow_blocking()


def run_in_worker[*Ts, Result](function: Callable[[*Ts], Result], *arguments: *Ts) -> Result:
    supervisor = SUPERVISOR.get()
    return supervisor.run_in_worker(function, *arguments) if supervisor else function(*arguments)
