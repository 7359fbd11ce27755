"""llama.cpp's request fields, which the OpenAI and Ollama dialects also use."""

from typing import Annotated, Any

from pydantic import Field

from dragoman.contract.generation import PositiveInt
from dragoman.contract.sampling import Probability, SamplerStage
from dragoman.dialects.constraint_fields import ConstraintFields, GrammarField
from dragoman.dialects.field_policies import Ignored, MapsTo, Rejected
from dragoman.dialects.normalize_sampling import LLAMACPP_SAMPLER_SWITCHES
from dragoman.dialects.request_builder import RequestBuilder
from dragoman.dialects.request_model import FieldGroup, StringList
from dragoman.dialects.sampling_fields import (
    ChoiceCount,
    PenaltyWindow,
    PositiveFloat,
    StopStrings,
    ThinkingTokenLimit,
    TopK,
)
from dragoman.dialects.validation_errors import format_value

RANDOM_SEED = 2**32 - 1
"""The seed that asks llama.cpp for a random one: -1 as an unsigned 32-bit integer."""
LlamaCppSeed = Annotated[
    Annotated[int, Field(ge=-1, lt=2**64)] | None,
    MapsTo("seed", lambda seed: None if seed in (-1, RANDOM_SEED) else seed),
]
LlamaCppTemperature = Annotated[float | None, MapsTo("temperature", lambda value: max(value, 0.0))]

_STAGE_BY_SAMPLER: dict[str, SamplerStage | None] = {
    "penalties": "penalties",
    "top_k": "top_k",
    "typ_p": "typical_p",
    "top_p": "top_p",
    "min_p": "min_p",
    "temperature": "temperature",
    # Only llama.cpp has the following samplers, so they have no stage in SamplingParams.
    "dry": None,
    "top_n_sigma": None,
    "xtc": None,
    "adaptive_p": None,
}
_SAMPLER_ALIASES = {"typical_p": "typ_p", "typical": "typ_p", "temp": "temperature"}
LLAMACPP_SAMPLER_ORDER = tuple(filter(None, _STAGE_BY_SAMPLER.values()))


class _MapsToSamplerOrder(MapsTo):
    """The policy of `samplers`. The complete list is also kept in `native`, for llama.cpp."""

    def apply_value(self, builder: RequestBuilder, value: list[str], wire_name: str) -> None:
        names = [name.replace("-", "_") for name in value]
        names = [_SAMPLER_ALIASES.get(name, name) for name in names]
        if not set(names) <= _STAGE_BY_SAMPLER.keys() or len(set(names)) < len(names):
            valid_names = ", ".join(_STAGE_BY_SAMPLER)
            raise ValueError(
                f"must name each of {valid_names} at most once, got {format_value(value)}"
            )
        stages = tuple(filter(None, map(_STAGE_BY_SAMPLER.get, names)))
        builder.set_value(self.target, stages, wire_name)
        builder.settings.native = builder.settings.native | {"samplers": names}


class _MapsToLlamaCppSampler(MapsTo):
    """Stores the field in `native`. An error about `native` names the first enabled sampler."""

    def apply_value(self, builder: RequestBuilder, value: Any, wire_name: str) -> None:
        name = wire_name.rpartition(".")[2]
        builder.settings.native = builder.settings.native | {name: value}
        switches = LLAMACPP_SAMPLER_SWITCHES.values()
        if any(name == switch and value > threshold for switch, threshold in switches):
            builder.wire_names.setdefault(self.target, wire_name)


_NativeInt = Annotated[int | None, _MapsToLlamaCppSampler("native")]
_NativeFloat = Annotated[float | None, _MapsToLlamaCppSampler("native")]


class LlamaCppSamplerFields(FieldGroup):
    """The sampling fields that llama.cpp and Ollama share."""

    top_k: TopK = None
    top_p: Probability | None = None
    min_p: Probability | None = None
    typical_p: Probability | None = None
    repeat_penalty: Annotated[PositiveFloat | None, MapsTo("repetition_penalty")] = None
    repeat_last_n: PenaltyWindow = None
    stop: StopStrings = None
    mirostat: _NativeInt = None
    mirostat_tau: _NativeFloat = None
    mirostat_eta: _NativeFloat = None


class LlamaCppFields(LlamaCppSamplerFields, ConstraintFields):
    """The fields that llama.cpp accepts on both its native and its OpenAI-compatible routes."""

    grammar: GrammarField = None
    repetition_penalty: PositiveFloat | None = None
    samplers: Annotated[StringList | None, _MapsToSamplerOrder("order")] = None
    dry_multiplier: _NativeFloat = None
    dry_base: _NativeFloat = None
    dry_allowed_length: _NativeInt = None
    dry_penalty_last_n: _NativeInt = None
    dry_sequence_breakers: Annotated[StringList | None, _MapsToLlamaCppSampler("native")] = None
    xtc_probability: _NativeFloat = None
    xtc_threshold: _NativeFloat = None
    dynatemp_range: _NativeFloat = None
    dynatemp_exponent: _NativeFloat = None
    adaptive_target: _NativeFloat = None
    adaptive_decay: _NativeFloat = None
    top_n_sigma: _NativeFloat = None
    min_keep: _NativeInt = None

    n: Annotated[ChoiceCount | None, MapsTo("choices")] = None
    n_cmpl: Annotated[ChoiceCount | None, MapsTo("choices")] = None
    n_batch: Annotated[PositiveInt | None, MapsTo("prefill_chunk")] = None
    reasoning_budget_tokens: ThinkingTokenLimit = None
    cache_salt: Annotated[str, Field(max_length=1024)] | None = None

    post_sampling_probs: Annotated[
        bool | None, Rejected("logprobs come from the unprocessed logits")
    ] = None
    grammar_lazy: Annotated[bool | None, Rejected("use `structural_tag`")] = None
    grammar_triggers: Annotated[Any, Rejected("use `structural_tag`")] = None
    lora: Annotated[Any, Rejected("serve the adapter as a separate model")] = None
    cache_prompt: Ignored = None
    id_slot: Ignored = None
    n_keep: Ignored = None
    timings_per_token: Ignored = None
