"""Loading a stored GrammarSpec. `assert_language` also round-trips every other test's spec."""

import json
import re

import pytest

from dragoman.contract.errors import InvalidConstraint
from dragoman.grammar.parsers.grammar_spec import parse_grammar_spec
from dragoman.grammar.runtime.verifier import find_matcher_violations
from tests.grammar.assertions import compile_source
from tests.harness import ROOT

LITERAL = {"kind": "literal", "text": "a"}
SELF_REFERENCE = {"kind": "ref", "rule": "r"}
INEXACT_REGEX = {"kind": "regex", "pattern": r"(a)\1", "tree": LITERAL, "exact": False}


def make_nested_node(depth):
    return {"kind": "not", "item": make_nested_node(depth - 1)} if depth else LITERAL


def test_version_1_document_keeps_its_language():
    stored = """\ufeff{"version": 1,\r
      "start": {"kind": "sequence", "items": [
        {"kind": "free_text", "until": ["<go>"]},
        {"kind": "marker", "text": "<go>"},
        {"kind": "repeat", "item": {"kind": "ref", "rule": "item"}, "min": 1, "max": 2}]},
      "rules": {"item": {"kind": "alternatives", "items": [
        {"kind": "json", "schema": {"type": "array", "maxItems": 0}},
        {"kind": "and", "items": [
          {"kind": "chars", "ranges": [[97, 99]]},
          {"kind": "not", "item": {"kind": "literal", "text": "b"}}]}]}}}"""
    violations = find_matcher_violations(
        parse_grammar_spec(stored), ["so <go>a[]", "<go>b", "<go>aaa"]
    )
    assert [violation is None for violation in violations] == [True, False, False]


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"start": LITERAL, "version": 2}, "version: Input should be 1"),
        ({"start": LITERAL, "other": 1}, "other"),
        ({"start": LITERAL | {"flags": "i"}}, "start.literal.flags"),
        ({"start": {"kind": "nope"}}, "'nope'"),
        ({"start": {"kind": "repeat", "item": LITERAL, "min": "1"}}, "start.repeat.min"),
        ({"start": {"kind": "repeat", "item": LITERAL, "min": 2, "max": 1}}, "got 2 and 1"),
        ({"start": {"kind": "repeat", "item": LITERAL, "min": -1}}, "got -1 and None"),
        ({"start": {"kind": "repeat", "item": LITERAL, "min": 10**8}}, "shortest match"),
        ({"start": {"kind": "chars", "ranges": []}}, "sorted ranges"),
        ({"start": {"kind": "chars", "ranges": [[99, 100], [97, 97]]}}, "sorted ranges"),
        ({"start": {"kind": "chars", "ranges": [[0, 0x110000]]}}, "sorted ranges"),
        ({"start": {"kind": "chars", "ranges": [[0xD800, 0xD801]]}}, "sorted ranges"),
        ({"start": {"kind": "marker", "text": ""}}, "needs a non-empty `text`"),
        ({"start": {"kind": "free_text", "until": [""]}}, "an empty string in `until`"),
        ({"start": {"kind": "opaque", "lark": '%regex {"a": 1}\nx: "y"'}}, "on one line"),
        ({"start": {"kind": "json", "schema": {"$ref": "file:///etc/hosts"}}}, "file:///etc"),
        ({"start": {"kind": "not", "item": INEXACT_REGEX}}, "must be the `start` node"),
        ({"start": INEXACT_REGEX | {"pattern": "("}}, "never closed"),
        ({"start": {"kind": "alternatives", "items": []}}, "matches no text"),
        ({"start": SELF_REFERENCE}, "`r`, which is not defined"),
        ({"start": SELF_REFERENCE, "rules": {"r": SELF_REFERENCE}}, "unproductive rule, `r`"),
        (
            {"start": SELF_REFERENCE, "rules": {"r": {"kind": "not", "item": SELF_REFERENCE}}},
            "recursive",
        ),
        ({"start": make_nested_node(80)}, "at most 80 levels"),
        ({"start": make_nested_node(500)}, "recursion limit"),
    ],
)
def test_invalid_document_is_rejected(document, message):
    with pytest.raises(InvalidConstraint) as exc_info:
        parse_grammar_spec(json.dumps(document))
    assert message in exc_info.value.message


def test_documentation_examples_compile():
    markdown = (ROOT / "docs/grammars.md").read_text("utf-8")
    gbnf, lark, tag, document = re.findall(r"^```\w+\n(.*?)^```", markdown, re.S | re.M)
    assert find_matcher_violations(compile_source("grammar", gbnf), ["(12 + x) - 3"]) == [None]
    assert find_matcher_violations(
        compile_source("grammar", lark), ["select a, b from t limit 5;"]
    ) == [None]
    assert find_matcher_violations(
        compile_source("structural_tag", tag), ["So: <function=add>[1]</function>"]
    ) == [None]
    assert find_matcher_violations(parse_grammar_spec(document), ["Hm.</think>true"]) == [None]
