"""Canonicalizes sampling parameters, so that equivalent requests have equal SamplingParams."""

from collections.abc import Callable, Container, Mapping
from dataclasses import asdict
from functools import lru_cache
from typing import Any

from dragoman.contract.sampling import (
    NEUTRAL_SAMPLING,
    STAGE_PARAMETERS,
    SamplerStage,
    SamplingParams,
    canonicalize_stage_order,
    prune_stages,
)

DEFAULT_SAMPLER_ORDER: tuple[SamplerStage, ...] = (
    "penalties",
    "temperature",
    "min_p",
    "top_k",
    "top_p",
    "typical_p",
)

LLAMACPP_SAMPLER_SWITCHES: dict[str, tuple[str, float]] = {
    "mirostat": ("mirostat", 0),
    "dry_": ("dry_multiplier", 0),
    "xtc_": ("xtc_probability", 0),
    "dynatemp_": ("dynatemp_range", 0),
    "adaptive_": ("adaptive_target", 0),
    "top_n_sigma": ("top_n_sigma", 0),
    "min_keep": ("min_keep", 1),
}
"""Maps the prefix of a sampler's parameters to `(switch, threshold)`.

The sampler is enabled if the parameter named `switch` is greater than `threshold`.
"""

_NEUTRAL_VALUES = tuple(asdict(NEUTRAL_SAMPLING).items())
_UNCACHEABLE_NAMES = frozenset({"bias", "allowed_token_ids", "bad_words", "native", "seed"})
"""These may be large, unhashable or different in every request."""
_STAGE_BY_PARAMETER = {name: stage for stage, names in STAGE_PARAMETERS.items() for name in names}


def normalize_sampling(
    values: Mapping[str, Any], explicit_names: Container[str], add_note: Callable[[str, str], None]
) -> SamplingParams:
    """Build SamplingParams in which every parameter that cannot affect sampling is neutral.

    `values` holds fields of SamplingParams and, optionally, the flag `greedy`. Other keys are
    ignored. `add_note(name, message)` is called for each of `explicit_names` whose stage
    the request disables.
    """
    parameters = {
        name: value
        for name, neutral_value in _NEUTRAL_VALUES
        if (value := values.get(name, neutral_value)) != neutral_value
    }
    parameters["order"] = values.get("order", DEFAULT_SAMPLER_ORDER)
    is_cacheable = _UNCACHEABLE_NAMES.isdisjoint(parameters)
    build = _build_sampling_cached if is_cacheable else _build_sampling
    sampling, disabled_names = build(values.get("greedy", False), **parameters)
    for name in disabled_names:
        if name in explicit_names:
            add_note(name, "has no effect: the request disables its sampler")
    return sampling


def _build_sampling(greedy: bool, /, **parameters: Any) -> tuple[SamplingParams, list[str]]:
    """Return the canonical form of `parameters`, and the names of those whose stage is disabled."""
    enabled_stages, disabled_names = list(parameters["order"]), []
    if greedy:
        parameters["temperature"] = 0.0
        if "temperature" not in enabled_stages:
            enabled_stages.append("temperature")
    if parameters.get("penalty_window") == 0 and "penalties" in enabled_stages:
        enabled_stages.remove("penalties")
    active_stages = set()
    for name in filter(parameters.__contains__, _STAGE_BY_PARAMETER):
        if (stage := _STAGE_BY_PARAMETER[name]) in enabled_stages:
            active_stages.add(stage)
        else:
            del parameters[name]
            disabled_names.append(name)

    native = _filter_enabled_samplers(parameters["native"]) if "native" in parameters else {}
    is_greedy = parameters.get("temperature") == 0
    # A llama.cpp sampler may be random or reorder the logits, even at temperature 0.
    is_argmax = is_greedy and not native
    order = prune_stages(
        filter(active_stages.__contains__, enabled_stages), parameters, is_argmax=is_argmax
    )
    if is_argmax:
        parameters.pop("seed", None)
        for name in ("top_k", "top_p", "min_p"):
            if name not in order:
                parameters.pop(name, None)
    elif is_greedy:
        order.remove("temperature")
    if "penalties" not in order:
        parameters.pop("penalty_window", None)
    if "frequency_penalty" not in parameters and "presence_penalty" not in parameters:
        parameters.pop("count_scope", None)
    parameters.update(order=canonicalize_stage_order(order), native=native)
    return SamplingParams(**parameters), disabled_names


_build_sampling_cached = lru_cache(256, typed=True)(_build_sampling)
"""Most clients repeat a few combinations, and building one is 3% of a request's CPU time."""


def _filter_enabled_samplers(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parameters of enabled llama.cpp samplers, with `samplers` if there are any."""
    enabled_prefixes = tuple(
        prefix
        for prefix, (switch, threshold) in LLAMACPP_SAMPLER_SWITCHES.items()
        if parameters.get(switch, threshold) > threshold
    )
    kept_prefixes = (*enabled_prefixes, "samplers") if enabled_prefixes else ()
    return {name: value for name, value in parameters.items() if name.startswith(kept_prefixes)}
