"""Logits processors: token bitmask, watermark, logit bias, penalties and temperature.

Scores are processed logits. An excluded token has the score -inf.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding

from dragoman.contract.sampling import SamplerStage
from dragoman_engine.sampler.params import MAX_MAGNITUDE, SamplingRow, SparseVector, soft_clamp
from dragoman_engine.sampler.transfer import upload_array, upload_column
from dragoman_engine.sampler.truncation import (
    THRESHOLD_STAGES,
    apply_threshold_stages,
    apply_typical_p,
)

# TGI's watermark, after Kirchenbauer et al., "A Watermark for Large Language Models".
WATERMARK_HASH_KEY = 15485863
WATERMARK_BIAS = 2.0

SparseIndex = tuple[Tensor, Tensor]
"""Row indices and token ids, for advanced indexing of scores."""


def process_logits(
    logits: Tensor, rows: Sequence[SamplingRow], stages: tuple[SamplerStage, ...]
) -> Tensor:
    """Return the scores to sample from, as a new tensor. All `rows` have the same `stages`."""
    scores = _apply_token_bitmasks(logits, rows)
    _apply_watermark(scores, rows)
    if any(len(row.config.additive_biases[0]) for row in rows):
        index, biases = _upload_sparse([row.config.additive_biases for row in rows], scores.device)
        scores[index] += biases
    overrides = None
    if any(len(row.config.logit_overrides[0]) for row in rows):
        overrides = _upload_sparse([row.config.logit_overrides for row in rows], scores.device)

    def apply_overrides() -> None:
        """Set the overridden scores, which no stage may change, unless the token is excluded."""
        if overrides:
            index, values = overrides
            scores[index] = values.masked_fill(scores[index].isneginf(), -torch.inf)

    apply_overrides()
    for is_threshold_stage, consecutive_stages in groupby(stages, THRESHOLD_STAGES.__contains__):
        if is_threshold_stage:
            apply_threshold_stages(scores, rows, tuple(consecutive_stages))
            continue
        for stage in consecutive_stages:
            _STAGE_FUNCTIONS[stage](scores, rows)
            apply_overrides()
    return scores


def _apply_token_bitmasks(logits: Tensor, rows: Sequence[SamplingRow]) -> Tensor:
    """Return a masked copy of `logits`.

    Each bitmask byte is expanded by a table lookup, which on a CPU is ten times as fast as
    masked_fill.
    """
    vocabulary_size, device = logits.shape[1], logits.device
    if all(row.token_bitmask is None for row in rows):
        return logits.clone()
    bitmasks = np.full((len(rows), (vocabulary_size + 7) // 8), 0xFF, np.uint8)  # Allows all.
    for bitmask, row in zip(bitmasks, rows, strict=True):
        if row.token_bitmask is not None:
            bitmask[:] = row.token_bitmask[: len(bitmask)]
    masks = embedding(upload_array(bitmasks, np.uint8, device).int(), _get_mask_table(device))
    return masks.flatten(1)[:, :vocabulary_size].add_(logits)


@cache
def _get_mask_table(device: torch.device) -> Tensor:
    """Return float32 [256, 8]: for each byte value, 0 for a set bit and -inf for a clear bit."""
    bits = torch.arange(256, device=device)[:, None] >> torch.arange(8, device=device) & 1
    return bits.float().log()


def _apply_watermark(scores: Tensor, rows: Sequence[SamplingRow]) -> None:
    vocabulary_size = scores.shape[1]
    for index, row in enumerate(rows):
        if row.config.sampling.watermark:
            green_list = _get_green_list(row.token_ids[row.position - 1], vocabulary_size)
            is_green = np.unpackbits(green_list, count=vocabulary_size)
            scores[index].add_(
                upload_array(is_green, np.uint8, scores.device), alpha=WATERMARK_BIAS
            )


@lru_cache(1024)
def _get_green_list(previous_token_id: int, vocabulary_size: int) -> NDArray[np.uint8]:
    """Return the half of the vocabulary that is favoured after a token, as packed bits."""
    # Always a CPU generator, so that a watermark detector need not know the engine's device.
    generator = torch.Generator().manual_seed(WATERMARK_HASH_KEY * previous_token_id)
    permutation = torch.randperm(vocabulary_size, generator=generator)
    is_green = np.zeros(vocabulary_size, bool)
    is_green[permutation[: vocabulary_size // 2].numpy()] = True
    return np.packbits(is_green)


def _apply_penalties(scores: Tensor, rows: Sequence[SamplingRow]) -> None:
    index, penalties = _upload_sparse([_compute_penalties(row) for row in rows], scores.device)
    row_factors = np.clip(
        [row.config.sampling.repetition_penalty for row in rows], 1 / MAX_MAGNITUDE, MAX_MAGNITUDE
    )
    factors = upload_array(row_factors, np.float32, scores.device)[index[0]]
    selected = scores[index]
    scores[index] = torch.where(selected > 0, selected / factors, selected * factors) - penalties


def _compute_penalties(row: SamplingRow) -> SparseVector:
    """Return the tokens in the penalty window, each with its frequency plus presence penalty.

    A token that only the repetition penalty counts is included, with the value 0.
    """
    sampling = row.config.sampling
    start = max(row.position - (sampling.penalty_window or row.position), 0)
    if sampling.count_scope == "output" and sampling.repetition_penalty == 1:
        start = max(start, row.prompt_token_count)
    # The prompt tokens in the window that the frequency and presence penalties do not count.
    skip_count = max(row.prompt_token_count - start, 0) if sampling.count_scope == "output" else 0
    window = np.array(row.token_ids[start : row.position], np.int64)
    token_ids, inverse_indices = np.unique(window, return_inverse=True)
    counts = np.bincount(inverse_indices[skip_count:], minlength=len(token_ids))
    frequency_penalty = soft_clamp(sampling.frequency_penalty)
    presence_penalty = soft_clamp(sampling.presence_penalty)
    penalties = counts * frequency_penalty + (counts > 0) * presence_penalty
    return token_ids, penalties.astype(np.float32)


def _apply_temperature(scores: Tensor, rows: Sequence[SamplingRow]) -> None:
    temperatures = [min(row.config.sampling.temperature, MAX_MAGNITUDE) for row in rows]
    scores /= upload_column(temperatures, scores.device)


def _upload_sparse(vectors: list[SparseVector], device: torch.device) -> tuple[SparseIndex, Tensor]:
    """Concatenate one SparseVector per row into coordinate (COO) format on `device`."""
    token_ids, values = zip(*vectors, strict=True)
    row_indices = np.repeat(np.arange(len(vectors)), [len(row_ids) for row_ids in token_ids])
    index = (
        upload_array(row_indices, np.int64, device),
        upload_array(np.concatenate(token_ids), np.int64, device),
    )
    return index, upload_array(np.concatenate(values), np.float32, device)


_STAGE_FUNCTIONS = {
    "penalties": _apply_penalties,
    "temperature": _apply_temperature,
    "typical_p": apply_typical_p,
}
