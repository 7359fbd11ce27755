"""A counter automaton for `contains`, `minContains` and `maxContains`.

It reads one array item per transition. `property_names` also uses it for an object's witnesses.
"""

from collections.abc import Callable, Iterator
from itertools import product
from math import prod
from typing import NamedTuple

from dragoman.grammar.json_schema.normal_form import UNLIMITED, ArraySchema
from dragoman.grammar.json_schema.subschema import Conjunction

MAX_CONTAINS_CONSTRAINTS = 4
MAX_STATES = 1_000


class CounterState(NamedTuple):
    """Counters that saturate at the largest value that any constraint distinguishes."""

    item_count: int
    match_counts: tuple[int, ...]
    """One counter for each `ContainsConstraint`."""


def is_within_state_limit(array: ArraySchema) -> bool:
    saturated = _get_saturated_state(array, array.max_size)
    return (
        len(saturated.match_counts) <= MAX_CONTAINS_CONSTRAINTS
        and prod(count + 1 for count in (saturated.item_count, *saturated.match_counts))
        <= MAX_STATES
    )


class ContainsAutomaton:
    """The automaton for `array`, trimmed to the states that can reach an accepting state."""

    def __init__(
        self, array: ArraySchema, max_items: int, is_satisfiable: Callable[[Conjunction], bool]
    ) -> None:
        self._array = array
        self._saturated = _get_saturated_state(array, max_items)
        self.start = CounterState(0, (0,) * len(array.contains))
        self.transitions: dict[CounterState, dict[CounterState, list[Conjunction]]] = {}
        """Item schemas by source and target state. Sources are in reverse topological order."""
        edges: dict[CounterState, list[tuple[CounterState, Conjunction]]] = {}
        stack = [self.start]
        while stack:
            if (state := stack.pop()) not in edges:
                candidates = self._iter_transitions(state) if state.item_count < max_items else ()
                edges[state] = [
                    (target, item_schemas)
                    for target, item_schemas in candidates
                    if is_satisfiable(item_schemas)
                ]
                stack += (target for target, _ in edges[state])
        for state in sorted(edges, reverse=True):
            if self.is_accepting(state) or any(
                target in self.transitions for target, _ in edges[state]
            ):
                self.transitions[state] = {}
                for target, item_schemas in edges[state]:
                    if target in self.transitions:
                        self.transitions[state].setdefault(target, []).append(item_schemas)

    @property
    def is_satisfiable(self) -> bool:
        return self.start in self.transitions

    def is_accepting(self, state: CounterState) -> bool:
        pairs = zip(state.match_counts, self._array.contains, strict=True)
        return state.item_count >= self._array.min_size and all(
            match_count >= constraint.min_count for match_count, constraint in pairs
        )

    def _iter_transitions(self, state: CounterState) -> Iterator[tuple[CounterState, Conjunction]]:
        """Yield one transition for each subset of the constraints that the next item may match."""
        constraints = self._array.contains
        for match_flags in product((False, True), repeat=len(constraints)):
            item_schemas, next_counts = self._array.get_item_schemas(state.item_count), []
            for is_match, count, saturated_count, constraint in zip(
                match_flags,
                state.match_counts,
                self._saturated.match_counts,
                constraints,
                strict=True,
            ):
                if count + is_match > constraint.max_count:
                    break
                item_schemas = constraint.constrain_item(item_schemas, is_match=is_match)
                next_counts.append(min(count + is_match, saturated_count))
            else:
                item_count = min(state.item_count + 1, self._saturated.item_count)
                yield CounterState(item_count, tuple(next_counts)), item_schemas


def _get_saturated_state(array: ArraySchema, max_items: int) -> CounterState:
    item_count = (
        max_items if max_items < UNLIMITED else max(len(array.prefix_items), array.min_size)
    )
    return CounterState(
        item_count,
        tuple(
            constraint.max_count if constraint.max_count < UNLIMITED else constraint.min_count
            for constraint in array.contains
        ),
    )
