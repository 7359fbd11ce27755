"""The dialect registry. The server, the CLI and the generated docs all use it."""

from contextlib import suppress

from pydantic_core import from_json

from dragoman.contract.errors import InvalidRequest
from dragoman.dialects.llamacpp import LLAMACPP
from dragoman.dialects.ollama import OLLAMA
from dragoman.dialects.openai.routes import OPENAI
from dragoman.dialects.request_builder import RequestBuilder
from dragoman.dialects.tgi import TGI

DIALECTS = {dialect.name: dialect for dialect in (OPENAI, TGI, LLAMACPP, OLLAMA)}
DEFAULT_DIALECT = OPENAI
"""Formats the errors of Dragoman's own routes and of unknown paths."""


def parse_request(dialect_name: str, body: bytes) -> RequestBuilder:
    """Parse a body that has no path, as the dialect's first route that has its prompt field."""
    if dialect_name not in DIALECTS:
        names = ", ".join(DIALECTS)
        raise InvalidRequest(f"the dialect must be one of {names}, got {dialect_name!r}")
    routes = DIALECTS[dialect_name].generation_routes.values()
    request_types = [route.request_type for route in routes]
    with suppress(ValueError, TypeError):  # `parse` reports a body that is not a JSON object.
        document = from_json(body.decode("utf-8-sig"))
        prompt_keys = {"messages", "input", "prompt"}.intersection(document)
        request_types.sort(key=lambda candidate: not prompt_keys <= candidate.get_field_keys())
    return request_types[0].parse(body).create_builder()
