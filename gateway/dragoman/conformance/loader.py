"""Loads cases from files, directories and the pydantic models of Python modules."""

import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from compression import bz2, gzip, lzma, zlib, zstd
from dataclasses import replace
from importlib.util import module_from_spec, spec_from_file_location
from operator import attrgetter
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, Literal, NoReturn

from jsonschema import Draft202012Validator
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from dragoman.conformance.case import Case, Function, Instance, SetupError, ToolCallConstraint
from dragoman.contract.grammar_spec import Schema
from dragoman.grammar.compiler import Constraint

MAX_FILE_BYTES = 256 << 20

_OPENERS_BY_SUFFIX: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
}
_TEXT_KINDS_BY_SUFFIX: dict[str, Literal["regex", "grammar"]] = {
    ".regex": "regex",
    ".gbnf": "grammar",
    ".lark": "grammar",
}
_CASE_FILE_SUFFIXES = (".json", ".jsonl", ".ndjson", *_TEXT_KINDS_BY_SUFFIX)
_SCHEMA_KEYWORDS = {
    *Draft202012Validator.VALIDATORS,
    *("$schema", "$id", "$defs", "definitions", "title"),
}
_CONSTRAINT_KEYS = ("schema", "regex", "choice", "grammar", "tools")
_IMPORT_PATH = re.compile(r"(?P<file>.+\.py)(:(?P<name>[\w.]+))?|[\w.]+(:[\w.]+)?")
_WHITESPACE = re.compile(r"[\s\ufeff]*")  # Concatenated files keep their byte order marks.


def load_cases(paths: Iterable[str | Path]) -> list[Case]:
    """Return the cases, with unique names that do not depend on the location of `paths`."""
    cases: list[Case] = []
    name_counts = Counter[str]()
    for path in paths:
        previous_count = len(cases)
        for case in _load_path(str(path)):
            name_counts[case.name] += 1
            count = name_counts[case.name]
            cases.append(replace(case, name=f"{case.name} ({count})") if count > 1 else case)
        if len(cases) == previous_count:
            raise SetupError(f"{path}: contains no cases")
    return cases


def _load_path(argument: str) -> Iterator[Case]:
    path = Path(argument)
    if path.is_dir():
        for file in sorted(path.rglob("*")):
            relative_path = file.relative_to(path)
            is_hidden = any(part.startswith(".") for part in relative_path.parts)
            if _get_suffix(file) in _CASE_FILE_SUFFIXES and file.is_file() and not is_hidden:
                yield from _load_file(file, relative_path.as_posix())
    elif path.exists() and path.suffix != ".py":
        yield from _load_file(path, path.name)
    elif _get_suffix(path) not in _CASE_FILE_SUFFIXES and (
        import_path := _IMPORT_PATH.fullmatch(argument)
    ):
        yield from _import_models(import_path)
    else:
        raise SetupError(f"{argument}: no such file or directory")


def _strip_compression_suffix(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _OPENERS_BY_SUFFIX else path


def _get_suffix(path: Path) -> str:
    return _strip_compression_suffix(path).suffix.lower()


def _load_file(path: Path, name: str) -> Iterator[Case]:
    name, location = _strip_compression_suffix(Path(name)).with_suffix("").as_posix(), str(path)
    try:
        with _OPENERS_BY_SUFFIX.get(path.suffix.lower(), open)(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"is larger than {MAX_FILE_BYTES >> 20} MiB")
        text = data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
        if kind := _TEXT_KINDS_BY_SUFFIX.get(_get_suffix(path)):
            yield Case(name, Constraint(kind, extract_pattern(text) if kind == "regex" else text))
            return
        for line_number, value in _iter_json_values(text):
            location = f"{path}, line {line_number}"
            for entry in value if isinstance(value, list) else [value]:
                yield _parse_case(entry, name)
            location = str(path)
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(map(str, first_error["loc"]))
        raise SetupError(f"{location}: `{key}`: {first_error['msg']}") from None
    except json.JSONDecodeError as error:
        raise SetupError(f"{location}: is not JSON: {error}") from None
    except RecursionError:
        raise SetupError(f"{location}: is nested too deeply") from None
    except (OSError, EOFError, ValueError, lzma.LZMAError, zlib.error, zstd.ZstdError) as error:
        raise SetupError(f"{location}: {getattr(error, 'strerror', None) or error}") from None


def extract_pattern(text: str) -> str:
    """Return the regex in a file, without surrounding blank lines but with all other spaces."""
    lines = re.split(r"\r?\n", text)
    if not (non_blank_indices := [index for index, line in enumerate(lines) if line.strip()]):
        raise ValueError("contains no pattern")
    return "\n".join(lines[non_blank_indices[0] : non_blank_indices[-1] + 1])


def _iter_json_values(text: str) -> Iterator[tuple[int, Any]]:
    """Yield each of the concatenated JSON values in `text`, with the line on which it starts."""

    def reject_constant(constant: str) -> NoReturn:
        raise json.JSONDecodeError(f"{constant} is not allowed, in the value at", text, start)

    decoder = json.JSONDecoder(parse_constant=reject_constant)
    line_number, start, end = 1, 0, 0
    while (whitespace := _WHITESPACE.match(text, end)) and whitespace.end() < len(text):
        line_number += text.count("\n", start, start := whitespace.end())
        value, end = decoder.raw_decode(text, start)
        yield line_number, value


class _StrictModel(BaseModel):
    model_config = ConfigDict(strict=True)


class _TestEntry(_StrictModel):
    valid: bool
    data: Any


class _FunctionEntry(_StrictModel):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {"type": "object"}


class _ToolEntry(_StrictModel):
    function: _FunctionEntry


class _CaseEntry(_StrictModel):
    """A case, or a group of the official JSON Schema test suite, named by its `description`."""

    name: str | None = None
    description: str | None = None
    schema_: Schema | None = Field(None, alias="schema")
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    tools: list[_ToolEntry] | None = Field(None, min_length=1)
    prompt: str | None = None
    tests: list[_TestEntry] | None = None

    def build_case(self, file_name: str) -> Case:
        name = self.name or (f"{file_name}: {self.description}" if self.description else file_name)
        prompts = (self.prompt,) if self.prompt else ()
        return Case(name, self._build_constraint(), tuple(self._iter_instances()), prompts)

    def _build_constraint(self) -> Constraint | ToolCallConstraint:
        candidates = [
            self.schema_ is not None and Constraint("json", _dump_json(self.schema_)),
            self.regex is not None and Constraint("regex", self.regex),
            self.choice is not None and Constraint("choice", _dump_json(self.choice)),
            self.grammar is not None and Constraint("grammar", self.grammar),
            self.tools
            and ToolCallConstraint(tuple(Function(**dict(tool.function)) for tool in self.tools)),
        ]
        match list(filter(None, candidates)):
            case [Constraint() | ToolCallConstraint() as constraint]:
                return constraint
        raise ValueError(f"a case must have exactly one of {', '.join(_CONSTRAINT_KEYS)}")

    def _iter_instances(self) -> Iterator[Instance]:
        for test in self.tests or ():
            if self.schema_ is not None:
                yield Instance(_dump_json(test.data), test.valid)
            elif isinstance(test.data, str) and not self.tools:
                yield Instance(test.data, test.valid)
            else:
                raise ValueError("`tests` need a `schema`, or string `data` and no `tools`")


def _parse_case(entry: object, file_name: str) -> Case:
    match entry:
        case {"type": "json_schema", "json_schema": dict(definition)}:
            return _parse_case(definition, file_name)
        case {"type": "function", "function": {"name": name}}:
            return _parse_case({"name": name, "tools": [entry]}, file_name)
        case {"type": "function", "name": _}:  # The Responses API's format.
            return _parse_case({"type": "function", "function": entry}, file_name)
        case dict() if entry.keys() & {*_CONSTRAINT_KEYS, "tests"}:
            return _CaseEntry.model_validate(entry).build_case(file_name)
        case dict() if entry and not entry.keys() & _SCHEMA_KEYWORDS:
            raise ValueError("is neither a case nor a schema: it has no JSON Schema keyword")
        case dict() | bool():
            return Case(file_name, Constraint("json", _dump_json(entry)))
    raise ValueError(f"is neither a case nor a schema: {_dump_json(entry)[:40]} is not an object")


def _dump_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _import_models(path: re.Match[str]) -> list[Case]:
    """Return a case for each pydantic model in `package.module` or `file.py`, or for `:Name`."""
    original_sys_path = list(sys.path)
    sys.path.insert(0, "")
    try:
        imported = (
            _import_file(Path(path["file"]), path["name"])
            if path["file"]
            else resolve_name(path[0])
        )
        models = _list_models(imported) if isinstance(imported, ModuleType) else [imported]
        return [
            Case(model.__name__, Constraint("json", _dump_json(TypeAdapter(model).json_schema())))
            for model in models
        ]
    except Exception as error:  # Importing runs the user's code, which may raise anything.
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise SetupError(
            f"{path[0]}: is neither a case file nor an importable model: {cause}"
        ) from None
    finally:
        sys.path[:] = original_sys_path


def _import_file(file: Path, name: str | None) -> Any:
    sys.path.insert(0, str(file.parent))
    spec = spec_from_file_location(f"dragoman_cases_{file.stem}", file)
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return attrgetter(name)(module) if name else module


def _list_models(module: ModuleType) -> list[type[BaseModel]]:
    return [
        value
        for value in vars(module).values()
        if isinstance(value, type(BaseModel))
        and issubclass(value, BaseModel)
        and value.__module__ == module.__name__
    ]
