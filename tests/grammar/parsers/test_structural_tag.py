"""The structural-tag compiler."""

import pytest

from tests.grammar.assertions import assert_language, get_compile_error
from tests.grammar.sample_grammars import (
    COUNT_SCHEMA,
    make_const_string,
    make_tag,
    make_tag_list,
    make_triggered_tags,
)

ANY_TEXT = {"type": "any_text"}
JSON_CALL = '<f=one>{"n": 1}</f>'
REGEX_CALL = "<f=two>ab</f>"


def test_legacy_form_enforces_schema_between_begin_and_end():
    document = {
        "type": "structural_tag",
        "structures": [{"begin": "<f=one>", "schema": COUNT_SCHEMA, "end": "</f>"}],
        "triggers": ["<f="],
    }
    accepted = ["", "no call, <f", f"a{JSON_CALL}b{JSON_CALL}"]
    assert_language(
        "structural_tag", document, accepted, ["<f=", "<f=one>{}</f>", JSON_CALL[:-1], REGEX_CALL]
    )


@pytest.mark.parametrize(
    ("root_format", "accepted", "rejected"),
    [
        (
            make_triggered_tags(),
            ["text", f"{REGEX_CALL} and {JSON_CALL}."],
            ["<f=six>ab</f>", "<f=two>1</f>"],
        ),
        (
            make_triggered_tags(at_least_one=True),
            [JSON_CALL, f"{REGEX_CALL} and {JSON_CALL}."],
            ["text", f" {JSON_CALL}"],
        ),
        (
            make_triggered_tags(stop_after_first=True),
            ["text", f"a{JSON_CALL}"],
            [f"{JSON_CALL}.", JSON_CALL + REGEX_CALL],
        ),
        (
            make_triggered_tags(at_least_one=True, stop_after_first=True),
            [REGEX_CALL],
            ["", f"a{REGEX_CALL}", f"{REGEX_CALL}."],
        ),
        (make_triggered_tags(excludes=["no"]), [f"yes{REGEX_CALL}"], [f"{REGEX_CALL}no"]),
        (
            make_tag_list("tags_with_separator", separator=","),
            ["", f"{JSON_CALL},{REGEX_CALL}"],
            [JSON_CALL + REGEX_CALL, f"{JSON_CALL},"],
        ),
        (make_tag_list("tags_with_separator", separator=",", at_least_one=True), [JSON_CALL], [""]),
        (
            make_tag_list("tags_with_separator", separator=",", stop_after_first=True),
            [JSON_CALL],
            [f"{JSON_CALL},{REGEX_CALL}"],
        ),
        (make_tag("<a>", ANY_TEXT, ["</a>", "."]), ["<a>x</a>", "<a>."], ["<a>x.</a>", "<a>x"]),
        (make_tag("[", make_triggered_tags(), "]"), [f"[a{JSON_CALL}]"], [f"[a]{JSON_CALL}]"]),
        (
            {
                "type": "sequence",
                "elements": [make_tag("<think>", ANY_TEXT, "</think>"), make_triggered_tags()],
            },
            [f"<think><f=</think>so {JSON_CALL}"],
            [JSON_CALL, "<think></think><f="],
        ),
        (
            {"type": "or", "elements": [make_const_string("a|b"), make_const_string("")]},
            ["a|b", ""],
            ["a"],
        ),
        ({"type": "plus", "content": make_const_string("ab")}, ["abab"], [""]),
        (
            {"type": "repeat", "content": make_const_string("a"), "min": 2, "max": -1},
            ["aaa"],
            ["a"],
        ),
        (
            make_tag("=", {"type": "grammar", "grammar": 'root ::= "(" root ")" | "x"'}, ")"),
            ["=(x))"],
            ["=(x)"],
        ),
    ],
)
def test_format_accepts_expected_texts(root_format, accepted, rejected):
    assert_language(
        "structural_tag", {"type": "structural_tag", "format": root_format}, accepted, rejected
    )


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ("{", "is not a structural tag: Invalid JSON"),
        ({}, "must have either `format`, or `structures` and `triggers`"),
        ({"format": {"type": "any_tokens"}}, "'any_tokens'"),
        ({"format": ANY_TEXT | {"max_tokens": 5}}, "format.any_text.max_tokens"),
        (
            {"format": make_triggered_tags(triggers=["<g="])},
            "'<f=one>', that begins with 0 triggers",
        ),
        ({"format": make_triggered_tags(triggers=["<f", "<f="])}, "begins with 2 triggers"),
        ({"format": {"type": "regex", "pattern": "("}}, "has a regex that is not a valid regex"),
        ({"format": {"type": "regex", "pattern": r"(a)\1"}}, "needs backtracking"),
        ({"format": {"type": "json_schema", "json_schema": False}}, "has a schema that cannot"),
        (
            {"format": {"type": "repeat", "content": ANY_TEXT, "min": 2, "max": 1}},
            "`min` 2 exceeds its `max` 1",
        ),
    ],
)
def test_invalid_structural_tag_is_rejected_with_cause(document, message):
    assert message in get_compile_error("structural_tag", document)
