"""The GBNF parser."""

import pytest

from tests.grammar.assertions import assert_language, compile_source, get_compile_error
from tests.grammar.sample_grammars import ARITHMETIC_GBNF


@pytest.mark.parametrize(
    ("grammar", "accepted", "rejected"),
    [
        (ARITHMETIC_GBNF, ["1", "(a1 +\n2)-b"], ["1a", "(1", ""]),
        ("root ::= . .", ["\n🦔"], ["a"]),
        (r'root ::= "\u00e9\x41\U0001F994\t\"\\\[\]"', ['éA🦔\t"\\[]'], ["e"]),
        (r"root ::= [^\n\]a-c] [-a] [a-] [\-^]", ["d--^", "éaa-"], ["b--^", "]--^"]),
        ('root ::= "ab"{2} "c"{1,} "d"{ 0 , 1 } "e"{0}', ["ababccd"], ["abbc", "ababce"]),
        ('root ::= "a"+? "b"{2}{2}', ["bbbb", "aabbbb"], ["bb"]),
        ('root ::= | "a"', ["", "a"], ["aa"]),
        ('root ::= "#" # "b"\n', ["#"], ["#b"]),
        ('root ::=\n  "a" |\n  "b"\n  | (\n "c" # note\n "d" )', ["a", "b", "cd"], ["c"]),
        ('root ::= stem "s#"\nstem ::= [a-z]{1,5}', ["abs#", "ssssss#"], ["s#"]),
        (
            'root ::= a-b a_b foo Foo start\na-b ::= "1"\na_b ::= "2"\n'
            'foo ::= "3"\nFoo ::= "4"\nstart ::= "5"',
            ["12345"],
            ["11335"],
        ),
        ('root ::= root "," "x" | "x"', ["x,x,x"], ["x,"]),
        ('root ::= "a" root "b" | ""', ["", "aabb"], ["aab", "abab"]),
        ('root ::= "a" root "a" | "b" root "b" | [ab]?', ["abba", "aabaa"], ["abab"]),
        ("root ::= <think> !</think>* </think> [0-9]", ["<think>a<b</think>1"], ["<think>1"]),
        ('root ::= "a"\nunused ::= unused', ["a"], [""]),
        ("root ::= [a-z]{2001,2002}", ["a" * 2002], ["a" * 2000, "a" * 2003]),
    ],
)
def test_gbnf_follows_llama_cpp_semantics(grammar, accepted, rejected):
    assert_language("grammar", grammar, accepted, rejected)


@pytest.mark.parametrize(
    "source",
    [
        "\ufeff" + ARITHMETIC_GBNF,
        ARITHMETIC_GBNF.replace("\n", "\r\n"),
        ARITHMETIC_GBNF.replace("\n", "\r"),
        f"\n\n{ARITHMETIC_GBNF}\n \n",
    ],
    ids=["bom", "crlf", "cr", "blank-lines"],
)
def test_bom_and_line_endings_do_not_change_the_spec(source):
    assert compile_source("grammar", source) == compile_source("grammar", ARITHMETIC_GBNF)


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ('a ::= "x"', "missing start rule `root`"),
        ('root ::= "a"\r\n  b', "line 2, column 3: `b` is not defined"),
        ('root ::= "a"\nroot ::= "b"', "line 2, column 1: `root` is already defined, at line 1"),
        ('root ::= "a', "line 1, column 10: this string is never closed"),
        ("root ::= [a", "line 1, column 10: this [ is never closed"),
        ('root ::= ("a"\nb ::= "b"', "line 1, column 10: this ( is never closed"),
        ('root ::= "a")', "line 1, column 13: expected a rule"),
        (r"root ::= [\d]", r"line 1, column 11: \d is an unknown or incomplete escape"),
        ("root ::= [z-a]", "line 1, column 11: the range 'z' to 'a' is out of order"),
        ("root ::= *", "line 1, column 10: expected a string, a class, a name or a group"),
        ("root ::= <[12]>", "token ids are model-specific and not supported"),
        (r'root ::= "\ud800"', "unpaired surrogate"),
        ("root ::= root", "line 1, column 1: `root` is unproductive"),
        ('root ::= "a" | "b" loop\nloop ::= "c" loop', "line 2, column 1: `loop` is unproductive"),
        ('root ::= "(" a\na ::= "x" b\nb ::= "y" a', "is unproductive"),
    ],
)
def test_invalid_gbnf_is_rejected_with_line_and_column(grammar, message):
    assert message in get_compile_error("grammar", grammar)
