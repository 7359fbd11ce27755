"""Explores the continuations of an output that is inside a pattern with backreferences."""

from contextlib import suppress
from typing import NamedTuple, Self

from dragoman.grammar.ir.budget import BudgetExceeded
from dragoman.grammar.regex.backreference_lexeme import PredictiveLexeme
from dragoman.grammar.runtime.recognizer import RecognizerState


class PrefixCursor(NamedTuple):
    """An immutable `text`, and the recognizer's `state` after its complete characters.

    `list_successors` and `consume_bytes` raise BudgetExceeded above the recognizer's limits.
    """

    state: RecognizerState
    text: bytes

    @classmethod
    def from_state(cls, state: RecognizerState, text: bytearray) -> Self | None:
        """Return None if no parse is in a PredictiveLexeme."""
        lexemes = (lexeme for lexeme, _, _ in state.active_lexemes)
        is_predictive = any(isinstance(lexeme, PredictiveLexeme) for lexeme in lexemes)
        return cls(state, bytes(text)) if is_predictive else None

    def list_successors(self) -> list[tuple[bytes, Self]] | None:
        """Return the bytes of each valid next character with its cursor, or None if unknown."""
        characters: set[str] = set()
        for lexeme, lexeme_state, _ in self.state.active_lexemes:
            if not isinstance(lexeme, PredictiveLexeme):
                return None
            if (next_characters := lexeme.list_next_characters(lexeme_state)) is None:
                return None
            characters |= next_characters
        partial_character, successors = self.text[self.state.offset :], []
        for encoded in map(str.encode, sorted(characters)):
            if encoded.startswith(partial_character):
                added_bytes = encoded.removeprefix(partial_character)
                if successor := self.consume_bytes(added_bytes):
                    successors.append((added_bytes, successor))
        return successors

    def consume_bytes(self, added_bytes: bytes) -> Self | None:
        """Return the cursor after `added_bytes`, or None if no parse remains."""
        state = self.state.consume_text(text := self.text + added_bytes)
        return type(self)(state, text) if state.is_viable else None

    def get_terminator(self) -> bytes | None:
        """Return the delimiter that ends the current value: b"" for the end of the output."""
        if self.state.offset == len(self.text):
            for lexeme, lexeme_state, _ in self.state.active_lexemes:
                if isinstance(lexeme, PredictiveLexeme):
                    terminator = lexeme.get_terminator(lexeme_state)
                    return None if terminator is None else terminator.encode()
        return None

    def find_value_suffix(self) -> bytes | None:
        """Return a short suffix that completes the current value, including its terminator."""
        suffixes = []
        for lexeme, lexeme_state, _ in self.state.active_lexemes:
            if isinstance(lexeme, PredictiveLexeme):
                with suppress(BudgetExceeded, StopIteration):
                    suffixes.append(next(lexeme.iter_suffixes(lexeme_state)).encode())
        return min(suffixes, key=len, default=None)


def can_skip_search(state: RecognizerState, text: bytearray) -> bool:
    """Return whether a pattern with backreferences waives the dead-end search after `text`.

    The search would copy the captured text on every token, which takes quadratic time.
    """
    return any(
        isinstance(lexeme, PredictiveLexeme)
        and lexeme.can_skip_search(lexeme_state, bytes(text[state.offset :]))
        for lexeme, lexeme_state, _ in state.active_lexemes
    )
