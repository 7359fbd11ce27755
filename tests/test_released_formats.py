"""Backward compatibility: files and command lines written for a released version still work.

The samples in `data/released/` are frozen. Add samples for a new release; never edit old ones.
"""

import json
import tomllib
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from dragoman.cli import app
from dragoman.grammar.parsers.grammar_spec import parse_grammar_spec
from dragoman.grammar.runtime.verifier import Verifier, find_matcher_violations
from dragoman.server.settings import Settings

RELEASED_DIRECTORY = Path(__file__).parent / "data" / "released"
BASELINE_PATH = RELEASED_DIRECTORY / "conformance-baseline.json"
CONFIG_PATHS = sorted(RELEASED_DIRECTORY.glob("config-*.toml"))
CLI_OPTIONS = json.loads((RELEASED_DIRECTORY / "cli-options.json").read_text())
SPEC_SAMPLES = [
    pytest.param(sample, id=sample["name"])
    for sample in map(
        json.loads, (RELEASED_DIRECTORY / "grammar-specs.jsonl").read_text().splitlines()
    )
]


def normalize_urls(value):
    """Remove the trailing slash that pydantic appends to a `url` without a path."""
    if isinstance(value, list):
        return [normalize_urls(item) for item in value]
    if isinstance(value, dict):
        return {
            key: item.removesuffix("/") if key == "url" else normalize_urls(item)
            for key, item in value.items()
        }
    return value


def run_conformance(report_path, *arguments):
    """Run `dragoman conformance` on the compiler, and return its exit code and JSON report."""
    command = ["conformance", "--json", report_path, *arguments]
    result = CliRunner().invoke(app, list(map(str, command)), catch_exceptions=False)
    return result.exit_code, json.loads(report_path.read_text())


def test_samples_are_present():
    assert len(CONFIG_PATHS) >= 5
    assert len(SPEC_SAMPLES) >= 5


@pytest.mark.parametrize("path", CONFIG_PATHS, ids=lambda path: path.stem)
def test_config_parses_with_all_values_intact(path, monkeypatch):
    monkeypatch.delenv("DRAGOMAN_API_KEY", raising=False)
    monkeypatch.setenv("HOSTED_KEY", "hosted-secret")
    monkeypatch.setenv("SEARCH_TEAM_KEY", "search-team-secret")
    parsed = Settings.from_file(path).model_dump(mode="json", by_alias=True, exclude_unset=True)
    assert normalize_urls(parsed) == tomllib.loads(path.read_text())


@pytest.mark.parametrize("sample", SPEC_SAMPLES)
def test_grammar_spec_round_trips_through_compile_command(sample, tmp_path):
    spec_path = tmp_path / "spec.json"
    spec_path.write_text(json.dumps(sample["spec"]))
    result = CliRunner().invoke(app, ["compile", str(spec_path), "--to", "spec"])
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout) == sample["spec"]


@pytest.mark.parametrize("sample", SPEC_SAMPLES)
def test_grammar_spec_accepts_and_rejects_recorded_texts(sample):
    spec = parse_grammar_spec(json.dumps(sample["spec"]))
    texts = [sample["accepted"], sample["rejected"]]
    assert [violation is None for violation in find_matcher_violations(spec, texts)] == [
        True,
        False,
    ]
    verifier = Verifier(spec)
    assert [verifier.find_violation(text) is None for text in texts] == [True, False]


def test_conformance_baseline_matches_builtin_cases(tmp_path):
    arguments = ("--only", "choice", "--baseline", BASELINE_PATH)
    exit_code, report = run_conformance(tmp_path / "report.json", *arguments)
    [target] = report["subjects"]
    baseline = json.loads(BASELINE_PATH.read_text())[target["name"]]
    assert exit_code == 0
    for case_name, verdict in baseline.items():
        result = target["outcomes"][case_name]
        assert (result["baseline"], result["verdict"], result["fails"]) == (verdict, verdict, False)


def test_conformance_baseline_detects_regression(tmp_path):
    case_path, report_path = tmp_path / "case.json", tmp_path / "report.json"
    case = {"name": "choice/words", "choice": ["yes"], "tests": [{"valid": True, "data": "no"}]}
    case_path.write_text(json.dumps(case))
    arguments = (case_path, "--fail-on", "violated")
    assert run_conformance(report_path, *arguments)[0] == 0
    exit_code, report = run_conformance(report_path, *arguments, "--baseline", BASELINE_PATH)
    result = report["subjects"][0]["outcomes"]["choice/words"]
    assert (exit_code, report["failures"]) == (1, 1)
    assert (result["baseline"], result["verdict"], result["fails"]) == ("enforced", "refused", True)


def test_conformance_report_keeps_field_names(tmp_path):
    _, report = run_conformance(tmp_path / "report.json", "--only", "json/uniqueItems")
    assert report.keys() == {"failures", "subjects", "seed", "version"}
    [target] = report["subjects"]
    assert target.keys() == {"name", "description", "outcomes", "totals"}
    assert list(target["totals"]) == ["enforced", "cut-short", "refused", "errored", "violated"]
    assert target["outcomes"]["json/uniqueItems"].keys() == {
        *("verdict", "detail", "example", "curl", "remarks"),
        *("guarded", "unenforced", "fails", "baseline"),
    }


@pytest.mark.parametrize("command_name", CLI_OPTIONS)
def test_cli_options_still_exist(command_name):
    command = get_command(app).commands[command_name]
    parameters = command.get_params(command.context_class(command))
    options = {
        option for parameter in parameters for option in parameter.opts + parameter.secondary_opts
    }
    assert set(CLI_OPTIONS[command_name]) <= options
