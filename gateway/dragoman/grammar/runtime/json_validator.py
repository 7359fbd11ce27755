"""Validates the text of a JSON document against a schema, and describes the first violation."""

from dataclasses import dataclass

from jsonschema_rs import ValidationError, ValidationErrorKind, Validator

from dragoman.contract.errors import ResourceLimitExceeded
from dragoman.grammar.json_schema.values import (
    MAX_DEPTH,
    JsonLimitExceeded,
    compute_nesting_depth,
    parse_json,
)


@dataclass(frozen=True, slots=True)
class JsonValidator:
    """Adds strict JSON parsing and error messages to a jsonschema-rs validator."""

    validator: Validator
    max_error_report_depth: int = MAX_DEPTH
    """A deeper invalid value gets a generic message, since locating its error is too slow."""

    def is_valid(self, text: str) -> bool:
        """Return False also if `text` exceeds a limit, for which `find_violation` raises."""
        try:
            return self.validator.is_valid(parse_json(text))
        except ValueError:
            return False

    def find_violation(self, text: str) -> str | None:
        try:
            value = parse_json(text)
        except JsonLimitExceeded as error:
            raise ResourceLimitExceeded(f"exceeds a limit of the JSON parser ({error})") from None
        except ValueError as error:
            return f"the text is not JSON: {error}"
        if self.validator.is_valid(value):
            return None
        try:
            if compute_nesting_depth(value) <= self.max_error_report_depth:
                self.validator.validate(value)
        except ValidationError as error:
            if isinstance(error.kind, ValidationErrorKind.BacktrackLimitExceeded):
                raise ResourceLimitExceeded("exceeds the regex engine's stack limit") from None
            path = "".join(f"/{segment}" for segment in error.instance_path)
            return f"at {path}: {error.message}" if path else error.message
        return "the value does not satisfy the schema"
