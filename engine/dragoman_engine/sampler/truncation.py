"""Truncation samplers: top-k, top-p (nucleus), min-p and typical-p (locally typical sampling).

Each sets the scores of the tokens that it removes to -inf, in place. Tied tokens are kept or
removed together.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dragoman.contract.sampling import SamplerStage
from dragoman_engine.sampler.params import SamplingRow
from dragoman_engine.sampler.transfer import upload_array, upload_column

THRESHOLD_STAGES = frozenset({"top_k", "top_p", "min_p"})
"""The stages that keep the scores above a threshold. Consecutive ones share a single sort."""
_MAX_CPU_TOPK = 256
"""The largest count for which a CPU uses `topk` instead of sorting the entire row."""


def apply_threshold_stages(
    scores: Tensor, rows: Sequence[SamplingRow], stages: tuple[SamplerStage, ...]
) -> None:
    """Apply `stages`, which are all in THRESHOLD_STAGES, in order."""
    row_params = [row.config.sampling for row in rows]
    if stages == ("top_p",) and not scores.is_cuda:
        for row_scores, params in zip(scores.numpy(), row_params, strict=True):
            _apply_top_p_on_cpu(row_scores, params.top_p)
        return
    vocabulary_size, device = scores.shape[1], scores.device
    top_ks = [min(params.top_k or vocabulary_size, vocabulary_size) for params in row_params]
    # Sort only as many scores as the stages can need.
    width = 1 if stages == ("min_p",) else max(top_ks) if stages[0] == "top_k" else vocabulary_size
    sorted_scores = _sort_top_values(scores, width)

    threshold = None  # [rows, 1]: the lowest score that is kept
    for stage in stages:
        if stage == "top_k":
            indices = width - upload_array(top_ks, np.int64, device)[:, None]
            stage_threshold = sorted_scores.gather(1, indices)
        elif stage == "top_p":
            kept_scores = sorted_scores
            if threshold is not None:
                kept_scores = sorted_scores + _build_additive_mask(sorted_scores, threshold)
            tail_mass = upload_column([1 - params.top_p for params in row_params], device)
            stage_threshold = _find_threshold(sorted_scores, kept_scores.softmax(1), tail_mass)
        else:
            log_min_p = upload_column(np.log([params.min_p for params in row_params]), device)
            stage_threshold = sorted_scores[:, -1:] + log_min_p
        threshold = (
            stage_threshold if threshold is None else torch.maximum(threshold, stage_threshold)
        )
    assert threshold is not None
    scores += _build_additive_mask(scores, threshold)


def apply_typical_p(scores: Tensor, rows: Sequence[SamplingRow]) -> None:
    """Keep the tokens whose surprisal is closest to the entropy, up to a mass of `typical_p`."""
    logprobs = scores.log_softmax(1).clamp_(min=-1e30)  # Avoids 0 * -inf, which is NaN.
    entropy = -(scores.softmax(1) * logprobs).sum(1, keepdim=True)
    deviation = logprobs + entropy
    # A sort without indices is much faster than an argsort. So the sort key is -abs(deviation),
    # with the sign of the deviation in its lowest bit, and probabilities are recomputed from it.
    bits = deviation.view(torch.int32)
    sign_bit = -(2**31)
    sort_keys = ((bits | sign_bit) & ~1 | bits >> 31 & 1).view(torch.float32)
    sorted_keys = _sort_top_values(sort_keys, scores.shape[1])
    # Restore each sign. A deviation is a logprob plus a constant, which softmax removes.
    probabilities = (sorted_keys * ((sorted_keys.view(torch.int32) & 1) * 2 - 1)).softmax(1)
    tail_mass = upload_column([1 - row.config.sampling.typical_p for row in rows], scores.device)
    threshold = _find_threshold(sorted_keys, probabilities, tail_mass)
    scores += _build_additive_mask(sort_keys, threshold)


@np.errstate(all="ignore")  # `sample_tokens` reports logits that are not finite.
def _apply_top_p_on_cpu(scores: NDArray[np.float32], top_p: float) -> None:
    """Apply top-p to one row without a full sort, which costs half as much as the forward pass."""
    weights = np.exp(scores - scores.max())
    # The maximum weight is 1, so the tokens below this bound have a total mass under 1 - top_p.
    candidate_ids = np.flatnonzero(weights >= (1 - top_p) / len(scores))
    sorted_weights = np.sort(weights[candidate_ids])[::-1]
    last_index = np.searchsorted(sorted_weights.cumsum(dtype=np.float64), top_p * weights.sum())
    min_weight = sorted_weights[: last_index + 1].min(initial=1)
    kept_ids = candidate_ids[weights[candidate_ids] >= min_weight]
    kept_scores = scores[kept_ids]
    scores.fill(-np.inf)
    scores[kept_ids] = kept_scores


def _sort_top_values(values: Tensor, count: int) -> Tensor:
    """Return the `count` largest values of each row, in ascending order."""
    if count == 1:
        return values.amax(1, keepdim=True)
    if values.is_cuda or count <= _MAX_CPU_TOPK:
        return values.topk(count).values.flip(1)
    # NumPy's sort is vectorized, and 15 times as fast as PyTorch's on a row of this size.
    return torch.from_numpy(np.sort(values.numpy())[:, -count:])


def _find_threshold(sorted_values: Tensor, probabilities: Tensor, tail_mass: Tensor) -> Tensor:
    """Return the lowest value that is kept when at most `tail_mass` of probability is removed."""
    removed_count = torch.searchsorted(probabilities.cumsum(1), tail_mass, right=True)
    return sorted_values.gather(1, removed_count.clamp_(max=sorted_values.shape[1] - 1))


def _build_additive_mask(values: Tensor, threshold: Tensor) -> Tensor:
    """Return -inf where `values < threshold`, else 0. On a CPU this is faster than masked_fill."""
    # A finite threshold avoids -inf - -inf, which is NaN. `threshold_` maps a negative margin to
    # -inf, and `clamp_` maps the others to 0.
    margin = values - threshold.clamp(min=torch.finfo(threshold.dtype).min)
    return torch.threshold_(margin, -torch.finfo(threshold.dtype).tiny, -torch.inf).clamp_(max=0)
