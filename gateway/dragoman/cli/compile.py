"""`dragoman compile`: converts a constraint to another format, without a server."""

import json
import sys
from typing import Annotated, Any, Literal

from typer import Argument, FileBinaryRead, Option, echo

from dragoman.cli.preconditions import exit_with_error
lazy from dragoman.conformance.loader import extract_pattern
lazy from dragoman.contract.errors import DragomanError
lazy from dragoman.contract.grammar_spec import GrammarSpec, JsonSchemaNode
lazy from dragoman.dialects.constraint_fields import ConstraintFields
lazy from dragoman.dialects.openai.common_fields import OpenAIRequest
lazy from dragoman.dialects.request_builder import compile_constraint_field
lazy from dragoman.grammar.compiler import CompiledConstraint, Constraint, ConstraintCompiler
lazy from dragoman.grammar.emitters.gbnf import to_gbnf
lazy from dragoman.grammar.emitters.inline_json import inline_json_nodes
lazy from dragoman.grammar.emitters.lark import to_lark
lazy from dragoman.grammar.json_schema.compiler import get_schema_notes
lazy from dragoman.grammar.json_schema.keywords import KEYWORD_VALUE_CHECKS
lazy from dragoman.grammar.parsers.grammar_spec import parse_grammar_spec
lazy from dragoman.grammar.regex.printer import to_regex

SourceFormat = Literal[
    "json-schema", "regex", "choice", "grammar", "response-format", "request", "spec"
]
TargetFormat = Literal["spec", "lark", "gbnf", "regex", "json-schema"]

_FORMAT_BY_SUFFIX: dict[str, SourceFormat] = {
    "gbnf": "grammar",
    "lark": "grammar",
    "regex": "regex",
}
_REQUEST_KEYS = ("nvext", "grammar", "messages", "prompt")
"""Keys that, like those of ConstraintFields, identify a JSON object as a request body."""


def run_compile_command(
    file: Annotated[FileBinaryRead, Argument(help="The constraint, or - for standard input.")],
    target: Annotated[TargetFormat, Option("--to", case_sensitive=False)] = "spec",
    source: Annotated[
        SourceFormat | None,
        Option(
            "--from",
            case_sensitive=False,
            help="A grammar is GBNF or Lark, a choice is a JSON list, a request has `guided_*`.",
            show_default="detected from the file's name and content",
        ),
    ] = None,
) -> None:
    """Print a constraint as a GrammarSpec, Lark, GBNF, a regex or a JSON Schema."""
    try:
        data = file.read()
        text = data.decode(json.detect_encoding(data))
        suffix = file.name.rpartition(".")[2].lower()
        source = source or _FORMAT_BY_SUFFIX.get(suffix) or _detect_format(text, suffix)
        compiled = _compile_text(text, source)
        for note in compiled.notes:
            print(f"dragoman: {file.name}: {note}", file=sys.stderr)
        output = _emit_spec(compiled.spec, target)
        echo(output.encode())  # UTF-8 in every locale, so that the output is valid as input.
    except (DragomanError, ValueError, RecursionError) as error:
        exit_with_error(f"{file.name}: {error}")


def _detect_format(text: str, suffix: str) -> SourceFormat:
    try:
        document = json.loads(text)
    except ValueError as error:
        if suffix == "json" or text.lstrip().startswith("{"):
            raise ValueError(f"is not JSON: {error}") from None
        if "::=" in text or "start" in text:
            return "grammar"
        raise ValueError("is not JSON, GBNF or Lark; for a regex, pass --from regex") from None
    match document:
        case list():
            return "choice"
        case {"version": _, "start": _}:
            return "spec"
        case {"type": "json_schema" | "json_object" | "structural_tag"}:
            return "response-format"
        case dict() if document.keys() & {*ConstraintFields.get_field_keys(), *_REQUEST_KEYS}:
            return "request"
        case dict() if document and not document.keys() & KEYWORD_VALUE_CHECKS.keys():
            raise ValueError("has no schema keyword; to allow any JSON, pass --from json-schema")
    return "json-schema"


def _compile_text(text: str, source: SourceFormat) -> CompiledConstraint:
    compiler = ConstraintCompiler()
    match source:
        case "spec":
            return CompiledConstraint(spec := parse_grammar_spec(text), get_schema_notes(spec))
        case "response-format":
            return _compile_text(f'{{"response_format": {text}}}', "request")
        case "request":
            constraints = OpenAIRequest.parse(text.encode()).collect_constraints()
            if not constraints:
                raise ValueError("holds no constraint in a field of OpenAI's routes")
            return compile_constraint_field(*constraints.popitem())
        case "json-schema":
            return compiler.compile(Constraint("json", text))
        case "regex":
            return compiler.compile(Constraint("regex", extract_pattern(text)))
    return compiler.compile(Constraint(source, text))


def _emit_spec(spec: GrammarSpec, target: TargetFormat) -> str:
    if target == "spec":
        return _format_json(json.loads(spec.serialized))
    if target == "json-schema":
        if not isinstance(spec.start, JsonSchemaNode):
            raise ValueError("describes text, not JSON, so it has no JSON Schema")
        return _format_json(spec.start.schema)
    spec, unenforced_keywords = (spec, ()) if target == "lark" else inline_json_nodes(spec)
    emit = to_gbnf if target == "gbnf" else to_regex
    if not (result := to_lark(spec) if target == "lark" else emit(spec)):
        raise ValueError(f"cannot be written as {target}")
    if result.fidelity != "exact":
        print(f"dragoman: this {target} is {result.fidelity} than the constraint", file=sys.stderr)
    if unenforced_keywords:
        keywords = ", ".join(unenforced_keywords)
        print(f"dragoman: this {target} does not enforce {keywords}", file=sys.stderr)
    return result.text.rstrip("\n")


def _format_json(document: Any) -> str:
    return json.dumps(document, indent=2, ensure_ascii=False)
