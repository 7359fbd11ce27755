import asyncio
import multiprocessing
import os
import signal
import sys
from contextlib import closing

import psutil
import pytest

from dragoman.contract.errors import InvalidConstraint, ResourceLimitExceeded, Unavailable
from dragoman.sandbox.pool import MAX_IDLE_WORKER_BYTES, TaskLimits, WorkerPool
from dragoman.sandbox.worker import WorkerError
from tests.backends.factories import wait_until
from tests.sandbox import tasks


@pytest.fixture
async def pool():
    with closing(WorkerPool(TaskLimits(cpu_seconds=1, memory_bytes=300 << 20))) as pool:
        yield pool


async def start_sleeping_task(pool, tmp_path):
    pid_path = tmp_path / "pid"
    task = asyncio.create_task(pool.run_task(tasks.sleep_after_writing_pid, pid_path))
    await wait_until(lambda: pid_path.exists() and pid_path.read_text())
    return task, int(pid_path.read_text())


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_worker_is_another_process_and_is_reused(pool):
    pid = await pool.run_task(tasks.get_pid)
    assert os.getpid() != pid == await pool.run_task(tasks.get_pid)


async def test_large_values_cross_in_both_directions(pool):
    value = os.urandom(5 << 20)
    assert await pool.run_task(tasks.echo_value, value) == value


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (tasks.backtrack_forever, "time limit of 1 s"),
        (tasks.allocate_forever, "memory limit of 300 MiB"),
        (tasks.dereference_null, "stack limit"),
    ],
)
async def test_error_names_the_exceeded_limit_and_worker_is_replaced(pool, task, message):
    with pytest.raises(ResourceLimitExceeded, match=message):
        await pool.run_task(task)
    assert await pool.run_task(tasks.echo_value, 1) == 1


async def test_client_error_keeps_its_class_and_field(pool):
    with pytest.raises(InvalidConstraint, match="`grammar` is malformed"):
        await pool.run_task(tasks.reject_constraint)


async def test_unexpected_error_has_a_stack_and_no_input(pool):
    with pytest.raises(WorkerError, match=r"(?s)parse_integer.*ValueError") as caught:
        await pool.run_task(tasks.parse_integer, "private")
    assert "private" not in str(caught.value)


async def test_cancellation_kills_the_worker(pool, tmp_path):
    task, pid = await start_sleeping_task(pool, tmp_path)
    task.cancel()
    await wait_until(lambda: not psutil.pid_exists(pid))


async def test_killed_workers_hold_no_file_descriptors(pool):
    await pool.run_task(tasks.get_pid)
    initial_count, errors = psutil.Process().num_fds(), []
    for _ in range(20):
        with pytest.raises(ResourceLimitExceeded) as caught:
            await pool.run_task(tasks.dereference_null)
        errors.append(caught.value)  # Stands for a reference cycle that is not yet collected.
    assert psutil.Process().num_fds() < initial_count + 10


async def test_external_kill_is_not_attributed_to_the_constraint(pool, tmp_path):
    task, pid = await start_sleeping_task(pool, tmp_path)
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(Unavailable):
        await task


@pytest.mark.parametrize("is_cancelled", [True, False])
async def test_worker_is_controlled_after_the_fork_server_dies(pool, tmp_path, is_cancelled):
    task, pid = await start_sleeping_task(pool, tmp_path)
    worker = psutil.Process(pid)
    (fork_server := worker.parent()).kill()
    await wait_until(lambda: has_exited(fork_server))
    assert await pool.run_task(tasks.echo_value, 1) == 1
    task.cancel() if is_cancelled else worker.kill()
    with pytest.raises(asyncio.CancelledError if is_cancelled else Unavailable):
        await task
    await wait_until(lambda: has_exited(worker))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems ignore SIGIO by default")
async def test_busy_worker_exits_when_its_parent_is_killed(tmp_path):
    pid_path = tmp_path / "pid"
    parent = multiprocessing.get_context("spawn").Process(
        target=tasks.run_sleeping_task_in_pool, args=(pid_path,)
    )
    parent.start()
    try:
        await wait_until(lambda: pid_path.exists() and pid_path.read_text())
        worker = psutil.Process(int(pid_path.read_text()))
    finally:
        parent.kill()
    await wait_until(lambda: has_exited(worker))


async def test_worker_that_died_while_idle_is_replaced(pool):
    os.kill(pid := await pool.run_task(tasks.get_pid), signal.SIGKILL)
    await wait_until(lambda: not psutil.pid_exists(pid))
    assert await pool.run_task(tasks.get_pid) != pid


async def test_worker_that_retains_too_much_memory_is_replaced(pool):
    pid = await pool.run_task(tasks.retain_memory, MAX_IDLE_WORKER_BYTES)
    assert await pool.run_task(tasks.get_pid) != pid


async def test_close_kills_every_worker(pool, tmp_path):
    task, busy_pid = await start_sleeping_task(pool, tmp_path)
    idle_pid = await pool.run_task(tasks.get_pid)
    pool.close()
    await wait_until(lambda: not (psutil.pid_exists(busy_pid) or psutil.pid_exists(idle_pid)))
    with pytest.raises(Unavailable):
        await task
