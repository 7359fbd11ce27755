"""Runs the gateway, in this process or as supervised workers that share one socket."""

import asyncio
import gc
import logging
import multiprocessing
import os
import resource
import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import uvicorn
from prometheus_client.multiprocess import mark_process_dead

from dragoman.backends.dispatch.pool import BackendPool
from dragoman.backends.translation import constraint_encoding
from dragoman.contract.model_card import ModelCard
from dragoman.sandbox.pool import TaskLimits, WorkerPool
from dragoman.sandbox.service import ConstraintService
from dragoman.security.logging_config import configure_logging
from dragoman.server.app import create_app
from dragoman.server.auth import Authenticator
from dragoman.server.http_protocol import BoundedProtocol
from dragoman.server.settings import Settings
from dragoman.server.state import AppState

log = logging.getLogger(__name__)

_KEEP_ALIVE_SECONDS = 75  # Longer than a load balancer's idle timeout, so that it closes first.
_POLL_SECONDS = 0.1
_RESTART_DELAY_SECONDS = 1
_MAX_OPEN_FILES = 10_240  # macOS reports no hard limit, and rejects more than this.
_GIL_SWITCH_INTERVAL_SECONDS = 0.0002
"""At each socket call, the event loop may wait this long for a thread that holds the GIL."""


@dataclass(frozen=True)
class ServerOptions:
    """What a worker needs in order to serve. It is pickled for each spawned worker."""

    settings: Settings
    listener: socket.socket
    authenticator: Authenticator
    log_level: str = "info"
    log_json: bool = False


def run_gateway(
    options: ServerOptions, worker_count: int, on_ready: Callable[[list[ModelCard]], None]
) -> None:
    """Serve until SIGINT or SIGTERM, then stop every child. Raise if an engine cannot start."""

    async def main() -> None:
        stop = _install_signal_handlers()
        async with open_backend_pool(options.settings, will_serve=worker_count == 1) as pool:

            async def announce_readiness() -> None:
                try:
                    await pool.wait_until_ready()
                except Exception:
                    stop.set()
                    raise
                on_ready(pool.list_model_cards())

            announcement = asyncio.create_task(announce_readiness())
            if worker_count == 1:
                await run_http_server(options, pool, stop)
            else:
                worker_options = replace(
                    options, settings=pool.build_worker_config(options.settings)
                )
                await asyncio.gather(
                    *(
                        _supervise_worker(worker_options, index, stop)
                        for index in range(worker_count)
                    )
                )
            if not announcement.cancel():
                announcement.result()

    _run_event_loop(options, main)


@asynccontextmanager
async def open_backend_pool(
    settings: Settings, *, will_serve: bool = True
) -> AsyncIterator[BackendPool]:
    """Yield the backends of `settings`, with their constraint work in worker processes.

    A process that only supervises others passes `will_serve=False`, and starts no such worker.
    """
    limits = settings.limits
    task_limits = TaskLimits(limits.constraint_seconds, limits.constraint_memory_bytes)
    with closing(WorkerPool(task_limits, [constraint_encoding.__name__])) as worker_pool:
        constraints = ConstraintService(worker_pool, limits.grammar_cache_bytes)
        async with BackendPool(settings, constraints) as pool:
            if will_serve:
                await worker_pool.warm_up()
            yield pool


async def run_http_server(options: ServerOptions, pool: BackendPool, stop: asyncio.Event) -> None:
    """Serve until `stop` is set, then drain open requests for at most `drain_seconds`."""
    state = AppState(options.settings, pool, options.authenticator)
    config = uvicorn.Config(
        create_app(state),
        http=cast(
            Any,
            partial(
                BoundedProtocol, timeout_seconds=options.settings.limits.client_timeout_seconds
            ),
        ),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=round(options.settings.limits.drain_seconds),
    )
    server = _Server(config)
    server_task = asyncio.create_task(server.serve([options.listener]))
    server_task.add_done_callback(lambda _: stop.set())
    await stop.wait()
    if state.active_request_count:
        log.info("draining %d requests", state.active_request_count)
    server.should_exit = True
    await server_task
    if cancelled_tasks := server.server_state.tasks:
        await asyncio.wait(cancelled_tasks, timeout=1)  # They are sending their errors.


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Do nothing: uvicorn would re-raise the signal on exit, before the engines stop."""
        yield


def _install_signal_handlers() -> asyncio.Event:
    """Return an event that the first signal sets. A second one exits, as do the children."""
    stop = asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(
            signal_number, lambda: os._exit(1) if stop.is_set() else stop.set()
        )
    return stop


def _run_event_loop(
    options: ServerOptions, main: Callable[[], Coroutine[None, None, None]]
) -> None:
    configure_logging(options.log_level, options.log_json)
    soft_limit, hard_limit = resource.getrlimit(
        resource.RLIMIT_NOFILE
    )  # A stream takes two sockets.
    target_limit = _MAX_OPEN_FILES if hard_limit == resource.RLIM_INFINITY else hard_limit
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, target_limit), hard_limit))
    sys.setswitchinterval(_GIL_SWITCH_INTERVAL_SECONDS)
    gc.freeze()  # Collections then skip the objects that imports created.
    # Young collections rarely free anything, but closed connections are cycles in old generations.
    gc.set_threshold(10_000, 1, 1)
    loop_factory = uvicorn.Config("", log_config=None).get_loop_factory()
    with asyncio.Runner(loop_factory=loop_factory) as runner:
        runner.run(main())


async def _supervise_worker(options: ServerOptions, worker_index: int, stop: asyncio.Event) -> None:
    while not stop.is_set():
        worker = multiprocessing.get_context("spawn").Process(
            target=_run_worker, args=(options, worker_index)
        )
        worker.start()
        while worker.is_alive() and not stop.is_set():
            await asyncio.sleep(_POLL_SECONDS)
        if stop.is_set():
            options.listener.close()
            worker.terminate()
            await asyncio.to_thread(worker.join)
        else:
            log.error("worker %d exited with status %s; restarting", worker_index, worker.exitcode)
            for rate_limiter in options.authenticator.rate_limiters:
                rate_limiter.clear_worker_count(worker_index)
            mark_process_dead(worker.pid)  # type: ignore[no-untyped-call]
            await asyncio.sleep(_RESTART_DELAY_SECONDS)


def _run_worker(options: ServerOptions, worker_index: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent, which sends SIGTERM.
    for rate_limiter in options.authenticator.rate_limiters:
        rate_limiter.bind_worker(worker_index)

    async def main() -> None:
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        parent = multiprocessing.parent_process()
        assert parent
        loop.add_signal_handler(signal.SIGTERM, stop.set)
        loop.add_reader(parent.sentinel, os._exit, 1)
        async with open_backend_pool(options.settings) as pool:
            await run_http_server(options, pool, stop)

    _run_event_loop(options, main)
