"""`dragoman serve`: the gateway."""

import os
import socket
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

from typer import Option

from dragoman.cli.preconditions import exit_with_error, require_engine, require_loopback
lazy from dragoman.backends.config import ConfigError
lazy from dragoman.contract.errors import DragomanError
lazy from dragoman.contract.model_card import ModelCard
lazy from dragoman.server.auth import Authenticator
lazy from dragoman.server.settings import KEY_VARIABLE, Settings
lazy from dragoman.server.workers import ServerOptions, run_gateway

_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}
_READY_MESSAGE = """
Dragoman is serving {models} at {url}. Try:

curl {url}/v1/chat/completions{key} -d '{{
  "messages": [{{"role": "user", "content": "What is the capital of France?"}}],
  "guided_choice": ["Berlin", "Paris", "Rome"], "temperature": 0}}'

or open {url}/playground
"""


def run_serve_command(
    model: Annotated[
        str | None,
        Option(
            help="A hub id or a directory for the built-in engine. With --backend: a model name.",
            show_default="HuggingFaceTB/SmolLM2-360M-Instruct",
        ),
    ] = None,
    backend: Annotated[
        list[str] | None, Option(metavar="URL", help="A running server. May be repeated.")
    ] = None,
    config: Annotated[Path | None, Option(help="A TOML file of models, backends and keys.")] = None,
    host: str = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535)] = 8080,
    workers: Annotated[int, Option(min=1, help="Gateway processes.")] = 1,
    no_auth: Annotated[
        bool, Option("--no-auth", help="Listen beyond loopback without an API key.")
    ] = False,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], Option(help="debug logs every request.")
    ] = "info",
    log_format: Literal["text", "json"] = "text",
) -> None:
    """Serve every dialect. With no backend, start an engine for the model."""
    if config and (model or backend):
        exit_with_error(
            "--config names the models and backends, so it cannot be used with --model or --backend"
        )
    with ExitStack() as stack:
        if workers > 1:  # prometheus_client reads this when it is imported, which is later.
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = stack.enter_context(TemporaryDirectory())

        try:
            settings = (
                Settings.from_file(config)
                if config
                else Settings.from_cli_options(backend or (), model)
            )
        except ConfigError as error:
            exit_with_error(error)
        if not (settings.all_keys or no_auth):
            require_loopback(host, KEY_VARIABLE)
        if any(server.engine is not None for _, _, server in settings.iter_backends()):
            require_engine()
        listener = stack.enter_context(_create_listener(host, port))

        def print_ready_message(cards: list[ModelCard]) -> None:
            address = _LOOPBACK_BY_WILDCARD.get(host) or (f"[{host}]" if ":" in host else host)
            url = f"http://{address}:{listener.getsockname()[1]}"
            key = f' -H "Authorization: Bearer ${KEY_VARIABLE}"' if settings.all_keys else ""
            models = ", ".join(card.name for card in cards)
            print(_READY_MESSAGE.format(models=models, url=url, key=key), flush=True)

        authenticator = Authenticator(settings, workers, host)
        options = ServerOptions(settings, listener, authenticator, log_level, log_format == "json")
        try:
            run_gateway(options, workers, print_ready_message)
        except (ConfigError, DragomanError) as error:
            exit_with_error(error)


def _create_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        exit_with_error(f"cannot listen on {host}:{port}: {error.strerror}")
