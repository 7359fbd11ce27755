import asyncio

import pytest

from dragoman.sandbox.scheduler import FairScheduler, TaskOwner


class SchedulerDriver:
    """Runs named tasks that hold a slot of a three-slot scheduler until they are stopped."""

    def __init__(self):
        self.scheduler, self.tasks, self.running = FairScheduler(3), {}, []

    async def start_tasks(self, *names):
        """The name `a1x` is task `x` of request `1` of key `a`. The key `-` is no key."""
        for name in names:
            owner = TaskOwner(None if name[0] == "-" else name[0], name[:2])
            self.tasks[name] = asyncio.create_task(self._hold_slot(name, owner))
        await self._run_pending_callbacks()

    async def stop_tasks(self, *names):
        for name in names:
            self.tasks.pop(name).cancel()
        await self._run_pending_callbacks()

    async def _hold_slot(self, name, owner):
        async with self.scheduler.acquire_slot(owner):
            self.running.append(name)
            try:
                await asyncio.Future()
            finally:
                self.running.remove(name)

    async def _run_pending_callbacks(self):
        for _ in range(5):
            await asyncio.sleep(0)


@pytest.fixture
async def driver():
    yield (driver := SchedulerDriver())
    await driver.stop_tasks(*driver.tasks)


async def test_request_holds_one_slot(driver):
    await driver.start_tasks("-1x", "-1y", "-2x")
    assert driver.running == ["-1x", "-2x"]
    await driver.stop_tasks("-1x")
    assert driver.running == ["-2x", "-1y"]


async def test_key_leaves_one_slot_to_other_keys(driver):
    await driver.start_tasks("a1", "a2", "a3", "b1")
    assert driver.running == ["a1", "a2", "b1"]


async def test_requests_without_a_key_use_every_slot(driver):
    await driver.start_tasks("-1", "-2", "-3", "-4")
    assert driver.running == ["-1", "-2", "-3"]


async def test_waiting_keys_take_turns(driver):
    await driver.start_tasks("x1", "y1", "z1", "a1", "a2", "a3", "b1", "b2")
    order = []
    for _ in range(5):
        await driver.stop_tasks(driver.running[-1])
        order.append(driver.running[-1])
    assert order == ["a1", "b1", "a2", "b2", "a3"]


async def test_cancelled_waiters_take_no_slot(driver):
    await driver.start_tasks("-1", "-2", "-3", "-4", "-5", "-6")
    await driver.stop_tasks("-1", "-4", "-5")
    assert driver.running == ["-2", "-3", "-6"]
