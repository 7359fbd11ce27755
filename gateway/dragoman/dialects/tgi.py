"""The API of Hugging Face Text Generation Inference (TGI), versions 1.1 and 3.x."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from dragoman.contract.errors import DragomanError
from dragoman.contract.events import Candidate, Delta, FinishEvent, StartEvent, Token
from dragoman.contract.generation import MAX_CHOICES, MAX_STOP_STRINGS, PositiveInt, TopLogprobCount
from dragoman.contract.model_card import ModelCard
from dragoman.contract.prompt import TextPrompt
from dragoman.dialects.base import (
    Dialect,
    GatewayInfo,
    GenerationRoute,
    JsonObject,
    ModelRoute,
    Renderer,
    TokenizeRoute,
    encode_sse,
    render_forced_flag,
)
from dragoman.dialects.constraint_fields import ConstraintFields, ResponseFormatField
from dragoman.dialects.field_policies import MapsTo, Rejected
from dragoman.dialects.request_builder import RequestBuilder
from dragoman.dialects.request_model import RequestModel
from dragoman.dialects.request_settings import RequestSettings
from dragoman.dialects.response_state import ChoiceState, ResponseState
from dragoman.dialects.sampling_fields import (
    ChoiceCount,
    Penalty,
    PositiveFloat,
    StopStrings,
    build_text_prompts,
)
from dragoman.dialects.tokenize import TokenizeRequest, render_token_offsets

_PositiveProbability = Annotated[float, Field(gt=0, le=1)]
_FINISH_REASONS = {"eos": "eos_token", "stop": "stop_sequence"}
_ERROR_TYPES = {413: "validation", 429: "overloaded", 503: "overloaded"}


@dataclass(kw_only=True)
class TgiSettings(RequestSettings):
    """Adds the values that TGI's cross-field rules and renderers read."""

    do_sample: bool = False
    return_full_text: bool | None = None
    details: bool = False
    decoder_input_details: bool = False


class Parameters(ConstraintFields):
    """TGI's `parameters`."""

    do_sample: bool | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_k: Annotated[int, Field(ge=1, lt=2**32)] | None = None
    top_p: _PositiveProbability | None = None
    typical_p: _PositiveProbability | None = None
    repetition_penalty: PositiveFloat | None = None
    frequency_penalty: Penalty | None = None
    watermark: bool | None = None
    seed: Annotated[int, Field(ge=0, lt=2**64)] | None = None
    best_of: ChoiceCount | None = None
    max_new_tokens: Annotated[PositiveInt | None, MapsTo("max_tokens")] = None
    stop: StopStrings = None
    truncate: PositiveInt | None = None
    grammar: ResponseFormatField = None
    return_full_text: bool | None = None
    details: bool | None = None
    decoder_input_details: bool | None = None
    top_n_tokens: Annotated[TopLogprobCount | None, MapsTo("logprobs")] = None
    adapter_id: Annotated[str | None, Rejected("serve the adapter as a separate model")] = None


class GenerateRequest(RequestModel, ConstraintFields):
    """The body of `/generate`. Decoding is greedy unless a parameter asks for sampling."""

    defaults = TgiSettings()

    inputs: Annotated[str, Field(min_length=1), MapsTo("prompt", build_text_prompts)]
    parameters: Parameters | None = None

    def apply_cross_field_rules(self, builder: RequestBuilder[TgiSettings]) -> None:
        settings = builder.settings
        is_neutral = settings.temperature == settings.top_p == settings.typical_p == 1
        if is_neutral and not (settings.do_sample or settings.top_k):
            settings.temperature = 0.0
        if settings.stop:
            settings.keep_stop = True

        if settings.best_of in (None, 1):
            settings.best_of = None
        elif settings.temperature == 0:
            raise builder.make_error("best_of", "above 1 needs sampling: set `do_sample`")
        elif settings.seed is not None:
            raise builder.make_error("seed", "cannot be set when `best_of` is above 1")
        if settings.stream and (settings.best_of or settings.decoder_input_details):
            name = "best_of" if settings.best_of else "decoder_input_details"
            raise builder.make_error(name, "is not available when streaming")

        if settings.decoder_input_details:
            builder.set_value("prompt_logprobs", 0, builder.get_wire_name("decoder_input_details"))
            settings.details = True
        # Only `details` and stream events contain tokens, and each of those tokens has a logprob.
        returns_tokens = settings.details or settings.stream
        settings.logprobs = (settings.logprobs or 0) if returns_tokens else None
        if settings.details or settings.best_of:
            wire_name = builder.get_wire_name("details" if settings.details else "best_of")
            builder.wire_names.setdefault("logprobs", wire_name)
        # Only `details` shows that a constrained output is truncated. This follows the rules above,
        # because `details` that the client did not request must not need logprobs from the backend.
        settings.details = settings.details or settings.grammar is not None


class StreamRequest(GenerateRequest):
    """The body of `/generate_stream`."""

    def apply_cross_field_rules(self, builder: RequestBuilder[TgiSettings]) -> None:
        builder.settings.stream = True
        super().apply_cross_field_rules(builder)


class CompatRequest(GenerateRequest):
    """The body of `/`, TGI's compatibility route."""

    def apply_cross_field_rules(self, builder: RequestBuilder[TgiSettings]) -> None:
        # This route prepends the prompt by default, except under a constraint, which the
        # combined text would not match.
        if builder.settings.return_full_text is None:
            builder.settings.return_full_text = builder.settings.grammar is None
        super().apply_cross_field_rules(builder)


class GenerateRenderer(Renderer[TgiSettings]):
    """Renders `/generate` and `/generate_stream`. A stream has one event per token."""

    def __init__(self, settings: TgiSettings, response: ResponseState) -> None:
        super().__init__(settings, response)
        self._event_count = 0
        self._pending_event: JsonObject | None = None
        """The latest token's event. It is buffered because the last one carries the summary."""

    def render_response(self) -> JsonObject | list[JsonObject]:
        [[best, *others]] = self.response.rank_choices()
        body: JsonObject = {"generated_text": self._render_text(best)}
        if self.settings.details:
            body["details"] = self._render_details(best)
            if others:
                body["details"]["best_of_sequences"] = [
                    {"generated_text": self._render_text(choice), **self._render_details(choice)}
                    for choice in others
                ]
        return body

    def render_headers(self) -> Mapping[str, str]:
        usage, seconds = self.response.usage, sum(self.response.measure_durations())
        [[best, *_]] = self.response.rank_choices()
        return {
            "x-dragoman-finish-reason": _render_summary(best.finish_event)["finish_reason"],
            "x-compute-characters": str(len(self.response.choices[0].prompt)),
            "x-compute-time": f"{seconds:.6f}",
            "x-total-time": f"{seconds * 1000:.0f}",
            "x-prompt-tokens": str(usage.prompt_tokens),
            "x-generated-tokens": str(usage.completion_tokens),
        }

    def render_delta(self, delta: Delta) -> bytes:
        if self._pending_event and not delta.tokens and self.response.choices[0].tokens:
            self._pending_event["token"]["text"] += delta.text
            return b""
        tokens = delta.tokens or (Token(0, delta.text),)
        # Clients concatenate the tokens' texts, so the concatenation must equal `delta.text`.
        texts = ["" if token.special else token.text for token in tokens]
        if "".join(texts) != delta.text:
            texts = [""] * (len(tokens) - 1) + [delta.text]
        return b"".join(map(self._push_token, tokens, texts, strict=True))

    def render_finish(self, finish_event: FinishEvent) -> bytes:
        [choice] = self.response.choices
        if not self._pending_event:
            self._push_token(Token(0, "", special=True), "")
        assert self._pending_event
        self._pending_event["generated_text"] = self._render_text(choice)
        if self.settings.details:
            input_length = {"input_length": finish_event.usage.prompt_tokens}
            self._pending_event["details"] = _render_summary(finish_event) | input_length
        return encode_sse(self._pending_event)

    def _push_token(self, token: Token, text: str) -> bytes:
        """Buffer an event for `token` with `text`, and return the previous event, encoded."""
        previous_event = encode_sse(self._pending_event) if self._pending_event else b""
        self._event_count += 1
        entry = _render_token(token) | ({"text": text, "special": False} if text else {})
        if not (text or token.special):
            entry["text"] = ""
        self._pending_event = {
            "index": self._event_count,
            "token": entry,
            "generated_text": None,
            "details": None,
        }
        if token.top_logprobs:
            self._pending_event["top_tokens"] = list(map(_render_token, token.top_logprobs))
        return previous_event

    def _render_text(self, choice: ChoiceState) -> str:
        if not self.settings.return_full_text:
            return choice.text
        # `choice.prompt` may differ from `inputs`, after truncation or `show_schema`.
        [inputs] = self.settings.prompt
        assert isinstance(inputs, TextPrompt)
        return f"{inputs.parts[0]}{choice.text}"

    def _render_details(self, choice: ChoiceState) -> JsonObject:
        details = _render_summary(choice.finish_event) | {
            "prefill": [
                {"id": token.id, "text": token.text, "logprob": token.logprob}
                for token in choice.start_event.tokens
            ],
            "tokens": [_render_token(token) for token in choice.tokens],
        }
        if self.settings.logprobs:
            details["top_tokens"] = [
                list(map(_render_token, token.top_logprobs)) for token in choice.tokens
            ]
        return details


class CompatRenderer(GenerateRenderer):
    """Renders `/`, whose non-streaming response is a list of one object."""

    def render_response(self) -> list[JsonObject]:
        body = super().render_response()
        assert isinstance(body, dict)
        return [body]


def _render_token(token: Candidate) -> JsonObject:
    is_special = isinstance(token, Token) and token.special
    entry = {"id": token.id or 0, "text": token.text, "logprob": token.logprob or 0.0}
    return entry | {"special": is_special} | render_forced_flag(token)


def _render_summary(finish_event: FinishEvent) -> JsonObject:
    return {
        "finish_reason": _FINISH_REASONS.get(finish_event.finish_reason, "length"),
        "generated_tokens": finish_event.usage.completion_tokens,
        "seed": finish_event.seed,
    }


def _render_error(error: DragomanError) -> tuple[int, JsonObject]:
    if error.status == 400:
        return 422, {"error": f"Input validation error: {error}", "error_type": "validation"}
    error_type = _ERROR_TYPES.get(error.status, "generation" if error.status >= 500 else error.code)
    return error.status, {"error": str(error), "error_type": error_type}


def _render_chat_tokens(
    request: TokenizeRequest, start_event: StartEvent, card: ModelCard
) -> JsonObject:
    tokens = render_token_offsets(start_event.tokens, start_event.prompt or "")
    return {"templated_text": start_event.prompt, "tokenize_response": tokens}


def _render_info(card: ModelCard, gateway: GatewayInfo) -> JsonObject:
    """Return the fields of both 1.1 and 3.x. A limit that the backend does not report is 0."""
    context_tokens = card.context_tokens or 0
    return {
        "model_id": card.name,
        "model_sha": card.revision,
        "model_dtype": card.dtype or "unknown",
        "model_device_type": card.device or "unknown",
        "model_pipeline_tag": "text-generation",
        "max_concurrent_requests": card.max_requests or 0,
        "max_best_of": MAX_CHOICES,
        "max_stop_sequences": MAX_STOP_STRINGS,
        "max_input_length": max(context_tokens - 1, 0),
        "max_input_tokens": max(context_tokens - 1, 0),
        "max_total_tokens": context_tokens,
        "max_batch_total_tokens": card.cache_tokens or 0,
        "max_client_batch_size": MAX_CHOICES,
        # The engine adds a queued request to its next step, so TGI's batching thresholds are 0.
        "max_waiting_tokens": 0,
        "waiting_served_ratio": 0.0,
        "validation_workers": gateway.constraint_worker_count,
        "router": "dragoman",
        "version": gateway.version,
        "sha": None,
        "docker_label": None,
    }


TGI = Dialect(
    "tgi",
    {
        "/generate": GenerationRoute(GenerateRequest, GenerateRenderer),
        "/generate_stream": GenerationRoute(StreamRequest, GenerateRenderer),
        "/": GenerationRoute(CompatRequest, CompatRenderer),
        "/chat_tokenize": TokenizeRoute(
            TokenizeRequest,
            _render_chat_tokens,
            "Render messages with the model's chat template, and tokenize the result.",
        ),
        "/info": ModelRoute(_render_info, "Describe a model and its limits."),
    },
    _render_error,
    rejects_oversized_max_tokens=True,
)
