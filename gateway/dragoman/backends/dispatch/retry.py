"""The retry and failover loop, generic over the operation that runs on a replica."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Set
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar

from dragoman.backends.discovery.catalog import ModelGroup, Replica
from dragoman.backends.metrics import RETRIES
from dragoman.contract.errors import DragomanError, InvalidRequest

log = logging.getLogger(__name__)


class FailureAction(Enum):
    """What `run_with_failover` does after an attempt fails."""

    RAISE = auto()
    """Raise the error."""
    FAIL_OVER = auto()
    """Make another attempt, and exclude the replica from all further attempts."""
    RETRY = auto()
    """Make another attempt, possibly on the same replica. The operation must limit their number."""


@dataclass(slots=True)
class Attempt[Result]:
    """One attempt of an operation: awaiting `run()` executes it on `replica`."""

    replica: Replica
    run: Callable[[], Awaitable[Result]]


class Operation[Result](ABC):
    """Work that any replica of `model` can do. An instance holds the state of one request."""

    reports_retries: ClassVar[bool] = True
    """Whether each further attempt is logged and counted in `dragoman_retries_total`."""

    def __init__(self, model: ModelGroup) -> None:
        self.model = model

    @abstractmethod
    async def plan_attempt(self, excluded: Set[Replica]) -> Attempt[Result] | None:
        """Return the next attempt on a replica outside `excluded`, or None if none remains."""

    def handle_failure(self, replica: Replica, error: DragomanError) -> FailureAction:
        """Decide how to continue. By default, fail over unless the request itself is invalid."""
        return FailureAction.RAISE if isinstance(error, InvalidRequest) else FailureAction.FAIL_OVER


async def run_with_failover[Result](operation: Operation[Result]) -> Result:
    """Return the result of the first attempt that succeeds.

    If no replica remains, raise the last attempt's error, or Unavailable if there was no attempt.
    """
    excluded: set[Replica] = set()
    last_failure: tuple[Replica, DragomanError] | None = None
    while attempt := await operation.plan_attempt(excluded):
        if last_failure and operation.reports_retries:
            _report_retry(*last_failure, attempt.replica)
        try:
            return await attempt.run()
        except DragomanError as error:
            action = operation.handle_failure(attempt.replica, error)
            if action is FailureAction.RAISE:
                raise
            if action is FailureAction.FAIL_OVER:
                excluded.add(attempt.replica)
            last_failure = attempt.replica, error
    raise last_failure[1] if last_failure else operation.model.make_unavailable_error()


def _report_retry(failed_replica: Replica, error: DragomanError, next_replica: Replica) -> None:
    failed_name = failed_replica.backend.name
    RETRIES.labels(failed_name, error.code).inc()
    log.warning("%s on %s: trying %s", error.code, failed_name, next_replica.backend.name)
