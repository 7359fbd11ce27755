"""Compiles a constraint as a request would, and asserts on its language or its error."""

import json

import pytest

from dragoman.contract.errors import InvalidConstraint
from dragoman.grammar.compiler import Constraint, compile_constraint
from dragoman.grammar.parsers.grammar_spec import parse_grammar_spec
from dragoman.grammar.runtime.verifier import Verifier, find_matcher_violations


def compile_source(kind, source):
    return compile_constraint(
        Constraint(kind, source if isinstance(source, str) else json.dumps(source))
    )


def assert_language(kind, source, accepted, rejected):
    """Check the texts with the Matcher, also after a serialization round trip, and the Verifier."""
    spec = compile_source(kind, source)
    reloaded = parse_grammar_spec(spec.serialized.decode())
    assert reloaded == spec
    texts = [*accepted, *rejected]
    verifier = Verifier(spec)
    for violations in (
        find_matcher_violations(spec, texts),
        find_matcher_violations(reloaded, texts),
        map(verifier.find_violation, texts),
    ):
        results = zip(texts, violations, strict=True)
        assert [text for text, violation in results if not violation] == accepted


def get_compile_error(kind, source):
    with pytest.raises(InvalidConstraint) as exc_info:
        compile_source(kind, source)
    return exc_info.value.message
