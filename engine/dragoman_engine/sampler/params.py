"""The sampler's inputs: preprocessed parameters of a request, and one position to sample."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from math import copysign, log

import numpy as np
from numpy.typing import NDArray

from dragoman.contract.sampling import (
    NEUTRAL_SAMPLING,
    STAGE_PARAMETERS,
    LogitBias,
    SamplerStage,
    SamplingParams,
    prune_stages,
)

TokenBitmask = NDArray[np.uint8]
"""One bit for each token, least significant bit first. A set bit allows its token."""
SparseVector = tuple[NDArray[np.int64], NDArray[np.float32]]
"""Token ids, and a value for each."""

MAX_MAGNITUDE = 1e9
"""The approximate bound of every factor and term, so that a product of three fits in float32."""


class SamplerConfig:
    """A request's SamplingParams, preprocessed once for all its sampling steps."""

    def __init__(
        self, sampling: SamplingParams, biases: Iterable[tuple[int, LogitBias]] = ()
    ) -> None:
        """`biases` pairs each entry of `sampling.bias` with every token id that it applies to."""
        self.sampling = sampling
        self.stages, self.is_greedy = _select_stages(sampling)

        additive_biases: dict[int, float] = defaultdict(float)
        overrides: dict[int, float] = {}
        for token_id, bias in biases:
            if bias.mode == "add":
                additive_biases[token_id] += soft_clamp(bias.value)
            elif bias.mode == "replace":
                overrides.setdefault(token_id, soft_clamp(bias.value))
        self.additive_biases = _to_sparse_vector(additive_biases)
        self.logit_overrides = _to_sparse_vector(overrides)
        self.biased_token_ids = additive_biases.keys() | overrides.keys()
        self.is_argmax_only = self.is_greedy and not (
            self.stages or additive_biases or overrides or sampling.watermark
        )
        """Whether sampling is just the argmax of the raw logits that the bitmask allows."""


@dataclass(slots=True)
class SamplingRow:
    """The inputs for sampling the token at `position` of a sequence."""

    config: SamplerConfig
    token_ids: list[int]
    """The prompt and output. Only the entries before `position` are read."""
    position: int
    prompt_token_count: int
    seed: int = 0
    rejection_count: int = 0
    """The number of samples that were rejected at this position. Each retry gets new noise."""
    token_bitmask: TokenBitmask | None = None
    """If it allows no token, the sampled token is arbitrary."""
    known_token_id: int | None = None
    """The token, if it is already determined and only its logprob is needed."""
    top_logprob_count: int | None = None
    """If not None, return the token's raw logprob and this many of the most probable tokens."""


def is_token_allowed(bitmask: TokenBitmask | None, token_id: int) -> bool:
    return bitmask is None or bool(bitmask[token_id >> 3] >> (token_id & 7) & 1)


def soft_clamp(value: float) -> float:
    """Compress magnitudes above MAX_MAGNITUDE logarithmically, to below 1e12.

    Unlike a hard clamp, this is strictly increasing, so two large biases keep their order.
    """
    magnitude = abs(value)
    if magnitude <= MAX_MAGNITUDE:
        return value
    return copysign(MAX_MAGNITUDE * (1 + log(magnitude / MAX_MAGNITUDE)), value)


def _select_stages(sampling: SamplingParams) -> tuple[tuple[SamplerStage, ...], bool]:
    """Return the stages to run, and whether the token is the argmax of their result.

    In addition to `prune_stages`, a stage that leaves only one token is replaced by argmax.
    """
    non_neutral = {
        name
        for names in STAGE_PARAMETERS.values()
        for name in names
        if getattr(sampling, name) != getattr(NEUTRAL_SAMPLING, name)
    }
    stages = prune_stages(dict.fromkeys(sampling.order), non_neutral, is_argmax=False)
    leaves_one_token = {
        "temperature": sampling.temperature < 1 / MAX_MAGNITUDE,
        "top_k": sampling.top_k == 1,
        "top_p": sampling.top_p == 0,
    }
    argmax_stage = next((stage for stage in stages if leaves_one_token.get(stage)), None)
    if argmax_stage:
        index = stages.index(argmax_stage)
        # Even a tiny temperature only scales the logits, so later penalties still apply.
        keeps_penalties = argmax_stage == "temperature" and "penalties" in stages[index:]
        stages[index:] = ["penalties"] if keeps_penalties else []
    is_greedy = sampling.is_greedy or bool(argmax_stage)
    # A temperature that remains is nonzero and must run even before an argmax: it scales logits
    # relative to overrides, additive penalties and typical_p. So prune only the later stages.
    start = stages.index("temperature") + 1 if "temperature" in stages else 0
    stages[start:] = prune_stages(stages[start:], non_neutral, is_argmax=is_greedy)
    return tuple(stages), is_greedy


def _to_sparse_vector(values: dict[int, float]) -> SparseVector:
    return np.fromiter(values, np.int64), np.fromiter(values.values(), np.float32)
