"""The entry point of the engine process: runs the engine behind uvicorn."""

import asyncio
import gc
import sys
from pathlib import Path

import uvicorn

from dragoman.security.logging_config import configure_logging
from dragoman_engine.config import EngineConfig
from dragoman_engine.frontend.app import EngineApp
from dragoman_engine.frontend.async_engine import AsyncEngine

DRAIN_TIMEOUT_SECONDS = 30


def run_server(
    model_name: str,
    model_directory: Path,
    config: EngineConfig,
    host: str,
    port: int,
    api_key: str | None,
) -> None:
    """Serve until a signal arrives and open streams have drained. Raise if the engine fails."""
    # The engine thread releases the GIL at every tensor operation. With the default 5 ms wait to
    # reacquire it, a thread that is processing a large request would nearly stall the step loop.
    sys.setswitchinterval(0.0002)
    server_config = uvicorn.Config(
        "",
        host,
        port,
        interface="asgi3",
        lifespan="off",
        log_config=None,
        access_log=False,
        timeout_keep_alive=60,
        timeout_graceful_shutdown=DRAIN_TIMEOUT_SECONDS,
    )

    async def serve_engine() -> None:
        async with AsyncEngine.open(model_name, model_directory, config) as engine:
            # Until now no input exists, and start-up errors need their full messages.
            configure_logging()
            gc.freeze()  # A full collection over PyTorch's objects would delay a step.
            server_config.app = EngineApp(engine, api_key, host)
            server = uvicorn.Server(server_config)
            stop_task = asyncio.create_task(engine.stopped.wait())
            stop_task.add_done_callback(lambda _: setattr(server, "should_exit", True))
            device, dtype = engine.model_card.device, engine.model_card.dtype
            print(f"Serving {model_name} ({device}, {dtype}) on {host}:{port}", file=sys.stderr)
            await server.serve()

    with asyncio.Runner(loop_factory=server_config.get_loop_factory()) as runner:
        runner.run(serve_engine())
