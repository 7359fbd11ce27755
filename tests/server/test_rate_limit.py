"""A key's limits after the death of a worker."""

import asyncio
import multiprocessing
import os
import signal
from unittest.mock import patch

import httpx
import psutil
import pytest

from dragoman.server import rate_limit
from dragoman.server.auth import Authenticator
from dragoman.server.settings import Settings
from tests.backends.factories import wait_until
from tests.server.conftest import BLOCKING_REQUEST, CHAT_ROUTE, HELLO_REQUEST
from tests.server.test_lifecycle import start_gateway_async


def stop_inside_lock(limiter):
    """Stop this process when the limiter reads the clock, which it does under its lock."""
    with patch.object(rate_limit, "monotonic", lambda: signal.raise_signal(signal.SIGSTOP)):
        limiter.acquire()


def acquire_and_report(limiter, connection):
    connection.send("acquiring")
    limiter.acquire()
    connection.send("acquired")


def test_lock_is_released_when_its_holder_is_killed(monkeypatch):
    monkeypatch.setenv("ANN", "secret")
    key = {"name": "ann", "key_env": "ANN", "requests_per_minute": 1}
    settings = Settings.parse({"backends": [{"url": "http://127.0.0.1:1"}], "keys": [key]}, "")
    limiter = Authenticator(settings, worker_count=2).rate_limiters[0]
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    holder = context.Process(target=stop_inside_lock, args=[limiter])
    waiter = context.Process(target=acquire_and_report, args=[limiter, sender])
    holder.start()
    try:
        assert os.WIFSTOPPED(os.waitpid(holder.pid, os.WUNTRACED)[1])
        waiter.start()
        assert receiver.poll(60)
        assert receiver.recv() == "acquiring"
        assert not receiver.poll(0.1)
        holder.kill()
        assert receiver.poll(30)
    finally:
        for process in filter(lambda process: process.pid, (holder, waiter)):
            process.kill()
            process.join()
    with pytest.raises(rate_limit.RateLimited):
        limiter.acquire()


async def test_requests_of_a_killed_worker_stop_counting(backend, tmp_path):
    config = tmp_path / "dragoman.toml"
    key_section = '[[keys]]\nname = "ann"\nkey_env = "ANN"\nconcurrency = 1'
    config.write_text(f'[[backends]]\nurl = "{backend.url}"\n{key_section}')
    options = "--config", config, "--workers", 2
    async with start_gateway_async(*options, env={"ANN": "ann"}) as (gateway, client):
        client.headers["x-api-key"] = "ann"
        children = psutil.Process(gateway.process.pid).children()
        victim, survivor = [child for child in children if "spawn_main" in str(child.cmdline())]
        survivor.suspend()
        blocked_request = asyncio.create_task(client.post(CHAT_ROUTE, json=BLOCKING_REQUEST))
        try:
            await wait_until(lambda: backend.blocked_count, 60)
        finally:
            survivor.resume()
        assert (await client.post(CHAT_ROUTE, json=HELLO_REQUEST)).status_code == 429
        victim.kill()
        with pytest.raises(httpx.TransportError):
            await blocked_request
        await wait_until(lambda: "restarting" in gateway.log)
        assert (await client.post(CHAT_ROUTE, json=HELLO_REQUEST)).status_code == 200
