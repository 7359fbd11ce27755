"""JSON Pointer escaping and resolution."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dragoman.grammar.json_schema.json_pointer import escape_token, resolve_pointer, split_pointer

DOCUMENT = {"items": ["first", "second"], "a/b": {"~1": 1}, "": 2}


@given(st.lists(st.text("~/01a#%")))
def test_split_pointer_inverts_escape_token(tokens):
    assert split_pointer("#" + "".join(f"/{escape_token(token)}" for token in tokens)) == tokens


@pytest.mark.parametrize(
    ("pointer", "expected"),
    [("", DOCUMENT), ("#", DOCUMENT), ("#/items/1", "second"), ("/a~1b/~01", 1), ("#/", 2)],
)
def test_resolve_pointer_returns_referenced_value(pointer, expected):
    assert resolve_pointer(DOCUMENT, pointer) == expected


@pytest.mark.parametrize("pointer", ["#/missing", "#/items/2", "#/items/x", "#//x"])
def test_resolve_pointer_raises_for_absent_value(pointer):
    with pytest.raises((LookupError, TypeError, ValueError)):
        resolve_pointer(DOCUMENT, pointer)
