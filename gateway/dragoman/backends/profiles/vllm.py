"""The profiles of vLLM: `structured_outputs` since version 0.12, and `guided_*` before it."""

from dataclasses import replace

from dragoman.backends.adapters import openai
from dragoman.backends.adapters.endpoint import ParameterMapping
from dragoman.backends.profiles.openai import build_openai_profile
from dragoman.backends.profiles.parameters import (
    CHAT_TEMPLATE_PARAMETERS,
    map_enum,
    map_same_name,
    map_with_neutral,
)
from dragoman.backends.profiles.prober import (
    Prober,
    ProbeResult,
    ProfileSpec,
    ServedModel,
    discover_listed_models,
    parse_version,
)
from dragoman.grammar.emitters import schema_subset

EXTENDED_PARAMETERS = {
    **map_with_neutral(
        temperature=1, top_k=-1, min_p=0, repetition_penalty=1, skip_special_tokens=True
    ),
    **map_same_name("stop", "min_tokens", "stop_token_ids"),
    "eos": ParameterMapping("ignore_eos", False, map_enum({"ignore": True})),
}
"""vLLM's extensions of OpenAI's parameters that SGLang and Dynamo also accept."""

_PARAMETERS = {
    **EXTENDED_PARAMETERS,
    **map_same_name("allowed_token_ids", "bad_words", "cache_salt"),
    "choices": ParameterMapping("n"),
    "truncate": ParameterMapping("truncate_prompt_tokens"),
}
_TEXT_PARAMETERS = {
    "max_tokens": ParameterMapping("max_tokens", neutral_value=None),
    **map_same_name("add_special_tokens"),
}
_STRUCTURED_OUTPUTS = {
    "json": ParameterMapping("structured_outputs.json"),
    "regex": ParameterMapping("structured_outputs.regex"),
    "choice": ParameterMapping("structured_outputs.choice"),
    "gbnf": ParameterMapping("structured_outputs.grammar"),
    "lark": ParameterMapping("structured_outputs.grammar"),
}
_RETURN_TOKEN_IDS = {"return_token_ids": True}


def map_guided_decoding(prefix: str = "") -> dict[str, ParameterMapping]:
    """Map constraints to the `guided_*` fields, with `prefix` before each name."""
    return {
        "json": ParameterMapping(f"{prefix}guided_json"),
        "regex": ParameterMapping(f"{prefix}guided_regex"),
        "choice": ParameterMapping(f"{prefix}guided_choice"),
        "gbnf": ParameterMapping(f"{prefix}guided_grammar"),
        "grammar_backend": ParameterMapping(f"{prefix}guided_decoding_backend"),
    }


_PROFILE = replace(
    build_openai_profile(
        parameters={
            **_PARAMETERS,
            **_STRUCTURED_OUTPUTS,
            "prompt_logprobs": ParameterMapping("prompt_logprobs", extra_fields=_RETURN_TOKEN_IDS),
        },
        chat_parameters={
            **CHAT_TEMPLATE_PARAMETERS,
            "logprobs": ParameterMapping(
                "top_logprobs", extra_fields={"logprobs": True} | _RETURN_TOKEN_IDS
            ),
            "max_thinking_tokens": ParameterMapping("thinking_token_budget"),
        },
        text_parameters={
            **_TEXT_PARAMETERS,
            "logprobs": ParameterMapping("logprobs", extra_fields=_RETURN_TOKEN_IDS),
        },
        schema_capabilities=schema_subset.XGRAMMAR,
        stop_support="reported",
        stream_usage_field=openai.CONTINUOUS_USAGE_FIELD,
        logprobs_have_token_ids=True,
        supports_image_detail=False,
    ),
    remote_tokenizer=openai.tokenize_prompt,
)

_GUIDED_DECODING_PROFILE = replace(
    build_openai_profile(
        parameters={**_PARAMETERS, **map_guided_decoding()},
        chat_parameters=CHAT_TEMPLATE_PARAMETERS,
        text_parameters=_TEXT_PARAMETERS,
        schema_capabilities=schema_subset.XGRAMMAR,
        stop_support="reported",
        stream_usage_field=openai.CONTINUOUS_USAGE_FIELD,
        supports_image_detail=False,
    ),
    remote_tokenizer=openai.tokenize_prompt,
)

_TOOL_PARSER_PROBE = {
    "messages": [{"role": "user", "content": "Hello"}],
    "tools": [{"type": "function", "function": {"name": "greet", "parameters": {}}}],
    "tool_choice": "auto",
    "min_tokens": 2,
    "max_tokens": 1,
}
"""An invalid request. vLLM's error names `min_tokens` unless it first finds no tool parser."""


async def _is_vllm(prober: Prober) -> bool:
    return "vllm" in await prober.list_model_owners()


async def _has_structured_outputs(prober: Prober) -> bool:
    if not await _is_vllm(prober):
        return False
    # A build from source reports version 0.1, so the request schema is checked first.
    schemas = (await prober.get_json("/openapi.json")).get("components", {}).get("schemas", {})
    if request_schema := schemas.get("ChatCompletionRequest"):
        return "structured_outputs" in request_schema.get("properties", ())
    version = parse_version((await prober.get_json("/version")).get("version"))
    return not (0, 2) <= version < (0, 12)


async def discover_models(prober: Prober, spec: ProfileSpec) -> ProbeResult:
    """Discover the listed models, their BOS token, and whether the server has a tool parser."""
    result = await discover_listed_models(prober, spec)
    version = str((await prober.get_json("/version")).get("version", ""))
    if not result.models:
        return result
    profile, model_field = spec.profile, {"model": result.models[0].card.name}
    added_ids = (await prober.post_json("/tokenize", model_field | {"prompt": ""})).get("tokens")
    if added_ids is not None:
        bos = None
        if added_ids:
            body = model_field | {"tokens": added_ids[:1]}
            bos = (await prober.post_json("/detokenize", body))["prompt"]
        profile = replace(profile, bos_tokens=(bos,) if bos else ())
    if prober.settings.tools is None:
        await prober.post_json("/v1/chat/completions", model_field | _TOOL_PARSER_PROBE)
        has_tool_parser = "min_tokens" in str(prober.last_error)
        profile = profile.with_chat_overrides(tool_support="auto" if has_tool_parser else "none")
    models = [ServedModel(model.card, profile) for model in result.models]
    return ProbeResult(spec.name, version, models)


VLLM = ProfileSpec("vllm", _PROFILE, _has_structured_outputs, discover_models)
VLLM_0_11 = ProfileSpec("vllm-0.11", _GUIDED_DECODING_PROFILE, _is_vllm, discover_models)
