"""Lexemes for the JSON literals of strings whose patterns have backreferences."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple, override

from dragoman.contract.grammar_spec import Node, Regex
from dragoman.grammar.ir.ranges import Range
from dragoman.grammar.json_schema.lowering import LoweredSchema
from dragoman.grammar.json_schema.strings import ESCAPED_CHARACTERS
from dragoman.grammar.json_schema.values import quote_string
from dragoman.grammar.regex.backreference_lexeme import (
    BackreferenceLexeme,
    PredictiveLexeme,
    build_automata,
)
from dragoman.grammar.regex.lexer import ALL_CHARACTERS, iter_characters

_CHARACTERS_BY_ESCAPE = {
    quote_string(character)[1:-1]: character
    for character in iter_characters(list(ESCAPED_CHARACTERS), ALL_CHARACTERS)
}


class LiteralState(NamedTuple):
    """A position between the quotes."""

    value_state: Hashable
    escape: str = ""
    """The consumed part of an incomplete escape sequence."""


_BEFORE_LITERAL = LiteralState("before")
_AFTER_LITERAL = LiteralState("after")


class JsonStringLexeme(PredictiveLexeme):
    """Matches the quoted and escaped form of each text that `value_lexeme` matches."""

    def __init__(self, value_lexeme: PredictiveLexeme) -> None:
        self._value_lexeme = value_lexeme

    @property
    @override
    def start(self) -> LiteralState:
        return _BEFORE_LITERAL

    @override
    def step(self, state: LiteralState, character: str) -> LiteralState | None:
        if state is _BEFORE_LITERAL:
            return LiteralState(self._value_lexeme.start) if character == '"' else None
        if state is _AFTER_LITERAL or character < " ":
            return None
        if state.escape or character == "\\":
            if (escape := state.escape + character) not in _CHARACTERS_BY_ESCAPE:
                successor = LiteralState(state.value_state, escape)
                return successor if any(self._iter_escape_successors(successor)) else None
            character = _CHARACTERS_BY_ESCAPE[escape]
        elif character == '"':
            return _AFTER_LITERAL if self._value_lexeme.is_accepting(state.value_state) else None
        value_state = self._value_lexeme.step(state.value_state, character)
        return None if value_state is None else LiteralState(value_state)

    @override
    def is_accepting(self, state: LiteralState) -> bool:
        return state is _AFTER_LITERAL

    @override
    def can_continue(self, state: LiteralState) -> bool:
        return state is not _AFTER_LITERAL

    @override
    def list_next_characters(self, state: LiteralState) -> set[str] | None:
        if state is _BEFORE_LITERAL:
            return {'"'}
        if state.escape:
            return {rest[0] for rest, _ in self._iter_escape_successors(state)}
        if (characters := self._value_lexeme.list_next_characters(state.value_state)) is None:
            return None
        return {'"', *(quote_string(character)[1] for character in characters)}

    @override
    def can_skip_search(self, state: LiteralState, partial_character: bytes) -> bool:
        if state is _BEFORE_LITERAL:
            return False
        return self._value_lexeme.can_skip_search(state.value_state, partial_character)

    @override
    def get_terminator(self, state: LiteralState) -> str | None:
        if state is _BEFORE_LITERAL or state.escape:
            return None
        return None if self._value_lexeme.get_terminator(state.value_state) is None else '"'

    @override
    def iter_suffixes(
        self, state: LiteralState, first_range: Range = ALL_CHARACTERS
    ) -> Iterator[str]:
        """`first_range` applies to the value, because it has only characters without an escape."""
        starts: Iterator[tuple[str, Hashable]] = iter([("", state.value_state)])
        if state is _BEFORE_LITERAL or state.escape:
            if first_range != ALL_CHARACTERS:
                return
            starts = (
                self._iter_escape_successors(state)
                if state.escape
                else iter([('"', self._value_lexeme.start)])
            )
        for prefix, value_state in starts:
            for suffix in self._value_lexeme.iter_suffixes(value_state, first_range):
                yield prefix + quote_string(suffix)[1:]

    def _iter_escape_successors(self, state: LiteralState) -> Iterator[tuple[str, Hashable]]:
        """Yield each valid suffix of `state.escape`, and the value's state after it."""
        for escape, character in _CHARACTERS_BY_ESCAPE.items():
            if escape.startswith(state.escape):
                value_state = self._value_lexeme.step(state.value_state, character)
                if value_state is not None:
                    yield escape.removeprefix(state.escape), value_state


class StringLexemeSource(NamedTuple):
    """The constraints on a string that has an inexact pattern. It can be pickled."""

    language: Node
    regexes: list[Regex]
    lengths: range

    def build_lexeme(self) -> JsonStringLexeme | None:
        """Return a lexeme that enforces the backreferences, or None if there are none."""
        if not (automata := build_automata(self.regexes, search=True)):
            return None
        return JsonStringLexeme(BackreferenceLexeme(self.language, automata, self.lengths))


def collect_string_sources(lowered_schema: LoweredSchema) -> dict[int, StringLexemeSource]:
    """Return a source by the `id` of each node that may have backreferences."""
    solver, sources = lowered_schema.solver, {}
    for node_id, disjunct in lowered_schema.guarded_strings.items():
        regexes = (solver.resolved_schema.patterns[pattern] for pattern in disjunct.patterns)
        if inexact_regexes := [regex for regex in regexes if not regex.exact]:
            language = solver.build_string_language(disjunct)
            lengths = range(disjunct.min_size, disjunct.max_size + 1)
            sources[node_id] = StringLexemeSource(language, inexact_regexes, lengths)
    return sources
