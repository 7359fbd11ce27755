"""JSON punctuation as lexemes, each including the whitespace that the `JsonLayout` allows."""

from dragoman.contract.errors import InvalidConstraint
from dragoman.contract.grammar_spec import JsonLayout, Literal, Node, Regex, Repeat, Sequence
from dragoman.grammar.ir import EMPTY, make_chars, make_intersection, make_optional, make_sequence
from dragoman.grammar.ir.dfa import is_empty
from dragoman.grammar.ir.ranges import make_character_ranges
from dragoman.grammar.regex.compiler import parse_regex
from dragoman.grammar.regex.lark_terminal import print_terminal

MAX_WHITESPACE = 64
"""The most consecutive characters that a `whitespace_pattern` can match."""

_JSON_WHITESPACE = make_chars(make_character_ranges(" \t\n\r"))


def build_layout(whitespace_pattern: str | None, *, compact: bool) -> JsonLayout:
    """Return the layout for a request's options. Raise InvalidConstraint for an invalid pattern."""
    if whitespace_pattern is not None:
        _parse_whitespace_pattern(whitespace_pattern)
    return (
        JsonLayout(",", ":", whitespace_pattern)
        if compact or whitespace_pattern is not None
        else JsonLayout()
    )


def make_lexeme(tree: Node) -> Regex:
    """Mark a regular `tree` as a single lexeme."""
    return Regex("", tree)


def make_preprinted_lexeme(tree: Node) -> Regex:
    """Return a lexeme that stores its Lark text, which saves reprinting it for every schema."""
    return Regex(print_terminal(tree), tree)


class Punctuation:
    """The grammar nodes for the separators and brackets of one layout."""

    def __init__(self, layout: JsonLayout) -> None:
        whitespace = (
            _parse_whitespace_pattern(layout.whitespace_pattern)
            if layout.whitespace_pattern
            else EMPTY
        )

        def make_token(before: Node, text: str, after: Node) -> Node:
            return (
                Literal(text)
                if whitespace is EMPTY
                else make_lexeme(make_sequence(before, Literal(text), after))
            )

        self.comma = make_token(whitespace, layout.item_separator, whitespace)
        self.colon = make_token(whitespace, layout.key_separator, whitespace)
        self.open_array = make_token(EMPTY, "[", whitespace)
        self.close_array = make_token(whitespace, "]", EMPTY)
        self.open_object = make_token(EMPTY, "{", whitespace)
        self.close_object = make_token(whitespace, "}", EMPTY)
        self.empty_array = Sequence((self.open_array, Literal("]")))
        self.empty_object = Sequence((self.open_object, Literal("}")))
        self._nodes_by_text = {
            layout.item_separator: self.comma,
            layout.key_separator: self.colon,
            "[": self.open_array,
            "]": self.close_array,
            "{": self.open_object,
            "}": self.close_object,
            "[]": self.empty_array,
            "{}": self.empty_object,
        }

    def get_node(self, text: str) -> Node:
        """Return the node for a punctuation `text`, or a Literal for any other text."""
        return self._nodes_by_text.get(text) or Literal(text)


def _parse_whitespace_pattern(pattern: str) -> Node:
    """Return a lexeme for `pattern`. As in llguidance, the whitespace is always optional."""
    try:
        regex = parse_regex(pattern)
    except InvalidConstraint as error:
        raise InvalidConstraint(f"has a `whitespace_pattern` that {error.message}") from error
    whitespace = make_intersection(regex.tree, Repeat(_JSON_WHITESPACE, 0, MAX_WHITESPACE))
    if is_empty(whitespace) or not regex.exact:
        raise InvalidConstraint(
            "has a `whitespace_pattern` that matches no JSON whitespace or is not regular"
        )
    return make_preprinted_lexeme(make_optional(whitespace))
