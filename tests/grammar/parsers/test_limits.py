"""A constraint at a size limit compiles. Beyond the limit, the error message states it."""

import pytest

from dragoman.grammar.emitters.gbnf import to_gbnf
from dragoman.grammar.runtime.verifier import find_matcher_violations
from tests.grammar.assertions import compile_source, get_compile_error


def make_rule_chain(rule_count, body):
    """Return `rule_count` GBNF rules. In `body`, NEXT stands for the name of the next rule."""
    lines = [f"r{i} ::= {body.replace('NEXT', f'r{i + 1}')}" for i in range(rule_count - 2)]
    return "\n".join(["root ::= r0", *lines, f'r{rule_count - 2} ::= "."'])


def make_recursive_branches(count):
    return " | ".join(f'"k{i}(" root ")"' for i in range(count))


@pytest.mark.parametrize(
    ("kind", "source", "text"),
    [
        ("choice", [f"option {i}" for i in range(20_000)], "option 19999"),
        ("regex", "ab" * 8192, "ab" * 8192),
        ("regex", "(a{100}b){100}", ("a" * 100 + "b") * 100),
        ("regex", "(" * 32 + "a" + ")b?" * 32, "abb"),
        ("grammar", "root ::= " + "(" * 64 + '"a"' + ' "b" | "c" root)' * 64, "ca" + "b" * 64),
        ("grammar", "start: " + "(" * 64 + '"a"' + ' "b")?' * 64, "bb"),
        ("grammar", make_rule_chain(3_000, '"(" NEXT ")" | "[" root "]" | "b"'), "(([b]))"),
        ("grammar", f'root ::= "." | {make_recursive_branches(2_100)}', "k2099(k7(.))"),
        ("grammar", 'root ::= "(" root ")" | list\nlist ::= "a," list | "a"', "a," * 5000 + "a"),
    ],
    ids=[
        "choices",
        "pattern-length",
        "counts",
        "pattern-nesting",
        "gbnf-nesting",
        "lark-nesting",
        "recursive-rules",
        "alternatives",
        "right-recursion",
    ],
)
def test_constraint_at_limit_compiles_and_matches(kind, source, text):
    violations = find_matcher_violations(compile_source(kind, source), [text, text + "!"])
    assert [violation is None for violation in violations] == [True, False]


@pytest.mark.parametrize(
    ("kind", "source", "message"),
    [
        ("choice", [], "at least one entry"),
        ("choice", list(map(str, range(20_001))), "at most 20000 entries, got 20001"),
        ("choice", ["a" * 1_000_001], "at most 1000000 characters in total"),
        ("choice", ["a", "b" * 100_001], "at most 100000 characters in one entry"),
        ("regex", "a|" + "b{9999}c" * 1500, "at most 100000 characters in the shortest match"),
        ("regex", "a" * 16_385, "at most 16384 characters, got 16385"),
        ("regex", "a{100000000}", "at most 10000, got 100000000"),
        ("regex", "(a{10000}){10000}", "at most 10000, got 100000000"),
        ("regex", "a{" + "9" * 5000 + "}", "at most 10000"),
        ("regex", "(" * 1000 + ")" * 1000, "at most 32 deep"),
        ("regex", "".join(f"(?=.*a{i})" for i in range(40)) + ".*", "at most 16 lookaheads"),
        ("regex", r"\p{L}" * 400, "at most 200000 ranges"),
        ("grammar", "root ::= " + "(" * 100_000, "at most 64 deep"),
        ("grammar", "#" * 1_000_001, "at most 1000000 characters"),
        ("grammar", "root ::= " + ". " * 100_001, "at most 100000 items"),
        ("grammar", make_rule_chain(10_001, "NEXT"), "at most 10000 rules"),
        ("grammar", f"root ::= [{''.join(map(chr, range(0x10000, 0x1A000, 2)))}]", "one class"),
        ("grammar", make_rule_chain(60, "NEXT NEXT"), "shortest match"),
        ("grammar", make_rule_chain(5, "NEXT{1000}"), "shortest match"),
        ("grammar", "start: " + "%json {} " * 129, "at most 128 JSON blocks"),
        ("grammar", 'start: %json {"a": ' + "[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "list",
)
def test_constraint_over_limit_is_rejected_with_the_limit(kind, source, message):
    assert message in get_compile_error(kind, source)


def test_exponential_rule_chain_is_not_inlined():
    spec = compile_source("grammar", make_rule_chain(200, '"a" NEXT | NEXT "b" | "c"'))
    assert find_matcher_violations(spec, ["aacbb"]) == [None]
    assert len(to_gbnf(spec).text) < 50_000
