"""Fixtures that start fake backends and backend pools, and stop them after the test."""

from contextlib import AsyncExitStack

import pytest

from dragoman.backends.config import Config
from dragoman.backends.dispatch.pool import BackendPool


@pytest.fixture
async def start_backend():
    """Return a function that starts a FakeBackend."""
    async with AsyncExitStack() as stack:

        async def start(backend, port=0):
            stack.push_async_callback(backend.stop)
            return await backend.start(port)

        yield start


@pytest.fixture
async def create_pool(start_backend):
    """Return a function that opens a BackendPool with one model, `smol`.

    Each replica is a FakeBackend to start, or a dict of BackendConfig fields. Other keyword
    arguments are top-level sections of the configuration.
    """
    async with AsyncExitStack() as stack:

        async def open_pool(*replicas, tokenizer=None, **sections):
            configs = [
                replica
                if isinstance(replica, dict)
                else {"url": (await start_backend(replica)).url}
                for replica in replicas
            ]
            models = {"smol": {"replicas": configs, "tokenizer": tokenizer}} if configs else {}
            config = Config.parse({"models": models} | sections, "the test")
            return await stack.enter_async_context(BackendPool(config))

        yield open_pool
