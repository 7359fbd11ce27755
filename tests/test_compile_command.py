"""The `dragoman compile` command."""

import json
import re

import pytest
from typer.testing import CliRunner

from dragoman.cli import app

SCHEMA = {"type": "object", "properties": {"é": {"enum": [1, 2]}}, "required": ["é"]}
# Maps a file name to its content and to a text that the constraint accepts.
FILES = {
    "pet.json": (json.dumps(SCHEMA | {"additionalProperties": False}, indent=1), '{"é": 2}'),
    "choice.json": ('[\n"a.c", "b"]', "a.c"),
    "request.json": ('{"nvext":\n{"guided_regex": "x{2}"}}', "xx"),
    "format.json": ('{"type": "json_schema", "json_schema": {"schema": {"const": 12}}}', "12"),
    "llama.json": ('{"prompt": "Hi", "grammar": "root ::= [ab]"}', "b"),
    "code.regex": (r"[A-Z]\d", "A1"),
    "list.gbnf": ('root ::= item ("," item)*\nitem ::= "a"', "a,a"),
    "list.lark": ('start: ITEM ("," ITEM)*\nITEM: "a"', "a,a"),
    "grammar.txt": ('root ::= "a"+', "aa"),
}


@pytest.fixture
def run_compile(tmp_path):
    """Return a function that writes `source` to a file and runs `dragoman compile` on it."""

    def run(source, *options, name="file", encoding="utf-8", newline=None):
        (tmp_path / name).write_text(source, encoding, newline=newline)
        return CliRunner().invoke(app, ["compile", str(tmp_path / name), *options])

    return run


@pytest.mark.parametrize("name", FILES)
def test_file_compiles_in_any_encoding_and_its_spec_round_trips(run_compile, name):
    source, example = FILES[name]
    pattern = run_compile(source, "--to", "regex", name=name).stdout
    assert re.fullmatch(pattern.rstrip("\n"), example)
    assert not re.fullmatch(pattern.rstrip("\n"), f"{example[:-1]}!")

    spec = run_compile(
        f"{source}\n\n", name=name.upper(), encoding="utf-8-sig", newline="\r\n"
    ).stdout
    assert run_compile(spec, "--to", "REGEX").stdout == pattern
    assert (
        run_compile(f"\n{source}\n \n", "--to", "regex", name=name, encoding="utf-16").stdout
        == pattern
    )


def test_output_is_utf_8_in_any_locale(tmp_path):
    (file := tmp_path / "choice.json").write_text('["é"]', "utf-8")
    result = CliRunner("ascii").invoke(app, ["compile", "--to", "gbnf", str(file)])
    assert "é".encode() in result.stdout_bytes


def test_json_schema_target_prints_the_schema_unchanged(run_compile):
    result = run_compile(json.dumps({"guided_json": SCHEMA}), "--to", "json-schema")
    assert json.loads(result.stdout) == SCHEMA


@pytest.mark.parametrize(
    ("source", "options", "expected_message"),
    [
        ('{"type": "object",}', [], "line 1 column"),
        ('{"type": "objet"}', [], "objet"),
        ('{"name": "pet", "schema": {"type": "null"}}', [], "no schema keyword"),
        ('{"prompt": "Hi", "format": "json"}', [], "holds no constraint"),
        ('root ::= "a" (', [], "line 1"),
        ("\n", ["--from", "regex"], "contains no pattern"),
        ("[0-9]+", [], "pass --from regex"),
        ('root ::= "(" root ")" | "x"', ["--to", "regex"], "cannot be written as regex"),
        ('["a"]', ["--to", "json-schema"], "describes text"),
    ],
)
def test_compile_error_reports_its_cause(run_compile, source, options, expected_message):
    result = run_compile(source, *options)
    assert (result.exit_code, result.stdout) == (1, "")
    assert expected_message in result.stderr


def test_misspelt_keyword_is_reported_on_standard_error(run_compile):
    result = run_compile('{"type": "string", "enums": ["a"]}', "--to", "json-schema")
    assert (result.exit_code, json.loads(result.stdout)["type"]) == (0, "string")
    assert "`enums` at #, which has no effect: did you mean `enum`?" in result.stderr
