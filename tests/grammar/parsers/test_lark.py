"""The Lark parser."""

import pytest

from tests.grammar.assertions import assert_language, compile_source, get_compile_error
from tests.grammar.sample_grammars import ASSIGNMENTS_LARK, SQL_LARK


@pytest.mark.parametrize(
    ("grammar", "accepted", "rejected"),
    [
        (
            SQL_LARK,
            [' SELECT a, * -- all\nfrom (select b from t) where c <= "x\\"";', "select*from t;--"],
            ["select a from t", "select a -- from t;", "select from;"],
        ),
        (ASSIGNMENTS_LARK, ["a=1# one\nb=c=2\n", "a=1\n# end"], ["a=#1\n", "a#=1\n"]),
        ('start: /[a-z]{1,5}/ "s#"', ["abs#"], ["s#"]),
        ('start: "::=" "//" "#" // a note', ["::=//#"], ["::="]),
        ('start: "%ignore" "a"', ["%ignorea"], ["%ignore a"]),
        ('start: "a".."c" ~ 2 "d" ~ 0..1 "e"{1,2} "f"{,1}', ["abe", "ccdeef"], ["ade"]),
        (r'start: "\n\u00e9\x41\"\\" /\/\d/', ['\néA"\\/1'], ['\néA"\\/٣']),
        ("start: /a.b/s /c/i", ["a\nbC"], ["A\nbc"]),
        ('start: S+\nS: /".*?"/', ['"a""b"'], ['"a"b"']),
        (
            "start: NAME\nNAME: /[a-z0-9]{3,8}/ & /.*[0-9].*/ & ~/adm.*/",
            ["ab1"],
            ["abc", "adm1", "a1"],
        ),
        ('start: head "!"\nhead[lazy]: /.*/ "<e>"', ["a<e>!"], ["a<e>b<e>!"]),
        ('start: head\nhead[capture, suffix="."]: /[a-z.]*/', ["ab."], ["a.b."]),
        ('%llguidance {"ignore_once": true}\n%ignore " "\nstart: "a" "b"', ["a b"], ["a  b"]),
        ("start: <think> /(.|\\n)*/ </think>", ["<think>a\n</think>"], ["a</think>"]),
        (
            'start: "n=" %json {"type": "integer", "minimum": 3} | list\n'
            'list: %json {"type": "array", "items": {"$ref": "#"}}',
            ["n=3", "[[], [[]]]"],
            ["n=2", "[1]"],
        ),
        ('start: %json {"type": "number"} "."', ["1.", "1.5."], ["1", "1.."]),
        (
            'start: "{\\"name\\": 1}!" | %json {"type": "object"}',
            ['{"name": 1}!', '{"name": 1}', '{"nay": [2]}'],
            ['{"name": 2}!'],
        ),
        ('start: "> " %regex {"substring_words": "to be or not"}', ["> be or"], ["> be not"]),
    ],
)
def test_lark_grammar_denotes_its_context_free_language(grammar, accepted, rejected):
    assert_language("grammar", grammar, accepted, rejected)


@pytest.mark.parametrize("source", ["\ufeff" + SQL_LARK, SQL_LARK.replace("\n", "\r\n")])
def test_bom_and_line_endings_do_not_change_the_spec(source):
    assert compile_source("grammar", source) == compile_source("grammar", SQL_LARK)


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        (" ", "missing start rule `start`"),
        ("start: a", "line 1, column 8: `a` is not defined"),
        ('start "a"', "line 1, column 7: expected :"),
        ('start: "a\n', "line 1, column 8: this string is never closed"),
        ("start: /[z-a]/", "line 1, column 8: this pattern is not a valid regex: character 2"),
        (r"start: /(a)\1/", "needs backtracking"),
        ('start: /a(?=b)/ "b"', "lookaround that extends outside its terminal"),
        ('start: A\nA: b\nb: "b"', "line 2, column 4: a terminal cannot use the rule `b`"),
        ('start: A\nA: ~("(" A ")")', "uses & or ~ on a part that is recursive"),
        ("start: start", "`start` is unproductive"),
        ('start: A\nA: "a" & "b"', "line 2, column 1: `A` is unproductive"),
        ("start[max_tokens=5]: /.*/", "`max_tokens` is not supported"),
        ('start[stop="."]: /.*/', "`stop` is not supported"),
        ('start: list{"a"}', "line 1, column 12: rules with parameters are not supported"),
        ("%import os.PATH\nstart: PATH", "expected `common.NAME`"),
        ('%declare A\nstart: "a"', "%declare is not supported"),
        ('%llguidance {"allow_invalid_utf8": true}\nstart: "a"', "is not supported"),
        ('start: %json {"type": "nope"}', "line 1, column 8: this schema"),
        ("start: %json {", "this is not valid JSON"),
        ('start: %regex {"nope": 1}', "cannot be enforced"),
    ],
)
def test_invalid_lark_is_rejected_with_line_and_column(grammar, message):
    assert message in get_compile_error("grammar", grammar)
