"""Rewrites a JSON Schema into the subset that a backend's grammar engine enforces."""

from dragoman.grammar.emitters.schema_subset.capabilities import (
    COMMON,
    LLAMACPP,
    OPENAI_STRICT,
    OUTLINES,
    XGRAMMAR,
    SchemaCapabilities,
)
from dragoman.grammar.emitters.schema_subset.writer import SchemaWriter, make_closed_object

__all__ = [
    "COMMON",
    "LLAMACPP",
    "OPENAI_STRICT",
    "OUTLINES",
    "XGRAMMAR",
    "SchemaCapabilities",
    "SchemaWriter",
    "make_closed_object",
]
