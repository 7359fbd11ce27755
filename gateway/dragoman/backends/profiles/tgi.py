"""The profiles of Text Generation Inference (TGI). Version 1 has no grammars or chat endpoint."""

from dataclasses import replace

from dragoman.backends.adapters import openai, tgi
from dragoman.backends.adapters.endpoint import EndpointCapabilities, ParameterMapping
from dragoman.backends.profiles.parameters import (
    CHAT_LOGPROBS,
    PROCESSED_LOGPROBS_NOTE,
    clamp_positive,
    map_same_name,
    require_max_length,
    require_range,
    wrap_seed,
)
from dragoman.backends.profiles.prober import (
    Prober,
    ProbeResult,
    ProfileSpec,
    ServedModel,
    build_model_card,
    parse_version,
)
from dragoman.backends.profiles.profile import Profile
from dragoman.grammar.emitters import schema_subset

_PARAMETERS = {
    **map_same_name("temperature", "top_k", "repetition_penalty", "watermark", "truncate"),
    "top_p": ParameterMapping("top_p", encode=clamp_positive),
    "typical_p": ParameterMapping("typical_p", encode=clamp_positive),
    "seed": ParameterMapping("seed", encode=wrap_seed(2**64)),
    "stop": ParameterMapping("stop", encode=require_max_length(4)),
    "max_tokens": ParameterMapping("max_new_tokens"),
    "logprobs": ParameterMapping(
        "top_n_tokens", encode=lambda count: count or None, note="are computed after sampling"
    ),
    "prompt_logprobs": ParameterMapping(
        None, encode=require_range(0, 0), extra_fields={"decoder_input_details": True}
    ),
}
_FREQUENCY_PENALTY = ParameterMapping(
    "frequency_penalty", encode=require_range(-2, 2), note="is divided by the sequence length"
)


def _map_grammar(key: str) -> dict[str, ParameterMapping]:
    """Map constraints to a `{type, value}` object in the field `key`."""
    return {
        language: ParameterMapping(f"{key}.value", extra_fields={f"{key}.type": language})
        for language in ("json", "regex")
    }


_VERSION_1_ENDPOINT = EndpointCapabilities(
    encode=tgi.encode_request,
    parameters=_PARAMETERS,
    schema_capabilities=schema_subset.OUTLINES,
    sampler_order=("penalties", "temperature", "top_k", "top_p", "typical_p", "min_p"),
    count_scope="all",
    stop_support="unreliable",
    requires_max_tokens=True,
    logprobs_have_token_ids=True,
)

_TEXT_ENDPOINT = replace(
    _VERSION_1_ENDPOINT,
    parameters={**_PARAMETERS, "frequency_penalty": _FREQUENCY_PENALTY, **_map_grammar("grammar")},
    requires_max_tokens=False,
)

_CHAT_ENDPOINT = replace(
    _TEXT_ENDPOINT,
    encode=openai.encode_request,
    parameters={
        **{name: _PARAMETERS[name] for name in ("top_p", "seed", "stop")},
        **_map_grammar("response_format"),
        **map_same_name("temperature", "max_tokens"),
        "frequency_penalty": _FREQUENCY_PENALTY,
        # TGI converts a `presence_penalty` of p to a repetition penalty of p + 2.
        "repetition_penalty": ParameterMapping(
            "presence_penalty", encode=lambda penalty: penalty - 2
        ),
        "logprobs": replace(
            CHAT_LOGPROBS, encode=lambda count: count or None, note=PROCESSED_LOGPROBS_NOTE
        ),
    },
    fixed_fields={"model": "tgi"},  # TGI treats any other name as a LoRA adapter id.
    supports_images=True,
    supports_image_detail=False,
    logprobs_have_token_ids=False,
)

_PROFILE = Profile(text=_TEXT_ENDPOINT, chat=_CHAT_ENDPOINT, remote_tokenizer=tgi.tokenize_prompt)


async def _is_tgi(prober: Prober) -> bool:
    return {"max_best_of", "validation_workers"} <= (await prober.get_json("/info")).keys()


async def _is_tgi_2_or_later(prober: Prober) -> bool:
    info = await prober.get_json("/info")
    return await _is_tgi(prober) and parse_version(info.get("version")) >= (2,)


async def _discover_model(prober: Prober, spec: ProfileSpec) -> ProbeResult:
    info = await prober.get_json("/info")
    card = build_model_card(
        info["model_id"],
        context_tokens=info.get("max_total_tokens"),
        max_requests=info.get("max_concurrent_requests"),
        revision=info.get("model_sha"),
    )
    max_stop_strings = int(info.get("max_stop_sequences", 4))
    overrides = {"stop": ParameterMapping("stop", encode=require_max_length(max_stop_strings))}
    profile = spec.profile.map_endpoints(lambda endpoint: endpoint.with_parameters(overrides))
    return ProbeResult(spec.name, str(info.get("version", "")), [ServedModel(card, profile)])


TGI = ProfileSpec("tgi", _PROFILE, _is_tgi_2_or_later, _discover_model)
TGI_1 = ProfileSpec("tgi-1", Profile(text=_VERSION_1_ENDPOINT), _is_tgi, _discover_model)
