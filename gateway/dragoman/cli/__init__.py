"""The command line. Commands import lazily, so that `--help` is quick."""

from typing import Annotated

from typer import Exit, Option, Typer

from dragoman import __version__
from dragoman.cli import compile, conformance, engine, serve, translate

app = Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command("serve")(serve.run_serve_command)
app.command("engine")(engine.run_engine_command)
app.command("translate")(translate.run_translate_command)
app.command("compile")(compile.run_compile_command)
app.command("conformance")(conformance.run_conformance_command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"dragoman {__version__}")
        raise Exit


@app.callback()
def main(
    version: Annotated[
        bool, Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """A gateway for LLM servers: any dialect in, any backend out, constraints enforced."""
