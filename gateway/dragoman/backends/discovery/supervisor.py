"""Runs an engine as a child process, and restarts it with exponential backoff when it exits."""

import asyncio
import logging
import os
import secrets
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from dragoman.backends.metrics import ENGINE_RESTARTS

log = logging.getLogger(__name__)

ENGINE_KEY_VARIABLE = "DRAGOMAN_ENGINE_KEY"
TERMINATE_TIMEOUT_SECONDS = 10
INITIAL_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 30


class Supervisor:
    """Owns one `dragoman engine` process, which listens at `url` and requires `api_key`."""

    def __init__(self, name: str, arguments: Sequence[str]) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            free_port = listener.getsockname()[1]
        self.name = name
        self.url = f"http://127.0.0.1:{free_port}"
        self.command = [sys.executable, "-m", "dragoman", "engine", *arguments]
        self.command += ["--port", str(free_port), "--supervised"]
        # Without a key, any local program could bypass the gateway's authentication and limits.
        self.api_key = os.environ.get(ENGINE_KEY_VARIABLE, "").strip() or secrets.token_urlsafe()
        # The engine and the gateway's worker processes inherit the variable.
        os.environ[ENGINE_KEY_VARIABLE] = self.api_key
        self.pid: int | None = None
        self.has_served = False
        """Set by the Backend once the engine has passed a health check."""

    async def run_with_restarts(self, on_exit: Callable[[], None]) -> int:
        """Keep the engine running, and call `on_exit` before each restart.

        Return the exit status only if the engine has never served, since a restart would fail too.
        """
        backoff_seconds = INITIAL_BACKOFF_SECONDS
        while True:
            start_time = time.monotonic()
            status = await self._run_process()
            if not self.has_served:
                return status
            on_exit()
            if time.monotonic() - start_time > 2 * MAX_BACKOFF_SECONDS:
                backoff_seconds = INITIAL_BACKOFF_SECONDS
            log.error(
                "%s exited with status %d; restarting in %g s", self.name, status, backoff_seconds
            )
            ENGINE_RESTARTS.labels(self.name).inc()
            await asyncio.sleep(backoff_seconds)
            backoff_seconds = min(2 * backoff_seconds, MAX_BACKOFF_SECONDS)

    async def _run_process(self) -> int:
        # The engine exits when its stdin closes, so it cannot outlive a gateway that is killed.
        # In a new session, it does not receive a terminal's Ctrl-C while the gateway drains.
        process = await asyncio.create_subprocess_exec(
            *self.command, stdin=asyncio.subprocess.PIPE, start_new_session=True
        )
        self.pid = process.pid
        try:
            return await process.wait()
        finally:
            with suppress(ProcessLookupError):
                process.terminate()
                try:
                    await asyncio.wait_for(process.wait(), TERMINATE_TIMEOUT_SECONDS)
                except TimeoutError:
                    process.kill()
                    await process.wait()
