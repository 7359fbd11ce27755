"""The package works when installed from a wheel or a git URL, outside the checkout."""

import json
import re
import subprocess

import pytest

from tests.harness import (
    ROOT,
    SMALL_MODEL,
    assert_success,
    make_user_messages,
    run_cli,
    start_gateway,
)

REQUEST_BODY = {
    "messages": make_user_messages("What is the capital of France?"),
    "guided_choice": ["Paris", "Rome"],
}


@pytest.fixture(autouse=True)
def isolate_from_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)


def run_command(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def assert_gateway_serves(client):
    response = assert_success(client.post("/v1/chat/completions", json=REQUEST_BODY))
    assert response["choices"][0]["message"]["content"] in REQUEST_BODY["guided_choice"]
    for file in (ROOT / "gateway/dragoman/server/playground").glob("[!_]*"):
        assert client.get(f"/playground/{file.name}").content == file.read_bytes()


@pytest.mark.stack
def test_git_installation_serves_a_model(git_installation):
    with start_gateway("--model", SMALL_MODEL, command=[git_installation / "dragoman"]) as client:
        assert_gateway_serves(client)


@pytest.mark.stack
def test_wheel_installation_serves_without_pytorch(wheel_installation, gateway):
    assert (
        "No module named 'torch'"
        in run_command(wheel_installation / "python", "-c", "import torch").stderr
    )
    with start_gateway(
        "--backend", gateway.url, command=[wheel_installation / "dragoman"]
    ) as client:
        assert_gateway_serves(client)


@pytest.mark.stack
@pytest.mark.parametrize("command", ["serve", "engine"])
def test_missing_engine_extra_error_names_the_install_command(wheel_installation, command):
    result = run_command(wheel_installation / "dragoman", command, "--model", SMALL_MODEL)
    assert result.returncode == 1
    assert re.fullmatch(r"dragoman: .*pip install .*\[engine\].*\n", result.stderr)


@pytest.mark.stack
@pytest.mark.parametrize("installation", ["wheel_installation", "git_installation"])
def test_schemas_and_conformance_suite_are_packaged(installation, request, tmp_path):
    bin_directory = request.getfixturevalue(installation)
    [schemas] = bin_directory.parent.glob("lib/*/site-packages/dragoman/schemas")
    for schema in (ROOT / "schemas").iterdir():
        assert (schemas / schema.name).read_bytes() == schema.read_bytes()

    report_options = [
        f"--{report_format}={tmp_path}/report.{report_format}"
        for report_format in ("json", "junit", "html")
    ]
    result = run_command(bin_directory / "dragoman", "conformance", *report_options)
    assert result.returncode == 0, result.stdout + result.stderr
    [compiler_results] = json.loads((tmp_path / "report.json").read_text())["subjects"]
    assert len(compiler_results["outcomes"]) > 50


@pytest.mark.parametrize("arguments", [["--version"], ["--help"], ["serve", "--help"]], ids=str)
def test_help_and_version_import_no_slow_modules(arguments):
    result = run_cli(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 0
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    dragoman_modules = {name for name in imported if name.startswith("dragoman")}
    assert "dragoman.cli" in dragoman_modules
    assert {name for name in dragoman_modules if not name.startswith("dragoman.cli")} == {
        "dragoman"
    }
    assert not imported & {"torch", "llguidance", "httpx", "uvicorn", "rich", "huggingface_hub"}
