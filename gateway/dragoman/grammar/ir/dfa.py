"""DFAs of regular nodes: construction from derivatives, and conversion back to nodes.

The conversions remove `And`, `Not` and lookaround, which most grammar engines do not support. The
emptiness and membership tests use the derivatives directly.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from dragoman.contract.grammar_spec import And, Node, Not, Ref, Sequence
from dragoman.grammar.ir.alphabet import iter_class_indices
from dragoman.grammar.ir.analysis import UNBOUNDED, analyze_node, check_size, get_children
from dragoman.grammar.ir.budget import Budget, BudgetExceeded
from dragoman.grammar.ir.constructors import (
    ANY_TEXT,
    EMPTY,
    NOTHING,
    make_alternatives,
    make_chars,
    make_repeat,
    make_rewriter,
    make_sequence,
    replace_children,
)
from dragoman.grammar.ir.derivatives import Lookaround, TermTable
from dragoman.grammar.ir.ranges import Range

MAX_DEPTH = 64
_MAX_EXPRESSION_SIZE = 50_000
_MAX_STATES = 2_000
_MATCH_STEPS_PER_CHARACTER = 100
# Auxiliary states: an epsilon edge leads from _START to state 0, and from each accepting state
# to _END.
_END = -1
_START = -2

_Transitions = dict[int, dict[int, Node]]


@dataclass(frozen=True, slots=True)
class Dfa:
    """A DFA without dead states, whose initial state is 0."""

    transitions: _Transitions
    """`transitions[source][target]` is the edge's character class, or `EMPTY` for `_END`."""

    @classmethod
    def from_node(
        cls, node: Node, budget: Budget, lookarounds: Mapping[str, Lookaround] = {}
    ) -> Self:
        """Build the DFA whose states are the derivatives of `node`. Raises BudgetExceeded."""
        table = TermTable([node], budget, lookarounds)
        states = [(table.get_term(node), tuple(table.lookbehinds))]
        state_indices = {states[0]: 0}
        transitions: _Transitions = {}
        for source, (term, lookbehind_state) in enumerate(states):
            labels: dict[int, list[Range]] = defaultdict(list)
            for class_index in iter_class_indices(term.first_mask):
                derivative = table.get_derivative(term, class_index, lookbehind_state)
                if derivative is table.empty_language:
                    continue
                # The state is empty once no lookaround remains, so that equal terms share a state.
                next_lookbehind_state = tuple(
                    table.get_derivative(lookbehind, class_index, lookbehind_state)
                    for lookbehind in lookbehind_state
                    if derivative.has_lookaround
                )
                state = derivative, next_lookbehind_state
                if state_indices.setdefault(state, len(states)) == len(states):
                    states.append(state)
                labels[state_indices[state]] += table.alphabet.classes[class_index]
            budget.spend_steps(sum(map(len, labels.values())) // 4)
            if len(states) > _MAX_STATES:
                raise BudgetExceeded
            transitions[source] = {target: make_chars(ranges) for target, ranges in labels.items()}
            if table.is_accepting(term, lookbehind_state):
                transitions[source][_END] = EMPTY
        return cls(_remove_dead_states(transitions))

    def to_expression(self, budget: Budget) -> Node:
        """Convert to one regular node by state elimination. Raises BudgetExceeded.

        The state with the lowest product of in-degree and out-degree is eliminated first.
        """
        if not self.transitions:
            return NOTHING
        outgoing = {state: dict(edges) for state, edges in self.transitions.items()}
        outgoing[_START] = {0: EMPTY}
        incoming = _reverse_transitions(outgoing)
        remaining = sorted(self.transitions, reverse=True)
        while remaining:
            budget.spend_steps(len(remaining) // 16)
            state = min(remaining, key=lambda state: len(incoming[state]) * len(outgoing[state]))
            remaining.remove(state)
            self_loop = make_repeat(outgoing[state].pop(state, NOTHING))
            incoming[state].pop(state, None)
            for source in incoming[state]:
                in_label = outgoing[source].pop(state)
                for target, out_label in outgoing[state].items():
                    budget.spend_steps(10)
                    label = make_alternatives(
                        outgoing[source].get(target, NOTHING),
                        make_sequence(in_label, self_loop, out_label),
                    )
                    check_size(label, max_depth=MAX_DEPTH, max_size=_MAX_EXPRESSION_SIZE)
                    outgoing[source][target] = incoming[target][source] = label
            for target in outgoing[state]:
                del incoming[target][state]
        return outgoing[_START][_END]

    def to_rules(self, prefix: str, *, left_recursive: bool) -> tuple[Node, dict[str, Node]]:
        """Convert to a linear grammar with one rule per state, and return its start and rules.

        Set `left_recursive` for an Earley parser, which is slower on right recursion.
        """
        if not self.transitions:
            return NOTHING, {}
        transitions = self.transitions | {_START: {0: EMPTY}}
        transitions, direction = (
            (_reverse_transitions(transitions), -1) if left_recursive else (transitions, 1)
        )
        sink = _START if left_recursive else _END
        # The rules of these states match only the empty string, so references to them are omitted.
        epsilon_states = {sink} | {
            state for state, edges in transitions.items() if edges.keys() == {sink}
        }
        rules = {}
        for state, edges in transitions.items():
            branches = [
                label
                if target in epsilon_states
                else Sequence((label, Ref(f"{prefix}{target}"))[::direction])
                for target, label in edges.items()
                if target != state
            ]
            items = make_repeat(edges.get(state, NOTHING)), make_alternatives(*branches)
            rules[f"{prefix}{state}"] = make_sequence(*items[::direction])
        return rules.pop(f"{prefix}{_END if left_recursive else _START}"), rules


def find_shortest_match(node: Node, budget: Budget | None = None) -> str | None:
    """Return a shortest string that the regular `node` matches, or None. Raises BudgetExceeded."""
    table = TermTable([node], budget or Budget())
    queue = deque([(table.get_term(node), "")])
    visited = {table.empty_language, table.get_term(node)}
    while queue:
        term, text = queue.popleft()
        if term.is_nullable:
            return text
        for class_index in iter_class_indices(term.first_mask):
            if (derivative := table.get_derivative(term, class_index)) not in visited:
                visited.add(derivative)
                character = _select_character(table.alphabet.classes[class_index])
                queue.append((derivative, text + character))
    return None


def is_empty(node: Node, budget: Budget | None = None) -> bool:
    """Return True if the regular `node` matches no string, and False if it does or is undecided."""
    if analyze_node(node).is_boolean_free or analyze_node(node).is_nullable:
        # The identity rewrite reapplies the smart constructors, which propagate NOTHING.
        return (
            analyze_node(node).min_length == UNBOUNDED
            and make_rewriter(lambda subtree: subtree)(node) is NOTHING
        )
    with suppress(BudgetExceeded):
        return find_shortest_match(node, budget) is None
    return False


def is_full_match(node: Node, text: str) -> bool:
    """Return whether the regular `node` matches all of `text`. Raises BudgetExceeded."""
    table = TermTable(
        [node], Budget(Budget().remaining_steps + _MATCH_STEPS_PER_CHARACTER * len(text))
    )
    term = table.get_term(node)
    for character in text:
        term = table.get_derivative(term, table.alphabet.get_class_index(character))
    return term.is_nullable


def eliminate_boolean_operators(node: Node) -> Node | None:
    """Return an equivalent of the regular `node` without `And` and `Not`, or None if too large."""
    eliminator = BooleanOperatorEliminator(Dfa.to_expression)
    result = eliminator(node)
    return result if eliminator.is_exact else None


class BooleanOperatorEliminator:
    """Replaces each `And` and `Not` by the result of `convert_dfa` on its DFA.

    If that exceeds the budget, it substitutes an over-approximation and clears `is_exact`.
    """

    def __init__(self, convert_dfa: Callable[[Dfa, Budget], Node]) -> None:
        self.is_exact = True
        self._convert_dfa = convert_dfa
        self._budget = Budget(500_000)
        self._cache: dict[int, Node] = {}

    def __call__(self, node: Node) -> Node:
        if analyze_node(node).is_boolean_free:
            return node
        if id(node) not in self._cache:
            self._cache[id(node)] = self._replace_node(node)
        return self._cache[id(node)]

    def _replace_node(self, node: Node) -> Node:
        if not isinstance(node, And | Not):
            return replace_children(node, list(map(self, get_children(node))))
        with suppress(BudgetExceeded):
            return self._convert_dfa(Dfa.from_node(node, self._budget), self._budget)
        self.is_exact = False
        positive_operands = [child for child in get_children(node) if not isinstance(child, Not)]
        return (
            self(max(positive_operands, key=_estimate_strictness))
            if isinstance(node, And) and positive_operands
            else ANY_TEXT
        )


def _estimate_strictness(node: Node) -> tuple[bool, int]:
    """Rank an operand of `And` heuristically.

    A node that ends in `ANY_TEXT`, as a lookahead does, ranks below one that constrains the entire
    string. Otherwise the larger node ranks higher.
    """
    return get_children(node)[-1:] != (ANY_TEXT,), analyze_node(node).size


def _select_character(ranges: list[Range]) -> str:
    """Return a character of `ranges`, preferring one above the space and the C0 controls."""
    low, high = next((span for span in ranges if span[1] > ord(" ")), ranges[0])
    return chr(min(max(low, ord("!")), high))


def _reverse_transitions(transitions: _Transitions) -> _Transitions:
    incoming: _Transitions = defaultdict(dict)
    for source, edges in transitions.items():
        for target, label in edges.items():
            incoming[target][source] = label
    return incoming


def _remove_dead_states(transitions: _Transitions) -> _Transitions:
    """Remove the states from which `_END` is unreachable."""
    incoming = _reverse_transitions(transitions)
    live_states = {_END}
    stack = [_END]
    while stack:
        new_states = incoming[stack.pop()].keys() - live_states
        live_states |= new_states
        stack += new_states
    return {
        source: {target: label for target, label in edges.items() if target in live_states}
        for source, edges in transitions.items()
        if source in live_states
    }
