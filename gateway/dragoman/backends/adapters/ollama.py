"""The adapter for Ollama's `/api/chat` and `/api/generate`."""

from contextlib import suppress
from functools import partial
from typing import Any

from pydantic_core import from_json, to_json

from dragoman.backends.adapters.base import (
    ResponseParser,
    UpstreamRequest,
    get_single_text,
    parse_count,
    parse_json_frame,
    parse_text,
    parse_token,
)
from dragoman.backends.adapters.endpoint import FlatBody, unflatten_body
from dragoman.contract.errors import UnsupportedParameter
from dragoman.contract.events import (
    Delta,
    Event,
    FinishEvent,
    FinishReason,
    Token,
    ToolCallDelta,
    Usage,
)
from dragoman.contract.generation import Generation
from dragoman.contract.prompt import ChatPrompt, Message, ToolCall
from dragoman.text.tool_formats import serialize_tool

_FINISH_REASONS: dict[str, FinishReason] = {"stop": "eos", "length": "length"}


def encode_request(
    generation: Generation, flat_body: FlatBody, is_streaming: bool
) -> UpstreamRequest:
    body = unflatten_body(flat_body) | {"stream": is_streaming}
    if isinstance(prompt := generation.prompt, ChatPrompt):
        path = "/api/chat"
        tool_names = {
            call.id: call.name for message in prompt.messages for call in message.tool_calls
        }
        body["messages"] = [_encode_message(message, tool_names) for message in prompt.messages]
        if tools := generation.callable_tools:
            body["tools"] = [serialize_tool(tool) for tool in tools]
    elif text := get_single_text(prompt):
        path = "/api/generate"
        body |= {"prompt": text, "raw": True}
    else:
        raise UnsupportedParameter(
            "is empty, which this backend treats as a request to load the model", field="prompt"
        )
    create_parser = partial(OllamaResponseParser, generation.logprobs or 0)
    return UpstreamRequest(path, to_json(body), "ndjson" if is_streaming else "json", create_parser)


def _encode_message(message: Message, tool_names_by_call_id: dict[str, str]) -> dict[str, Any]:
    tool_name = tool_names_by_call_id.get(message.tool_call_id or "")
    optional_fields = {
        "thinking": message.reasoning,
        "images": [_extract_base64_data(part.url) for part in message.image_parts],
        "tool_calls": [_encode_tool_call(call) for call in message.tool_calls],
        "tool_call_id": message.tool_call_id,
        "tool_name": message.role == "tool" and tool_name,
    }
    non_empty_fields = {key: value for key, value in optional_fields.items() if value}
    return {"role": message.role, "content": message.text, **non_empty_fields}


def _extract_base64_data(url: str) -> str:
    prefix, separator, data = url.partition(";base64,")
    if not (separator and prefix.startswith("data:")):
        raise UnsupportedParameter(
            "contains an image link, and this backend accepts only `data:` URLs", field="prompt"
        )
    return data


def _encode_tool_call(call: ToolCall) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(arguments := from_json(call.arguments or "{}"), dict):
            return {"id": call.id, "function": {"name": call.name, "arguments": arguments}}
    raise UnsupportedParameter(
        "contains a tool call whose arguments are not a JSON object", field="prompt"
    )


class OllamaResponseParser(ResponseParser):
    """Parses a streaming or non-streaming response of `/api/chat` or `/api/generate`."""

    def __init__(self, top_logprob_count: int) -> None:
        self._top_logprob_count = top_logprob_count
        self._tool_call_count = 0

    def parse_frame(self, frame: bytes) -> list[Event]:
        payload = parse_json_frame(frame)
        message = payload.get("message") or payload
        text = parse_text(message.get("content") or message.get("response"))
        reasoning = parse_text(message.get("thinking"))
        tokens: tuple[Token, ...] = ()
        if entries := payload.get("logprobs"):
            tokens = tuple(parse_token(entry, self._top_logprob_count) for entry in entries)
        events: list[Event] = []
        if text or reasoning or tokens:
            events.append(Delta(0, text, reasoning, None, tokens))
        for call in message.get("tool_calls") or ():
            name = parse_text(call["function"]["name"])
            arguments = to_json(call["function"].get("arguments") or {}).decode()
            events.append(Delta(0, tool_call=ToolCallDelta(self._tool_call_count, name, arguments)))
            self._tool_call_count += 1
        if payload["done"]:
            usage = Usage(
                parse_count(payload, "prompt_eval_count"), parse_count(payload, "eval_count")
            )
            events.append(FinishEvent(0, _FINISH_REASONS[payload["done_reason"]], usage))
        return events
