"""The profile of Ollama, which is built on llama.cpp."""

import re
from dataclasses import replace

from pydantic_core import from_json

from dragoman.backends.adapters import ollama
from dragoman.backends.adapters.endpoint import EndpointCapabilities, ParameterMapping
from dragoman.backends.profiles.llamacpp import SAMPLER_ORDER, map_sampling_parameters
from dragoman.backends.profiles.parameters import CHAT_LOGPROBS, map_enum
from dragoman.backends.profiles.prober import (
    MAX_MODELS,
    Prober,
    ProbeResult,
    ProfileSpec,
    ServedModel,
    build_model_card,
)
from dragoman.backends.profiles.profile import Profile
from dragoman.grammar.emitters import schema_subset

_MODELFILE_STOP = re.compile(r'^stop +("(?:[^"\\\n]|\\["\\nrt])+")$', re.MULTILINE)
_THINK_LEVELS = {"none": False, "minimal": "low", "low": "low", "medium": "medium", "high": "high"}


def _map_chat_stop_strings(*modelfile_stops: str) -> ParameterMapping:
    """Map `stop` so that `modelfile_stops` still apply.

    A request's stop strings replace the Modelfile's, which may be the only end-of-turn markers.
    """
    return ParameterMapping("options.stop", encode=lambda stops: [*stops, *modelfile_stops])


_TEXT_ENDPOINT = EndpointCapabilities(
    encode=ollama.encode_request,
    parameters={
        **map_sampling_parameters("options."),
        "stop": ParameterMapping("options.stop", ()),
        "max_tokens": ParameterMapping("options.num_predict", -1),
        "logprobs": CHAT_LOGPROBS,
        "json": ParameterMapping("format"),
    },
    fixed_fields={"truncate": False, "shift": False},
    schema_capabilities=schema_subset.LLAMACPP,
    sampler_order=SAMPLER_ORDER,
    count_scope="all",
)

_CHAT_ENDPOINT = replace(
    _TEXT_ENDPOINT,
    parameters={
        **_TEXT_ENDPOINT.parameters,
        "stop": _map_chat_stop_strings(),
        "reasoning_effort": ParameterMapping("think", encode=map_enum(_THINK_LEVELS)),
        "continue_final_message": ParameterMapping(None, note="depends on the model's template"),
    },
    supports_image_detail=False,
    supports_image_after_text=False,
    continues_assistant_message=True,
)

_PROFILE = Profile(text=_TEXT_ENDPOINT, chat=_CHAT_ENDPOINT, health_path="/api/version")


async def _is_ollama(prober: Prober) -> bool:
    has_version = "version" in await prober.get_json("/api/version")
    return has_version and "models" in await prober.get_json("/api/tags")


async def _discover_models(prober: Prober, spec: ProfileSpec) -> ProbeResult:
    loaded_models = (await prober.get_json("/api/ps")).get("models") or ()
    context_lengths = {model["name"]: model.get("context_length") for model in loaded_models}
    models = []
    for model in (await prober.get_json("/api/tags"))["models"][:MAX_MODELS]:
        details = await prober.post_json("/api/show", {"model": model["name"]})
        capabilities = details.get("capabilities", ["completion"])
        if "completion" not in capabilities:
            continue
        info = details.get("model_info") or {}
        stops = map(from_json, _MODELFILE_STOP.findall(details.get("parameters") or ""))
        profile = spec.profile.with_chat_overrides(
            tool_support="auto" if "tools" in capabilities else "none",
            supports_images="vision" in capabilities,
            parameters={"stop": _map_chat_stop_strings(*stops)},
        )
        profile = replace(profile, supports_reasoning="thinking" in capabilities)
        if info.get("tokenizer.ggml.add_bos_token") is False:
            profile = replace(profile, bos_tokens=())
        architecture = info.get("general.architecture")
        card = build_model_card(
            model["name"],
            context_tokens=context_lengths.get(model["name"]),
            vocabulary_size=info.get(f"{architecture}.vocab_size"),
            architecture=architecture,
            parameters=info.get("general.parameter_count"),
            reasons=profile.supports_reasoning,
        )
        models.append(ServedModel(card, profile))
    version = str((await prober.get_json("/api/version")).get("version", ""))
    return ProbeResult(spec.name, version, models)


OLLAMA = ProfileSpec("ollama", _PROFILE, _is_ollama, _discover_models)
