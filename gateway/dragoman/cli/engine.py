"""`dragoman engine`: runs the engine without a gateway."""

import os
import sys
import threading
from typing import Annotated, Literal

from typer import Option

from dragoman.cli.preconditions import exit_with_error, require_engine, require_loopback
lazy from dragoman.contract.errors import DragomanError
lazy from dragoman.text.hub import resolve_model_directory
lazy from dragoman_engine.config import EngineConfig
lazy from dragoman_engine.frontend.server import run_server
lazy from dragoman_engine.models.config import read_config

KEY_VARIABLE = "DRAGOMAN_ENGINE_KEY"


def run_engine_command(
    model: Annotated[str, Option(help="A Hugging Face hub id, or a model directory.")],
    host: str = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535)] = 8081,
    device: Annotated[
        str | None, Option(help="cpu, cuda or cuda:N.", show_default="cuda if present")
    ] = None,
    dtype: Annotated[
        Literal["bfloat16", "float16", "float32"] | None,
        Option(
            help="The data type of the weights and the KV cache.",
            show_default="bfloat16, or float16 on a GPU older than Ampere",
        ),
    ] = None,
    thread_count: Annotated[
        int | None,
        Option(
            "--threads",
            min=1,
            help="The number of CPU threads for a forward pass.",
            show_default="one per core",
        ),
    ] = None,
    kv_cache_tokens: Annotated[
        int | None,
        Option(
            "--cache-tokens",
            min=1,
            help="The KV cache's capacity, in tokens.",
            show_default="32768 within 4 GiB on a CPU, most of the free memory on a GPU",
        ),
    ] = None,
    max_prefill_tokens: Annotated[
        int | None,
        Option(
            "--prefill-tokens",
            min=1,
            help="The limit on prompt tokens per step.",
            show_default="256 on a CPU, 2048 on a GPU",
        ),
    ] = None,
    max_sequences: Annotated[
        int, Option(min=1, help="The limit on running plus queued sequences.")
    ] = 1024,
    speculative_decoding: Annotated[
        bool,
        Option("--drafts/--no-drafts", help="Speculative decoding by prompt and output lookup."),
    ] = True,
    step_overhead_tokens: Annotated[
        float | None,
        Option(
            "--pass-tokens",
            min=1,
            help="The fixed cost of a forward pass, as a multiple of the cost of one more token "
            "in it. With a higher value, speculative decoding drafts more tokens.",
            show_default="measured at start-up",
        ),
    ] = None,
    no_auth: Annotated[
        bool, Option("--no-auth", help=f"Listen beyond loopback without {KEY_VARIABLE}.")
    ] = False,
    supervised: Annotated[
        bool, Option("--supervised", help="Exit when standard input closes.")
    ] = False,
) -> None:
    """Serve one model on one device, for a gateway to call."""
    api_key = os.environ.get(KEY_VARIABLE, "").strip() or None
    if not (api_key or no_auth):
        require_loopback(host, KEY_VARIABLE)
    require_engine()
    # OpenMP reads this when PyTorch is imported. By default a thread spins for milliseconds at a
    # barrier. If another process takes a core, two threads share one, and a step takes a second.
    # A much lower count makes threads sleep within a step, which costs a quarter of the speed.
    os.environ.setdefault("GOMP_SPINCOUNT", "20000")
    if supervised:
        threading.Thread(target=_exit_with_parent, daemon=True).start()

    config = EngineConfig(
        device=device,
        dtype=dtype,
        thread_count=thread_count,
        kv_cache_tokens=kv_cache_tokens,
        max_prefill_tokens=max_prefill_tokens,
        max_sequences=max_sequences,
        speculative_decoding=speculative_decoding,
        step_overhead_tokens=step_overhead_tokens,
    )
    try:
        # Reject an unsupported architecture before downloading the weights.
        read_config(resolve_model_directory(model))
        model_directory = resolve_model_directory(model, include_weights=True)
        run_server(model, model_directory, config, host, port, api_key)
    except DragomanError as error:
        exit_with_error(error)


def _exit_with_parent() -> None:
    """Exit at EOF on standard input, a pipe that closes however the parent process ends."""
    while os.read(sys.stdin.fileno(), 4096):
        pass
    os._exit(0)
