"""Supervision of an engine subprocess."""

import os
import signal

import httpx
import pytest

from dragoman.backends.config import Config
from dragoman.backends.dispatch.pool import BackendPool
from dragoman.contract.errors import Unavailable
from tests.backends.factories import TEXT, collect_output, compile_spec, make_job, wait_until
from tests.tiny_models import write_tiny_model


@pytest.fixture(autouse=True)
def _clear_engine_key(monkeypatch):
    monkeypatch.setenv("DRAGOMAN_ENGINE_KEY", "")


async def test_killed_engine_is_restarted_and_stops_with_pool(tmp_path):
    async with BackendPool(Config.from_cli_options(model=str(write_tiny_model(tmp_path)))) as pool:
        await pool.wait_until_ready()
        supervisor = pool.backends[0].supervisor
        assert (await pool.tokenize_prompt(make_job(TEXT))).prompt == "Hello"
        async with httpx.AsyncClient(trust_env=False) as unauthenticated_client:
            assert (
                await unauthenticated_client.post(f"{supervisor.url}/generate", json={})
            ).status_code == 401

        os.kill(first_pid := supervisor.pid, signal.SIGKILL)
        await wait_until(lambda: not pool.is_ready)
        with pytest.raises(Unavailable):
            await collect_output(pool, TEXT)
        await pool.wait_until_ready()
        assert supervisor.pid != first_pid
        output = await collect_output(pool, TEXT, grammar=compile_spec("choice", ["back"]))
        assert output.text == "back"
    with pytest.raises(ProcessLookupError):
        os.kill(supervisor.pid, 0)


async def test_engine_startup_failure_raises_instead_of_waiting():
    async with BackendPool(Config.from_cli_options(engine_args=["--no-such-flag"])) as pool:
        with pytest.raises(Unavailable, match="could not start"):
            await pool.wait_until_ready()
