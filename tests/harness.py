"""Starts the gateway and the CLI for tests, and parses their responses."""

import asyncio
import json
import os
import socket
import subprocess
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import httpx
import psutil

from benchmarks.gateway_process import DRAGOMAN_COMMAND, run_gateway_process
from dragoman.server.auth import Authenticator
from dragoman.server.workers import ServerOptions, open_backend_pool, run_http_server

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parent.parent


class GatewayClient(httpx.Client):
    """A client of a running `dragoman serve`."""

    def __init__(self, url, process, log_file):
        super().__init__(base_url=url, timeout=120, trust_env=False)
        self.url, self.process, self._log_file = url, process, log_file

    @property
    def log(self):
        return self._log_file.read_text()


@contextmanager
def start_gateway(*arguments, env=None, command=DRAGOMAN_COMMAND):
    with (
        run_gateway_process(*arguments, env=env, command=command) as gateway,
        GatewayClient(gateway.url, gateway.process, gateway.log_path) as client,
    ):
        yield client


@asynccontextmanager
async def start_gateway_in_process(settings):
    """Run the gateway in the test's event loop, which is faster than starting a process."""
    stop = asyncio.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with open_backend_pool(settings) as pool:
            options = ServerOptions(settings, listener, Authenticator(settings))
            server_task = asyncio.create_task(run_http_server(options, pool, stop))
            try:
                async with httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) as client:
                    yield client
            finally:
                stop.set()
                await server_task


def run_cli(*arguments, stdin=None, env=None):
    return subprocess.run(
        [*DRAGOMAN_COMMAND, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        timeout=120,
    )


def find_engine_pid(gateway_pid):
    [pid] = (
        child.pid
        for child in psutil.Process(gateway_pid).children()
        if child.status() != psutil.STATUS_ZOMBIE and "--supervised" in child.cmdline()
    )
    return pid


def get_descendant_pids(pid):
    return {child.pid for child in psutil.Process(pid).children(recursive=True)}


def parse_events(response):
    """Return the JSON events of a finished SSE or NDJSON stream."""
    assert response.status_code == 200, response.text
    lines = response.text.split("\n")
    if response.headers["content-type"].startswith("text/event-stream"):
        lines = [line[6:] for line in lines if line.startswith("data: ")]
    return [json.loads(line) for line in lines if line not in ("", "[DONE]")]


def assert_success(response):
    assert response.status_code == 200, response.text
    return response.json()


def make_user_messages(text):
    return [{"role": "user", "content": text}]
