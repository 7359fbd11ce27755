"""llama.cpp's native API, which also accepts the parameter names of the Rust `llm` crate."""

import math
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from dragoman.contract.errors import ContextLengthExceeded, DragomanError
from dragoman.contract.events import Candidate, Delta, FinishEvent, Token
from dragoman.contract.generation import Generation, PositiveInt, TopLogprobCount
from dragoman.contract.model_card import ModelCard
from dragoman.contract.prompt import TextPrompt
from dragoman.contract.sampling import LogitBias, TokenId
from dragoman.dialects.base import (
    Dialect,
    GatewayInfo,
    GenerationRoute,
    HealthRoute,
    JsonObject,
    ModelRoute,
    Renderer,
    TokenizeRoute,
    encode_sse,
    render_logprobs,
)
from dragoman.dialects.field_policies import (
    AppendsTo,
    IgnoredSilently,
    MapsTo,
    MapsToIfTruthy,
    Rejected,
)
from dragoman.dialects.llamacpp_fields import (
    LLAMACPP_SAMPLER_ORDER,
    RANDOM_SEED,
    LlamaCppFields,
    LlamaCppSeed,
    LlamaCppTemperature,
)
from dragoman.dialects.request_model import RequestModel
from dragoman.dialects.request_settings import RequestSettings
from dragoman.dialects.response_state import ChoiceState
from dragoman.dialects.sampling_fields import (
    BIAS_COUNT_LIMIT,
    MAX_BIASES,
    BiasValue,
    MaxTokens,
    PenaltyWindow,
    PromptValue,
    build_text_prompts,
    parse_additive_biases,
    parse_token_id,
)
from dragoman.dialects.tokenize import DETOKENIZE_ROUTE, TOKENIZE_ROUTE, TokenizeRequest
from dragoman.dialects.validation_errors import format_value

_STOP_TYPES = {"eos": "eos", "stop": "word"}
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "invalid_request_error",
    429: "unavailable_error",
    503: "unavailable_error",
}


def _parse_replacement_biases(
    value: str | dict[str, float] | list[tuple[int, float]],
) -> tuple[LogitBias, ...]:
    """Parse the `llm` crate's TokenBias: `ID=BIAS,...`, a map or a list of pairs.

    If a token id is repeated, its first bias applies.
    """
    if isinstance(value, str):
        pairs = [_parse_bias_item(item) for item in value.split(",")]
    elif isinstance(value, dict):
        pairs = [(parse_token_id(key), bias) for key, bias in value.items()]
    else:
        pairs = value
    return tuple(
        LogitBias(token, mode="ban") if bias == -math.inf else LogitBias(token, bias, "replace")
        for token, bias in sorted(dict(reversed(pairs)).items())
    )


def _parse_bias_item(item: str) -> tuple[int, float]:
    id_text, _, bias_text = item.partition("=")
    try:
        if (bias := float(bias_text)) < math.inf:
            return parse_token_id(id_text.strip()), bias
    except ValueError:
        pass
    raise ValueError(f"must be `ID=BIAS` items joined by commas, got the item {format_value(item)}")


class CompletionRequest(RequestModel, LlamaCppFields):
    """The body of llama.cpp's `/completion`."""

    defaults = RequestSettings(
        temperature=0.8,
        top_k=40,
        top_p=0.95,
        min_p=0.05,
        penalty_window=64,
        count_scope="all",
        order=LLAMACPP_SAMPLER_ORDER,
    )

    prompt: Annotated[PromptValue, MapsTo("prompt", build_text_prompts)]
    n_predict: MaxTokens = None
    max_tokens: MaxTokens = None
    temperature: LlamaCppTemperature = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    seed: LlamaCppSeed = None
    logit_bias: Annotated[BiasValue | None, AppendsTo("bias", parse_additive_biases)] = None
    ignore_eos: Annotated[bool | None, MapsToIfTruthy("eos", lambda _: "ban")] = None
    n_probs: Annotated[TopLogprobCount | None, MapsToIfTruthy("logprobs")] = None
    logprobs: Annotated[TopLogprobCount | None, MapsToIfTruthy("logprobs")] = None
    return_tokens: Annotated[bool | None, MapsTo("report_tokens")] = None
    n_indent: Annotated[int | None, Rejected("use a grammar")] = None

    # The `llm` crate
    repetition_penalty_last_n: PenaltyWindow = None
    maximum_token_count: MaxTokens = None
    bias_tokens: Annotated[
        Annotated[str, Field(max_length=MAX_BIASES)]
        | Annotated[dict[str, float], BIAS_COUNT_LIMIT]
        | Annotated[list[tuple[TokenId, float]], BIAS_COUNT_LIMIT]
        | None,
        AppendsTo("bias", _parse_replacement_biases),
    ] = None
    n_threads: Annotated[PositiveInt | None, IgnoredSilently()] = None


class CompletionRenderer(Renderer):
    """Renders `/completion`. A non-streaming response with several choices is a list."""

    def render_response(self) -> JsonObject | list[JsonObject]:
        bodies = [
            self._render_chunk(index, choice.text, choice.tokens) | self._render_summary(choice)
            for index, choice in enumerate(self.response.choices)
        ]
        return bodies if len(bodies) > 1 else bodies[0]

    def render_delta(self, delta: Delta) -> bytes:
        return encode_sse(self._render_chunk(delta.choice_index, delta.text, delta.tokens))

    def render_finish(self, finish_event: FinishEvent) -> bytes:
        summary = self._render_summary(self.response.choices[finish_event.choice_index])
        return encode_sse(self._render_chunk(finish_event.choice_index, "", ()) | summary)

    def _render_chunk(self, index: int, text: str, tokens: Sequence[Token]) -> JsonObject:
        token_ids = [token.id for token in tokens]
        chunk = {"index": index, "content": text, "tokens": token_ids, "stop": False, "id_slot": -1}
        if tokens and self.settings.logprobs:
            chunk["completion_probabilities"] = [
                render_logprobs(token, _render_candidate) for token in tokens
            ]
        return chunk

    def _render_summary(self, choice: ChoiceState) -> JsonObject:
        finish, usage = choice.finish_event, choice.finish_event.usage
        generation = choice.generation
        prefill_seconds, decode_seconds = self.response.measure_durations()
        summary = {
            "stop": True,
            "model": self.response.model,
            "tokens_predicted": usage.completion_tokens,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "generation_settings": _render_settings(self.settings, generation, finish.seed),
            "prompt": choice.prompt,
            "has_new_line": "\n" in choice.text,
            "truncated": finish.finish_reason == "length" and generation.max_tokens is None,
            "stop_type": _STOP_TYPES.get(finish.finish_reason, "limit"),
            "stopping_word": finish.stop_reason if isinstance(finish.stop_reason, str) else "",
            "timings": {"cache_n": usage.cached_tokens}
            | _render_timing("prompt", usage.prompt_tokens - usage.cached_tokens, prefill_seconds)
            | _render_timing("predicted", usage.completion_tokens, decode_seconds),
        }
        return summary | {"reasoning_content": choice.reasoning} if choice.reasoning else summary


def _render_candidate(candidate: Candidate) -> JsonObject:
    return {
        "id": candidate.id,
        "token": candidate.text,
        "bytes": candidate.utf8_bytes,
        "logprob": candidate.logprob,
    }


def _render_timing(phase: str, token_count: int, seconds: float) -> JsonObject:
    return {
        f"{phase}_n": token_count,
        f"{phase}_ms": seconds * 1000,
        f"{phase}_per_token_ms": seconds * 1000 / max(token_count, 1),
        f"{phase}_per_second": token_count / max(seconds, 1e-6),
    }


def _render_settings(
    settings: RequestSettings, generation: Generation, seed: int | None
) -> JsonObject:
    """Report the sampling parameters as requested, before normalization prunes any."""
    max_tokens = -1 if generation.max_tokens is None else generation.max_tokens
    return {
        "seed": RANDOM_SEED if seed is None else seed,
        "temperature": settings.temperature,
        "top_k": settings.top_k or 0,
        "top_p": settings.top_p,
        "min_p": settings.min_p,
        "typical_p": settings.typical_p,
        "repeat_last_n": -1 if settings.penalty_window is None else settings.penalty_window,
        "repeat_penalty": settings.repetition_penalty,
        "presence_penalty": settings.presence_penalty,
        "frequency_penalty": settings.frequency_penalty,
        "samplers": [stage.replace("typical_p", "typ_p") for stage in settings.order],
        "n_predict": max_tokens,
        "max_tokens": max_tokens,
        "stop": generation.stop,
        "ignore_eos": generation.eos == "ban",
        "n_probs": generation.logprobs or 0,
        "stream": settings.stream,
    } | generation.sampling.native


def _render_error(error: DragomanError) -> tuple[int, JsonObject]:
    error_type = _ERROR_TYPES.get(error.status, "server_error")
    if isinstance(error, ContextLengthExceeded):
        error_type = "exceed_context_size_error"
    body = {"code": error.status, "message": str(error), "type": error_type}
    return error.status, {"error": body}


def _render_props(card: ModelCard, gateway: GatewayInfo) -> JsonObject:
    defaults = _render_settings(CompletionRequest.defaults, Generation(prompt=TextPrompt(())), None)
    return {
        "default_generation_settings": {"params": defaults, "n_ctx": card.context_tokens},
        "total_slots": card.max_requests,
        "model_alias": card.name,
        "model_path": card.name,
        "chat_template": card.chat_template or "",
        "bos_token": card.bos_token or "",
        "eos_token": card.eos_token or "",
        "build_info": f"dragoman-{gateway.version}",
    }


LLAMACPP = Dialect(
    "llama",
    {
        "/completion": GenerationRoute(CompletionRequest, CompletionRenderer),
        "/completions": GenerationRoute(CompletionRequest, CompletionRenderer),
        "/tokenize": TOKENIZE_ROUTE,
        "/detokenize": DETOKENIZE_ROUTE,
        "/apply-template": TokenizeRoute(
            TokenizeRequest,
            lambda request, start_event, card: {"prompt": start_event.prompt},
            "Render messages with the model's chat template.",
        ),
        "/props": ModelRoute(_render_props, "Describe a model and the defaults of `/completion`."),
        "/health": HealthRoute(),
        "/v1/health": HealthRoute(),
    },
    _render_error,
)
