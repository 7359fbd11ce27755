"""The profile of SGLang."""

from dataclasses import replace

from pydantic_core import to_json

from dragoman.backends.adapters import openai
from dragoman.backends.adapters.endpoint import ParameterMapping
from dragoman.backends.profiles.openai import build_openai_profile
from dragoman.backends.profiles.parameters import (
    CHAT_LOGPROBS,
    PROCESSED_LOGPROBS_NOTE,
    RESPONSE_FORMAT,
    map_same_name,
    require_range,
    wrap_seed,
)
from dragoman.backends.profiles.prober import (
    Prober,
    ProbeResult,
    ProfileSpec,
    ServedModel,
    discover_listed_models,
)
from dragoman.backends.profiles.vllm import EXTENDED_PARAMETERS
from dragoman.grammar.emitters import schema_subset

_PROFILE = build_openai_profile(
    parameters={
        **EXTENDED_PARAMETERS,
        "repetition_penalty": ParameterMapping(
            "repetition_penalty", 1, require_range(0, 2), note="does not count the prompt"
        ),
        "seed": ParameterMapping(
            "seed", encode=wrap_seed(2**63), note="needs deterministic inference"
        ),
        "regex": ParameterMapping("regex"),
        "gbnf": ParameterMapping("ebnf"),
        "choices": ParameterMapping("n"),
    },
    chat_parameters={
        "json": RESPONSE_FORMAT,
        "logprobs": replace(CHAT_LOGPROBS, note=PROCESSED_LOGPROBS_NOTE),
        "template_options": ParameterMapping("chat_template_kwargs"),
        **map_same_name("continue_final_message"),
    },
    text_parameters={
        "json": ParameterMapping("json_schema", encode=lambda schema: to_json(schema).decode()),
        "logprobs": ParameterMapping("logprobs", note=PROCESSED_LOGPROBS_NOTE),
    },
    schema_capabilities=schema_subset.XGRAMMAR,
    sampler_order=("penalties", "temperature", "top_k", "top_p", "min_p", "typical_p"),
    stop_support="reported",
    stream_usage_field=openai.CONTINUOUS_USAGE_FIELD,
)


async def _is_sglang(prober: Prober) -> bool:
    return "sglang" in await prober.list_model_owners()


async def _discover_models(prober: Prober, spec: ProfileSpec) -> ProbeResult:
    result = await discover_listed_models(prober, spec)
    info = await prober.get_json("/server_info") or await prober.get_json("/get_server_info")
    profile = spec.profile.with_chat_overrides(
        tool_support="all" if info.get("tool_call_parser") else "none"
    )
    models = [ServedModel(model.card, profile) for model in result.models]
    return ProbeResult(spec.name, str(info.get("version", "")), models)


SGLANG = ProfileSpec("sglang", _PROFILE, _is_sglang, _discover_models)
