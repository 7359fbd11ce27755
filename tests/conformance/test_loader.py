"""Loading cases from files, directories and Python modules."""

import bz2
import json
from compression import gzip, lzma, zstd
from pathlib import Path

import pytest

from dragoman.conformance import loader
from dragoman.conformance.case import Case, Instance
from dragoman.conformance.loader import load_cases
from dragoman.grammar.compiler import Constraint
from tests.harness import ROOT

ROWS = [
    {"name": "é", "schema": {"type": "integer"}, "tests": [{"valid": False, "data": "a\u2028b"}]},
    {"name": "word", "regex": "[a-z]+", "tests": [{"valid": True, "data": "cat"}]},
]
CASES = [
    Case("é", Constraint("json", '{"type": "integer"}'), (Instance('"a\u2028b"', False),)),
    Case("word", Constraint("regex", "[a-z]+"), (Instance("cat", True),)),
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ENCODED_FILES = {
    "cases.jsonl": LINES.encode(),
    "CASES.JSONL": ("\r\n" + LINES.replace("\n", "\r\n \r\n")).encode("utf-8-sig"),
    "joined.ndjson": b"".join(
        row.encode("utf-8-sig") for row in LINES.replace("\n", "\n\0").split("\0")
    ),
    "powershell.jsonl": LINES.encode("utf-16"),
    "lines.json": LINES.rstrip().encode(),
    "list.json": json.dumps(ROWS, indent=2).encode(),
    "cases.jsonl.gz": gzip.compress(LINES.encode()),
    "cases.jsonl.zst": zstd.compress(LINES.encode()),
    "cases.JSONL.XZ": lzma.compress(LINES.encode("utf-8-sig")),
    "cases.jsonl.bz2": bz2.compress(LINES.encode()),
}


@pytest.mark.parametrize("name", ENCODED_FILES)
def test_file_gives_same_cases_in_every_encoding_and_compression(tmp_path, name):
    (tmp_path / name).write_bytes(ENCODED_FILES[name])
    assert load_cases([tmp_path / name]) == load_cases([tmp_path]) == CASES


def test_directory_gives_each_case_a_unique_name(tmp_path):
    group = {"description": "small", "schema": True, "tests": [{"valid": True, "data": None}]}
    files = {
        "a/user.json": {"type": "object"},
        "b/user.json": {"type": "json_schema", "json_schema": {"name": "u", "schema": {}}},
        "official.json": [group, group],
        "tools.json": [
            {"type": "function", "function": {"name": "ring"}},
            {"type": "function", "name": "sing"},
        ],
        ".git/config.json": 1,
        "README.md": 1,
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(content))
    (tmp_path / "zip.REGEX").write_bytes(b"\xef\xbb\xbf[0-9]{5} \r\n\t\r\n")
    cases = load_cases([tmp_path])
    names = ["a/user", "u", "official: small", "official: small (2)", "ring", "sing", "zip"]
    assert [case.name for case in cases] == names
    assert cases[-1].constraint == Constraint("regex", "[0-9]{5} ")


async def test_documented_cases_pass(run_conformance):
    page = (ROOT / "docs/conformance.md").read_text("utf-8")
    Path("cases.jsonl").write_text(page.partition("```jsonl")[2].partition("```")[0])
    run = await run_conformance("cases.jsonl")
    assert run.verdicts == dict.fromkeys(("age", "zip", "mood"), "enforced")


MODELS_SOURCE = """
from __future__ import annotations
from pydantic import BaseModel, Field

class Pet(BaseModel):
    age: int = Field(ge=0)

class Owner(BaseModel):
    pets: list[Pet]
"""


@pytest.mark.parametrize(
    ("path", "names"),
    [
        ("zoo.kinds:Owner", ["Owner"]),
        ("zoo.kinds.Pet", ["Pet"]),
        ("zoo.kinds", ["Pet", "Owner"]),
        ("zoo/kinds.py", ["Pet", "Owner"]),
        ("zoo/kinds.py:Owner", ["Owner"]),
    ],
)
async def test_pydantic_models_are_loaded_by_import_path(run_conformance, path, names):
    Path("zoo").mkdir()
    Path("zoo/kinds.py").write_text(MODELS_SOURCE)
    assert (await run_conformance(path)).verdicts == dict.fromkeys(names, "enforced")


INVALID_FILES = {
    "comma.json": (b'{\n"type": "string",\n}', "is not JSON: Illegal trailing comma", "line 2"),
    "row.jsonl": (b'{"type": "null"}\n\n{"schema": {}, "tests": [{}]}', "line 3", "tests.0.valid"),
    "two.json": (b'{"schema": {}, "regex": "a"}', "exactly one of"),
    "nan.json": (b'{"const": NaN}', "NaN is not allowed"),
    "empty.json": (b"\n", "contains no cases"),
    "data.json": (b'{"age": 3}', "no JSON Schema keyword"),
    "number.json": (b"3", "3 is not an object"),
    "latin.json": (b'{"title": "\xe9"}', "can't decode byte 0xe9"),
    "deep.json": (b"[" * 100_000, "nested too deeply"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-9], "ended before"),
    "plain.jsonl.xz": (LINES.encode(), "format not supported"),
    "plain.jsonl.zst": (LINES.encode(), "Unknown frame descriptor"),
    "large.json.gz": (gzip.compress(b" " * (2 << 20)), "larger than 1 MiB"),
    "broken.py": (b"raise RuntimeError('no database')", "RuntimeError: no database"),
    "missing.json": (None, "no such file"),
    "json:Missing": (None, "has no attribute 'Missing'"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
async def test_invalid_file_error_names_path_and_cause(run_conformance, monkeypatch, name):
    monkeypatch.setattr(loader, "MAX_FILE_BYTES", 1 << 20)
    content, *causes = INVALID_FILES[name]
    if content is not None:
        Path(name).write_bytes(content)
    run = await run_conformance(name)
    assert (run.exit_code, run.stdout) == (2, "")
    assert [part for part in (name, *causes) if part not in run.stderr] == []
