"""The profiles of Dragoman's own servers: the engine, and another gateway."""

from dataclasses import replace

from dragoman.backends.adapters import llamacpp
from dragoman.backends.adapters.endpoint import EndpointCapabilities, ParameterMapping
from dragoman.backends.profiles.parameters import map_same_name
from dragoman.backends.profiles.prober import (
    Prober,
    ProbeResult,
    ProfileSpec,
    ServedModel,
    discover_listed_models,
)
from dragoman.backends.profiles.profile import Profile
from dragoman.backends.profiles.vllm import VLLM
from dragoman.contract.model_card import MODEL_CARD_ADAPTER

_GATEWAY_PARAMETERS = {
    **map_same_name("typical_p", "priority"),
    "order": ParameterMapping("samplers"),
    "native": ParameterMapping(None),
    "penalty_window": ParameterMapping("repeat_last_n"),
    "prefill_chunk": ParameterMapping("n_batch"),
    "on_length": ParameterMapping("dragoman.on_length"),
    "declared_keys_only": ParameterMapping("structured_outputs.disable_additional_properties"),
    "strict": ParameterMapping("dragoman.strict"),
}


def _extend_vllm_endpoint(endpoint: EndpointCapabilities) -> EndpointCapabilities:
    endpoint = endpoint.with_parameters(_GATEWAY_PARAMETERS, without=["prompt_logprobs"])
    return replace(endpoint, schema_capabilities=None)


_GATEWAY_PROFILE = replace(
    VLLM.profile.map_endpoints(_extend_vllm_endpoint).with_chat_overrides(tool_support="all"),
    remote_tokenizer=llamacpp.tokenize_prompt,
    bos_tokens=(),
    limits_stop_strings_to_answer=True,
)


async def _is_gateway(prober: Prober) -> bool:
    return "version" in await prober.get_json("/dragoman/info")


async def _is_engine(prober: Prober) -> bool:
    return "context_tokens" in await prober.get_json("/dragoman/engine")


async def _discover_engine_model(prober: Prober, spec: ProfileSpec) -> ProbeResult:
    card = MODEL_CARD_ADAPTER.validate_python(await prober.get_json("/dragoman/engine"))
    return ProbeResult(spec.name, "", [ServedModel(card, spec.profile)])


GATEWAY = ProfileSpec("dragoman", _GATEWAY_PROFILE, _is_gateway, discover_listed_models)
ENGINE = ProfileSpec(
    "engine", Profile(uses_native_protocol=True), _is_engine, _discover_engine_model
)
