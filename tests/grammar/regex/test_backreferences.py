"""Backreferences are enforced on every prefix, with the same matches as a backtracking engine."""

import json
import re
from itertools import product

import pytest

from dragoman.grammar.compiler import Constraint, compile_constraint
from dragoman.grammar.runtime.matcher import BYTE_TOKENIZER, Matcher
from dragoman.grammar.runtime.verifier import Verifier

# Each has a match of at most 3 more characters after every viable prefix of up to 2.
PATTERNS = [
    r"([ab]{1,2})-\1",
    r"([ab]{1,2})\1",
    r"(a|ab)(b?)-\2\1?",
    r"(?:([ab])\1)+",
    r"(?:([ab])-?)+\1",
    r"(?:(a)|(b))-(?:\1|\2\2)",
    r"(a)?b\1",
    r"([ab]?)-\1{2}",
    r"(?i)(a)-\1",
    r"([ab])(?!\1)[ab]",
    r"(?!.*(.).*\1)[ab-]{3}",
    r"(?=.*-)([ab]).?\1",
    r"([ab]+)\b-?\1",
    r"(.).*?\1$",
    r"((a)|b)\2?\1",
]
ALPHABET, MAX_LENGTH = "abA-", 5
TEXTS = [
    "".join(text) for length in range(MAX_LENGTH + 1) for text in product(ALPHABET, repeat=length)
]


def create_matcher(kind, source):
    return Matcher.from_spec(compile_constraint(Constraint(kind, source)), BYTE_TOKENIZER, {})


def create_string_matcher(**keywords):
    return create_matcher("json", json.dumps({"type": "string", **keywords}))


def consume_text(matcher, text):
    """Return a copy of `matcher` after `text`, or None if it rejects a byte."""
    matcher = matcher.copy()
    return matcher if all(map(matcher.consume_token, text.encode())) else None


def is_match(matcher, text):
    matcher = consume_text(matcher, text)
    return bool(matcher and matcher.is_accepting)


def iter_matches(matcher, prefix):
    """Yield the matches in `TEXTS` that start with `prefix`, which `matcher` has consumed."""
    if matcher.is_accepting:
        yield prefix
    for character in ALPHABET if len(prefix) < MAX_LENGTH else "":
        if matcher.consume_token(ord(character)):
            yield from iter_matches(matcher, prefix + character)
            matcher.rollback(1)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_matches_and_viable_prefixes_equal_those_of_python(pattern):
    matcher = create_matcher("regex", pattern)
    expected = [text for text in TEXTS if re.fullmatch(pattern, text)]
    assert sorted(iter_matches(matcher, "")) == sorted(expected)
    for prefix in (text for text in TEXTS if len(text) <= 2):
        is_viable = any(text.startswith(prefix) for text in expected)
        assert bool(consume_text(matcher, prefix)) == is_viable, prefix


@pytest.mark.parametrize("template", ["^(?:{})$", "{}"])
@pytest.mark.parametrize("pattern", [pattern for pattern in PATTERNS if "(?i)" not in pattern])
def test_schema_pattern_has_the_matches_of_the_validator(pattern, template):
    source = json.dumps({"type": "string", "pattern": template.format(pattern)})
    matcher = create_matcher("json", source)
    verifier = Verifier(compile_constraint(Constraint("json", source)))
    for text in (json.dumps(text) for text in TEXTS if len(text) <= 3 and "A" not in text):
        assert is_match(matcher, text) == (verifier.find_violation(text) is None), text


@pytest.mark.parametrize(
    ("keywords", "viable_prefix", "rejected_prefix"),
    [
        ({"pattern": r"^(\w+)-\1$", "maxLength": 9}, '"abcd', '"abcde'),
        ({"pattern": r"^(\w+)-\1$", "minLength": 10}, '"abcde-', '"abcd-'),
        ({"pattern": r"^(?=.{1,7}$)(\w+)-\1$"}, '"abc', '"abcd'),
        ({"pattern": r"^(.+)=\1$", "maxLength": 5}, r'"\"\t=\"\t"', r'"\"\t=\"\\'),
        ({"pattern": r"^(\w+)-\1$", "allOf": [{"pattern": r"^(.)\1"}]}, '"aab-aab"', '"ab'),
    ],
)
def test_prefix_without_a_valid_completion_is_rejected(keywords, viable_prefix, rejected_prefix):
    matcher = create_string_matcher(**keywords)
    assert consume_text(matcher, viable_prefix)
    assert not consume_text(matcher, rejected_prefix)


def test_first_byte_of_a_different_character_is_rejected():
    matcher = consume_text(create_matcher("regex", r"([é日])-\1"), "é-")
    assert not matcher.consume_token("日".encode()[0])
    assert matcher.consume_token("é".encode()[0])
    assert not matcher.consume_token("è".encode()[1])


def test_completion_repeats_a_long_group():
    text = "one föx, " * 50
    matcher = consume_text(create_matcher("regex", r"(.+)=\1"), text)
    assert bytes(matcher.compute_completion_tokens()).decode() == f"={text}"


def test_text_above_the_thread_budget_is_still_decided():
    verifier = Verifier(compile_constraint(Constraint("regex", r"(a*)(a*)(a*)-\3\2\1")))
    assert verifier.find_violation("a" * 40 + "-" + "a" * 40) is None
    assert verifier.find_violation("a" * 40 + "-" + "a" * 41)
