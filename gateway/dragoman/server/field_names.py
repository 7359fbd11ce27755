"""Makes field paths safe to log. A path can include a client's own keys, which are input."""

import re
from functools import cache

from dragoman.dialects.request_model import WireModel

_SEGMENT = re.compile(r"(\w+)(?:\[[0-9]{1,5}\])*")


def sanitize_field_path(path: str) -> str:
    """Return `path` up to its first key that no request model declares, which becomes `*`."""
    segments = path.split(".")
    for index, segment in enumerate(segments):
        if not ((match := _SEGMENT.fullmatch(segment)) and match[1] in _collect_declared_keys()):
            return ".".join([*segments[:index], "*"])
    return path


@cache
def _collect_declared_keys() -> frozenset[str]:
    models = [WireModel]
    for model in models:
        models += model.__subclasses__()
    return frozenset(
        field.alias or name for model in models for name, field in model.model_fields.items()
    )
