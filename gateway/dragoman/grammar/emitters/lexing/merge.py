"""Builds the initial partition by merging adjacent regular nodes into maximal lexemes."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import groupby

from dragoman.contract.grammar_spec import Alternatives, Literal, Node, Not, Ref, Repeat, Sequence
from dragoman.grammar.emitters.lexing.split import MAX_SMALL_SIZE, LexemePartition
from dragoman.grammar.ir import (
    NOTHING,
    analyze_node,
    get_children,
    make_alternatives,
    make_repeat,
    make_sequence,
)
from dragoman.grammar.ir.budget import BudgetExceeded
from dragoman.grammar.ir.constructors import find_common_prefix
from dragoman.grammar.ir.dfa import is_full_match
from dragoman.grammar.ir.transforms import SimplifiedGrammar

# The limits on distributing free text over the nodes that follow it.
_MAX_COPIED_NODES = 2_000
_MAX_DISTRIBUTION_DEPTH = 8


def merge_lexemes(grammar: SimplifiedGrammar) -> LexemePartition:
    merge_node = _LexemeMerger(grammar.rules).merge_node
    return LexemePartition(
        merge_node(grammar.start), {name: merge_node(body) for name, body in grammar.rules.items()}
    )


class _LexemeMerger:
    """Groups adjacent regular items of a Sequence, and the regular branches of Alternatives."""

    def __init__(self, rules: Mapping[str, Node]) -> None:
        self._rules = rules
        self._copied_node_count = 0
        self._cache: dict[int, tuple[Node, Node]] = {}

    def merge_node(self, node: Node) -> Node:
        if id(node) not in self._cache:
            is_regular = analyze_node(node).is_regular
            self._cache[id(node)] = node, node if is_regular else self._merge_children(node)
        return self._cache[id(node)][1]

    def _merge_children(self, node: Node) -> Node:
        match node:
            case Sequence(items):
                merged: list[Node] = []
                for is_regular, run in groupby(items, lambda item: analyze_node(item).is_regular):
                    children = list(map(self.merge_node, run))
                    # Free text is a Not node: any text that does not contain a terminator.
                    if not is_regular and merged and isinstance(_get_last_item(merged[-1]), Not):
                        children[0] = self._prepend_free_text(
                            merged.pop(), children[0], _MAX_DISTRIBUTION_DEPTH
                        )
                    merged += [make_sequence(*children)] if is_regular else children
                return Sequence(tuple(merged))
            case Alternatives():
                lexeme, other_branches = _separate_regular_branches(node)
                lexemes = [] if lexeme is NOTHING else [lexeme]
                return Alternatives((*lexemes, *map(self.merge_node, other_branches)))
            case Repeat(item, min_count, max_count):
                return self._unroll_mixed_content(node) or Repeat(
                    self.merge_node(item), min_count, max_count
                )
        return node

    def _prepend_free_text(self, free_text: Node, node: Node, max_depth: int) -> Node:
        """Distribute `free_text` over the first lexemes of `node`.

        The lexer cannot end free text unless the terminator that follows is in the same lexeme.
        """
        if analyze_node(node).is_regular:
            return make_sequence(free_text, node)
        self._copied_node_count += len(get_children(node))

        def prepend_to(child: Node) -> Node:
            return self._prepend_free_text(free_text, child, max_depth - 1)

        if not max_depth or self._copied_node_count >= _MAX_COPIED_NODES:
            return Sequence((free_text, node))
        match node:
            case Sequence((first, *rest)):
                return Sequence((prepend_to(first), *rest))
            case Alternatives(items) if _has_terminator(
                prefix := _find_literal_prefix(items), free_text
            ):
                suffixes = tuple(_remove_prefix(item, len(prefix)) for item in items)
                return Sequence((make_sequence(free_text, Literal(prefix)), Alternatives(suffixes)))
            case Alternatives(items):
                return Alternatives(tuple(map(prepend_to, items)))
            case Repeat(item, 0, 1):
                return Alternatives((free_text, prepend_to(item)))
            case Ref(name):
                return prepend_to(self._rules[name])
        return Sequence((free_text, node))

    def _unroll_mixed_content(self, loop: Repeat) -> Node | None:
        """Unroll `(text | markup)*` to `text* (markup text*)*`, making each text run one lexeme.

        Return None if `loop` does not have that form.
        """
        body = self._rules[loop.item.rule] if isinstance(loop.item, Ref) else loop.item
        if loop.max is not None or loop.min > 1 or not isinstance(body, Alternatives):
            return None
        text, branches = _separate_regular_branches(body)
        if analyze_node(text).min_length != 1 or not branches or len(body.items) > MAX_SMALL_SIZE:
            return None
        # The branches of a referenced rule are not merged, because that could recurse into `loop`.
        markup = make_alternatives(
            *(map(self.merge_node, branches) if body is loop.item else branches)
        )
        iteration = Sequence((markup, make_repeat(text)))
        text_first = Sequence((make_repeat(text, loop.min), Repeat(iteration)))
        return Alternatives((text_first, Repeat(iteration, 1))) if loop.min else text_first


def _separate_regular_branches(node: Alternatives) -> tuple[Node, list[Node]]:
    """Return the union of the regular branches of `node`, and the list of its other branches."""
    regular = make_alternatives(*(item for item in node.items if analyze_node(item).is_regular))
    return regular, [item for item in node.items if not analyze_node(item).is_regular]


def _get_last_item(node: Node) -> Node:
    return node.items[-1] if isinstance(node, Sequence) else node


def _find_literal_prefix(branches: tuple[Node, ...]) -> str:
    """Return the common prefix of the Literal nodes that `branches` start with."""
    heads = (branch.items[0] if isinstance(branch, Sequence) else branch for branch in branches)
    return find_common_prefix([head.text if isinstance(head, Literal) else "" for head in heads])


def _remove_prefix(branch: Node, length: int) -> Node:
    first, *rest = branch.items if isinstance(branch, Sequence) else (branch,)
    assert isinstance(first, Literal)
    return Sequence((Literal(first.text[length:]), *rest))


def _has_terminator(prefix: str, free_text: Node) -> bool:
    """Return whether `prefix` contains a string that `free_text` excludes."""
    with suppress(BudgetExceeded):
        return bool(prefix) and not is_full_match(_get_last_item(free_text), prefix)
    return False
