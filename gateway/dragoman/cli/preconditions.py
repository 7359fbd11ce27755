"""Start-up checks, and the exit with an error message."""

import sys
from importlib.util import find_spec
from typing import NoReturn

from typer import Exit

lazy from dragoman.security.hosts import is_loopback_address


def exit_with_error(message: object, status: int = 1) -> NoReturn:
    print(f"dragoman: {message}", file=sys.stderr)
    raise Exit(status)


def require_engine() -> None:
    if not all(map(find_spec, ("llvmlite", "safetensors", "torch", "transformers"))):
        exit_with_error(
            "an engine needs the `engine` extra: in a checkout, pip install '.[engine]'"
        )


def require_loopback(host: str, key_variable: str) -> None:
    if not is_loopback_address(host):
        exit_with_error(f"{host} is open to other machines: set {key_variable}, or pass --no-auth")
