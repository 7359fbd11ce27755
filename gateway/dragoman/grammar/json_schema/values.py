"""JSON values: strict parsing with exact numbers, JSON Schema equality, and number formatting."""

import json
import sys
from collections import Counter
from collections.abc import Hashable
from decimal import Decimal
from typing import Any, NoReturn

MAX_DEPTH = 128
MAX_DECIMAL_CHARACTERS = 1_000
MAX_EXPONENT = 1_000

Numeric = int | float | Decimal

quote_string = json.encoder.encode_basestring


class JsonLimitExceeded(ValueError):
    """The text exceeds a limit of the parser, and may still be valid JSON."""


def parse_json(text: str) -> Any:
    """Parse `text`, with non-integers as Decimal.

    Raise ValueError for input that JSON parsers disagree on, such as NaN or a duplicate key.
    """
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise JsonLimitExceeded(
            f"arrays and objects are nested more than {MAX_DEPTH} deep"
        ) from None
    except ValueError as error:
        if "int_max_str_digits" in str(error):  # A `parse_int` hook would slow down every integer.
            digit_count = sys.get_int_max_str_digits()
            raise JsonLimitExceeded(f"an integer has more than {digit_count} digits") from None
        raise
    # The bracket count is an upper bound on the depth, and is cheaper to compute.
    if text.count("[") + text.count("{") > MAX_DEPTH and compute_nesting_depth(value) > MAX_DEPTH:
        raise JsonLimitExceeded(f"arrays and objects are nested more than {MAX_DEPTH} deep")
    if not text.isascii() or "\\u" in text:
        json.dumps(value, ensure_ascii=False, default=str).encode()  # Raises on a lone surrogate.
    return value


def compute_nesting_depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [
            child
            for container in level
            for child in (container.values() if isinstance(container, dict) else container)
        ]
    return depth


def to_decimal(number: Numeric) -> Decimal:
    """Convert a float by its shortest repr, which is the decimal that the schema's author wrote."""
    return Decimal(repr(number) if isinstance(number, float) else number)


def convert_large_floats(value: Any) -> Any:
    """Replace floats above 2**53 by integers. jsonschema-rs reads 1e23 as less than 10**23."""
    if type(value) is float:
        return int(to_decimal(value)) if abs(value) > 2**53 else value
    if type(value) is dict:
        return {key: convert_large_floats(item) for key, item in value.items()}
    return list(map(convert_large_floats, value)) if type(value) is list else value


def get_json_type(value: Any) -> str:
    """Return the JSON type name of `value`. An integer is a `number`."""
    return _JSON_TYPES[type(value)]


def make_equality_key(value: Any) -> Hashable:
    """Return a key with JSON Schema equality: 1 equals 1.0 but not true; key order is ignored."""
    match value:
        case bool():
            return bool, value
        case float():
            return to_decimal(value)
        case list():
            return list, *map(make_equality_key, value)
        case dict():
            return frozenset((key, make_equality_key(item)) for key, item in value.items())
    scalar: Hashable = value
    return scalar


def format_positional(number: Numeric) -> str:
    """Format `number` without an exponent and without trailing fraction zeros."""
    text = f"{to_decimal(number):f}" if number else "0"
    return text.rstrip("0").rstrip(".") if "." in text else text


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(properties := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object repeats the key {quote_string(key[:64])}")
    return properties


def _parse_decimal(text: str) -> Decimal:
    if len(text) > MAX_DECIMAL_CHARACTERS:
        raise JsonLimitExceeded(f"a number has more than {MAX_DECIMAL_CHARACTERS} characters")
    if abs(int(text.lower().partition("e")[2] or 0)) > MAX_EXPONENT:
        raise JsonLimitExceeded(
            f"a number has an exponent outside -{MAX_EXPONENT} to {MAX_EXPONENT}"
        )
    return Decimal(text)


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


_DECODER = json.JSONDecoder(
    object_pairs_hook=_build_object, parse_float=_parse_decimal, parse_constant=_reject_constant
)
_JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    str: "string",
    int: "number",
    float: "number",
    Decimal: "number",
    list: "array",
    dict: "object",
}
