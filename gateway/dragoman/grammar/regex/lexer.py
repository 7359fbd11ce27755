"""Per-lexeme automata: match a regular node character by character and enumerate its suffixes.

A set of literals is matched by binary search. Any other node uses a lazy DFA of Brzozowski
derivatives, with breadth-first search for the shortest suffix and best-first search for the rest.
"""

import heapq
from bisect import bisect_left
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from itertools import count, islice, takewhile
from typing import Any, Protocol

from dragoman.contract.grammar_spec import Alternatives, Literal, Node, Regex
from dragoman.grammar.ir.alphabet import iter_class_indices
from dragoman.grammar.ir.budget import BudgetExceeded
from dragoman.grammar.ir.derivatives import Term, TermTable
from dragoman.grammar.ir.ranges import (
    MAX_CODE_POINT,
    Range,
    Ranges,
    intersect_ranges,
    make_character_ranges,
    subtract_ranges,
)
from dragoman.grammar.ir.supervisor import InterruptibleBudget

ALL_CHARACTERS: Range = (0, MAX_CODE_POINT)
_MAX_STEPS = 400_000
"""The budget of one transition or of one shortest-suffix search."""
_PREFERRED_RANGES = (
    make_character_ranges("0123456789"),
    make_character_ranges("abcdefghijklmnopqrstuvwxyz"),
    ((ord("!"), ord("~")),),
)


class Lexeme(Protocol):
    """A deterministic automaton over characters. Any method may raise BudgetExceeded."""

    @property
    def start(self) -> Hashable:
        """The initial state."""

    def step(self, state: Any, character: str) -> Hashable | None:
        """Return the state after `character`, or None if there is no such transition."""

    def is_accepting(self, state: Any) -> bool: ...

    def can_continue(self, state: Any) -> bool:
        """Return whether `state` has an outgoing transition."""

    def iter_suffixes(self, state: Any, first_range: Range = ALL_CHARACTERS) -> Iterator[str]:
        """Yield every text that leads from `state` to an accepting state, shortest first.

        If `first_range` is given, yield only the texts whose first character is in that range.
        """


def build_lexeme(node: Node) -> Lexeme:
    tree = node.tree if isinstance(node, Regex) else node
    items = tree.items if isinstance(tree, Alternatives) else (tree,)
    literals = [item.text for item in items if isinstance(item, Literal)]
    return LiteralSetLexeme(literals) if len(literals) == len(items) else RegexLexeme(tree)


class LiteralSetLexeme:
    """Matches one of a finite set of strings. A state is the prefix consumed so far."""

    start = ""

    def __init__(self, literals: Iterable[str]) -> None:
        self._literals = sorted(literals)

    def step(self, state: str, character: str) -> str | None:
        state += character
        return (
            state if (literal := self._find_ceiling(state)) and literal.startswith(state) else None
        )

    def is_accepting(self, state: str) -> bool:
        return self._find_ceiling(state) == state

    def can_continue(self, state: str) -> bool:
        return (self._find_ceiling(state + "\0") or "").startswith(state)

    def iter_suffixes(self, state: str, first_range: Range = ALL_CHARACTERS) -> Iterator[str]:
        candidates = self._literals[bisect_left(self._literals, state) :]
        suffixes = (
            literal[len(state) :]
            for literal in takewhile(lambda literal: literal.startswith(state), candidates)
        )
        return iter(sorted((text for text in suffixes if _starts_in(text, first_range)), key=len))

    def _find_ceiling(self, text: str) -> str | None:
        """Return the smallest literal that is greater than or equal to `text`."""
        index = bisect_left(self._literals, text)
        return self._literals[index] if index < len(self._literals) else None


class RegexLexeme:
    """Matches a regular tree. A state is the derivative of the tree by the consumed prefix."""

    def __init__(self, tree: Node) -> None:
        self._budget = InterruptibleBudget(_MAX_STEPS)
        self._terms = TermTable([tree], self._budget)
        self.start = self._terms.get_term(tree)
        self._classes = [
            order_by_preference(tuple(ranges)) for ranges in self._terms.alphabet.classes
        ]
        self._shortest_suffixes: dict[Term, tuple[str, int] | None] = {}
        """Each suffix is stored as (text, offset), so the states on one path share one string."""
        self._over_budget_states: set[Term] = set()
        """The first half of the states that a failed search visited.

        Without this record, every following token would repeat that search.
        """

    def step(self, state: Term, character: str) -> Term | None:
        self._budget.remaining_steps = _MAX_STEPS
        target = self._terms.get_derivative(state, self._terms.alphabet.get_class_index(character))
        return None if target is self._terms.empty_language else target

    def is_accepting(self, state: Term) -> bool:
        return state.is_nullable

    def can_continue(self, state: Term) -> bool:
        return bool(state.first_mask)

    def iter_suffixes(self, state: Term, first_range: Range = ALL_CHARACTERS) -> Iterator[str]:
        shortest = self._get_shortest_suffix(state) if first_range == ALL_CHARACTERS else None
        if shortest is not None:
            yield shortest
        yield from (text for text in self._iter_by_length(state, first_range) if text != shortest)

    def _iter_by_length(self, state: Term, first_range: Range) -> Iterator[str]:
        """Enumerate suffixes best-first, ordering each prefix by its shortest completion."""
        tie_breaker = count()
        heap: list[tuple[int, int, Term, Iterator[str]]] = []

        def push_successors(term: Term, text: str, allowed_range: Range) -> None:
            for class_index, target in reversed(self._get_transitions(term)):
                if (suffix := self._get_shortest_suffix(target)) is not None:
                    characters = iter_characters(self._classes[class_index], allowed_range)
                    texts = map(text.__add__, characters)
                    length = len(text) + len(suffix)
                    heapq.heappush(heap, (length, -next(tie_breaker), target, texts))

        if state.is_nullable and first_range == ALL_CHARACTERS:
            yield ""
        push_successors(state, "", first_range)
        while heap:
            *_, term, texts = heap[0]
            if (text := next(texts, None)) is None:
                heapq.heappop(heap)
                continue
            if term.is_nullable:
                yield text
            push_successors(term, text, ALL_CHARACTERS)

    def _get_transitions(self, term: Term) -> list[tuple[int, Term]]:
        """Return (class index, target state) pairs, with alphanumeric classes first."""
        indices = sorted(
            iter_class_indices(term.first_mask),
            key=lambda index: rank_range(self._classes[index][0]),
        )
        transitions = ((index, self._terms.get_derivative(term, index)) for index in indices)
        return [
            (index, target)
            for index, target in transitions
            if target is not self._terms.empty_language
        ]

    def _get_shortest_suffix(self, state: Term) -> str | None:
        if state not in self._shortest_suffixes:
            if state in self._over_budget_states:
                raise BudgetExceeded
            self._budget.remaining_steps = _MAX_STEPS
            self._search_shortest_suffix(state)
        entry = self._shortest_suffixes[state]
        return entry[0][entry[1] :] if entry else None

    def _search_shortest_suffix(self, state: Term) -> None:
        """Search breadth-first for an accepting state, and cache the suffixes along the path."""
        predecessors: dict[Term, tuple[Term, int] | None] = {state: None}
        queue = deque([state])
        try:
            while queue and not queue[0].is_nullable:
                for class_index, target in self._get_transitions(term := queue.popleft()):
                    if target not in predecessors:
                        predecessors[target] = term, class_index
                        queue.append(target)
        except BudgetExceeded:
            self._over_budget_states.update(islice(predecessors, len(predecessors) // 2))
            raise
        if not queue:
            self._shortest_suffixes |= dict.fromkeys(predecessors)
            return
        path, characters = [queue[0]], []
        while predecessor := predecessors[path[-1]]:
            path.append(predecessor[0])
            characters.append(chr(self._classes[predecessor[1]][0][0]))
        text = "".join(reversed(characters))
        self._shortest_suffixes |= {
            term: (text, offset) for offset, term in enumerate(reversed(path))
        }


def _starts_in(text: str, first_range: Range) -> bool:
    return first_range == ALL_CHARACTERS or (
        bool(text) and first_range[0] <= ord(text[0]) <= first_range[1]
    )


def order_by_preference(ranges: Ranges) -> list[Range]:
    """Put digits, lowercase letters and printable ASCII first, so that suffixes are readable."""
    ordered: list[Range] = []
    for preferred in _PREFERRED_RANGES:
        ordered += intersect_ranges(ranges, preferred)
        ranges = subtract_ranges(ranges, preferred)
    return [*ordered, *ranges]


def rank_range(endpoints: Range) -> tuple[bool, int]:
    return not chr(endpoints[0]).isalnum(), endpoints[0]


def iter_characters(ranges: list[Range], allowed_range: Range) -> Iterator[str]:
    for low, high in ranges:
        yield from map(chr, range(max(low, allowed_range[0]), min(high, allowed_range[1]) + 1))
