"""Fair scheduling of tasks onto a fixed number of slots: round robin among API keys."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import NamedTuple


class TaskOwner(NamedTuple):
    """The client and the request that a task runs for."""

    key_name: str | None = None
    """None on a gateway without API keys, where all clients are one."""
    request: object = None
    """Any object that identifies the request."""


TASK_OWNER: ContextVar[TaskOwner] = ContextVar("task_owner", default=TaskOwner())  # noqa: B039

_Waiter = tuple[TaskOwner, asyncio.Future[None]]


class FairScheduler:
    """A semaphore that no request and no API key can exhaust.

    A request holds at most one slot, and a key all but one. Waiting keys take turns, and the tasks
    of one key start in order of arrival.
    """

    def __init__(self, slot_count: int) -> None:
        self._slot_count = slot_count
        self._running: list[TaskOwner] = []
        self._queues: dict[str | None, deque[_Waiter]] = {}
        """The waiting tasks of each key. The key that has waited longest for a turn is first."""

    @asynccontextmanager
    async def acquire_slot(self, owner: TaskOwner) -> AsyncIterator[None]:
        grant = asyncio.get_running_loop().create_future()
        self._queues.setdefault(owner.key_name, deque()).append((owner, grant))
        try:
            self._grant_slots()
            await grant
            yield
        finally:
            if grant.cancelled():
                self._remove_waiter((owner, grant))
            else:
                self._running.remove(owner)
                self._grant_slots()

    def _grant_slots(self) -> None:
        while len(self._running) < self._slot_count and (waiter := self._select_waiter()):
            owner, grant = waiter
            self._remove_waiter(waiter)
            if queue := self._queues.pop(owner.key_name, None):
                self._queues[owner.key_name] = queue  # Moves the key to the end of the round.
            self._running.append(owner)
            grant.set_result(None)

    def _select_waiter(self) -> _Waiter | None:
        for key_name, queue in self._queues.items():
            held_count = sum(owner.key_name == key_name for owner in self._running)
            if key_name is None or held_count < self._slot_count - 1:
                for owner, grant in queue:
                    if not (grant.cancelled() or (owner.request and owner in self._running)):
                        return owner, grant
        return None

    def _remove_waiter(self, waiter: _Waiter) -> None:
        key_name = waiter[0].key_name
        self._queues[key_name].remove(waiter)
        if not self._queues[key_name]:
            del self._queues[key_name]
