"""A regular over-approximation of a grammar: one NFA whose input symbols are lexemes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import count

from dragoman.contract.grammar_spec import Alternatives, Node, Ref, Repeat, Sequence
from dragoman.grammar.ir import analyze_node
from dragoman.grammar.ir.budget import Budget


@dataclass(frozen=True, slots=True, eq=False)
class Transition:
    """An NFA edge that consumes `leaf` and enters the state `target`."""

    leaf: Node
    target: int


ExpectedLexemes = frozenset[Transition]
"""The transitions that the parser may take at one input position."""


class LexemeNfa:
    """Built by Thompson's construction, with one shared fragment for each rule.

    There is no call stack, so a rule returns to all of its call sites. A set of expected lexemes
    is therefore a superset of what the real parser expects.
    """

    def __init__(
        self, start: Node, rules: Mapping[str, Node], expansions: Mapping[int, Node], budget: Budget
    ) -> None:
        """Treat each regular node as one lexeme, unless its id is a key of `expansions`."""
        self._transitions: dict[int, list[Transition]] = defaultdict(list)
        self._epsilon_targets: dict[int, list[int]] = defaultdict(list)
        self._closure_cache: dict[frozenset[int], ExpectedLexemes] = {}
        self._budget = budget
        state_ids = count(2)  # State 0 is the initial state, and state 1 the final state.
        rule_states: dict[str, tuple[int, int]] = {}  # The entry and exit state of each rule.
        pending = [(start, 0, 1)]
        while pending:
            budget.spend_steps()
            node, source, target = pending.pop()
            if id(node) not in expansions and analyze_node(node).is_regular:
                self._transitions[source].append(Transition(node, target))
                continue
            match node := expansions.get(id(node), node):
                case Sequence(items):
                    states = [source, *(next(state_ids) for _ in items[1:]), target]
                    pending += zip(items, states, states[1:], strict=False)
                case Alternatives(items):
                    pending += [(item, source, target) for item in items]
                case Repeat(item, min_count, max_count):
                    entry, item_exit = next(state_ids), next(state_ids)
                    pending.append((item, entry, item_exit))
                    self._epsilon_targets[source] += [entry] if min_count else [entry, target]
                    self._epsilon_targets[item_exit] += (
                        [target] if max_count == 1 else [target, entry]
                    )
                case Ref(name):
                    if name not in rule_states:
                        rule_states[name] = next(state_ids), next(state_ids)
                        pending.append((rules[name], *rule_states[name]))
                    self._epsilon_targets[source].append(rule_states[name][0])
                    self._epsilon_targets[rule_states[name][1]].append(target)
                case _:
                    self._transitions[source].append(Transition(node, target))
        self.leaf_ids = dict.fromkeys(
            id(edge.leaf) for edges in self._transitions.values() for edge in edges
        )
        """The id of each leaf, in an order that depends only on the grammar."""
        self.initial_expected = self.compute_closure([0], _is_nullable)

    def get_expected_after(self, transitions: Iterable[Transition]) -> ExpectedLexemes:
        states = frozenset(transition.target for transition in transitions)
        if states not in self._closure_cache:
            self._closure_cache[states] = self.compute_closure(states, _is_nullable)
        return self._closure_cache[states]

    def compute_closure(
        self, states: Iterable[int], can_skip: Callable[[Node], bool]
    ) -> ExpectedLexemes:
        """Return the transitions out of the epsilon closure of `states`.

        A transition also counts as an epsilon transition if `can_skip` is true of its leaf.
        """
        closure = list(visited := set(states))
        for state in closure:
            skip_targets = [edge.target for edge in self._transitions[state] if can_skip(edge.leaf)]
            new_states = {*self._epsilon_targets[state], *skip_targets} - visited
            visited |= new_states
            closure += new_states
        self._budget.spend_steps(len(closure))
        return frozenset(edge for state in closure for edge in self._transitions[state])


def _is_nullable(leaf: Node) -> bool:
    return analyze_node(leaf).is_nullable
