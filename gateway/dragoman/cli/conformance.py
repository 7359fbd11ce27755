"""`dragoman conformance`: tests constraint enforcement on a server or in the compiler."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from dragoman.cli.preconditions import exit_with_error
lazy from dragoman.conformance.case import SetupError
lazy from dragoman.conformance.constraint_checks import RunOptions
lazy from dragoman.conformance.run_config import RunConfig, parse_server_configs

_PER_SERVER_HELP = "Give it once for all servers, or once for each."


def run_conformance_command(
    paths: Annotated[
        list[str] | None,
        Argument(
            metavar="[PATH]...",
            help="Files or directories of schemas, cases or grammars, or a pydantic module:Model.",
            show_default="the built-in suite",
        ),
    ] = None,
    url: Annotated[
        list[str] | None,
        Option(
            help="A server to test. Repeat it to compare several.", show_default="test the compiler"
        ),
    ] = None,
    model: Annotated[
        list[str] | None,
        Option(help=f"The model to test. {_PER_SERVER_HELP}", show_default="the only model"),
    ] = None,
    key_env: Annotated[
        list[str] | None,
        Option(help=f"The environment variable with the API key. {_PER_SERVER_HELP}"),
    ] = None,
    profile: Annotated[
        list[str] | None,
        Option(help=f"The server's profile. {_PER_SERVER_HELP} Without --url: profiles to list."),
    ] = None,
    name: Annotated[
        list[str] | None,
        Option(help="A server's name in reports and baselines.", show_default="its profile"),
    ] = None,
    only: Annotated[
        list[str] | None, Option(help="Run the cases whose names match, such as 'regex/*'.")
    ] = None,
    skip: Annotated[list[str] | None, Option(help="Skip the cases whose names match.")] = None,
    tries: Annotated[int, Option(min=1, help="The number of requests for each case.")] = 4,
    max_tokens: Annotated[
        int | None,
        Option(min=1, help="The token limit of each output.", show_default="from the prompt"),
    ] = None,
    stream: Annotated[bool, Option("--stream", help="Request streaming responses.")] = False,
    seed: Annotated[int, Option(min=0, max=2**31, help="The seed of the first request.")] = 0,
    concurrency: Annotated[
        int, Option(min=1, max=1024, help="The number of concurrent cases.")
    ] = 4,
    timeout: Annotated[int, Option(min=1, help="The timeout of each request, in seconds.")] = 300,
    json: Annotated[Path | None, Option(dir_okay=False, help="Write a JSON report.")] = None,
    junit: Annotated[Path | None, Option(dir_okay=False, help="Write JUnit XML.")] = None,
    html: Annotated[
        Path | None, Option(dir_okay=False, help="Write a self-contained HTML report.")
    ] = None,
    baseline: Annotated[
        Path | None,
        Option(dir_okay=False, help="Fail only on regressions from this file's verdicts."),
    ] = None,
    update_baseline: Annotated[
        bool, Option("--update-baseline", help="Write this run's verdicts to --baseline.")
    ] = False,
    fail_on: Annotated[
        str | None,
        Option(
            help="Comma-separated failing verdicts: violated, errored, refused, cut-short.",
            show_default="violated,errored; with a PATH also refused",
        ),
    ] = None,
) -> None:
    """Test that a server enforces constraints, or without --url, that the compiler does.

    Exits with 0 if the run passed, 1 if it failed, and 2 if it could not run.
    """
    try:
        run_config = RunConfig(
            paths=paths or (),
            include_patterns=only or (),
            exclude_patterns=skip or (),
            servers=parse_server_configs(
                url or (), model=model, key_env=key_env, profile=profile, name=name
            ),
            profiles=profile or (),
            options=RunOptions(tries, seed, max_tokens, concurrency, timeout, stream),
            report_paths={"json": json, "junit": junit, "html": html},
            baseline_path=baseline,
            update_baseline=update_baseline,
            fail_on=fail_on,
        )
        raise Exit(1 if run_config.run_cases().failure_count else 0)
    except SetupError as error:
        exit_with_error(error, status=2)
