"""The Matcher as the engine uses it: guards, forced completion and rollback."""

from random import Random
from unittest.mock import patch

import pytest

from benchmarks.random_walks import get_allowed_bytes
from dragoman.contract.errors import InvalidConstraint
from dragoman.grammar.compiler import Constraint, compile_constraint
from dragoman.grammar.regex import lexer
from dragoman.grammar.regex.lexer import RegexLexeme
from dragoman.grammar.runtime.matcher import BYTE_TOKENIZER, Matcher
from dragoman.text.tokenizer import Tokenizer
from tests.grammar.runtime.specs import PERSON_SCHEMA, SIDES_SCHEMA, embed_schema
from tests.grammar.schemas import compile_json_schema, is_accepted_verbatim, match_prefix
from tests.harness import SMALL_MODEL


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.load(SMALL_MODEL)


def find_completion(spec, text):
    return bytes(match_prefix(spec, text).compute_completion_tokens()).decode()


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (SIDES_SCHEMA, '["left", "l'),
        (SIDES_SCHEMA, '["left", "right", "über",'),
        ({"uniqueItems": True}, '[{"a": 1, "b": 2}, {"b": 2, "a": 1.0}'),
        ({"type": "object"}, '{"a": {"a": [{"a": 1}]}, "b": "a", "a"'),
        ({"type": "object"}, '{"a\\"": 1, "a\\""'),
        ({"patternProperties": {"^[ab]$": {}}, "additionalProperties": False}, '{"a": 1, "b": 1,'),
        ({"type": "integer", "minimum": 0, "maximum": 10**6, "multipleOf": 1024}, "9999"),
    ],
)
def test_guard_rejects_first_byte_that_has_no_completion(schema, text):
    matcher = match_prefix(compile_json_schema(schema), text[:-1])
    assert not matcher.consume_token(ord(text[-1]))
    assert all(map(matcher.consume_token, matcher.compute_completion_tokens()))
    assert matcher.is_accepting


def test_same_key_is_allowed_in_different_objects():
    text = '{"x": [{"y": 1, "a": 1}, {"y": 1, "a": {"y": 1, "a": ", ", ", ": 1}}], "a": ["a", "a"]}'
    assert is_accepted_verbatim(compile_json_schema({"type": "object"}), text)


def test_guards_handle_partial_utf8_character():
    assert not match_prefix(compile_json_schema(SIDES_SCHEMA), '["über", "').consume_token(
        "ü".encode()[0]
    )
    matcher = match_prefix(compile_json_schema({"type": "string"}), '"')
    assert matcher.consume_token(0xE2)
    assert len((b"\xe2" + bytes(matcher.compute_completion_tokens())).decode()) == 2


def test_value_rejected_by_guard_is_neither_accepting_nor_terminated():
    matcher = match_prefix(compile_json_schema({"type": "integer", "multipleOf": 7}), "1")
    assert not matcher.is_accepting
    assert not matcher.is_terminated
    assert matcher.compute_completion_tokens() == list(b"4")


def test_search_that_exceeded_budget_is_not_repeated_for_each_token(monkeypatch):
    monkeypatch.setattr(lexer, "_MAX_STEPS", 20_000)
    matcher = match_prefix(compile_json_schema({"type": "string", "minLength": 600}), '"')
    with patch.object(
        RegexLexeme,
        "_search_shortest_suffix",
        autospec=True,
        side_effect=RegexLexeme._search_shortest_suffix,
    ) as search:
        completions = [
            matcher.compute_completion_tokens()
            for _ in range(599)
            if matcher.consume_token(ord("a"))
        ]
    assert (completions[0], completions[-1]) == (None, list(b'0"'))
    assert search.call_count < 20


def test_completion_is_shortest_valid_suffix():
    spec = compile_json_schema(PERSON_SCHEMA)
    assert (
        find_completion(spec, '{"name": "A')
        == '0", "born": "0001-01-01", "sides": ["left", "über"]}'
    )
    assert find_completion(spec, '{"name": "Al", "n').startswith('ick": "", "born": "')
    assert find_completion(compile_json_schema({}), '[[{"a": [tr') == "ue]}]]"
    assert find_completion(compile_json_schema({"type": "object"}), '{"a": 1, "a') == '0": 0}'
    assert find_completion(compile_json_schema({"type": "object"}), "{}") == ""


@pytest.mark.parametrize(
    ("kind", "source", "text", "expected_completion"),
    [
        ("regex", r"(?=.*\d)[a-z0-9]{4}", "abc", "0"),
        ("regex", r"(\w+)-\1", "b-", "b"),
        ("choice", '["northwest", "north", "south"]', "n", "orth"),
        (
            "grammar",
            'root ::= sum\nsum ::= more "+1" | "(" sum ")" | "1"\nmore ::= sum',
            "((1+",
            "1))",
        ),
    ],
)
def test_completion_supports_regex_choice_and_grammar(kind, source, text, expected_completion):
    assert (
        find_completion(compile_constraint(Constraint(kind, source)), text) == expected_completion
    )


def test_guards_and_completion_apply_to_embedded_schema():
    spec = embed_schema(SIDES_SCHEMA | {"minItems": 1})
    assert is_accepted_verbatim(
        spec, '["left", "left"] {"a": 1, "a": 1}</think>["left"];</think>["left"];'
    )
    assert match_prefix(spec, '</think>["left"];</think>["left", "l') is None
    assert find_completion(spec, "hm") == '</think>["left"];'


def test_completion_encodes_marker_as_special_token(tokenizer):
    spec = embed_schema({"const": 1}, "<|im_start|>")
    matcher = Matcher.from_spec(spec, tokenizer.llguidance_tokenizer, tokenizer.special_tokens)
    assert matcher.compute_completion_tokens() == tokenizer.encode("<|im_start|>1;")


def test_constant_containing_special_token_matches_as_text(tokenizer):
    spec = compile_json_schema({"const": "a <|im_end|> b"})
    matcher = Matcher.from_spec(spec, tokenizer.llguidance_tokenizer, tokenizer.special_tokens)
    assert matcher.compute_forced_bytes() == b""
    assert not set(matcher.compute_forced_tokens()) & set(tokenizer.eos_ids)
    tokens = [tokenizer.encode(character)[0] for character in '"a <|im_end|> b"']
    assert all(map(matcher.consume_token, tokens))
    assert matcher.is_terminated


def test_mask_is_recomputed_after_rollback():
    lark = 'start: "a" one | "b" two\none: X %json {"const": 1}\ntwo: X %json {"const": 2}\nX: /x+/'
    matcher = match_prefix(compile_constraint(Constraint("grammar", lark)), "ax")
    assert bytes(get_allowed_bytes(matcher)) == b"1x"
    matcher.rollback(2)
    assert all(map(matcher.consume_token, b"bx"))
    assert bytes(get_allowed_bytes(matcher)) == b"2x"


def test_rollback_matches_replay_from_initial_state():
    initial_matcher, random = match_prefix(compile_json_schema(PERSON_SCHEMA), ""), Random(0)
    matcher, token_ids = initial_matcher.copy(), []
    for _ in range(200):
        if matcher.is_terminated or (token_ids and random.random() < 0.1):
            count = random.randint(1, min(len(token_ids), 6))
            matcher.rollback(count)
            del token_ids[-count:]
        reference = initial_matcher.copy()
        assert all(map(reference.consume_token, token_ids))
        if random.random() < 0.3:
            assert get_allowed_bytes(matcher) == get_allowed_bytes(reference)
            assert matcher.compute_completion_tokens() == reference.compute_completion_tokens()
        completion = reference.compute_completion_tokens()
        token = random.choice([completion[0], random.choice(get_allowed_bytes(reference))])
        is_accepted = matcher.consume_token(token)
        assert is_accepted == reference.consume_token(token)
        token_ids += [token] * is_accepted


def test_rejected_token_leaves_state_unchanged():
    matcher = match_prefix(compile_json_schema({"const": 12}), "1")
    assert not matcher.consume_token(ord("3"))
    assert not matcher.consume_token(BYTE_TOKENIZER.vocab_size + 5)
    assert matcher.consume_token(ord("2"))
    assert matcher.is_terminated


def test_llguidance_error_raises_instead_of_stopping():
    matcher = match_prefix(compile_json_schema({"const": 12}), "1")
    with pytest.raises(InvalidConstraint, match="cannot be enforced"):
        matcher.rollback(2)
