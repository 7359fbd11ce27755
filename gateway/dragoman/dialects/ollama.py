"""Ollama's native API."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from hashlib import sha256
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic_core import to_json

from dragoman.contract.errors import ConstraintViolated
from dragoman.contract.events import Candidate, Delta, FinishEvent, Token
from dragoman.contract.generation import PositiveInt, TopLogprobCount
from dragoman.contract.model_card import ModelCard
from dragoman.contract.prompt import ChatPrompt, Message
from dragoman.dialects.base import (
    Dialect,
    GatewayInfo,
    GenerationRoute,
    JsonObject,
    ModelListRoute,
    ModelRoute,
    Renderer,
    StaticRoute,
    render_logprobs,
)
from dragoman.dialects.constraint_fields import (
    ANY_OBJECT_CONSTRAINT,
    ConstraintFields,
    build_json_constraint,
)
from dragoman.dialects.field_policies import Ignored, MapsTo, MapsToIfTruthy, Rejected
from dragoman.dialects.llamacpp_fields import (
    LLAMACPP_SAMPLER_ORDER,
    LlamaCppSamplerFields,
    LlamaCppSeed,
    LlamaCppTemperature,
)
from dragoman.dialects.messages import (
    MAX_MESSAGES,
    MessageParam,
    ToolsField,
    build_chat_prompts,
    prepend_images,
)
from dragoman.dialects.request_builder import RequestBuilder
from dragoman.dialects.request_model import RequestModel, StringList
from dragoman.dialects.request_settings import RequestSettings
from dragoman.dialects.response_state import ToolCallState
from dragoman.dialects.sampling_fields import MaxTokens, build_text_prompts
from dragoman.grammar.compiler import Constraint

API_VERSION = "0.20.0"
"""The Ollama release whose API is served. Clients enable features by this number."""


@dataclass(kw_only=True)
class OllamaSettings(RequestSettings):
    """Adds the values that Ollama's cross-field rules read."""

    think: bool | str | None = None
    return_logprobs: bool = False
    system: str = ""
    raw: bool = False
    images: list[str] = field(default_factory=list)


class ModelOptions(LlamaCppSamplerFields):
    """Ollama's `options`."""

    temperature: LlamaCppTemperature = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    seed: LlamaCppSeed = None
    num_predict: MaxTokens = None
    num_batch: Annotated[PositiveInt | None, MapsTo("prefill_chunk")] = None
    # These control how Ollama loads a model, which the backend's own configuration decides here.
    num_ctx: Ignored = None
    num_keep: Ignored = None
    num_thread: Ignored = None
    num_gpu: Ignored = None
    main_gpu: Ignored = None
    use_mmap: Ignored = None
    use_mlock: Ignored = None


def _parse_format(value: dict[str, Any] | str) -> Constraint:
    return ANY_OBJECT_CONSTRAINT if value == "json" else build_json_constraint(value)


class _OllamaRequest(RequestModel, ConstraintFields):
    defaults = OllamaSettings(
        stream=True,
        temperature=0.8,
        top_k=40,
        top_p=0.9,
        penalty_window=64,
        count_scope="all",
        order=LLAMACPP_SAMPLER_ORDER,
    )

    options: ModelOptions | None = None
    format: Annotated[dict[str, Any] | str | None, MapsToIfTruthy("grammar", _parse_format)] = None
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    truncate: Annotated[bool | None, MapsToIfTruthy("truncate", lambda _: "fit")] = None
    logprobs: Annotated[bool | None, MapsTo("return_logprobs")] = None
    top_logprobs: Annotated[TopLogprobCount | None, MapsToIfTruthy("logprobs")] = None
    shift: Ignored = None
    keep_alive: Ignored = None

    def apply_cross_field_rules(self, builder: RequestBuilder[OllamaSettings]) -> None:
        settings = builder.settings
        if settings.return_logprobs:
            builder.set_value("logprobs", settings.logprobs or 0, "logprobs")
        elif settings.logprobs:
            raise builder.make_error("logprobs", "needs `logprobs: true`")
        if isinstance(settings.think, str):
            builder.set_value("reasoning_effort", settings.think, "think")
        elif settings.think is False:
            builder.set_value("max_thinking_tokens", 0, "think")
        # In Ollama, a request without a prompt only loads the model.
        settings.is_load_only = not settings.prompt


class GenerateRequest(_OllamaRequest):
    """The body of `/api/generate`. The prompt is a user message, unless `raw` is true."""

    prompt: Annotated[str | None, MapsToIfTruthy("prompt", build_text_prompts)] = None
    system: str | None = None
    raw: bool | None = None
    images: StringList | None = None
    suffix: Annotated[str | None, Rejected("use the model's fill-in-the-middle tokens")] = None
    template: Annotated[str | None, Rejected("apply it in the client, and send `raw: true`")] = None
    context: Annotated[Any, Rejected("send the conversation to /api/chat")] = None

    def apply_cross_field_rules(self, builder: RequestBuilder[OllamaSettings]) -> None:
        settings = builder.settings
        if settings.prompt and not settings.raw:
            messages = [Message("system", settings.system)] if settings.system else []
            messages.append(Message("user", prepend_images(settings.images, self.prompt or "")))
            settings.prompt = [ChatPrompt(tuple(messages))]
        elif settings.prompt and (settings.system or settings.images):
            name = "system" if settings.system else "images"
            raise builder.make_error(name, "cannot be used with `raw: true`")
        super().apply_cross_field_rules(builder)


class ChatRequest(_OllamaRequest):
    """The body of `/api/chat`. A final assistant message without tool calls is continued."""

    messages: Annotated[
        Annotated[list[MessageParam], Field(max_length=MAX_MESSAGES, fail_fast=True)] | None,
        MapsToIfTruthy("prompt", build_chat_prompts),
    ] = None
    tools: ToolsField = None

    def apply_cross_field_rules(self, builder: RequestBuilder[OllamaSettings]) -> None:
        settings = builder.settings
        if settings.tools:
            settings.tools = tuple(
                tool._replace(parameters=_normalize_tool_schema(tool.parameters))
                for tool in settings.tools
            )
        match self.messages:
            case [*_, MessageParam(role="assistant", tool_calls=None | [])]:
                settings.ending = "continue"
        super().apply_cross_field_rules(builder)


def _normalize_tool_schema(parameters: Any) -> Any:
    """Convert a schema from an Ollama client to standard JSON Schema.

    These clients send null for an absent keyword, and a type union as `"integer, string"`.
    """
    if not isinstance(parameters, dict):
        return parameters
    schema = {
        keyword: value
        for keyword, value in parameters.items()
        if value is not None or keyword in ("const", "default")
    }
    if isinstance(type_names := schema.get("type"), str) and "," in type_names:
        schema["type"] = [type_name.strip() for type_name in type_names.split(",")]
    if isinstance(properties := schema.get("properties"), dict):
        schema["properties"] = {
            name: _normalize_tool_schema(subschema) for name, subschema in properties.items()
        }
    return schema


class ShowRequest(RequestModel):
    """The body of `/api/show`. `name` is an alternative to `model`."""

    name: Ignored = None
    verbose: Ignored = None

    def get_model_name(self) -> str | None:
        return self.model or (str(self.name) if self.name else None)


class _OllamaRenderer(Renderer):
    stream_content_type = "application/x-ndjson"

    @abstractmethod
    def render_content(
        self, text: str, thinking_field: JsonObject, tool_calls: Sequence[ToolCallState]
    ) -> JsonObject:
        """Return the route's own fields of one NDJSON line."""

    def render_response(self) -> JsonObject:
        if not self.response.choices:
            return self._render_line() | {"done": True, "done_reason": "load"}
        [choice] = self.response.choices
        line = self._render_line(choice.text, choice.reasoning, choice.tokens, choice.tool_calls)
        return line | self._render_summary()

    def render_delta(self, delta: Delta) -> bytes:
        if not (delta.text or delta.reasoning or delta.tokens):
            return b""
        return to_json(self._render_line(delta.text, delta.reasoning, delta.tokens)) + b"\n"

    def render_finish(self, finish_event: FinishEvent) -> bytes:
        """Tool calls are sent here, because Ollama's format has no partial calls."""
        tool_calls = self.response.choices[0].tool_calls
        lines = [self._render_line(tool_calls=tool_calls)] if tool_calls else []
        lines.append(self._render_line() | self._render_summary())
        return b"".join(to_json(line) + b"\n" for line in lines)

    def render_error(self, body: JsonObject) -> bytes:
        return to_json(body) + b"\n"

    def _render_line(
        self,
        text: str = "",
        reasoning: str = "",
        tokens: Sequence[Token] = (),
        tool_calls: Sequence[ToolCallState] = (),
    ) -> JsonObject:
        line = {
            "model": self.response.model,
            "created_at": datetime.now(UTC),
            **self.render_content(text, {"thinking": reasoning} if reasoning else {}, tool_calls),
            "done": False,
        }
        if text_tokens := [token for token in tokens if not token.special]:
            line["logprobs"] = [render_logprobs(token, _render_candidate) for token in text_tokens]
        return line

    def _render_summary(self) -> JsonObject:
        usage = self.response.usage
        is_complete = self.response.choices[0].finish_reason in ("stop", "tool_calls")
        prefill_nanoseconds, decode_nanoseconds = (
            round(seconds * 1e9) for seconds in self.response.measure_durations()
        )
        return {
            "done": True,
            "done_reason": "stop" if is_complete else "length",
            "total_duration": prefill_nanoseconds + decode_nanoseconds,
            "load_duration": 0,
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_duration": prefill_nanoseconds,
            "eval_count": usage.completion_tokens,
            "eval_duration": decode_nanoseconds,
        }


class GenerateRenderer(_OllamaRenderer):
    """Renders `/api/generate`."""

    def render_content(
        self, text: str, thinking_field: JsonObject, tool_calls: Sequence[ToolCallState]
    ) -> JsonObject:
        return {"response": text, **thinking_field}


class ChatRenderer(_OllamaRenderer):
    """Renders `/api/chat`."""

    def render_content(
        self, text: str, thinking_field: JsonObject, tool_calls: Sequence[ToolCallState]
    ) -> JsonObject:
        message = {"role": "assistant", "content": text, **thinking_field}
        for index, call in enumerate(tool_calls):
            # `arguments` is an object in this format, so a truncated call is omitted.
            if (arguments := call.parse_arguments()) is not None:
                function = {"index": index, "name": call.name, "arguments": arguments}
                message.setdefault("tool_calls", []).append({"id": call.id, "function": function})
            elif self.response.choices[0].finish_reason == "tool_calls":
                problem = f"was violated: the arguments of {call.name!r} are not a JSON object"
                raise ConstraintViolated(problem, field="tools")
        return {"message": message}


def _render_candidate(candidate: Candidate) -> JsonObject:
    return {"token": candidate.text, "logprob": candidate.logprob, "bytes": candidate.utf8_bytes}


def _render_model_details(card: ModelCard) -> JsonObject:
    return {
        "family": card.architecture or "",
        "families": [card.architecture] if card.architecture else [],
        "parameter_size": f"{card.parameter_count / 1e6:.0f}M" if card.parameter_count else "",
        "quantization_level": card.dtype or "",
    }


def _render_model_list(cards: list[ModelCard]) -> JsonObject:
    return {
        "models": [
            {
                "name": card.name,
                "model": card.name,
                "digest": sha256(f"{card.name}@{card.revision}".encode()).hexdigest(),
                "size": 0,
                "context_length": card.context_tokens,
                "details": _render_model_details(card),
            }
            for card in cards
        ]
    }


def _render_model(card: ModelCard, gateway: GatewayInfo) -> JsonObject:
    family = card.architecture or "unknown"
    return {
        "template": card.chat_template or "",
        "details": _render_model_details(card),
        "model_info": {
            "general.architecture": family,
            "general.parameter_count": card.parameter_count,
            f"{family}.context_length": card.context_tokens,
        },
        "capabilities": ["completion", "tools", *(["thinking"] if card.supports_reasoning else [])],
    }


OLLAMA = Dialect(
    "ollama",
    {
        "/api/chat": GenerationRoute(ChatRequest, ChatRenderer),
        "/api/generate": GenerationRoute(GenerateRequest, GenerateRenderer),
        "/api/tags": ModelListRoute(_render_model_list, "List the models."),
        "/api/ps": ModelListRoute(_render_model_list, "List the models, all of which are loaded."),
        "/api/show": ModelRoute(_render_model, "Describe one model.", ShowRequest),
        "/api/version": StaticRoute(
            {"version": API_VERSION}, "Return the Ollama release whose API is served."
        ),
    },
    lambda error: (error.status, {"error": str(error)}),
    path_prefix="/api",
)
