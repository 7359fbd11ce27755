"""The manual's examples run and produce the output that follows them.

A `json` block after an example is a subset of its output, and an `output` block is all of it.
"""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from dragoman.server.settings import Settings
from tests.harness import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
DOCUMENTED_URL = "http://127.0.0.1:8080"
RUNNABLE_COMMAND = re.compile(r"\Acurl|\A(echo .*\| )?dragoman (compile|translate)", re.S)
CODE_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```\n(?:\n```(json|output)\n(.*?)^```)?", re.S | re.M)


def find_examples(language, predicate=lambda code: True):
    return [
        pytest.param(code, output_format, expected, id=page.stem)
        for page in PAGES
        for block_language, code, output_format, expected in CODE_BLOCK.findall(
            page.read_text("utf-8")
        )
        if block_language == language and predicate(code)
    ]


def run_command(*command):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PATH": path}
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def select_shown_keys(actual, expected):
    if isinstance(expected, dict):
        return {key: select_shown_keys(actual[key], value) for key, value in expected.items()}
    if isinstance(expected, list):
        return [select_shown_keys(*pair) for pair in zip(actual, expected, strict=True)]
    return actual


def assert_output(output, output_format, expected):
    assert output_format, f"the example shows no output, and printed: {output}"
    if output_format == "json":
        assert select_shown_keys(json.loads(output), json.loads(expected)) == json.loads(expected)
    else:
        assert output.strip() == expected.strip()


@pytest.mark.parametrize(
    ("code", "output_format", "expected"), find_examples("sh", RUNNABLE_COMMAND.match)
)
def test_shell_example_prints_its_output(gateway, code, output_format, expected):
    output = run_command("sh", "-c", code.replace(DOCUMENTED_URL, gateway.url))
    assert_output(output, output_format, expected)


@pytest.mark.parametrize(
    ("code", "output_format", "expected"),
    find_examples("python", lambda code: DOCUMENTED_URL in code),
)
def test_python_example_prints_its_output(gateway, code, output_format, expected):
    output = run_command(sys.executable, "-c", code.replace(DOCUMENTED_URL, gateway.url))
    assert_output(output, output_format, expected)


@pytest.mark.parametrize(("code", "output_format", "expected"), find_examples("toml"))
def test_config_example_is_valid(monkeypatch, code, output_format, expected):
    for variable in re.findall(r'key_env = "(\w+)"', code):
        monkeypatch.setenv(variable, f"the secret in {variable}")
    assert Settings.parse(tomllib.loads(code), "the manual")


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    links = re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8"))
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in get_anchors(target), f"{path}#{anchor}"
