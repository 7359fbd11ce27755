"""The profile of llama.cpp's server."""

from collections.abc import Sequence
from dataclasses import replace

from dragoman.backends.adapters import llamacpp, openai
from dragoman.backends.adapters.endpoint import (
    EndpointCapabilities,
    ParameterMapping,
    UnsupportedValue,
)
from dragoman.backends.profiles.parameters import (
    CHAT_LOGPROBS,
    CHAT_TEMPLATE_PARAMETERS,
    RESPONSE_FORMAT,
    map_enum,
    map_with_neutral,
    wrap_seed,
)
from dragoman.backends.profiles.prober import (
    Prober,
    ProbeResult,
    ProfileSpec,
    ServedModel,
    build_model_card,
)
from dragoman.backends.profiles.profile import Profile
from dragoman.contract.sampling import LogitBias, SamplerStage
from dragoman.grammar.emitters import schema_subset
from dragoman.text.output_format import REASONING_END

SAMPLER_ORDER: tuple[SamplerStage, ...] = (
    "penalties",
    "top_k",
    "typical_p",
    "top_p",
    "min_p",
    "temperature",
)


def map_sampling_parameters(prefix: str = "") -> dict[str, ParameterMapping]:
    """Map the sampling parameters that Ollama also has, with `prefix` before each name."""
    return {
        **map_with_neutral(prefix, temperature=1, top_k=0, top_p=1, min_p=0, typical_p=1),
        **map_with_neutral(prefix, frequency_penalty=0, presence_penalty=0),
        "repetition_penalty": ParameterMapping(f"{prefix}repeat_penalty", 1),
        "penalty_window": ParameterMapping(f"{prefix}repeat_last_n"),
        "seed": ParameterMapping(f"{prefix}seed", -1, wrap_seed(2**32 - 1)),
    }


def _encode_logit_bias(biases: Sequence[LogitBias]) -> list[tuple[int | str, float]]:
    if any(bias.mode == "replace" for bias in biases):
        raise UnsupportedValue("can add to a logit but not replace it")
    return [(bias.token, False if bias.mode == "ban" else bias.value) for bias in biases]


_TEXT_ENDPOINT = EndpointCapabilities(
    encode=llamacpp.encode_request,
    parameters={
        **map_sampling_parameters(),
        **map_with_neutral(stop=()),
        "order": ParameterMapping("samplers"),
        "native": ParameterMapping(None),
        "max_tokens": ParameterMapping("n_predict", -1),
        "bias": ParameterMapping("logit_bias", encode=_encode_logit_bias),
        "eos": ParameterMapping("ignore_eos", False, map_enum({"ban": True})),
        "logprobs": ParameterMapping("n_probs", encode=lambda count: count or 1),
        "json": ParameterMapping("json_schema"),
        "gbnf": ParameterMapping("grammar"),
    },
    fixed_fields={"mirostat": 0, "dynatemp_range": 0},
    schema_capabilities=schema_subset.LLAMACPP,
    sampler_order=SAMPLER_ORDER,
    count_scope="all",
    stop_support="reported",
    stream_usage_field=openai.TIMINGS_FIELD,
    prompt_support="mixed",
    logprobs_have_token_ids=True,
)

_CHAT_GRAMMAR = ParameterMapping(
    "grammar",
    extra_fields={"reasoning_format": "none", "chat_template_kwargs.enable_thinking": False},
)
"""A grammar applies from the first token, so the output cannot contain reasoning."""

_CHAT_ENDPOINT = replace(
    _TEXT_ENDPOINT,
    encode=openai.encode_request,
    supports_image_detail=False,
    parameters={
        **_TEXT_ENDPOINT.parameters,
        **CHAT_TEMPLATE_PARAMETERS,
        "continue_final_message": ParameterMapping(None),
        "logprobs": replace(CHAT_LOGPROBS, encode=lambda count: count or 1),
        "max_thinking_tokens": ParameterMapping("thinking_budget_tokens"),
        "reasoning_effort": ParameterMapping("reasoning_effort"),
        "json": RESPONSE_FORMAT,
        "gbnf": _CHAT_GRAMMAR,
    },
    stop_support="unreported",
    continues_assistant_message=True,
    # A non-streaming response repeats a continued message, and may contain half a code fence.
    requires_streaming=True,
)

_PROFILE = Profile(
    text=_TEXT_ENDPOINT, chat=_CHAT_ENDPOINT, remote_tokenizer=llamacpp.tokenize_prompt
)


async def _is_llamacpp(prober: Prober) -> bool:
    return "default_generation_settings" in await prober.get_json("/props")


def _detect_reasoning(chat_template: str) -> bool | None:
    """Return whether the model supports reasoning, or None if its template is inconclusive."""
    if chat_template and "think" not in chat_template and "reasoning" not in chat_template:
        return False
    return REASONING_END in chat_template or None


async def _discover_models(prober: Prober, spec: ProfileSpec) -> ProbeResult:
    props = await prober.get_json("/props")
    chat_template = props.get("chat_template") or ""
    profile = replace(spec.profile, supports_reasoning=_detect_reasoning(chat_template))
    empty_prompt = {"content": "", "add_special": True, "with_pieces": True}
    added_tokens = (await prober.post_json("/tokenize", empty_prompt)).get("tokens")
    if added_tokens is not None:
        bos_tokens = tuple(str(token["piece"]) for token in added_tokens[:1])
        profile = replace(profile, bos_tokens=bos_tokens)
    grammar_note = "disables reasoning" if profile.supports_reasoning else None
    supports_tools = props.get("chat_template_caps", {}).get("supports_tools")
    profile = profile.with_chat_overrides(
        parameters={"gbnf": replace(_CHAT_GRAMMAR, note=grammar_note)},
        tool_support="auto" if supports_tools else "none",
        supports_images=bool(props.get("modalities", {}).get("vision")),
    )
    cards = [
        build_model_card(
            model["id"],
            context_tokens=props["default_generation_settings"].get("n_ctx") or None,
            vocabulary_size=(model.get("meta") or {}).get("n_vocab"),
            parameters=(model.get("meta") or {}).get("n_params"),
            chat_template=chat_template or None,
            bos_token=props.get("bos_token"),
            eos_token=props.get("eos_token"),
            reasons=bool(profile.supports_reasoning),
        )
        for model in await prober.list_models()
    ]
    models = [ServedModel(card, profile) for card in cards]
    return ProbeResult(spec.name, str(props.get("build_info", "")), models)


LLAMACPP = ProfileSpec("llama.cpp", _PROFILE, _is_llamacpp, _discover_models)
