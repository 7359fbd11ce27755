"""Test oracles that validate outputs independently of the compiler, GrammarValidator excepted."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jsonschema
import jsonschema_rs
import regex
from pydantic_core import from_json
from referencing import Registry

from dragoman.conformance.case import ToolCallConstraint
from dragoman.contract.errors import DragomanError, InvalidConstraint
from dragoman.contract.grammar_spec import GrammarSpec, Schema
from dragoman.grammar.compiler import Constraint, compile_constraint
from dragoman.grammar.json_schema.resolved_schema import ResolvedSchema
from dragoman.grammar.runtime.matcher import BYTE_TOKENIZER, Matcher

MATCH_TIMEOUT_SECONDS = 1.0
MAX_BACKTRACKING_CHARACTERS = 20

_LOOKAROUND_PATTERN = re.compile(r"\(\?<?[=!]|\\[bB]")
_MONOTONIC_KEYWORDS = {"type", "maxLength", "maxItems", "maxProperties", "additionalProperties"}
"""Keywords whose violation by a prefix persists in every continuation."""


class ValidatorError(Exception):
    """A validator does not support a constraint, or timed out on a text."""


class Validator:
    """Validates texts against one constraint. Each method returns a message, or None."""

    def find_violation(self, text: str) -> str | None:
        """Describe how the complete `text` violates the constraint."""
        raise NotImplementedError

    def find_prefix_violation(self, text: str) -> str | None:
        """Describe a violation in the truncated `text` that no continuation can remove."""
        raise NotImplementedError

    def find_disagreement(self, text: str) -> str | None:
        """Describe a secondary validator's result on the complete `text`, if it differs."""
        return None


def create_validator(constraint: Constraint, equivalent_regex: str | None = None) -> Validator:
    match constraint.kind:
        case "json":
            return SchemaValidator(json.loads(constraint.source))
        case "regex":
            # Apply the compiler's size limits first: `regex` unrolls counted repetitions.
            _compile_spec(constraint)
            return RegexValidator(constraint.source)
        case "choice":
            return ChoiceValidator(json.loads(constraint.source))
    if equivalent_regex:
        return RegexValidator(equivalent_regex)
    return GrammarValidator(_compile_spec(constraint))


def _compile_spec(constraint: Constraint) -> GrammarSpec:
    try:
        return compile_constraint(constraint)
    except DragomanError as error:
        raise ValidatorError(str(error)) from None


class SchemaValidator(Validator):
    """Validates with jsonschema-rs, asserting formats, and cross-checks with jsonschema.

    Neither library fetches a remote `$ref`.
    """

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        """With `nullable` and contradicted formats rewritten, which neither library supports."""
        with suppress(InvalidConstraint, RecursionError):
            self.schema = ResolvedSchema(schema).standard_schema
        try:
            self._validator = jsonschema_rs.validator_for(
                self.schema, offline=True, validate_formats=True
            )
        except ValueError as error:
            raise ValidatorError(str(error).partition("\n")[0]) from None

    def find_violation(self, text: str) -> str | None:
        try:
            value = from_json(text, allow_inf_nan=False)
        except (ValueError, TypeError) as error:
            return f"not JSON: {error}"
        return next(map(_format_error, self._validator.iter_errors(value)), None)

    def find_prefix_violation(self, text: str) -> str | None:
        if not (violation := self.find_violation(text)) or not violation.startswith(
            "not JSON: EOF"
        ):
            return violation
        try:
            partial_value = from_json(text, allow_partial="trailing-strings")
        except ValueError:
            return None
        return next(
            map(_format_error, filter(_is_permanent, self._validator.iter_errors(partial_value))),
            None,
        )

    def find_disagreement(self, text: str) -> str | None:
        """Skip formats, since jsonschema lacks many, and regexes that it may backtrack on."""
        try:
            value, schema_text = json.loads(text), json.dumps(self.schema)
            primary_error = next(self._validator.iter_errors(value), None)
            if primary_error and primary_error.kind.name == "format":
                return None
            if (
                '"pattern' in schema_text
                and _get_max_string_length(value) > MAX_BACKTRACKING_CHARACTERS
            ):
                return None
            validator_class = jsonschema.validators.validator_for(self.schema)
            secondary_error = next(
                validator_class(self.schema, registry=Registry()).iter_errors(value), None
            )
        except Exception:  # jsonschema raises arbitrary types on unsupported schemas.
            return None
        if (primary_error is None) == (secondary_error is None):
            return None
        message = secondary_error.message if secondary_error else "it accepts the output"
        return f"jsonschema disagrees: {message}"


def _format_error(error: jsonschema_rs.ValidationError) -> str:
    path = "".join(f"/{key}" for key in error.instance_path)
    return f"{error.kind.name}{path and f' at {path}'}: {error.message}"


def _is_permanent(error: jsonschema_rs.ValidationError) -> bool:
    """Return whether `error` on a JSON prefix persists in every continuation.

    A later property can change the result of `if`, and an exponent can make a fraction an integer.
    """
    is_undecided = {"then", "else"} & {*error.evaluation_path} or isinstance(error.instance, float)
    return error.kind.name in _MONOTONIC_KEYWORDS and not is_undecided


def _get_max_string_length(value: Any) -> int:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return max(map(_get_max_string_length, value), default=0)
    return len(value) if isinstance(value, str) else 0


class RegexValidator(Validator):
    """Accepts a match in ASCII or Unicode mode, since servers differ on `\\d` and `\\w`."""

    def __init__(self, pattern: str) -> None:
        try:
            self._patterns = [regex.compile(pattern, flags) for flags in (regex.A, regex.U)]
        except (regex.error, ValueError, RecursionError) as error:
            raise ValidatorError(str(error)) from None
        self._can_validate_prefixes = not _LOOKAROUND_PATTERN.search(pattern)

    def find_violation(self, text: str) -> str | None:
        return None if self._is_match(text, partial=False) else "does not match"

    def find_prefix_violation(self, text: str) -> str | None:
        is_dead_end = self._can_validate_prefixes and not self._is_match(text, partial=True)
        return "is not a prefix of any match" if is_dead_end else None

    def _is_match(self, text: str, partial: bool) -> bool:
        try:
            return any(
                pattern.fullmatch(text, partial=partial, timeout=MATCH_TIMEOUT_SECONDS)
                for pattern in self._patterns
            )
        except TimeoutError:
            raise ValidatorError(f"matching timed out after {MATCH_TIMEOUT_SECONDS:g} s") from None


class ChoiceValidator(Validator):
    """Requires a text to equal one of `choices`."""

    def __init__(self, choices: Sequence[str]) -> None:
        self._choices = choices

    def find_violation(self, text: str) -> str | None:
        return None if text in self._choices else "is not one of the choices"

    def find_prefix_violation(self, text: str) -> str | None:
        is_prefix = any(choice.startswith(text) for choice in self._choices)
        return None if is_prefix else "is not a prefix of any choice"


class GrammarValidator(Validator):
    """Uses Dragoman's own Matcher, because no independent library parses both GBNF and Lark."""

    def __init__(self, spec: GrammarSpec) -> None:
        self._initial_matcher = Matcher.from_spec(spec, BYTE_TOKENIZER, {})

    def find_violation(self, text: str) -> str | None:
        matcher = self._initial_matcher.copy()
        is_valid = all(map(matcher.consume_token, text.encode())) and matcher.is_accepting
        return None if is_valid else "does not match the grammar"

    def find_prefix_violation(self, text: str) -> str | None:
        is_prefix = all(map(self._initial_matcher.copy().consume_token, text.encode()))
        return None if is_prefix else "is not a prefix of any text in the grammar"


class ToolCallValidator:
    """Validates the count, names and arguments of the tool calls in one output."""

    def __init__(self, constraint: ToolCallConstraint) -> None:
        self._allows_parallel_calls = constraint.allows_parallel_calls
        self._validators = {
            function.name: SchemaValidator(function.parameters)
            for function in constraint.functions
            if constraint.required_name in (None, function.name)
        }

    def find_violation(self, calls: Sequence[tuple[str, str]], is_truncated: bool) -> str | None:
        """Validate (name, arguments) pairs. A truncated output may hold a call not yet parsed."""
        if not (calls or is_truncated):
            return "a call was required and none was made"
        if len(calls) > 1 and not self._allows_parallel_calls:
            return f"{len(calls)} calls were made where one is allowed"
        for name, arguments in calls:
            if not (validator := self._validators.get(name)):
                return f"{name!r} may not be called"
            validate = validator.find_prefix_violation if is_truncated else validator.find_violation
            if violation := validate(arguments):
                return f"the arguments of {name!r}: {violation}"
        return None
