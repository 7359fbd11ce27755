"""The profiles of OpenAI and of generic OpenAI-compatible servers, which other profiles extend."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from dragoman.backends.adapters import openai
from dragoman.backends.adapters.endpoint import (
    DEFAULT_SAMPLER_ORDER,
    EndpointCapabilities,
    ParameterMapping,
    StopSupport,
    ToolSupport,
    UnsupportedValue,
)
from dragoman.backends.profiles.parameters import (
    CHAT_LOGPROBS,
    RESPONSE_FORMAT,
    clamp_positive,
    map_same_name,
    require_max_length,
    require_range,
    wrap_seed,
)
from dragoman.backends.profiles.prober import Prober, ProfileSpec, discover_listed_models
from dragoman.backends.profiles.profile import Profile
from dragoman.contract.sampling import LogitBias, SamplerStage
from dragoman.grammar.emitters import schema_subset


def _encode_logit_bias(biases: Sequence[LogitBias]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for bias in biases:
        if bias.mode == "replace" or isinstance(bias.token, str):
            raise UnsupportedValue("can only add to the logit of a token id")
        total = totals.get(key := str(bias.token), 0) + bias.value
        totals[key] = -100 if bias.mode == "ban" else require_range(-100, 100)(total)
    return totals


OPENAI_PARAMETERS = {
    "temperature": ParameterMapping("temperature", 1, require_range(0, 2)),
    "top_p": ParameterMapping("top_p", 1, clamp_positive),
    "frequency_penalty": ParameterMapping("frequency_penalty", 0, require_range(-2, 2)),
    "presence_penalty": ParameterMapping("presence_penalty", 0, require_range(-2, 2)),
    "bias": ParameterMapping("logit_bias", encode=_encode_logit_bias),
    "seed": ParameterMapping("seed", encode=wrap_seed(2**63)),
    "stop": ParameterMapping("stop", encode=require_max_length(4)),
    "max_tokens": ParameterMapping("max_tokens"),
}


def build_openai_profile(
    *,
    schema_capabilities: schema_subset.SchemaCapabilities,
    parameters: Mapping[str, ParameterMapping] = {},
    chat_parameters: Mapping[str, ParameterMapping] = {},
    text_parameters: Mapping[str, ParameterMapping] = {},
    tool_support: ToolSupport = "none",
    stop_support: StopSupport = "unreported",
    stream_usage_field: str | None = None,
    sampler_order: tuple[SamplerStage, ...] = DEFAULT_SAMPLER_ORDER,
    logprobs_have_token_ids: bool = False,
    supports_image_detail: bool = True,
) -> Profile:
    """Build the profile of a server with OpenAI's chat and completions endpoints.

    `parameters` extend `OPENAI_PARAMETERS` on both endpoints. The completions endpoint requires a
    limit unless `text_parameters` maps `max_tokens`, because OpenAI's default there is 16 tokens.
    """
    common = EndpointCapabilities(
        encode=openai.encode_request,
        parameters={**OPENAI_PARAMETERS, **parameters},
        schema_capabilities=schema_capabilities,
        stop_support=stop_support,
        stream_usage_field=stream_usage_field,
        sampler_order=sampler_order,
        logprobs_have_token_ids=logprobs_have_token_ids,
        supports_image_detail=supports_image_detail,
    )
    chat = common.with_parameters(
        {"logprobs": CHAT_LOGPROBS, **map_same_name("reasoning_effort"), **chat_parameters}
    )
    text = common.with_parameters({**map_same_name("logprobs"), **text_parameters})
    return Profile(
        chat=replace(chat, supports_images=True, tool_support=tool_support),
        text=replace(
            text, prompt_support="ids", requires_max_tokens="max_tokens" not in text_parameters
        ),
    )


_RESPONSE_FORMATS = {
    "json": RESPONSE_FORMAT,
    "any_object": ParameterMapping(None, extra_fields={"response_format.type": "json_object"}),
    "json_hint": replace(
        RESPONSE_FORMAT,
        extra_fields={**RESPONSE_FORMAT.extra_fields, "response_format.json_schema.strict": False},
    ),
}

_OPENAI_PROFILE = replace(
    build_openai_profile(
        parameters={"choices": ParameterMapping("n")},
        chat_parameters={
            **_RESPONSE_FORMATS,
            "max_tokens": ParameterMapping("max_completion_tokens"),
        },
        schema_capabilities=schema_subset.OPENAI_STRICT,
        tool_support="all",
    ),
    health_path="/v1/models",
    bos_tokens=(),
)

_COMPATIBLE_PROFILE = replace(
    build_openai_profile(
        chat_parameters=_RESPONSE_FORMATS,
        schema_capabilities=schema_subset.COMMON,
        tool_support="all",
    ),
    health_path="/v1/models",
)


async def _is_openai(prober: Prober) -> bool:
    return {"openai", "system"} <= await prober.list_model_owners()


async def _has_model_list(prober: Prober) -> bool:
    return (await prober.get_json("/v1/models")).get("data") is not None


OPENAI = ProfileSpec("openai", _OPENAI_PROFILE, _is_openai, discover_listed_models)
OPENAI_COMPATIBLE = ProfileSpec(
    "openai-compatible", _COMPATIBLE_PROFILE, _has_model_list, discover_listed_models
)
