"""An acyclic automaton for the sets of keys that an object may have.

Each transition includes or skips the next declared property. The state tracks the property count
and the unsatisfied presence clauses. A final state gives the number of additional properties.
"""

from collections.abc import Collection
from typing import NamedTuple

from dragoman.grammar.ir.budget import Budget
from dragoman.grammar.json_schema.normal_form import UNLIMITED, ObjectSchema

MAX_STATES = 10_000


class PropertyState(NamedTuple):
    """The state before the declared property at `next_index`."""

    next_index: int
    included_count: int
    """Saturates at the largest value that `minProperties` or `maxProperties` distinguishes."""
    unsatisfied_clauses: frozenset[int]


class PropertyAutomaton:
    """The automaton for one object, trimmed to the states that can reach a final state.

    Only `allowed_keys` can be included, and the number of additional properties is within
    `additional_counts`. The constructor raises BudgetExceeded above `MAX_STATES` states.
    """

    def __init__(
        self, disjunct: ObjectSchema, allowed_keys: Collection[str], *, additional_counts: range
    ) -> None:
        self.keys = list(disjunct.properties)
        self.start = PropertyState(0, 0, frozenset(range(len(disjunct.clauses))))
        self.transitions: dict[
            PropertyState, tuple[PropertyState | None, PropertyState | None]
        ] = {}
        """The targets of including and of skipping the property, in reverse topological order."""
        self.final_states: dict[PropertyState, range] = {}
        """The states after all declared properties, with the valid additional property counts."""

        max_size = (
            disjunct.max_size
            if additional_counts.stop > 1 or disjunct.max_size < len(allowed_keys)
            else UNLIMITED
        )
        saturated_count = max_size if max_size < UNLIMITED else disjunct.min_size
        satisfied_by_including, satisfied_by_skipping, expiring = self._index_clauses(disjunct)
        budget = Budget(MAX_STATES)
        edges: dict[PropertyState, tuple[PropertyState | None, PropertyState | None]] = {}
        level = [self.start] if expiring[0].isdisjoint(self.start.unsatisfied_clauses) else []
        for next_index, key in enumerate(self.keys, 1):
            budget.spend_steps(len(level))
            next_level: dict[PropertyState | None, None] = {}
            for state in level:
                if_included = if_skipped = None
                unsatisfied = state.unsatisfied_clauses - satisfied_by_including[key]
                if (
                    key in allowed_keys
                    and state.included_count < max_size
                    and expiring[next_index].isdisjoint(unsatisfied)
                ):
                    if_included = PropertyState(
                        next_index, min(state.included_count + 1, saturated_count), unsatisfied
                    )
                unsatisfied = state.unsatisfied_clauses - satisfied_by_skipping[key]
                if key not in disjunct.required and expiring[next_index].isdisjoint(unsatisfied):
                    if_skipped = PropertyState(next_index, state.included_count, unsatisfied)
                edges[state] = if_included, if_skipped
                next_level[if_included] = next_level[if_skipped] = None
            level = list(filter(None, next_level))

        for state in level:
            max_additional = max_size - state.included_count if max_size < UNLIMITED else UNLIMITED
            # Only complemented clauses remain, and any additional property satisfies them.
            min_additional = max(
                disjunct.min_size - state.included_count,
                bool(state.unsatisfied_clauses),
                additional_counts.start,
            )
            if counts := range(min_additional, min(max_additional + 1, additional_counts.stop)):
                self.final_states[state] = counts
        for state, targets in reversed(edges.items()):
            if_included, if_skipped = (
                target if target in self.transitions or target in self.final_states else None
                for target in targets
            )
            if if_included or if_skipped:
                self.transitions[state] = if_included, if_skipped

    @property
    def is_satisfiable(self) -> bool:
        return self.start in self.transitions or self.start in self.final_states

    def _index_clauses(
        self, disjunct: ObjectSchema
    ) -> tuple[dict[str, set[int]], dict[str, set[int]], list[set[int]]]:
        """Return the clauses that including each key satisfies, and those that skipping it does.

        The third result gives, for each `next_index`, the clauses that no later key can satisfy.
        """
        satisfied_by_including: dict[str, set[int]] = {key: set() for key in self.keys}
        satisfied_by_skipping: dict[str, set[int]] = {key: set() for key in self.keys}
        expiring: list[set[int]] = [set() for _ in range(len(self.keys) + 1)]
        next_indices = {key: next_index for next_index, key in enumerate(self.keys, 1)}
        for clause_index, (absent_keys, present_keys, _, is_complemented) in enumerate(
            disjunct.clauses
        ):
            for key in next_indices.keys() - present_keys if is_complemented else present_keys:
                satisfied_by_including[key].add(clause_index)
            for key in absent_keys:
                satisfied_by_skipping[key].add(clause_index)
            if not is_complemented:
                last_index = max(map(next_indices.__getitem__, absent_keys | present_keys))
                expiring[last_index].add(clause_index)
        return satisfied_by_including, satisfied_by_skipping, expiring
