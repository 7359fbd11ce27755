"""Converts a pydantic ValidationError into an InvalidRequest that names one field."""

from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails, from_json, to_json

from dragoman.contract.errors import InvalidRequest


def format_value(value: Any) -> str:
    """Return `value` as JSON for an error message, truncated to 80 characters."""
    text = to_json(value).decode()
    return text if len(text) <= 80 else f"{text[:77]}..."


def format_validation_error(validation_error: ValidationError, body: bytes) -> InvalidRequest:
    """Return the error for the first invalid top-level field of `body`."""
    errors = validation_error.errors(include_url=False)[:50]
    if errors[0]["type"] == "json_invalid":
        return InvalidRequest(f"the body is not valid JSON: {errors[0]['ctx']['error']}")
    document = from_json(body)
    if not isinstance(document, dict):
        return InvalidRequest(f"the body must be a JSON object, got {format_value(document)}")

    # Each branch of a union reports its own error. The error with the longest path comes from
    # the branch that the client most likely intended.
    candidates = [(_get_error_path(error, document), error) for error in errors]
    first_field = candidates[0][0][:1]
    candidates = [(path, error) for path, error in candidates if path[:1] == first_field]
    path, error = max(candidates, key=lambda pair: (len(pair[0]), not _is_type_error(pair[1])))
    field = "".join(f"[{key}]" if isinstance(key, int) else f".{key[:100]}" for key in path)[1:]
    if error["type"] == "missing":
        return InvalidRequest("is required", field=field)
    if error["type"] == "extra_forbidden":
        return InvalidRequest("is not a known field", field=field)
    branch_errors = [error]
    if _is_type_error(error):
        branch_errors = [other for other_path, other in candidates if other_path == path]
    requirements = " or ".join(dict.fromkeys(map(_describe_requirement, branch_errors)))
    return InvalidRequest(f"must {requirements}, got {format_value(error['input'])}", field=field)


def _describe_requirement(error: ErrorDetails) -> str:
    """Return the predicate of pydantic's message: "be a valid number"."""
    return (error["msg"].partition(" should ")[2] or error["msg"]).replace(" after validation", "")


def _is_type_error(error: ErrorDetails) -> bool:
    return error["type"].endswith("_type") or error["type"] == "literal_error"


def _get_error_path(error: ErrorDetails, document: Any) -> list[str | int]:
    """Return the location of `error` without the labels that pydantic adds for union branches."""
    path = []
    for key in error["loc"]:
        is_index = isinstance(document, list) and isinstance(key, int) and key < len(document)
        if is_index or (isinstance(document, dict) and key in document):
            path.append(key)
            document = document[key]
    return [*path, error["loc"][-1]] if error["type"] == "missing" else path
