"""Maps a regular language of string values to the language of their JSON string literals.

The mapping is a homomorphism: each character has one encoding, and is escaped only if necessary.
"""

from collections.abc import Iterable
from functools import lru_cache

from dragoman.contract.grammar_spec import (
    Alternatives,
    And,
    Chars,
    Literal,
    Node,
    Not,
    Repeat,
    Sequence,
)
from dragoman.grammar.ir import ANY_CHAR, get_children, make_alternatives, make_chars
from dragoman.grammar.ir.ranges import (
    Ranges,
    intersect_ranges,
    make_character_ranges,
    subtract_ranges,
)
from dragoman.grammar.json_schema.layout import make_lexeme, make_preprinted_lexeme
from dragoman.grammar.json_schema.values import quote_string

ESCAPED_CHARACTERS = make_character_ranges("".join(map(chr, range(32))) + '"\\')

_QUOTE = Literal('"')


def quote_language(language: Node) -> Node:
    return Sequence((_QUOTE, escape_language(language), _QUOTE))


def escape_language(language: Node) -> Node:
    """Return the language of the escaped values, without the enclosing quotes."""
    memo: dict[int, Node] = {}

    def escape_subtree(node: Node) -> Node:
        if id(node) not in memo:
            memo[id(node)] = _escape_node(node, tuple(map(escape_subtree, get_children(node))))
        return memo[id(node)]

    return escape_subtree(language)


def exclude_strings(string_lexeme: Node, values: Iterable[str]) -> Node:
    """Return `string_lexeme` without the JSON literals of `values`."""
    literals = tuple([Literal(quote_string(value)) for value in values])
    if not literals:
        return string_lexeme
    return make_lexeme(And((string_lexeme, Not(Alternatives(literals)))))


def _escape_node(node: Node, escaped_children: tuple[Node, ...]) -> Node:
    match node:
        case Literal(text):
            return Literal(quote_string(text)[1:-1])
        case Chars(ranges):
            return _escape_character_class(ranges)
        case Sequence() | Alternatives() | And():
            return type(node)(escaped_children)
        case Repeat(_, min_count, max_count):
            return Repeat(escaped_children[0], min_count, max_count)
        case Not():
            return And((Repeat(_escape_character_class(ANY_CHAR.ranges)), Not(escaped_children[0])))
    return escaped_children[0]


@lru_cache(maxsize=256)
def _escape_character_class(ranges: Ranges) -> Node:
    if not (escaped_ranges := intersect_ranges(ranges, ESCAPED_CHARACTERS)):
        return Chars(ranges)
    suffixes_by_prefix: dict[str, str] = {}
    for low, high in escaped_ranges:
        for code_point in range(low, high + 1):
            escape = quote_string(chr(code_point))[1:-1]
            suffixes_by_prefix[escape[:-1]] = suffixes_by_prefix.get(escape[:-1], "") + escape[-1]
    escapes = (
        Sequence((Literal(prefix), make_chars(make_character_ranges(suffixes))))
        for prefix, suffixes in suffixes_by_prefix.items()
    )
    return make_preprinted_lexeme(
        make_alternatives(make_chars(subtract_ranges(ranges, ESCAPED_CHARACTERS)), *escapes)
    )
