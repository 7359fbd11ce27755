"""Token masks of the emitted Lark, from llguidance with a real vocabulary and default limits."""

import os
import subprocess
import sys

import pytest
from llguidance import LLMatcher

from dragoman.contract.grammar_spec import FreeText, GrammarSpec, Literal, Marker, Not, Sequence
from dragoman.grammar.emitters.lark import to_lark
from dragoman.grammar.emitters.lexing import partition
from dragoman.text.tokenizer import Tokenizer
from tests.grammar.assertions import compile_source
from tests.grammar.sample_grammars import SQL_LARK
from tests.harness import SMALL_MODEL

STATEMENTS_GBNF = """\
root ::= (statement ws)+
statement ::= "let" ws name ws "=" ws sum ";" | "return" ws sum ";" | name ws "=" ws sum ";"
            | "while" ws sum ws "do" ws root "end"
sum  ::= atom (ws ("+" | "-" | "or" | "and") ws atom)*
atom ::= name | [0-9]+ | name "(" (sum ("," ws sum)*)? ")" | "\\"" [^"]* "\\""
name ::= [a-zA-Z_] [a-zA-Z0-9_]*
ws   ::= [ \\n]*
"""
MARKUP_GBNF = 'root ::= (text | tag)*\ntext ::= [^<>]\ntag ::= "<b>" root "</b>" | "<br/>"'
COMMENTS_LARK = (
    'start: (sum ";")+\nsum: term (("+" | "-" | "*" | "/" | "mod") term)*\n'
    'term: CNAME | INT | "-" term | "*" term | "(" sum ")" | CNAME CNAME\n'
    "%import common (CNAME, INT, WS, C_COMMENT, CPP_COMMENT, SQL_COMMENT)\n"
    "%ignore WS\n%ignore C_COMMENT\n%ignore CPP_COMMENT\n%ignore SQL_COMMENT"
)


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.load(SMALL_MODEL)


def build_matcher(spec, tokenizer):
    lark = to_lark(spec, tokenizer.special_tokens).text
    return LLMatcher(tokenizer.llguidance_tokenizer, lark, log_level=0)


def get_mask_predicate(matcher):
    """Return a predicate for whether the current token mask allows a token id."""
    mask = int.from_bytes(matcher.compute_bitmask(), "little")
    assert not matcher.is_error(), matcher.get_error()
    return lambda token: bool(mask >> token & 1)


def can_generate(spec, tokenizer, tokens):
    """Return whether the mask allows each of `tokens` in turn and the final state accepts."""
    matcher = build_matcher(spec, tokenizer)
    for token in tokens:
        is_allowed = get_mask_predicate(matcher)
        if not (is_allowed(token) and matcher.consume_token(token)):
            return False
    return matcher.is_accepting()


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        (STATEMENTS_GBNF, 'let order = ending or f(x, "a b");\nwhile dot do returned = 1; end'),
        (SQL_LARK, "select selected, fromage -- the cheese\nfrom wherever where a <= 1.5;"),
        (COMMENTS_LARK, "long model / *other mod 2 /* a * b */ - -1; // the end\n"),
        (MARKUP_GBNF, "Some <b>bold and <b>bolder</b></b> text.<br/>"),
    ],
    ids=["statements-gbnf", "sql-lark", "comments-lark", "markup-gbnf"],
)
def test_masks_allow_identifiers_that_overlap_keywords(grammar, text, tokenizer):
    assert can_generate(compile_source("grammar", grammar), tokenizer, tokenizer.encode(text))


def test_emitted_lark_is_identical_across_processes():
    # Retaining objects between iterations changes the addresses, and so the hashes, of new ones.
    program = """
import sys
from dragoman.grammar.emitters.lark import to_lark
from dragoman.grammar.parsers import parse_grammar
retained = []
for iteration in range(30):
    retained.append([(object(), [index]) for index in range(37 * iteration)])
    print(repr(to_lark(parse_grammar(sys.argv[1]), exact=True).text))
"""
    grammar_with_conflicts = (
        'root ::= x+\nx ::= [a-z]+ "--" | "-" [a-z-]+ | "a-b" root "-" | [0-9]+ "-"+'
        ' | "-1" root "1-"'
    )
    command = [sys.executable, "-c", program, grammar_with_conflicts]
    outputs = [
        subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}, timeout=60)
        for seed in ("1", "2")
    ]
    assert len({line for output in outputs for line in output.splitlines()}) == 1


def test_over_budget_grammar_is_partitioned_at_whitespace(tokenizer, monkeypatch):
    monkeypatch.setattr(partition, "MAX_ANALYSIS_STEPS", 0)
    spec = compile_source("grammar", STATEMENTS_GBNF)
    assert to_lark(spec).fidelity == "narrower"
    assert can_generate(spec, tokenizer, tokenizer.encode("while dot do returned = a or f(b); end"))


def test_required_space_between_words_is_reported_as_narrower(tokenizer):
    spec = compile_source("grammar", STATEMENTS_GBNF)
    assert can_generate(spec, tokenizer, tokenizer.encode("while a do b=1;end"))
    assert not can_generate(spec, tokenizer, tokenizer.encode("whileadob=1;end"))
    assert (to_lark(spec).fidelity, to_lark(spec, exact=True).fidelity) == ("narrower", "exact")


def test_lexeme_that_overlaps_next_lexeme_is_split_exactly(tokenizer):
    spec = compile_source("grammar", 'root ::= [a-z]+ rest\nrest ::= "s(" root ")" | "s."')
    assert to_lark(spec).fidelity == "exact"
    assert can_generate(spec, tokenizer, tokenizer.encode("classes(sessions.)"))


def test_free_text_allows_only_its_marker_as_special_token(tokenizer):
    spec = GrammarSpec(Sequence((FreeText(("<repo_name>",)), Marker("<repo_name>"), Literal("x"))))
    assert can_generate(spec, tokenizer, tokenizer.encode("a < b<repo_name>x"))
    is_allowed = get_mask_predicate(build_matcher(spec, tokenizer))
    assert [text for text, token in tokenizer.special_tokens.items() if is_allowed(token)] == [
        "<repo_name>"
    ]


def test_negation_allows_no_special_token_except_eos(tokenizer):
    is_allowed = get_mask_predicate(build_matcher(GrammarSpec(Not(Literal("x"))), tokenizer))
    assert set(filter(is_allowed, tokenizer.special_tokens.values())) <= set(tokenizer.eos_ids)


@pytest.mark.parametrize(
    ("kind", "source"),
    [
        ("choice", ["a <|im_end|> b"]),
        ("regex", r"a <\|im_end\|> b"),
        ("grammar", 'root ::= "a <|im" rest " b"\nrest ::= "_end|>" ("(" rest ")")?'),
    ],
)
def test_literal_equal_to_special_token_is_matched_as_text(kind, source, tokenizer):
    matcher = build_matcher(compile_source(kind, source), tokenizer)
    assert not set(matcher.compute_ff_tokens()) & set(tokenizer.special_tokens.values())
    tokens = [tokenizer.encode(character)[0] for character in "a <|im_end|> b"]
    assert can_generate(compile_source(kind, source), tokenizer, tokens)
