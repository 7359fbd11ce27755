"""The constraint state of one sequence: which tokens may follow, and which are forced.

Tokens are forced in four cases:

- The grammar has only one continuation (fast-forward tokens).
- The thinking budget is exhausted, so the end-of-reasoning marker is injected.
- With `on_length: "close"`, the document could not otherwise be completed within `max_tokens`, so
  a completion suffix is injected (forced completion).
- The model ends a value before it satisfies a backreference, so the missing text is injected.
"""

from collections import deque
from collections.abc import Container

import numpy as np

from dragoman.contract.errors import DragomanError, InvalidConstraint, InvalidRequest
from dragoman.contract.events import FinishReason
from dragoman.contract.generation import Generation
from dragoman.grammar.runtime.matcher import Matcher
from dragoman.text.prompt_builder import TokenizedPrompt
from dragoman.text.tokenizer import Tokenizer
from dragoman_engine.constraints.backreferences import list_value_endings, refine_bitmask
from dragoman_engine.constraints.thinking_budget import ThinkingBudget
from dragoman_engine.constraints.time_offset import TimeOffsetRule
from dragoman_engine.constraints.token_filter import TokenFilter
from dragoman_engine.constraints.token_healing import NO_TOKENS, TokenHealer, TokenIds
from dragoman_engine.constraints.vocabulary_index import get_vocabulary_index
from dragoman_engine.sampler.params import TokenBitmask


class ConstraintState:
    """Combines a sequence's matcher, token filter, thinking budget and forced completion.

    A `history` parameter is the prompt followed by the output tokens that the matcher has consumed.
    """

    def __init__(
        self,
        *,
        generation: Generation,
        prompt: TokenizedPrompt,
        max_tokens: int,
        tokenizer: Tokenizer,
        matcher: Matcher | None,
        token_filter: TokenFilter,
        token_healer: TokenHealer,
        biased_token_ids: Container[int],
    ) -> None:
        self.matcher = matcher
        self.token_filter = token_filter
        self.token_healer = token_healer
        self.injected_tokens: deque[int] = deque()
        """Tokens to append next instead of sampling, which end the reasoning or the document."""
        self.is_force_completing = False
        self._tokenizer = tokenizer
        self._prompt_token_count = len(prompt.token_ids)
        self._biased_token_ids = biased_token_ids
        self._vocabulary_index = get_vocabulary_index(tokenizer)
        self._time_offset_rule = TimeOffsetRule(self._vocabulary_index)
        self._has_replaced_eos = False
        """Whether an ending was injected instead of EOS, so that the output ends after it."""

        self._thinking_budget = None
        thinking_limit, output_format = generation.max_thinking_tokens, prompt.output_format
        if thinking_limit is not None and output_format.reasoning_mode != "never":
            self._thinking_budget = ThinkingBudget(
                generation, output_format, tokenizer, thinking_limit
            )
        self._must_complete = generation.on_length == "close"
        self._max_tokens = max_tokens
        self._completion_suffix: list[int] | None = None
        self._is_initialized = False
        self._check_thinking_budget()

    @property
    def is_terminated(self) -> bool:
        """Whether the grammar allows no further text and no injected token is pending."""
        if not self.matcher or self.injected_tokens:
            return False
        return self.matcher.is_accepting if self._has_replaced_eos else self.matcher.is_terminated

    def initialize_completion(self) -> None:
        """Find the completion suffix of the empty output, once. Call it before any token."""
        if not self._is_initialized:
            self._completion_suffix = self._find_completion_suffix(self._max_tokens)
            self._is_initialized = True

    def get_forced_tokens(self) -> list[int]:
        """Return the injected tokens, or else the grammar's fast-forward tokens."""
        if self.injected_tokens:
            return list(self.injected_tokens)
        return self.matcher.compute_forced_tokens() if self.matcher else []

    def compute_bitmask(self, output_token_count: int) -> TokenBitmask | None:
        """Return the tokens that may follow, or None if all may.

        The matcher must have consumed exactly `output_token_count` tokens.
        """
        filter_bitmask = self.token_filter.get_bitmask(output_token_count)
        if not self.matcher:
            return filter_bitmask
        bitmask = np.empty(-(-self._tokenizer.vocab_size // 32) * 4, np.uint8)
        self.matcher.fill_mask(bitmask.ctypes.data, bitmask.nbytes)
        bitmask = self._time_offset_rule.refine_bitmask(self.matcher, bitmask)
        if cursor := self.matcher.get_prefix_cursor():
            bitmask = refine_bitmask(bitmask, cursor, self._vocabulary_index)
        return bitmask if filter_bitmask is None else bitmask & filter_bitmask

    def try_consume_token(self, token: int, history: list[int]) -> bool:
        """Advance the matcher by `token`, unless the filter, the grammar or a guard rejects it.

        An EOS token is validated but does not advance the matcher.
        """
        output_token_count = len(history) - self._prompt_token_count
        if not self.token_filter.is_allowed(token, history, output_token_count):
            return False
        if not self.matcher:
            return True
        if token in self._tokenizer.eos_ids:
            return self.matcher.is_accepting
        return self.matcher.consume_token(token)

    def is_token_valid(self, token: int, history: list[int]) -> bool:
        """Return whether `try_consume_token` would succeed, leaving the matcher unchanged."""
        is_valid = self.try_consume_token(token, history)
        if is_valid and self.matcher and token not in self._tokenizer.eos_ids:
            self.matcher.rollback(1)
        return is_valid

    def is_partial_token(self, token: int, bitmask: TokenBitmask | None) -> bool:
        """Return whether token healing rejects `token`, which was sampled under `bitmask`."""
        if not self.matcher or bitmask is None or token in self._biased_token_ids:
            return False
        return self.token_healer.is_partial_token(token, self.matcher, bitmask)

    def get_substitutes(self, token: int, bitmask: TokenBitmask | None) -> TokenIds:
        """Return the tokens to prefer instead of `token`, which was sampled and then rejected."""
        if not self.matcher or bitmask is None:
            return NO_TOKENS
        return self._time_offset_rule.get_substitutes(token, self.matcher, bitmask)

    def try_inject_ending(self, token: int, history: list[int]) -> bool:
        """If the rejected `token` ends a value too early, inject the text that the value lacks."""
        if not self.matcher:
            return False
        for ending in list_value_endings(token, self.matcher, self._tokenizer):
            extended_history = list(history)
            for next_token in ending:
                if not self.try_consume_token(next_token, extended_history):
                    break
                extended_history.append(next_token)
            self.matcher.rollback(valid_count := len(extended_history) - len(history))
            if valid_count == len(ending):
                self.injected_tokens.extend(ending)
                self._has_replaced_eos = token in self._tokenizer.eos_ids
                return True
        return False

    def reserve_completion(self, token: int, remaining_token_count: int) -> bool:
        """Return whether the document can be completed in `remaining_token_count` more tokens.

        The matcher has just consumed `token`. If no completion suffix fits after it, roll the
        matcher back by one token and inject the previous suffix, which may be empty. Always return
        True if no previous suffix exists, as when `on_length` is not "close".
        """
        previous_suffix = self._completion_suffix
        if self.is_force_completing:
            return True
        if previous_suffix and previous_suffix[0] == token:
            self._completion_suffix = previous_suffix[1:]
            return True
        self._completion_suffix = self._find_completion_suffix(remaining_token_count)
        if self._completion_suffix is not None or previous_suffix is None:
            return True
        assert self.matcher
        self.matcher.rollback(1)
        self.injected_tokens, self.is_force_completing = deque(previous_suffix), True
        return False

    def record_output_token(self, token: int) -> None:
        """Update the injected tokens and the thinking budget after `token` was appended."""
        if self.injected_tokens and self.injected_tokens.popleft() != token:
            self.injected_tokens.clear()
        if self._thinking_budget:
            self._thinking_budget.count_token(self._tokenizer.get_token_bytes(token))
            self._check_thinking_budget()

    def get_dead_end_reason(self, history: list[int]) -> FinishReason | DragomanError:
        """Return the finish reason or the error of a sequence that no valid token can extend."""
        if self.matcher:
            self.matcher.raise_if_exhausted()
        if self.matcher and self.matcher.is_accepting:
            return "eos"
        position = len(history) - self._prompt_token_count + 1
        message = f"leaves no token to choose at output token {position}"
        if field := self.token_filter.restricting_field:
            qualifier = " under the request's constraint" if self.matcher else ""
            return InvalidRequest(message + qualifier, field=field)
        return InvalidConstraint(message, field="grammar")

    def _check_thinking_budget(self) -> None:
        budget = self._thinking_budget
        if budget and budget.is_exhausted and not self.injected_tokens:
            self.injected_tokens.extend(budget.end_tokens)

    def _find_completion_suffix(self, token_limit: int) -> list[int] | None:
        """With `on_length: "close"`, find up to `token_limit` tokens that complete the document."""
        if not (self.matcher and self._must_complete):
            return None
        suffix = self.matcher.compute_completion_tokens()
        return suffix if suffix is not None and len(suffix) <= token_limit else None
