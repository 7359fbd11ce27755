"""Sampling parameters, in a form that is independent of any dialect or backend."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

TokenId = Annotated[int, Field(ge=0, lt=2**32)]
Probability = Annotated[float, Field(ge=0, le=1)]
SamplerStage = Literal["penalties", "temperature", "top_k", "top_p", "min_p", "typical_p"]

STAGE_PARAMETERS: dict[SamplerStage, tuple[str, ...]] = {
    "penalties": ("repetition_penalty", "frequency_penalty", "presence_penalty"),
    "temperature": ("temperature",),
    "top_k": ("top_k",),
    "top_p": ("top_p",),
    "min_p": ("min_p",),
    "typical_p": ("typical_p",),
}
"""The fields of SamplingParams that activate each stage when they differ from their defaults."""


@dataclass(frozen=True, slots=True)
class LogitBias:
    """A change to the logit of a token."""

    token: TokenId | str
    """A token id, or text, in which case the bias applies to each of its tokens."""
    value: float = 0.0
    mode: Literal["add", "replace", "ban"] = "add"
    """A replaced logit is final: penalties and temperature do not apply to it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplingParams:
    """How the next token is sampled.

    Every default is neutral: it leaves the model's distribution unchanged.

    The watermark, `bias` and the token masks (of the grammar, `allowed_token_ids` and `bad_words`)
    apply first, then the stages in `order`, and then a token is sampled.
    """

    temperature: Annotated[float, Field(ge=0)] = 1.0
    """0 is greedy: the argmax of the logits after all stages."""
    top_k: Annotated[int, Field(ge=1)] | None = None
    top_p: Probability = 1.0
    min_p: Probability = 0.0
    typical_p: Probability = 1.0
    order: tuple[SamplerStage, ...] = ()
    """The stages that run, first to last. The parameters of an unlisted stage have no effect."""

    repetition_penalty: Annotated[float, Field(gt=0)] = 1.0
    """Divides a positive logit, and multiplies a negative one, of a token in prompt or output."""
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    count_scope: Literal["output", "all"] = "output"
    """With `all`, the frequency and presence penalties also count the prompt's tokens."""
    penalty_window: Annotated[int, Field(ge=1)] | None = None
    """The number of most recent tokens that the three penalties count. None is all of them."""

    bias: tuple[LogitBias, ...] = ()
    allowed_token_ids: tuple[TokenId, ...] | None = None
    bad_words: tuple[str, ...] = ()
    watermark: bool = False
    """TGI's watermark (Kirchenbauer et al.), which raises the logits of pseudorandom tokens."""
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None

    native: dict[str, Any] = field(default_factory=dict)
    """The parameters of enabled samplers that only llama.cpp has (mirostat, DRY, XTC)."""

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0


NEUTRAL_SAMPLING = SamplingParams()


def prune_stages(
    order: Iterable[SamplerStage], non_neutral: Container[str], *, is_argmax: bool
) -> list[SamplerStage]:
    """Return the stages of `order` that can change which token is selected.

    `non_neutral` holds the names of the parameters that differ from their defaults. If the token
    is selected by argmax, temperature has no effect, and neither do trailing `top_k`, `top_p` and
    `min_p` stages, which always keep the highest logit.
    """
    stages = [
        stage
        for stage in order
        if any(name in non_neutral for name in STAGE_PARAMETERS[stage])
        and not (is_argmax and stage == "temperature")
    ]
    while is_argmax and stages and stages[-1] in ("top_k", "top_p", "min_p"):
        stages.pop()
    return stages


def canonicalize_stage_order(stages: Iterable[SamplerStage]) -> tuple[SamplerStage, ...]:
    """Map equivalent orders to one, by moving `top_k` after the stages that it commutes with."""
    order = list(stages)
    for index in range(len(order) - 1):
        if order[index] == "top_k" and order[index + 1] in ("temperature", "min_p"):
            order[index], order[index + 1] = order[index + 1], order[index]
    return tuple(order)
