"""The fidelity that each emitter reports, and its workarounds for backend limitations."""

import re

import pytest

from dragoman.grammar.emitters.gbnf import to_gbnf
from dragoman.grammar.emitters.lark import to_lark
from dragoman.grammar.regex.printer import to_regex
from tests.grammar.assertions import compile_source
from tests.grammar.reference_recognizers import LlamaCppRecognizer

MANY_LOOKAHEADS = "".join(f"(?=.*{letter})" for letter in "abcdefghijklmn") + "[a-z]{20}"


@pytest.mark.parametrize(
    ("kind", "source", "fidelities"),
    [
        ("choice", ["a", "ab"], ["exact", "exact", "exact"]),
        ("regex", r"(?=.*\d)[a-z\d]{3}", ["exact", "exact", "exact"]),
        ("regex", MANY_LOOKAHEADS, ["exact", "wider", "wider"]),
        ("regex", r"(a|b)\1", ["wider", "wider", "wider"]),
        ("grammar", 'root ::= root "a" | "b" root | "c"', ["exact", "exact", "exact"]),
        ("grammar", 'root ::= "(" root ")" | "x"', ["exact", "exact", None]),
        ("grammar", 'start: %json {"type": "number"} "."', ["exact", None, None]),
        ("grammar", 'start: %regex {"substring_chars": "ab"} "b"', ["narrower", None, None]),
        ("grammar", 'start: %regex {"substring_chars": "abc"}', ["exact", None, None]),
    ],
)
def test_each_emitter_reports_its_fidelity(kind, source, fidelities):
    results = (emit(compile_source(kind, source)) for emit in (to_lark, to_gbnf, to_regex))
    assert [result and result.fidelity for result in results] == fidelities


def test_over_approximated_regex_drops_only_the_lookaheads():
    assert to_regex(compile_source("regex", MANY_LOOKAHEADS)).text == "[a-z]{20}"


def test_emitted_regex_expands_shorthand_classes_and_flags():
    assert to_regex(compile_source("regex", r"^\d\w+?(?i:k)$")).text == "[0-9][0-9A-Z_a-z]+[Kk]"


def test_gbnf_enforces_counts_above_llama_cpp_limit():
    recognizer = LlamaCppRecognizer(to_gbnf(compile_source("regex", "a{2001}b{0,2002}")).text)
    lengths = [(2001, 0), (2001, 2002), (2000, 0), (2001, 2003)]
    texts = ["a" * a_count + "b" * b_count for a_count, b_count in lengths]
    assert list(map(recognizer.is_accepted, texts)) == [True, True, False, False]


def test_gbnf_has_no_left_recursion_and_no_underscore():
    grammar = 'root ::= a_b "+" | "x"\na_b ::= root "*" root | "-"? root'
    text = to_gbnf(compile_source("grammar", grammar)).text
    assert "_" not in text
    recognizer = LlamaCppRecognizer(text)
    assert list(filter(recognizer.is_accepted, ["x*x+", "-x++", "x*+"])) == ["x*x+", "-x++"]


def test_many_choices_are_one_terminal_in_lark_and_a_trie_in_gbnf():
    spec = compile_source("choice", [f"item {i}" for i in range(3000)])
    assert len(to_lark(spec).text.splitlines()) == 2
    assert len(re.findall("item", to_gbnf(spec).text)) == 1
