"""The options of one run, which are validated before any case starts, and its top-level steps."""

import asyncio
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from dragoman.backends.adapters.endpoint import EndpointCapabilities
from dragoman.backends.config import BackendConfig, Config, ConfigError
from dragoman.backends.profiles.registry import PROFILES
from dragoman.conformance.baseline import Baseline, mark_failures, merge_baseline, read_baseline
from dragoman.conformance.case import Case, SetupError
from dragoman.conformance.constraint_checks import RunOptions
from dragoman.conformance.http_client import HttpClient, create_httpx_client
from dragoman.conformance.loader import load_cases
from dragoman.conformance.reports import render_json, terminal
from dragoman.conformance.reports.html import render_html
from dragoman.conformance.reports.junit import render_junit
from dragoman.conformance.results import Report, TargetResults, Verdict
from dragoman.conformance.run import ProgressCallback, run_on_compiler, run_on_server
from dragoman.conformance.sampling_checks import SAMPLING_CHECKS, SamplingCheck
from dragoman.conformance.suite import BUILTIN_CASES
from dragoman.conformance.target import TargetServer

COMPILER_TARGET_NAME = "compiler"

_RENDERERS: dict[str, Callable[[Report], str]] = {
    "json": render_json,
    "junit": render_junit,
    "html": render_html,
}


def parse_server_configs(
    urls: Sequence[str], **options: Sequence[str] | None
) -> list[BackendConfig]:
    """Return a config for each of `urls`.

    Each option has one value for all servers, or one for each. An empty value leaves it unset.
    """
    entries = [{"url": url if "://" in url else f"http://{url}"} for url in urls]
    for key, values in options.items():
        if not values or (key == "profile" and not urls):
            continue
        if not urls or len(values) not in (1, len(urls)):
            option = f"--{key.replace('_', '-')}"
            raise SetupError(f"{option} must be given once, or once for each --url")
        for entry, value in zip(entries, [*values] * len(urls), strict=False):
            entry |= {key: value.lower() if key == "profile" else value} if value else {}
    try:
        return [
            Config.parse({"backends": [entry]}, f"server {number}").backends[0]
            for number, entry in enumerate(entries, 1)
        ]
    except ConfigError as error:
        message = str(error).replace("`backends[0]`: ", "").replace("backends[0].", "")
        raise SetupError(message.replace("`key_env`", "--key-env")) from None


@dataclass(frozen=True, slots=True, kw_only=True)
class RunConfig:
    """The options of `dragoman conformance`. With no `servers`, the target is the compiler."""

    paths: Sequence[str]
    """Case files, directories and import paths. If empty, the built-in suite runs."""
    include_patterns: Sequence[str]
    exclude_patterns: Sequence[str]
    servers: Sequence[BackendConfig]
    profiles: Sequence[str]
    """Compiler only: the profiles for which to report unenforced keywords. If empty, all."""
    options: RunOptions
    report_paths: Mapping[str, Path | None]
    baseline_path: Path | None
    update_baseline: bool
    fail_on: str | None

    def run_cases(self) -> Report:
        """Run the selected cases on every target, then write and print the reports."""
        failing_verdicts, baseline = self._get_failing_verdicts(), self._load_baseline()
        cases, checks = self._select_cases()
        for output_path in filter(None, (*self.report_paths.values(), self.baseline_path)):
            _create_parent_directory(output_path)
        with _create_progress_bar() as progress:

            def start_progress(name: str) -> ProgressCallback:
                task = progress.add_task(name, total=len(cases) + len(checks))
                return partial(progress.advance, task)

            targets = asyncio.run(self._run_targets(cases, checks, baseline, start_progress))

        report = Report(targets, self.options.seed)
        if self.update_baseline and self.baseline_path:
            baseline = merge_baseline(baseline, report)
            _write_file(self.baseline_path, json.dumps(baseline, indent=2, sort_keys=True))
        mark_failures(report, failing_verdicts, baseline)
        for report_format, path in self.report_paths.items():
            if path:
                _write_file(path, _RENDERERS[report_format](report))
        terminal.print_report(report)
        return report

    async def _run_targets(
        self,
        cases: Sequence[Case],
        checks: Mapping[str, SamplingCheck],
        baseline: Baseline,
        start_progress: Callable[[str], ProgressCallback],
    ) -> list[TargetResults]:
        """Test the servers sequentially, since they may share a machine."""
        if not self.servers:
            self._require_baseline_entries([COMPILER_TARGET_NAME], baseline)
            results = await run_on_compiler(
                cases, self._select_endpoints(), start_progress(COMPILER_TARGET_NAME)
            )
            return [TargetResults(COMPILER_TARGET_NAME, "no model and no server", results)]
        async with create_httpx_client() as httpx_client:
            clients = (
                HttpClient(httpx_client, config, self.options.timeout_seconds)
                for config in self.servers
            )
            servers = [
                await TargetServer.from_probe(client, self.options.is_streaming)
                for client in clients
            ]
            names = _deduplicate_names(
                [server.client.config.name or server.profile_name for server in servers]
            )
            self._require_baseline_entries(names, baseline)
            targets = []
            for name, server in zip(names, servers, strict=True):
                results = await run_on_server(
                    server, cases, checks, self.options, start_progress(name)
                )
                targets.append(TargetResults(name, str(server), results))
            return targets

    def _select_cases(self) -> tuple[list[Case], dict[str, SamplingCheck]]:
        cases = load_cases(self.paths) if self.paths else BUILTIN_CASES
        checks = SAMPLING_CHECKS if self.servers and not self.paths else {}
        names = [*(case.name for case in cases), *checks]
        selected = _match_names(names, self.include_patterns or ["*"])
        selected -= _match_names(names, self.exclude_patterns)
        if not selected:
            raise SetupError("--skip excludes every case")
        return (
            [case for case in cases if case.name in selected],
            {name: check for name, check in checks.items() if name in selected},
        )

    def _get_failing_verdicts(self) -> set[Verdict]:
        """By default a rejection fails the run only for the user's own cases.

        Rejecting an unsupported feature is correct, but it makes the user's schema unusable.
        """
        if self.fail_on is None:
            return {Verdict.VIOLATED, Verdict.ERRORED, *[Verdict.REJECTED] * bool(self.paths)}
        verdicts_by_name = {verdict.value: verdict for verdict in Verdict if verdict.severity}
        try:
            return {
                verdicts_by_name[name] for name in self.fail_on.lower().replace(",", " ").split()
            }
        except KeyError as error:
            raise SetupError(
                f"--fail-on accepts {', '.join(verdicts_by_name)}, got {error}"
            ) from None

    def _load_baseline(self) -> Baseline:
        if not self.baseline_path:
            if self.update_baseline:
                raise SetupError("--update-baseline needs --baseline FILE")
            return {}
        is_new = self.update_baseline and not self.baseline_path.exists()
        return {} if is_new else read_baseline(self.baseline_path)

    def _require_baseline_entries(self, names: Sequence[str], baseline: Baseline) -> None:
        for name in names if baseline and not self.update_baseline else ():
            if name not in baseline:
                listed_names = ", ".join(baseline)
                message = f"has entries for {listed_names}, but not for {name}: see --name"
                raise SetupError(f"{self.baseline_path}: {message}")

    def _select_endpoints(self) -> dict[str, EndpointCapabilities]:
        endpoints: dict[str, EndpointCapabilities] = {
            name: endpoint
            for name, profile in PROFILES.items()
            if (endpoint := profile.chat or profile.text)
        }
        try:
            return {name: endpoints[name] for name in map(str.lower, self.profiles or endpoints)}
        except KeyError as error:
            raise SetupError(f"--profile accepts {', '.join(endpoints)}, got {error}") from None


def _create_progress_bar() -> Progress:
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def _match_names(names: Sequence[str], patterns: Sequence[str]) -> set[str]:
    """Return the `names` that match a pattern: a name, a group such as `regex`, or a glob."""
    matched_names = set()
    for pattern in patterns:
        matches = {
            name
            for name in names
            if f"{name}/".startswith(f"{pattern}/") or fnmatchcase(name, pattern)
        }
        if not matches:
            raise SetupError(f"{pattern!r} matches no case")
        matched_names |= matches
    return matched_names


def _deduplicate_names(names: Sequence[str]) -> list[str]:
    return [
        f"{name}-{names[: index + 1].count(name)}" if name in names[:index] else name
        for index, name in enumerate(names)
    ]


def _create_parent_directory(path: Path) -> None:
    """Fail on an invalid output `path` before the run, not after it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"{path}: cannot create its directory: {error.strerror}") from None


def _write_file(path: Path, text: str) -> None:
    try:
        path.write_text(f"{text}\n", encoding="utf-8")
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
