"""`dragoman translate`: prints the backend requests for a request body, without a server."""

import asyncio
import json
import sys
from typing import Annotated, Any

from typer import Argument, FileBinaryRead, Option, echo

from dragoman.cli.preconditions import exit_with_error
lazy from dragoman.backends.profiles.registry import PROFILES
lazy from dragoman.backends.translation.target import Target
lazy from dragoman.backends.translation.translator import translate_job
lazy from dragoman.contract.errors import DragomanError
lazy from dragoman.contract.model_card import ModelCard
lazy from dragoman.dialects.registry import parse_request
lazy from dragoman.dialects.request_builder import RequestBuilder
lazy from dragoman.text.tokenizer import Tokenizer


def run_translate_command(
    dialect_name: Annotated[str, Option("--from", help="openai, tgi, llama.cpp or ollama.")],
    profile_name: Annotated[
        str, Option("--to", help="A profile, such as vllm, llama.cpp or ollama.")
    ],
    file: Annotated[
        FileBinaryRead | None, Argument(help="The request body.", show_default="standard input")
    ] = None,
    tokenizer: Annotated[
        str | None,
        Option(help="A hub id or directory, for a profile that cannot apply a chat template."),
    ] = None,
) -> None:
    """Print the requests that a kind of backend would receive for a request, and the notes."""
    profile = next((PROFILES[name] for name in PROFILES if name == profile_name.lower()), None)
    if not profile:
        names = ", ".join(PROFILES)
        exit_with_error(f"--to must be one of {names}, got {profile_name!r}", status=2)
    try:
        body = (file or sys.stdin.buffer).read()
        builder = parse_request(dialect_name.lower().removesuffix(".cpp"), body)
        card = ModelCard(name=builder.settings.model or "default")
        loaded_tokenizer = Tokenizer.load(tokenizer) if tokenizer else None
        target = Target(profile_name, card, profile, loaded_tokenizer)
        report = asyncio.run(_build_report(builder, target))
    except DragomanError as error:
        exit_with_error(error)
    echo(json.dumps(report, indent=2, ensure_ascii=False).encode())


async def _build_report(builder: RequestBuilder, target: Target) -> dict[str, Any]:
    requests: list[dict[str, Any]] = []
    try:
        for job in builder.build_jobs():
            translation = await translate_job(job, target)
            requests += [
                {"path": request.path, "body": json.loads(request.body)}
                for request in translation.requests
            ]
            builder.add_notes(translation.notes)
    except DragomanError as error:
        raise builder.map_error_field(error) from None
    return {"calls": requests, "notes": list(dict.fromkeys(map(str, builder.notes)))}
