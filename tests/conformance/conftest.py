"""A fixture that runs `dragoman conformance` in-process."""

import asyncio
import json

import pytest
from typer.testing import CliRunner

from dragoman.cli import app
from tests.backends.conftest import start_backend  # noqa: F401


class CommandResult:
    """The exit code, output and JSON report of one run."""

    def __init__(self, invocation, report_path):
        assert isinstance(invocation.exception, SystemExit | None), invocation.exception
        self.exit_code = invocation.exit_code
        self.stdout, self.stderr = invocation.stdout, invocation.stderr
        self.targets = (
            json.loads(report_path.read_text())["subjects"] if report_path.exists() else []
        )

    @property
    def results(self):
        [target] = self.targets
        return target["outcomes"]

    @property
    def verdicts(self):
        return {name: result["verdict"] for name, result in self.results.items()}

    @property
    def result(self):
        [result] = self.results.values()
        return result


@pytest.fixture
def run_conformance(tmp_path, monkeypatch):
    """Run the command in a temporary directory. A dict argument becomes a JSON case file."""
    monkeypatch.chdir(tmp_path)
    report_path = tmp_path / ".report.json"

    def format_argument(argument):
        if not isinstance(argument, dict):
            return str(argument)
        (tmp_path / "case.json").write_text(json.dumps(argument))
        return "case.json"

    async def run(*arguments):
        report_path.unlink(missing_ok=True)
        command = ["conformance", "--json", str(report_path), *map(format_argument, arguments)]
        return CommandResult(await asyncio.to_thread(CliRunner().invoke, app, command), report_path)

    return run
