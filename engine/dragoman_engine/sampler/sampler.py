"""Sample a batch of tokens on the logits' device, with one synchronization at the end."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from math import isfinite
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dragoman.contract.events import MIN_LOGPROB
from dragoman_engine.sampler.gumbel import argmax_blockwise, sample_gumbel
from dragoman_engine.sampler.logits_processors import process_logits
from dragoman_engine.sampler.params import SamplingRow, is_token_allowed
from dragoman_engine.sampler.transfer import select_rows, upload_array

# The maximum number of logits in one sub-batch. On a CPU they should fit in the cache, and on a GPU
# the limit bounds temporary memory.
MAX_CPU_LOGITS = 200_000
MAX_GPU_LOGITS = 40_000_000


class SampledToken(NamedTuple):
    """The result for one SamplingRow. Logprobs are those of the raw logits."""

    token_id: int | None
    """None if the row's maximum logit is NaN or infinite."""
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()
    """Pairs of token id and logprob, most probable first."""


def sample_tokens(
    logits: Tensor, rows: Sequence[SamplingRow], before_sync: Callable[[], None] = lambda: None
) -> list[SampledToken]:
    """Sample one token for each row of `logits` (float32 [rows, vocabulary]), without modifying it.

    `before_sync` is called after all device work is enqueued and before the host waits for it.
    """
    samples = {} if logits.is_cuda else dict(_sample_argmax_rows(logits, rows))
    # Rows can share a sub-batch if they need the same sequence of operations.
    groups = defaultdict(list)
    for index, row in enumerate(rows):
        if index not in samples:
            operations = row.known_token_id is None and (row.config.stages, row.config.is_greedy)
            groups[operations, row.top_logprob_count is None].append(index)

    max_rows = max((MAX_GPU_LOGITS if logits.is_cuda else MAX_CPU_LOGITS) // logits.shape[1], 1)
    sub_batches = [
        group[start : start + max_rows]
        for group in groups.values()
        for start in range(0, len(group), max_rows)
    ]
    results = [
        _launch_sampling(select_rows(logits, indices), [rows[index] for index in indices])
        for indices in sub_batches
    ]
    before_sync()
    for indices, (token_ids, values) in zip(sub_batches, results, strict=True):
        # The first `tolist` is the only wait: all work was enqueued before it.
        for index, *result in zip(indices, token_ids.tolist(), values.tolist(), strict=True):
            samples[index] = _build_sampled_token(rows[index].top_logprob_count, *result)
    return [samples[index] for index in range(len(rows))]


def _sample_argmax_rows(
    logits: Tensor, rows: Sequence[SamplingRow]
) -> Iterator[tuple[int, SampledToken]]:
    """Yield (index, sample) for the rows that take the raw argmax, if their bitmask allows it.

    This fast path is for the CPU, where reading the logits needs no synchronization.
    """
    for index, (row, values) in enumerate(zip(rows, logits.numpy(), strict=True)):
        if (
            row.config.is_argmax_only
            and row.known_token_id is None
            and row.top_logprob_count is None
        ):
            token_id = int(values.argmax())
            if is_token_allowed(row.token_bitmask, token_id) and isfinite(values[token_id]):
                yield index, SampledToken(token_id)


def _launch_sampling(logits: Tensor, rows: list[SamplingRow]) -> tuple[Tensor, Tensor]:
    """Enqueue one sub-batch, and return two tensors on the device.

    A row of the first is [sampled id, *top ids]. A row of the second is [maximum logit, *logprobs
    of those ids]. Without logprobs, each has only its first column.
    """
    first_row, device = rows[0], logits.device
    if first_row.known_token_id is None:
        scores = process_logits(logits, rows, first_row.config.stages)
        is_greedy = first_row.config.is_greedy
        token_ids = (argmax_blockwise(scores) if is_greedy else sample_gumbel(scores, rows))[
            :, None
        ]
    else:
        token_ids = upload_array([[row.known_token_id or 0] for row in rows], np.int64, device)
    max_logits = logits.amax(1, keepdim=True)
    if first_row.top_logprob_count is None:
        return token_ids, max_logits
    top_ids = logits.topk(max(row.top_logprob_count or 0 for row in rows)).indices
    token_ids = torch.cat([token_ids, top_ids], 1)
    logprobs = logits.log_softmax(1).gather(1, token_ids).clamp_(min=MIN_LOGPROB)
    return token_ids, torch.cat([max_logits, logprobs], 1)


def _build_sampled_token(
    top_logprob_count: int | None, token_ids: list[int], values: list[float]
) -> SampledToken:
    """Convert one row of the results of `_launch_sampling`."""
    if not isfinite(values[0]):
        return SampledToken(None)
    if top_logprob_count is None:
        return SampledToken(token_ids[0])
    top_logprobs = sorted(
        zip(token_ids[1:], values[2:], strict=True), key=lambda pair: (-pair[1], pair[0])
    )
    return SampledToken(token_ids[0], values[1], tuple(top_logprobs[:top_logprob_count]))
