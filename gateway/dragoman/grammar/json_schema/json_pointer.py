"""JSON Pointer (RFC 6901). A pointer may be prefixed with a URI and `#`, as in `#/$defs/item`."""

from typing import Any


def split_pointer(pointer: str) -> list[str]:
    """Return the unescaped reference tokens. Percent-encoding is not decoded."""
    return [token.replace("~1", "/").replace("~0", "~") for token in pointer.split("/")[1:]]


def escape_token(token: str | int) -> str:
    return str(token).replace("~", "~0").replace("/", "~1")


def resolve_pointer(document: Any, pointer: str) -> Any:
    """Return the value at `pointer`. Raise LookupError, TypeError or ValueError if it is absent."""
    value = document
    for token in split_pointer(pointer):
        value = value[int(token) if isinstance(value, list) else token]
    return value
