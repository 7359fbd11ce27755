"""Rejection sampling for the checks that a token bitmask does not cover.

Guards, bad words and token healing can reject a token that the bitmask allowed. The position is
then resampled from the same logits without that token.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from operator import call
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dragoman.contract.errors import DragomanError
from dragoman.contract.events import FinishReason
from dragoman_engine.constraints.state import ConstraintState
from dragoman_engine.constraints.token_healing import NO_TOKENS, TokenIds
from dragoman_engine.sampler.params import SamplingRow
from dragoman_engine.sampler.sampler import SampledToken, sample_tokens

VALIDATIONS_PER_YIELD = 16


class ConstrainedSequence(Protocol):
    """The part of `core.sequence.Sequence` that resampling uses."""

    tokens: list[int]
    constraints: ConstraintState
    finish_reason: FinishReason | DragomanError | None

    def append_token(self, token: int, sample: SampledToken) -> bool: ...


class DeviceCaller(Protocol):
    """Calls a function on the thread that makes all PyTorch calls."""

    def __call__[Result](self, function: Callable[[], Result], /) -> Result: ...


def append_or_resample(
    sequence: ConstrainedSequence,
    row: SamplingRow,
    sample: SampledToken,
    logits: Tensor,
    call_on_device: DeviceCaller = call,
) -> Iterator[None]:
    """Append `sample` to `sequence`, resampling from `logits` for as long as it is rejected.

    This may have to validate the entire vocabulary, so it is a generator that yields wherever the
    remaining work can be suspended until a later step. If no token is valid, it sets
    `sequence.finish_reason`.
    """
    constraints = sequence.constraints
    retry_row, extensions = row, NO_TOKENS
    while True:
        token = get_token_id(sample)
        if constraints.is_partial_token(token, row.token_bitmask):
            extensions = constraints.token_healer.get_extensions(token)
        elif (
            sequence.append_token(token, sample)
            or constraints.injected_tokens
            or sequence.finish_reason
            or constraints.try_inject_ending(token, sequence.tokens)
        ):
            return
        elif len(substitutes := constraints.get_substitutes(token, row.token_bitmask)):
            extensions = substitutes
        if retry_row is row:  # The first rejection.
            logits = call_on_device(logits.clone)  # The next forward pass overwrites the original.
            bitmask = row.token_bitmask
            if bitmask is None:
                bitmask = constraints.token_filter.build_full_bitmask()
            is_eligible = np.unpackbits(bitmask, count=len(logits), bitorder="little").view(bool)
            yield  # Resampling now would block on a forward pass that may be running.
        is_eligible[token] = False

        # Validate exponentially more of the top tokens in each round, so that the number of rounds
        # is logarithmic in the number of invalid tokens.
        candidates = _select_candidates(is_eligible, extensions)
        limit = 4**retry_row.rejection_count - 1
        top_tokens = call_on_device(partial(_select_top_tokens, candidates, logits, limit))
        for validation_count, token in enumerate(top_tokens, 1):
            is_eligible[token] = constraints.is_token_valid(token, sequence.tokens)
            if not validation_count % VALIDATIONS_PER_YIELD:
                yield
        if not is_eligible.any():
            sequence.finish_reason = constraints.get_dead_end_reason(sequence.tokens)
            return
        is_candidate = np.zeros_like(is_eligible)
        is_candidate[_select_candidates(is_eligible, extensions)] = True
        retry_row = replace(
            retry_row,
            token_bitmask=np.packbits(is_candidate, bitorder="little"),
            rejection_count=retry_row.rejection_count + 1,
        )
        [sample] = call_on_device(partial(sample_tokens, logits[None], [retry_row]))


def get_token_id(sample: SampledToken) -> int:
    """Return the sampled token, or raise if its logits were NaN or infinite."""
    if sample.token_id is None:
        raise DragomanError("the model's logits are not finite; serve it with a wider --dtype")
    return sample.token_id


def _select_candidates(is_eligible: NDArray[np.bool_], extensions: TokenIds) -> TokenIds:
    """Return the eligible `extensions` of a rejected token, or else all eligible tokens.

    Extensions take precedence because they start with, or substitute for, the sampled text.
    """
    eligible_extensions: TokenIds = extensions[is_eligible[extensions]]
    return eligible_extensions if len(eligible_extensions) else np.flatnonzero(is_eligible)


def _select_top_tokens(token_ids: TokenIds, logits: Tensor, limit: int) -> list[int]:
    """Return up to `limit` of `token_ids` with the highest logits, in no particular order."""
    if not (count := min(limit, len(token_ids))):
        return []
    top_indices = np.argpartition(logits.cpu().numpy()[token_ids], -count)[-count:]
    return [*token_ids[top_indices].tolist()]
