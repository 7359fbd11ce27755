"""The regex parser, in full-match mode and in the search mode of JSON Schema."""

import pytest

from dragoman.grammar.ir.dfa import is_full_match
from dragoman.grammar.regex.compiler import parse_regex
from tests.grammar.assertions import assert_language, get_compile_error


@pytest.mark.parametrize(
    ("pattern", "accepted", "rejected"),
    [
        ("", [""], ["a"]),
        ("ab|a", ["a", "ab"], ["abc", "xa"]),
        (r"\d\w", ["1_", "0z"], ["٣a", "1é"]),
        (r"\D\W", ["٣é"], ["1é"]),
        (r"\s", [" ", "\xa0"], ["\ufeff"]),
        (r"(?a)\s", ["\t"], ["\xa0"]),
        (".", ["\r", "🦔"], ["\n", "ab"]),
        ("(?s).", ["\n"], [""]),
        ("^a$", ["a"], ["a\n"]),
        (r"\Aa\z|^b\Z", ["a", "b"], ["ab"]),
        ("(^a|b)+", ["ab", "bb"], ["ba"]),
        (r"(?m)(^a$\n?)+", ["a\na"], ["aa"]),
        (r"[a-z ]*\bis\b[a-z ]*", ["it is", "is it"], ["this", "isle"]),
        (r"a\B.", ["ab"], ["a-"]),
        ("(?i)straße k", ["STRAßE K"], ["strasse k", "straße \u212a"]),
        ("(?i:a)b", ["Ab"], ["aB"]),
        ("(?i)[^a]", ["b"], ["A"]),
        ("(?x) a + [ ] # a comment\n b", ["aa b"], ["a + b"]),
        ("a(?#note)b", ["ab"], ["a"]),
        ("a+?b*?c{1,2}?", ["aabbcc"], ["accc"]),
        ("a{,2}b{2,}", ["bb", "aabbb"], ["aaabb"]),
        ("a{x}]", ["a{x}]"], ["a"]),
        ("[]a-]+", ["]-a"], ["b"]),
        (r"[\w-.]+", ["a-b.c"], ["a,b"]),
        ("[[:upper:][:digit:]]+", ["A1"], ["a"]),
        (r"\p{Lu}\P{L}\p{Greek}", ["É1λ"], ["é1λ", "É1l"]),
        (r"\x41\u00e9\U0001F994\x{41}\ud83e\udd94\101\N{BULLET}", ["Aé🦔A🦔A•"], ["A"]),
        (r"\Q.*\E+", [".**"], ["ab"]),
        ("a&b~c/d", ["a&b~c/d"], ["a"]),
        ("[a&&b~~c]", ["&", "~", "b"], ["d"]),
        ("(?P<x>a)(?<y>b)", ["ab"], ["a"]),
        (r"(?=.*\d)(?=.*[A-Z])\w{4}", ["a1Bc"], ["abcd", "a1bc"]),
        ("(?!ab$)[a-z]+", ["abc", "a"], ["ab"]),
        ("(?:(?!--).)*", ["a-b-"], ["a--b"]),
        ("[a-z.]+(?<!\\.exe)", ["a.ex"], ["a.exe"]),
        ("a*+[ab]", ["aab"], ["aa"]),
        (r"(['\"])[a-z]*\1", ["'a'", '"a"'], ["'a\""]),
        (r"(?P<word>\w+) (?P=word)", ["ab ab"], ["ab ba"]),
        ("(?>a|ab)c", ["ac"], ["abc"]),
        ("[a-z]{1,5}s#", ["abs#", "ss#"], ["s#"]),
    ],
)
def test_regex_must_match_entire_output(pattern, accepted, rejected):
    assert_language("regex", pattern, accepted, rejected)


@pytest.mark.parametrize(
    ("pattern", "accepted", "rejected"),
    [
        ("b+", ["abba"], ["a"]),
        ("^a|b$", ["ax", "xb"], ["xa", "b\n"]),
        ("^.$", ["a"], ["\r", "\u2028"]),
        (r"^\s$", ["\ufeff"], ["\x85"]),
        ("^[^]$", ["\n"], [""]),
        ("a[]", [], ["a", "a]"]),
        ("(?<![a-z])id(?![a-z])", ["an id."], ["idle", "kid"]),
    ],
)
def test_search_mode_follows_ecmascript_semantics(pattern, accepted, rejected):
    tree = parse_regex(pattern, search=True).tree
    assert [text for text in accepted + rejected if is_full_match(tree, text)] == accepted


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("[z-a]", "character 2: the range 'z' to 'a' is out of order"),
        ("a(b", "character 2: this ( is never closed"),
        ("[a-z&&[^x]]", "character 5: set operations on classes are not supported"),
        ("a)", "character 2: unmatched )"),
        ("a[b", "character 2: this [ is never closed"),
        ("*a", "character 1: nothing to repeat"),
        ("a**", "character 3: nothing to repeat"),
        ("a{3,2}", "minimum count 3 exceeds maximum count 2"),
        ("a\\", "trailing backslash"),
        (r"\y", r"\y is an unknown or incomplete escape"),
        (r"\p{Nope}", "unknown Unicode property 'Nope'"),
        (r"\U00110000", "exceeds the maximum code point"),
        (r"\2(a)", "backreference to undefined group 2"),
        ("(a)(?1)", "unsupported group syntax (?1"),
        ("\ud800", "unpaired surrogate"),
        ("a^b", "matches no text"),
        ("(?=a)b", "matches no text"),
        (r"[^\s\S]", "matches no text"),
    ],
)
def test_invalid_regex_is_rejected_with_offset(pattern, message):
    assert message in get_compile_error("regex", pattern)
