"""A lexeme that enforces backreferences on every prefix, and knows which characters may follow."""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple, override

from dragoman.contract.grammar_spec import Node, Regex
from dragoman.grammar.ir.alphabet import Alphabet
from dragoman.grammar.ir.analysis import UNBOUNDED
from dragoman.grammar.ir.budget import Budget, BudgetExceeded
from dragoman.grammar.ir.ranges import Range
from dragoman.grammar.ir.supervisor import check_limits
from dragoman.grammar.regex.capture_automaton import CaptureAutomaton, Threads
from dragoman.grammar.regex.lexer import (
    ALL_CHARACTERS,
    Lexeme,
    RegexLexeme,
    iter_characters,
    order_by_preference,
    rank_range,
)

_MAX_TRANSITION_STEPS = 2_000
_MAX_SEARCH_STEPS = 10_000
_MAX_NEXT_CHARACTERS = 8
_DEAD_END_HORIZON = 24
"""The distance to a match, in characters, above which the dead-end search is skipped."""


class PredictiveLexeme(Lexeme, ABC):
    """A lexeme that is stricter than llguidance's token mask, and can refine that mask."""

    @abstractmethod
    def list_next_characters(self, state: Any) -> set[str] | None:
        """Return a small superset of the characters that may follow, or None if there are many."""

    @abstractmethod
    def can_skip_search(self, state: Any, partial_character: bytes) -> bool:
        """Return whether a dead end is impossible, or too distant to search for on every token."""

    @abstractmethod
    def get_terminator(self, state: Any) -> str | None:
        """Return the delimiter that ends the value, which is "" for the end of the output.

        Return None if the value is still empty, or if `state` is inside an escape sequence.
        """


class MatchState(NamedTuple):
    """The state of a BackreferenceLexeme."""

    regular_state: Any
    thread_sets: tuple[Threads, ...]
    """One set per pattern. Empty after a transition has exceeded its budget."""
    length: int
    """Without a maximum length, it saturates, so that a loop returns to an equal state."""


class BackreferenceLexeme(PredictiveLexeme):
    """The intersection of a regular language and patterns with backreferences.

    If a text is so ambiguous that a transition exceeds its budget, the rest of that text is matched
    against the regular language alone. The guard of the pattern still validates the result.
    """

    def __init__(
        self, language: Node, automata: list[CaptureAutomaton], lengths: range = range(UNBOUNDED)
    ) -> None:
        """`lengths` are the lengths that a text may have."""
        self._language = language
        self._automata = automata
        self._lengths = lengths

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle without the cached properties."""
        return BackreferenceLexeme, (self._language, self._automata, self._lengths)

    @cached_property
    def start(self) -> MatchState:
        budget, thread_sets = Budget(_MAX_TRANSITION_STEPS), []
        with suppress(BudgetExceeded):
            thread_sets = [automaton.compute_start(budget) for automaton in self._automata]
        return MatchState(self._regular_lexeme.start, tuple(thread_sets), 0)

    @override
    def step(self, state: MatchState, character: str) -> MatchState | None:
        try:
            return self._compute_successor(state, character, Budget(_MAX_TRANSITION_STEPS))
        except BudgetExceeded:
            return self._compute_successor(state._replace(thread_sets=()), character, Budget())

    @override
    def is_accepting(self, state: MatchState) -> bool:
        return self._regular_lexeme.is_accepting(state.regular_state) and all(
            automaton.is_accepting(threads) for automaton, threads in self._pair_threads(state)
        )

    @override
    def can_continue(self, state: MatchState) -> bool:
        return self._regular_lexeme.can_continue(state.regular_state)

    @override
    def list_next_characters(self, state: MatchState) -> set[str] | None:
        for automaton, threads in self._pair_threads(state):
            ranges = automaton.collect_next_ranges(threads)
            if sum(high - low + 1 for low, high in ranges) <= _MAX_NEXT_CHARACTERS:
                return set(iter_characters(list(ranges), ALL_CHARACTERS))
        return None

    @override
    def can_skip_search(self, state: MatchState, partial_character: bytes) -> bool:
        if not state.thread_sets or self.list_next_characters(state) is not None:
            return False
        automaton, byte_count = self._automata[0], len(partial_character)
        # UTF-8 preserves the order of code points.
        if partial_character and not any(
            chr(low).encode()[:byte_count] <= partial_character <= chr(high).encode()[:byte_count]
            for low, high in automaton.collect_next_ranges(state.thread_sets[0])
        ):
            return False
        has_other_constraints = (
            self._language is not automaton.regex.tree or self._lengths.stop < UNBOUNDED
        )
        if not (automaton.has_dead_ends or has_other_constraints):
            return True
        return self._estimate_distance(state) > _DEAD_END_HORIZON

    @override
    def get_terminator(self, state: MatchState) -> str | None:
        return "" if state.length else None

    @override
    def iter_suffixes(
        self, state: MatchState, first_range: Range = ALL_CHARACTERS
    ) -> Iterator[str]:
        """Yield short suffixes, by weighted A* search over representative characters.

        The iterator ends only if it proves that no other suffix exists, and otherwise raises
        BudgetExceeded.
        """
        if not state.thread_sets:
            yield from self._regular_lexeme.iter_suffixes(state.regular_state, first_range)
            return
        budget, tie_breaker = Budget(_MAX_SEARCH_STEPS), count()
        # An entry is expanded twice: first by its required character, and then by the others.
        heap, visited = [(2 * self._estimate_distance(state), 0, state, "", True)], {state}
        is_exhaustive, has_match = True, False
        while heap:
            priority, _, state, suffix, is_first_visit = heapq.heappop(heap)
            allowed_range = ALL_CHARACTERS if suffix else first_range
            if is_first_visit and allowed_range == ALL_CHARACTERS and self.is_accepting(state):
                has_match = True
                yield suffix
            required = self._automata[0].get_required_character(state.thread_sets[0])
            if is_first_visit:
                heapq.heappush(heap, (priority, -next(tie_breaker), state, suffix, False))
                candidates = [*required]
            else:
                characters = self.list_next_characters(state)
                is_exhaustive &= characters is not None
                candidates = (
                    self._select_representatives(state, allowed_range)
                    if characters is None
                    else sorted(characters)
                )
                candidates = [character for character in candidates if character != required]
            for character in reversed(candidates):
                if not allowed_range[0] <= ord(character) <= allowed_range[1]:
                    continue
                budget.spend_steps()
                if not (successor := self._compute_successor(state, character, budget)):
                    continue
                if successor in visited:
                    is_exhaustive = False
                    continue
                visited.add(successor)
                # The length term stops an infinite descent at a constant estimate.
                text = suffix + character
                priority = 2 * self._estimate_distance(successor) + len(text)
                heapq.heappush(heap, (priority, -next(tie_breaker), successor, text, True))
        if not is_exhaustive and (has_match or not self._is_class_invariant):
            raise BudgetExceeded

    @cached_property
    def _regular_lexeme(self) -> RegexLexeme:
        return RegexLexeme(self._language)

    @cached_property
    def _is_class_invariant(self) -> bool:
        """Whether a suffix of representative characters exists whenever any suffix does."""
        return len(self._automata) == 1 and self._automata[0].is_class_invariant

    @cached_property
    def _classes(self) -> list[list[Range]]:
        nodes = [self._language, *(*automaton.nodes for automaton in self._automata)]
        classes = (order_by_preference(tuple(item)) for item in Alphabet(nodes, Budget()).classes)
        return sorted(classes, key=lambda ranges: rank_range(ranges[0]))

    def _pair_threads(self, state: MatchState) -> Iterable[tuple[CaptureAutomaton, Threads]]:
        return zip(self._automata, state.thread_sets, strict=False)

    def _compute_successor(
        self, state: MatchState, character: str, budget: Budget
    ) -> MatchState | None:
        check_limits()
        if (regular_state := self._regular_lexeme.step(state.regular_state, character)) is None:
            return None
        thread_sets, length = [], state.length + 1
        for automaton, threads in self._pair_threads(state):
            threads = automaton.consume_character(threads, character, budget)
            if self._lengths.stop < UNBOUNDED:
                threads = frozenset(
                    thread
                    for thread in threads
                    if length + automaton.compute_min_length(thread) < self._lengths.stop
                )
            if not threads:
                return None
            thread_sets.append(threads)
        if self._lengths.stop >= UNBOUNDED:
            length = min(length, self._lengths.start or 1)
        return MatchState(regular_state, tuple(thread_sets), length)

    def _estimate_distance(self, state: MatchState) -> int:
        distances = (
            automaton.estimate_distance(threads) for automaton, threads in self._pair_threads(state)
        )
        return max(sum(distances), self._lengths.start - state.length, not self.is_accepting(state))

    def _select_representatives(self, state: MatchState, allowed_range: Range) -> list[str]:
        """Return the characters that backreferences need next, and one character of each class."""
        candidates, captured = set[str](), set[str]()
        for automaton, threads in self._pair_threads(state):
            ranges = [span for span in automaton.collect_next_ranges(threads) if span[0] == span[1]]
            candidates.update(iter_characters(ranges, allowed_range))
            if not self._is_class_invariant:
                captured.update(*_iter_captures(threads))
        representatives: list[str] = []
        for ranges in self._classes:
            if first := next(iter_characters(ranges, allowed_range), None):
                # A negated backreference needs a character that no group has captured.
                characters = iter_characters(ranges, allowed_range)
                uncaptured = next((item for item in characters if item not in captured), first)
                representatives += first, uncaptured
        return list(dict.fromkeys([*representatives, *sorted(candidates)]))


def build_automata(regexes: Iterable[Regex], *, search: bool) -> list[CaptureAutomaton]:
    """Return an automaton for each of `regexes` that has a backreference."""
    automata = (CaptureAutomaton(node, search=search) for node in regexes if not node.exact)
    return [automaton for automaton in automata if automaton.has_backreference]


def _iter_captures(threads: Threads) -> Iterator[str]:
    for thread in threads:
        yield from filter(None, thread.captures)
        for _, body in thread.lookaheads:
            yield from _iter_captures(body)
