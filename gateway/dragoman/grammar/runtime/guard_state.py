"""The guard state of one sequence: its output bytes, and recognizer checkpoints for rollback."""

from contextlib import suppress
from copy import copy
from typing import Self

from dragoman.grammar.ir.budget import Budget, BudgetExceeded
from dragoman.grammar.runtime.completion import find_completion
from dragoman.grammar.runtime.guards import Guards, may_contain_duplicate_key
from dragoman.grammar.runtime.prefix_cursor import can_skip_search
from dragoman.grammar.runtime.recognizer import RecognizerState

DEAD_END_SEARCH_STEPS = 500
"""The budget per token of the search that tests whether a valid completion still exists."""
COMPLETION_SEARCH_STEPS = 5_000
_RETAINED_CHECKPOINT_COUNT = 128


class GuardState:
    """Applies the guards to the output, running the recognizer only when its state is needed.

    Methods raise BudgetExceeded if the recognizer cannot parse the text within its limits.
    """

    def __init__(self, guards: Guards) -> None:
        self.text = bytearray()
        self._guards = guards
        self._checkpoints: list[RecognizerState] = []
        self._known_completion = b""
        """If not empty, a suffix that is known to complete `text`."""
        self._next_search_offset, self._search_interval_bytes = 0, 1

    def copy(self) -> Self:
        clone = copy(self)
        clone.text, clone._checkpoints = self.text.copy(), self._checkpoints.copy()
        return clone

    @property
    def recognizer_state(self) -> RecognizerState:
        """The state after `text`, computed from the latest checkpoint."""
        state = self._checkpoints[-1] if self._checkpoints else self._guards.initial_state
        if state.offset < len(self.text) and state.is_viable:
            self._checkpoints.append(state := state.consume_text(self.text))
            if len(self._checkpoints) > 2 * _RETAINED_CHECKPOINT_COUNT:
                del self._checkpoints[:_RETAINED_CHECKPOINT_COUNT]
        return state

    def try_append(self, token_bytes: bytes) -> bool:
        """Append `token_bytes`, unless a guard rejects them or no valid completion follows them."""
        start, completion = len(self.text), self._known_completion
        if not self._guards.checks_every_token:
            # Fast path: only a duplicate key can be rejected, so the recognizer rarely runs.
            self.text += token_bytes
            if b'"' not in token_bytes or not may_contain_duplicate_key(self.text, start):
                return True
            del self.text[start:]
        old_state = self.recognizer_state
        self.text += token_bytes
        self._known_completion = (
            completion[len(token_bytes) :] if completion.startswith(token_bytes) else b""
        )
        new_state = self.recognizer_state
        is_same_state = (
            new_state.active_lexemes == old_state.active_lexemes
            and new_state.offset == len(self.text)
        )
        if new_state.is_viable and (is_same_state or self._may_have_completion(new_state)):
            return True
        self.truncate_text(start)
        return False

    def truncate_text(self, length: int) -> None:
        del self.text[length:]
        self._known_completion = b""
        while self._checkpoints and self._checkpoints[-1].offset > length:
            self._checkpoints.pop()

    def find_completion(self) -> bytes | None:
        """Return a suffix that completes `text`, or None if none exists. Raises BudgetExceeded."""
        return find_completion(self.recognizer_state, self.text, Budget(COMPLETION_SEARCH_STEPS))

    def _may_have_completion(self, state: RecognizerState) -> bool:
        """Return False only if the search proves that no valid completion follows `state`.

        If the search exceeds its step budget, return True and double the number of bytes until
        the next search.
        """
        if (
            self._known_completion
            or not self._guards.checks_every_token
            or len(self.text) < self._next_search_offset
            or can_skip_search(state, self.text)
        ):
            return True
        with suppress(BudgetExceeded):
            completion = find_completion(state, self.text, Budget(DEAD_END_SEARCH_STEPS))
            self._known_completion = completion or b""
            return completion is not None
        self._search_interval_bytes *= 2
        self._next_search_offset = len(self.text) + self._search_interval_bytes
        return True
