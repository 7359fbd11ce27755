"""The request model and renderer of `/v1/responses`. No response is stored."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count, groupby
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic_core import to_json

from dragoman.contract.events import Delta, FinishEvent, Token
from dragoman.contract.generation import PositiveInt, TopLogprobCount
from dragoman.contract.prompt import ChatPrompt, Message, Prompt, ToolCall, concatenate_contents
from dragoman.dialects.base import JsonObject, Renderer
from dragoman.dialects.constraint_fields import ResponseFormatField
from dragoman.dialects.field_policies import Ignored, MapsTo, MapsToIfTruthy, Rejected
from dragoman.dialects.messages import (
    MAX_MESSAGES,
    MAX_TOOLS,
    FunctionDefinition,
    FunctionName,
    MapsToToolChoice,
    MessageContent,
    TemplateKwargsField,
    ToolChoiceMode,
    parse_content,
)
from dragoman.dialects.openai.chat import ReasoningEffort, Verbosity, render_logprob_entries
from dragoman.dialects.openai.common_fields import OpenAIRequest, OpenAISettings
from dragoman.dialects.request_builder import RequestBuilder
from dragoman.dialects.request_model import FieldGroup, StringList, WireModel
from dragoman.dialects.response_state import ResponseState, ToolCallState

_STATELESS_MESSAGE = "nothing is stored; send the full message history in `input`"
_StatefulField = Annotated[Any, Rejected(_STATELESS_MESSAGE)]
_OutputKind = Literal["reasoning_text", "output_text", "function_call_arguments"]


@dataclass(kw_only=True)
class ResponsesSettings(OpenAISettings):
    """Adds the fields that only the Responses API has."""

    instructions: str | None = None
    include: Sequence[str] = ()
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, str] = field(default_factory=dict)


class InputItem(WireModel):
    """One item of `input`: a message, reasoning, a function call or a function call's output."""

    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: MessageContent = None
    call_id: str = ""
    name: str = ""
    arguments: str = "{}"
    output: MessageContent = None

    def to_message(self) -> Message:
        if self.type == "function_call_output":
            return Message("tool", parse_content(self.output), tool_call_id=self.call_id)
        content = parse_content(self.content)
        if self.type == "function_call":
            call = ToolCall(self.call_id, self.name, self.arguments)
            return Message("assistant", tool_calls=(call,))
        if self.type == "reasoning":
            return Message("assistant", reasoning=Message("assistant", content).text)
        if self.type in ("message", None) and self.role:
            return Message("system" if self.role == "developer" else self.role, content)
        if self.type in ("item_reference", None):
            raise ValueError(f"has an item reference or an item with no role: {_STATELESS_MESSAGE}")
        raise ValueError(f"has an unsupported item of type {str(self.type)[:40]!r}")


_InputItems = Annotated[
    list[InputItem], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
]


def _parse_input(value: str | list[InputItem]) -> list[Prompt]:
    """Convert `input` to one ChatPrompt, merging consecutive assistant items into one message."""
    if isinstance(value, str):
        return [ChatPrompt((Message("user", value),))]
    messages: list[Message] = []
    for role, group in groupby(map(InputItem.to_message, value), lambda message: message.role):
        run = list(group)
        messages += [_merge_assistant_messages(run)] if role == "assistant" else run
    return [ChatPrompt(tuple(messages))]


def _merge_assistant_messages(messages: list[Message]) -> Message:
    return Message(
        "assistant",
        concatenate_contents(message.content for message in messages),
        reasoning="\n".join(message.reasoning for message in messages if message.reasoning) or None,
        tool_calls=tuple(call for message in messages for call in message.tool_calls),
    )


class _ToolType(WireModel):
    """A separate base class, so that `type` is validated first and names a hosted tool's error."""

    type: Literal["function"]


class ResponsesTool(FunctionDefinition, _ToolType):
    """One entry of `tools`. Unlike in chat, the function's fields are at the top level."""


class TextOptions(FieldGroup):
    """The `text` object."""

    format: ResponseFormatField = None
    verbosity: Verbosity = None


class ReasoningOptions(FieldGroup):
    """The `reasoning` object."""

    effort: Annotated[ReasoningEffort | None, MapsTo("reasoning_effort")] = None
    summary: Ignored = None
    generate_summary: Ignored = None
    context: Ignored = None


class ResponsesRequest(OpenAIRequest):
    """The body of `/v1/responses`."""

    defaults = ResponsesSettings()

    input: Annotated[str | _InputItems, MapsTo("prompt", _parse_input)]
    instructions: str | None = None
    max_output_tokens: Annotated[PositiveInt | None, MapsTo("max_tokens")] = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    tools: Annotated[
        Annotated[list[ResponsesTool], Field(max_length=MAX_TOOLS)] | None,
        MapsTo("tools", lambda tools: tuple(tool.to_tool_definition() for tool in tools)),
    ] = None
    tool_choice: Annotated[
        ToolChoiceMode | FunctionName | None, MapsToToolChoice("tool_choice")
    ] = None
    parallel_tool_calls: bool | None = None
    max_tool_calls: Ignored = None  # OpenAI applies this limit to hosted tools only.
    top_logprobs: Annotated[TopLogprobCount | None, MapsToIfTruthy("logprobs")] = None
    include: StringList | None = None
    truncation: Literal["auto", "disabled"] | None = None
    chat_template_kwargs: TemplateKwargsField = None
    metadata: Annotated[dict[str, str], Field(max_length=16, fail_fast=True)] | None = None
    store: _StatefulField = None
    background: _StatefulField = None
    previous_response_id: _StatefulField = None
    conversation: _StatefulField = None
    context_management: _StatefulField = None
    prompt: _StatefulField = None

    def apply_cross_field_rules(self, builder: RequestBuilder[ResponsesSettings]) -> None:
        super().apply_cross_field_rules(builder)
        settings = builder.settings
        for name in ("annotations", "return_token_ids", "prompt_logprobs"):
            if name in builder.wire_names:
                raise builder.make_error(name, "is not available on this route")
        if settings.choices > 1:
            raise builder.make_error("choices", f"must be 1 on this route, got {settings.choices}")
        if settings.instructions:
            [chat] = settings.prompt
            assert isinstance(chat, ChatPrompt)
            system_message = Message("system", settings.instructions)
            settings.prompt = [ChatPrompt((system_message, *chat.messages))]
        if "message.output_text.logprobs" in settings.include:
            builder.set_value("logprobs", settings.logprobs or 0, "include")
        if settings.truncation == "auto":
            builder.set_value("truncate", "fit", "truncation")


@dataclass
class _OutputItem:
    """One item of `output`: reasoning, a message or a function call."""

    kind: _OutputKind
    id: str
    tool_call: ToolCallState | None = None
    text: str = ""
    tokens: list[Token] = field(default_factory=list)

    def render_content_part(self) -> JsonObject:
        if self.kind == "reasoning_text":
            return {"type": self.kind, "text": self.text}
        logprobs = render_logprob_entries(self.tokens)
        return {"type": self.kind, "text": self.text, "annotations": [], "logprobs": logprobs}

    def resolve_status(self, status: str) -> str:
        """A call without complete arguments is `incomplete`, even if another item follows it."""
        if status == "completed" and self.tool_call and self.tool_call.parse_arguments() is None:
            return "incomplete"
        return status

    def render(self, status: str) -> JsonObject:
        common_fields = {"id": self.id, "status": self.resolve_status(status)}
        if call := self.tool_call:
            call_fields = {"call_id": call.id, "name": call.name, "arguments": self.text}
            return {"type": "function_call", **common_fields, **call_fields}
        content = [] if status == "in_progress" else [self.render_content_part()]
        if self.kind == "reasoning_text":
            return {"type": "reasoning", **common_fields, "summary": [], "content": content}
        return {"type": "message", **common_fields, "role": "assistant", "content": content}


class ResponsesRenderer(Renderer[ResponsesSettings]):
    """Renders a response object or its stream events. In a stream, only the last item is open."""

    def __init__(self, settings: ResponsesSettings, response: ResponseState) -> None:
        super().__init__(settings, response)
        self._items: list[_OutputItem] = []
        self._sequence_numbers = count()
        self._pending_tokens: list[Token] = []
        """Tokens that arrived before their text. They are sent with the next text."""

    def render_response(self) -> JsonObject:
        [choice] = self.response.choices
        if choice.reasoning:
            self._add_item("reasoning_text").text = choice.reasoning
        if choice.text or not choice.tool_calls:
            message = self._add_item("output_text")
            message.text = choice.text
            message.tokens = [token for token in choice.tokens if not token.special]
        for call in choice.tool_calls:
            self._add_item("function_call_arguments", call).text = call.arguments
        return self._render_response_object(self._final_status)

    def render_prologue(self) -> bytes:
        response = self._render_response_object("in_progress")
        return b"".join(
            self._encode_event(name, response=response) for name in ("created", "in_progress")
        )

    def render_delta(self, delta: Delta) -> bytes:
        frames = b""
        self._pending_tokens += [token for token in delta.tokens if not token.special]
        if delta.reasoning:
            frames += self._append_text("reasoning_text", delta.reasoning)
        if delta.text:
            frames += self._append_text("output_text", delta.text)
        if call_delta := delta.tool_call:
            call = self.response.choices[0].tool_calls[call_delta.index]
            frames += self._append_text("function_call_arguments", call_delta.arguments, call)
        return frames

    def render_finish(self, finish_event: FinishEvent) -> bytes:
        frames = b""
        if all(item.kind == "reasoning_text" for item in self._items):
            frames += self._append_text("output_text", "")
        status = self._final_status
        frames += self._close_item(status)
        return frames + self._encode_event(status, response=self._render_response_object(status))

    def render_error(self, body: JsonObject) -> bytes:
        error = body["error"]
        fields = {key: error[key] for key in ("code", "message", "param")}
        # OpenAI's clients raise an exception only for an event that has an `error` key.
        return self._encode_frame("error", fields | body)

    @property
    def _final_status(self) -> str:
        finish_reason = self.response.choices[0].finish_reason
        return "incomplete" if finish_reason in ("length", "content_filter") else "completed"

    def _add_item(self, kind: _OutputKind, call: ToolCallState | None = None) -> _OutputItem:
        id_prefix = "fc" if call else "rs" if kind == "reasoning_text" else "msg"
        item = _OutputItem(kind, f"{id_prefix}_{self.response.id}{len(self._items)}", call)
        self._items.append(item)
        return item

    def _append_text(
        self, kind: _OutputKind, text: str, call: ToolCallState | None = None
    ) -> bytes:
        """Append `text` to the open item, or to a new one if `kind` or `call` differs."""
        frames = b""
        item = self._items[-1] if self._items else None
        if not item or item.kind != kind or item.tool_call is not call:
            frames += self._close_item("completed") if item else b""
            item = self._add_item(kind, call)
            frames += self._encode_item_event("added", "in_progress")
            if not call:
                part = item.render_content_part()
                frames += self._encode_part_event("content_part.added", part=part)
        tokens, self._pending_tokens = self._pending_tokens, []
        item.text += text
        item.tokens += tokens
        if text:
            logprobs = render_logprob_entries(tokens)
            frames += self._encode_part_event(f"{kind}.delta", delta=text, logprobs=logprobs)
        return frames

    def _close_item(self, status: str) -> bytes:
        item = self._items[-1]
        done_event = f"{item.kind}.done"
        if call := item.tool_call:
            frames = b""
            if item.resolve_status(status) == "completed":  # Clients execute a call on this event.
                frames = self._encode_part_event(done_event, name=call.name, arguments=item.text)
        else:
            logprobs = render_logprob_entries(item.tokens)
            frames = self._encode_part_event(done_event, text=item.text, logprobs=logprobs)
            frames += self._encode_part_event("content_part.done", part=item.render_content_part())
        return frames + self._encode_item_event("done", status)

    def _encode_item_event(self, action: str, status: str) -> bytes:
        index, item = len(self._items) - 1, self._items[-1].render(status)
        return self._encode_event(f"output_item.{action}", output_index=index, item=item)

    def _encode_part_event(self, event_name: str, **fields: Any) -> bytes:
        location = {"item_id": self._items[-1].id, "output_index": len(self._items) - 1}
        return self._encode_event(event_name, **location, content_index=0, **fields)

    def _encode_event(self, event_name: str, **fields: Any) -> bytes:
        return self._encode_frame(f"response.{event_name}", fields)

    def _encode_frame(self, event_type: str, fields: JsonObject) -> bytes:
        data = {"type": event_type, "sequence_number": next(self._sequence_numbers), **fields}
        return b"event: %b\ndata: %b\n\n" % (event_type.encode(), to_json(data))

    def _render_response_object(self, status: str) -> JsonObject:
        settings, [choice] = self.settings, self.response.choices
        generation = choice.generation
        item_statuses = ["completed"] * (len(self._items) - 1) + [status]
        incomplete_details = None
        if status == "incomplete":
            reason = choice.finish_reason
            incomplete_details = {"reason": "max_output_tokens" if reason == "length" else reason}
        named_choice = generation.tool_name and {"type": "function", "name": generation.tool_name}
        body: JsonObject = {
            "id": f"resp_{self.response.id}",
            "object": "response",
            "created_at": self.response.created,
            "model": self.response.model,
            "status": status,
            "error": None,
            "incomplete_details": incomplete_details,
            "output": list(map(_OutputItem.render, self._items, item_statuses, strict=False)),
            "instructions": settings.instructions,
            "max_output_tokens": generation.max_tokens,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "tools": [
                {"type": "function", "name": tool.name, "description": tool.description}
                | {"parameters": tool.parameters, "strict": tool.strict is not False}
                for tool in settings.tools
            ],
            "tool_choice": named_choice or generation.tool_choice,
            "parallel_tool_calls": generation.parallel_tool_calls,
            "metadata": settings.metadata,
            "store": False,
        }
        if status != "in_progress":
            usage = self.response.usage
            input_details = {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0}
            body["usage"] = {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": input_details,
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            }
        return body
