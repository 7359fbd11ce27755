"""Eliminates anchors and lookaround from a regex tree, leaving only regular operators.

The tree is processed from right to left, so the suffix language (everything that must follow) is
known at each position, and a lookahead becomes an intersection with it. One suffix language is
kept for each left context, which is a class of the preceding character. That resolves `^`, `\\b`
and every other one-character lookbehind. The remaining cases are converted to a DFA and back.

In the input tree each assertion is a Ref whose name is a key of `lookarounds`.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import groupby

from dragoman.contract.grammar_spec import Alternatives, Node, Ref, Repeat, Sequence
from dragoman.grammar.ir import (
    ANY_CHAR,
    ANY_TEXT,
    EMPTY,
    NOTHING,
    analyze_node,
    get_char_ranges,
    make_alternatives,
    make_complement,
    make_intersection,
    make_repeat,
    make_rewriter,
    make_sequence,
)
from dragoman.grammar.ir.analysis import check_size
from dragoman.grammar.ir.boundary_filter import restrict_last_character
from dragoman.grammar.ir.budget import Budget, BudgetExceeded
from dragoman.grammar.ir.derivatives import Lookaround
from dragoman.grammar.ir.dfa import MAX_DEPTH, Dfa
from dragoman.grammar.ir.ranges import Ranges, intersect_ranges, subtract_ranges

MAX_SIZE = 200_000
_MAX_CONTEXTS = 8

SuffixByContext = list[Node]
"""The suffix language for each left context. Context 0 is the start of the text."""


def eliminate_assertions(
    tree: Node, lookarounds: Mapping[str, Lookaround], budget: Budget
) -> tuple[Node, bool]:
    """Return `tree` without assertions, and whether that is exact or an over-approximation."""
    if analyze_node(tree).is_regular:
        return tree, True
    with suppress(BudgetExceeded):
        return _AssertionResolver(lookarounds).resolve_tree(tree, lenient=False), True
    with suppress(BudgetExceeded):
        return Dfa.from_node(tree, budget, lookarounds).to_expression(budget), True
    with suppress(BudgetExceeded):
        return _AssertionResolver(lookarounds).resolve_tree(tree, lenient=True), False
    return drop_assertions(tree), False


def drop_assertions(tree: Node) -> Node:
    """Return the over-approximation of `tree` in which every assertion succeeds."""
    return make_rewriter(lambda node: EMPTY if isinstance(node, Ref) else node)(tree)


class _AssertionResolver:
    """The right-to-left pass.

    An assertion that it cannot resolve raises BudgetExceeded, or is dropped if `lenient` is set.
    """

    def __init__(self, lookarounds: Mapping[str, Lookaround]) -> None:
        self._lookarounds = lookarounds
        self._contexts: list[Ranges] = [(), ANY_CHAR.ranges]
        self._is_in_loop = False
        self._budget = Budget()
        for ranges in {
            get_char_ranges(lookaround.body): None
            for lookaround in lookarounds.values()
            if lookaround.is_lookbehind
        }:
            refined_contexts = (
                operation(context, ranges)
                for context in self._contexts
                for operation in (intersect_ranges, subtract_ranges)
            )
            self._contexts = [(), *filter(None, refined_contexts)]
            if len(self._contexts) > _MAX_CONTEXTS:
                raise BudgetExceeded

    def resolve_tree(self, tree: Node, *, lenient: bool) -> Node:
        return self._prepend_node(tree, [EMPTY] * len(self._contexts), lenient)[0]

    def _prepend_node(
        self, node: Node, suffixes: SuffixByContext, lenient: bool
    ) -> SuffixByContext:
        """Return the suffix languages before `node`, given the `suffixes` after it."""
        self._budget.spend_steps(4 * len(suffixes))
        if analyze_node(node).is_regular:
            return self._prepend_regular(node, suffixes)
        match node:
            case Sequence(items):
                runs = groupby(reversed(items), lambda item: analyze_node(item).is_regular)
                for is_regular, run in runs:
                    for item in [make_sequence(*reversed(list(run)))] if is_regular else run:
                        suffixes = self._prepend_node(item, suffixes, lenient)
                return suffixes
            case Alternatives(items):
                branches = [self._prepend_node(item, suffixes, lenient) for item in items]
                return _map_contexts(make_alternatives, *branches)
            case Repeat(item, 0, 1):
                with_item = self._prepend_node(item, suffixes, lenient)
                return _map_contexts(make_alternatives, with_item, suffixes)
        try:
            if isinstance(node, Repeat):
                loop = make_repeat(self._resolve_loop_body(node.item), node.min, node.max)
                return self._prepend_regular(loop, suffixes)
            assert isinstance(node, Ref)
            return self._prepend_assertion(self._lookarounds[node.rule], suffixes)
        except BudgetExceeded:
            if not lenient:
                raise
        return self._prepend_regular(drop_assertions(node), suffixes)

    def _resolve_loop_body(self, body: Node) -> Node:
        """Resolve one iteration. Raise BudgetExceeded if an assertion looks outside it."""
        was_in_loop, self._is_in_loop = self._is_in_loop, True
        try:
            first, *others = self._prepend_node(body, [EMPTY] * len(self._contexts), lenient=False)
        finally:
            self._is_in_loop = was_in_loop
        if any(other is not first for other in others):
            raise BudgetExceeded
        return first

    def _prepend_assertion(
        self, lookaround: Lookaround, suffixes: SuffixByContext
    ) -> SuffixByContext:
        if lookaround.is_lookbehind:
            if not (body_ranges := get_char_ranges(lookaround.body)):
                raise BudgetExceeded
            results = [
                bool(intersect_ranges(context, body_ranges)) != lookaround.is_negated
                for context in self._contexts
            ]
            return [
                suffix if is_satisfied else NOTHING
                for suffix, is_satisfied in zip(suffixes, results, strict=True)
            ]
        if self._is_in_loop and any(
            analyze_node(lookaround.body).max_length > analyze_node(suffix).min_length
            for suffix in suffixes
        ):
            raise BudgetExceeded
        conditions = self._prepend_node(lookaround.body, [ANY_TEXT] * len(suffixes), lenient=False)
        if lookaround.is_negated:
            conditions = _map_contexts(make_complement, conditions)
        return _map_contexts(make_intersection, conditions, suffixes)

    def _prepend_regular(self, node: Node, suffixes: SuffixByContext) -> SuffixByContext:
        """Prepend an assertion-free `node`, whose last character selects the suffix after it."""
        if all(suffix is suffixes[0] for suffix in suffixes):
            return _map_contexts(lambda suffix: make_sequence(node, suffix), suffixes)
        self._budget.spend_steps(analyze_node(node).size)
        after_nonempty_match = make_alternatives(
            *(
                make_sequence(restrict_last_character(node, context), suffix)
                for context, suffix in zip(self._contexts[1:], suffixes[1:], strict=True)
            )
        )
        after_empty_match = (
            suffixes if analyze_node(node).is_nullable else [NOTHING] * len(suffixes)
        )
        return _map_contexts(
            lambda suffix: make_alternatives(after_nonempty_match, suffix), after_empty_match
        )


def _map_contexts(make_node: Callable[..., Node], *operands: SuffixByContext) -> SuffixByContext:
    """Apply `make_node` for each context. Contexts with identical arguments share one node."""
    arguments_by_ids = {
        tuple(map(id, arguments)): arguments for arguments in zip(*operands, strict=True)
    }
    nodes_by_ids = {
        ids: check_size(make_node(*arguments), max_depth=MAX_DEPTH, max_size=MAX_SIZE)
        for ids, arguments in arguments_by_ids.items()
    }
    return [nodes_by_ids[tuple(map(id, arguments))] for arguments in zip(*operands, strict=True)]
