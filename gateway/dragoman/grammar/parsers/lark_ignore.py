"""Expands Lark's `%ignore` directives into explicit nodes around each token."""

from collections.abc import Callable, Iterator, Mapping

from dragoman.contract.grammar_spec import (
    Alternatives,
    Chars,
    GrammarSpec,
    Node,
    Ref,
    Repeat,
    Sequence,
)
from dragoman.grammar.ir import (
    NOTHING,
    analyze_node,
    make_alternatives,
    make_repeat,
    make_rewriter,
    make_sequence,
)
from dragoman.grammar.ir.boundary_filter import restrict_first_character
from dragoman.grammar.ir.ranges import invert_ranges, make_character_ranges
from dragoman.grammar.ir.transforms import simplify_grammar

_LINE_TERMINATORS = make_character_ranges("\n\r")
_MAX_ANALYZED_SIZE = 1_000


class IgnoreExpander:
    """Builds the nodes that match ignored text.

    As with a maximal-munch lexer, a line comment such as `/#.*/` must extend to the end of its
    line. It is therefore allowed only before a line terminator or the end of the text.
    """

    def __init__(self, ignored: Node, tokens: list[Node], rules: dict[str, Node]) -> None:
        terminals = simplify_grammar(GrammarSpec(Sequence((ignored, *tokens)), rules)).inlined_rules
        self._inline_terminals = make_rule_inliner(terminals)
        branches = list(_iter_branches(self._inline_terminals(ignored)))
        self.line_comment = make_alternatives(*filter(_is_line_comment, branches))
        self._other_ignored = make_alternatives(
            *(branch for branch in branches if not _is_line_comment(branch))
        )

    def build_ignored_text(self, max_count: int | None) -> Node:
        """Return a node for up to `max_count` ignored items between two tokens."""
        item = make_alternatives(self._other_ignored, self.prepend_comment(self._other_ignored))
        return make_repeat(item, 0, max_count)

    def prepend_comment(self, token: Node) -> Node:
        """Return a line comment followed by a match of `token` that starts with a line break."""
        if (
            self.line_comment is NOTHING
            or not analyze_node(token := self._inline_terminals(token)).is_regular
        ):
            return NOTHING
        return make_sequence(
            self.line_comment,
            restrict_first_character(token, _LINE_TERMINATORS) if _is_small(token) else token,
        )


def make_rule_inliner(bodies: Mapping[str, Node]) -> Callable[[Node], Node]:
    """Return a function that replaces each Ref to a key of `bodies` with that body."""
    return make_rewriter(
        lambda node: bodies.get(node.rule, node) if isinstance(node, Ref) else node
    )


def _is_small(node: Node) -> bool:
    return analyze_node(node).size <= _MAX_ANALYZED_SIZE


def _iter_branches(node: Node) -> Iterator[Node]:
    if isinstance(node, Alternatives) and _is_small(node):
        for item in node.items:
            yield from _iter_branches(item)
    else:
        yield node


def _is_line_comment(node: Node) -> bool:
    """Return whether `node` ends with an unbounded repetition of any character but line breaks."""
    match node:
        case Sequence(items):
            return _is_line_comment(items[-1])
        case Repeat(Chars(ranges), _, None):
            return invert_ranges(ranges) in (make_character_ranges("\n"), _LINE_TERMINATORS)
    return False
