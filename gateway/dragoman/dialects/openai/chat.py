"""The request model and renderer of `/v1/chat/completions`."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any

from pydantic import Field

from dragoman.contract.errors import InvalidRequest
from dragoman.contract.events import Candidate, Delta, Token, ToolCallDelta
from dragoman.contract.generation import PositiveInt, TopLogprobCount
from dragoman.dialects.base import JsonObject, render_logprobs
from dragoman.dialects.field_policies import Ignored, IgnoredWithNote, MapsTo, Rejected
from dragoman.dialects.messages import (
    ChatTemplateFields,
    MapsToToolChoice,
    MessagesField,
    NamedToolChoice,
    ToolChoiceMode,
    ToolsField,
)
from dragoman.dialects.openai.common_fields import OpenAIRequest, OpenAISettings
from dragoman.dialects.openai.rendering import (
    ChoicesRenderer,
    format_token_text,
    get_logprob,
    render_finish_fields,
)
from dragoman.dialects.request_builder import RequestBuilder
from dragoman.dialects.response_state import ChoiceState, ToolCallState

ReasoningEffort = Annotated[str, Field(pattern="^(none|minimal|low|medium|high|xhigh|max)$")]
Verbosity = Annotated[
    str | None, IgnoredWithNote("has no effect: specify the length in the prompt", "medium")
]
_ReasoningFlag = Annotated[
    bool | None, Rejected("reasoning is always returned, in a separate field", True)
]


class ChatRequest(OpenAIRequest, ChatTemplateFields):
    """The body of `/v1/chat/completions`."""

    messages: MessagesField
    max_tokens: PositiveInt | None = None
    max_completion_tokens: Annotated[PositiveInt | None, MapsTo("max_tokens")] = None
    logprobs: Annotated[bool | None, MapsTo("return_logprobs")] = None
    top_logprobs: Annotated[TopLogprobCount | None, MapsTo("logprobs")] = None
    tools: ToolsField = None
    tool_choice: Annotated[
        ToolChoiceMode | NamedToolChoice | None, MapsToToolChoice("tool_choice")
    ] = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: ReasoningEffort | None = None
    verbosity: Verbosity = None
    store: Annotated[bool | None, IgnoredWithNote("has no effect: nothing is stored")] = None
    prediction: Ignored = None
    modalities: Annotated[Any, Rejected("the output is always text", ["text"])] = None
    audio: Annotated[Any, Rejected("the output is always text")] = None
    web_search_options: Annotated[Any, Rejected("there are no hosted tools", False)] = None
    functions: Annotated[Any, Rejected("use `tools`")] = None
    function_call: Annotated[Any, Rejected("use `tool_choice`", "none")] = None

    # vLLM and SGLang
    echo: Annotated[bool | None, Rejected("use /v1/completions")] = None
    best_of: Annotated[int | None, Rejected("use /v1/completions", 1)] = None
    separate_reasoning: _ReasoningFlag = None
    include_reasoning: _ReasoningFlag = None
    stream_reasoning: _ReasoningFlag = None

    def apply_cross_field_rules(self, builder: RequestBuilder[OpenAISettings]) -> None:
        super().apply_cross_field_rules(builder)
        settings = builder.settings
        if settings.return_logprobs:
            settings.logprobs = settings.logprobs or 0
            builder.wire_names["logprobs"] = "logprobs"
        elif settings.logprobs:
            raise InvalidRequest("needs `logprobs: true`", field="top_logprobs")
        else:
            settings.logprobs = None
        self.resolve_generation_prompt_mode(builder)


class ChatRenderer(ChoicesRenderer):
    """Renders a chat completion or its chunks."""

    id_prefix = "chatcmpl-"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def render_response(self) -> JsonObject:
        return super().render_response() | self.render_prompt_details(self.response.choices[0])

    def render_choices(self) -> list[JsonObject]:
        return [
            self._render_choice(index, "message", _render_message(choice), choice.tokens)
            | render_finish_fields(choice)
            for index, choice in enumerate(self.response.choices)
        ]

    def render_prologue(self) -> bytes:
        role_delta = {"role": "assistant", "content": ""}
        return super().render_prologue() + b"".join(
            self.encode_chunk(
                self._render_choice(index, "delta", role_delta),
                **self.render_prompt_details(choice),
            )
            for index, choice in enumerate(self.response.choices)
        )

    def render_chunk_choice(self, delta: Delta) -> JsonObject:
        message: JsonObject = {"content": delta.text} if delta.text else {}
        if delta.reasoning:
            message |= _render_reasoning(delta.reasoning)
        if delta.tool_call:
            choice = self.response.choices[delta.choice_index]
            message["tool_calls"] = [_render_tool_call_delta(delta.tool_call, choice)]
        return self._render_choice(delta.choice_index, "delta", message, delta.tokens)

    def _render_choice(
        self, index: int, message_key: str, message: JsonObject, tokens: Iterable[Token] = ()
    ) -> JsonObject:
        body = {"index": index, message_key: message, "logprobs": None, "finish_reason": None}
        if (tokens or message_key == "message") and self.settings.return_logprobs:
            skip_special = self.settings.skip_special_tokens
            text_tokens = (token for token in tokens if not (skip_special and token.special))
            content = render_logprob_entries(text_tokens, self.format_token)
            body["logprobs"] = {"content": content, "refusal": None}
        return self.add_token_ids(body, tokens) if tokens else body


def render_logprob_entries(
    tokens: Iterable[Token], format_token: Callable[[Candidate], str] = format_token_text
) -> list[JsonObject]:
    def render_candidate(candidate: Candidate) -> JsonObject:
        return {
            "token": format_token(candidate),
            "logprob": get_logprob(candidate),
            "bytes": candidate.utf8_bytes,
        }

    return [render_logprobs(token, render_candidate) for token in tokens]


def _render_message(choice: ChoiceState) -> JsonObject:
    text = choice.text
    content = None if choice.tool_calls and not text else text
    message: JsonObject = {"role": "assistant", "content": content, "refusal": None}
    if reasoning := choice.reasoning:
        message |= _render_reasoning(reasoning)
    if choice.tool_calls:
        message["tool_calls"] = [
            _render_tool_call(call, call.arguments) for call in choice.tool_calls
        ]
    return message


def _render_reasoning(text: str) -> JsonObject:
    """Return `text` under both keys that servers use, because each client reads only one."""
    return {"reasoning": text, "reasoning_content": text}


def _render_tool_call(call: ToolCallState, arguments: str) -> JsonObject:
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _render_tool_call_delta(call_delta: ToolCallDelta, choice: ChoiceState) -> JsonObject:
    index, arguments = call_delta.index, call_delta.arguments
    if call_delta.name is None:
        return {"index": index, "function": {"arguments": arguments}}
    return {"index": index} | _render_tool_call(choice.tool_calls[index], arguments)
