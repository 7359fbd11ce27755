"""The adapter for `/v1/chat/completions` and `/v1/completions` on any OpenAI-compatible server."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

from pydantic_core import to_json

from dragoman.backends.adapters.base import (
    DeltaWithUsage,
    ResponseParser,
    UpstreamRequest,
    clamp_logprob,
    get_single_text,
    parse_count,
    parse_json_frame,
    parse_prompt_tokens,
    parse_text,
    parse_token,
)
from dragoman.backends.adapters.endpoint import FlatBody, PostJson, unflatten_body
from dragoman.contract.errors import BackendFailure
from dragoman.contract.events import (
    Candidate,
    Delta,
    Event,
    FinishEvent,
    FinishReason,
    StartEvent,
    Token,
    ToolCallDelta,
    Usage,
)
from dragoman.contract.generation import Generation, Tool
from dragoman.contract.prompt import ChatPrompt, ContentPart, Message, Prompt, TextPart
from dragoman.text.tool_formats import serialize_tool

CONTINUOUS_USAGE_FIELD = "stream_options.continuous_usage_stats"
TIMINGS_FIELD = "timings_per_token"
"""The values of `stream_usage_field` for vLLM and SGLang, and for llama.cpp."""

_FINISH_REASONS: dict[str, FinishReason] = {
    "stop": "eos",
    "eos": "eos",
    "eos_token": "eos",
    "tool_calls": "eos",
    "function_call": "eos",
    "stop_sequence": "stop",
    "length": "length",
    "content_filter": "content_filter",
}


def encode_request(
    generation: Generation, flat_body: FlatBody, is_streaming: bool
) -> UpstreamRequest:
    body = unflatten_body(flat_body) | encode_prompt(generation.prompt)
    if tools := generation.callable_tools:
        body["tools"] = [_encode_tool(tool) for tool in tools]
        named_choice = {"type": "function", "function": {"name": generation.tool_name}}
        body["tool_choice"] = named_choice if generation.tool_name else generation.tool_choice
        body["parallel_tool_calls"] = generation.parallel_tool_calls
    if is_streaming:
        body["stream"] = True
        body.setdefault("stream_options", {})["include_usage"] = True
    has_stream_usage = CONTINUOUS_USAGE_FIELD in flat_body or TIMINGS_FIELD in flat_body
    return UpstreamRequest(
        "/v1/chat/completions" if "messages" in body else "/v1/completions",
        to_json(body),
        "sse" if is_streaming else "json",
        partial(OpenAIResponseParser, generation, is_streaming, has_stream_usage),
        generation.choices,
    )


def _encode_tool(tool: Tool) -> dict[str, Any]:
    definition = serialize_tool(tool)
    if tool.strict is not None:
        definition["function"]["strict"] = tool.strict
    return definition


def encode_prompt(prompt: Prompt) -> dict[str, Any]:
    """Return the `messages` or `prompt` field of a request body."""
    if isinstance(prompt, ChatPrompt):
        return {"messages": [_encode_message(message) for message in prompt.messages]}
    text = get_single_text(prompt)
    return {"prompt": prompt.parts if text is None else text}


def _encode_part(part: ContentPart) -> dict[str, Any]:
    if isinstance(part, TextPart):
        return {"type": "text", "text": part.text}
    detail = {"detail": part.detail} if part.detail else {}
    return {"type": "image_url", "image_url": {"url": part.url, **detail}}


def _encode_message(message: Message) -> dict[str, Any]:
    fields: dict[str, Any] = {"role": message.role, "content": message.content}
    if not isinstance(content := message.content, str):
        # Text-only servers may reject a list of parts, or concatenate them without a separator.
        fields["content"] = (
            list(map(_encode_part, content)) if message.image_parts else message.text
        )
    if message.name:
        fields["name"] = message.name
    if message.reasoning:
        fields["reasoning_content"] = message.reasoning
    if message.tool_call_id:
        fields["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        fields["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for call in message.tool_calls
        ]
    return fields


@dataclass(slots=True)
class _ToolCall:
    """The server's identifiers of one tool call. Servers omit or repeat either of them."""

    server_index: object
    server_id: object
    has_arguments: bool = False


class OpenAIResponseParser(ResponseParser):
    """Parses a streaming or non-streaming response of either endpoint.

    In a stream, FinishEvents are buffered until `[DONE]`, because the usage follows the finish
    reason, and an error may too.
    """

    def __init__(
        self, generation: Generation, is_streaming: bool, has_stream_usage: bool = False
    ) -> None:
        self._has_stream_usage = has_stream_usage
        self._generation, self._is_streaming = generation, is_streaming
        self._finish_events: dict[int, FinishEvent] = {}
        self._usage: Mapping[str, Any] | None = None
        self._tool_calls: defaultdict[int, list[_ToolCall]] = defaultdict(list)
        """By choice index."""
        self._refused_choices: set[int] = set()

    def parse_frame(self, frame: bytes) -> list[Event]:
        if frame == b"[DONE]":
            return self._flush_finish_events()
        payload = parse_json_frame(frame)
        match payload.get("choices"):
            case [{"delta": delta, "index": index, "finish_reason": None} as choice] if (
                not self._has_stream_usage
            ):
                # The fast path: nearly every frame of a stream contains only text.
                text = delta.get("content")
                if len(delta) == 1 and text and type(text) is str and not choice.get("logprobs"):
                    return [Delta(int(index), text)]
        self._usage = payload.get("usage") or self._usage
        events: list[Event] = []
        for choice in payload.get("choices") or ():
            index = parse_count(choice, "index")
            message = choice.get("delta") or choice.get("message")
            if message is None:
                text, reasoning = parse_text(choice.get("text")), ""
            else:
                text = parse_text(message.get("content") or message.get("refusal"))
                reasoning = parse_text(message.get("reasoning") or message.get("reasoning_content"))
                if message.get("refusal"):
                    self._refused_choices.add(index)
            tokens = self._parse_logprobs(choice) if choice.get("logprobs") else ()
            if self._has_stream_usage and text and (usage := _parse_stream_usage(payload)):
                events.append(DeltaWithUsage(index, text, reasoning, None, tokens, usage=usage))
            elif text or reasoning or tokens:
                events.append(Delta(index, text, reasoning, None, tokens))
            if message and (calls := message.get("tool_calls")):
                for position, call in enumerate(calls):
                    events.append(self._parse_tool_call(index, position, call))
            if choice.get("finish_reason"):
                finish = self._finish_events[index] = self._parse_finish_event(index, choice)
                if index in self._refused_choices:
                    finish.finish_reason = "content_filter"
                if index in self._tool_calls:
                    events += self._fill_empty_arguments(finish)
        if self._is_streaming:
            return events
        if self._generation.prompt_logprobs is not None:
            # The prompt's fields are top-level in a chat response, and in the choice otherwise.
            fields = payload | _drop_null_values(payload["choices"][0])
            events.insert(0, self._parse_prompt_logprobs(fields))
        return events + self._flush_finish_events()

    def _parse_tool_call(self, choice_index: int, position: int, call: Mapping[str, Any]) -> Delta:
        calls, function = self._tool_calls[choice_index], call.get("function") or {}
        server_index = call.get("index") if self._is_streaming else position
        call_index = len(calls) - 1
        while call_index >= 0 and server_index not in (None, calls[call_index].server_index):
            call_index -= 1
        if (server_id := call.get("id")) and not function.get("name"):
            # Servers that omit or repeat the index identify an interleaved call by its id.
            matches = [index for index, known in enumerate(calls) if known.server_id == server_id]
            call_index = matches[0] if len(matches) == 1 else call_index
        # A name starts the next call if it has no index, or a known index with a new id.
        is_new = call_index < 0 or (
            function.get("name")
            and (
                server_index is None
                or (call.get("id") or None) not in (None, calls[call_index].server_id)
            )
        )
        name = None
        if is_new:
            name, call_index = parse_text(function["name"]), len(calls)
            calls.append(_ToolCall(server_index, call.get("id")))
        arguments = function.get("arguments")
        if isinstance(arguments, dict):
            arguments = to_json(arguments).decode()
        arguments = parse_text(arguments)
        if arguments.strip():
            calls[call_index].has_arguments = True
        return Delta(choice_index, tool_call=ToolCallDelta(call_index, name, arguments))

    def _fill_empty_arguments(self, finish: FinishEvent) -> list[Event]:
        """Return a `{}` delta for each call without arguments, for which some servers send none."""
        calls = self._tool_calls.pop(finish.choice_index)
        if finish.finish_reason != "eos":
            calls.pop()  # The last call may be truncated.
        return [
            Delta(finish.choice_index, tool_call=ToolCallDelta(call_index, None, "{}"))
            for call_index, call in enumerate(calls)
            if not call.has_arguments
        ]

    def _parse_finish_event(self, choice_index: int, choice: Mapping[str, Any]) -> FinishEvent:
        if (reason := _FINISH_REASONS.get(choice["finish_reason"])) is None:
            raise BackendFailure(f"aborted with the finish reason {choice['finish_reason']!r}")
        stop = choice.get("stop_reason", choice.get("matched_stop"))
        if reason == "eos" and (stop in self._generation.stop + self._generation.stop_token_ids):
            return FinishEvent(choice_index, "stop", Usage(), stop)
        return FinishEvent(choice_index, reason, Usage())

    def _flush_finish_events(self) -> list[Event]:
        """Return the buffered FinishEvents, with the server's total usage divided evenly."""
        usage = _parse_usage(self._usage or {})
        finish_events, self._finish_events = list(self._finish_events.values()), {}
        for index, finish in enumerate(finish_events):
            # Adding `index` distributes the remainder, so that the quotients sum to the total.
            finish.usage = Usage(
                usage.prompt_tokens,
                (usage.completion_tokens + index) // len(finish_events),
                usage.cached_tokens,
                (usage.reasoning_tokens + index) // len(finish_events),
            )
        return [*finish_events]

    def _parse_logprobs(self, choice: Mapping[str, Any]) -> tuple[Token, ...]:
        logprobs, top_count = choice["logprobs"], self._generation.logprobs or 0
        if "tokens" in logprobs:  # The format of `/v1/completions`: parallel lists.
            rows = zip_longest(
                logprobs["tokens"], logprobs["token_logprobs"], logprobs.get("top_logprobs") or ()
            )
            tokens = [
                Token(
                    None,
                    parse_text(text),
                    clamp_logprob(logprob),
                    top_logprobs=_select_top_candidates(candidates or {}, top_count),
                )
                for text, logprob, candidates in rows
            ]
        else:
            tokens = [parse_token(entry, top_count) for entry in logprobs.get("content") or ()]
        if len(token_ids := choice.get("token_ids") or ()) == len(tokens):
            for token, token_id in zip(tokens, token_ids, strict=True):
                token.id = int(token_id)
        return tuple(tokens)

    def _parse_prompt_logprobs(self, fields: Mapping[str, Any]) -> StartEvent:
        """Parse vLLM's `prompt_logprobs`, and derive the first token's text, which it omits."""
        tokens = []
        rows = zip(fields["prompt_token_ids"], fields["prompt_logprobs"], strict=True)
        for token_id, row in rows:
            ranked_entries = sorted((row or {}).items(), key=lambda item: item[1]["rank"])
            candidates = {
                int(key): Candidate(
                    int(key), parse_text(entry["decoded_token"]), clamp_logprob(entry["logprob"])
                )
                for key, entry in ranked_entries
            }
            actual = candidates.get(token_id) or Candidate(token_id, "")
            top = tuple(candidates.values())[: self._generation.prompt_logprobs]
            tokens.append(Token(int(token_id), actual.text, actual.logprob, top_logprobs=top))
        suffix = "".join(token.text for token in tokens)
        text = get_single_text(self._generation.prompt) or suffix
        if text.endswith(suffix):
            tokens[0].text = text.removesuffix(suffix)
        return StartEvent(prompt=text, tokens=tuple(tokens))


def _parse_usage(usage: Mapping[str, Any]) -> Usage:
    return Usage(
        parse_count(usage, "prompt_tokens"),
        parse_count(usage, "completion_tokens"),
        parse_count(usage.get("prompt_tokens_details"), "cached_tokens"),
        parse_count(usage.get("completion_tokens_details"), "reasoning_tokens"),
    )


def _parse_stream_usage(payload: Mapping[str, Any]) -> Usage | None:
    """Return the cumulative usage in a chunk, or None if it has none."""
    if usage := payload.get("usage"):
        return _parse_usage(usage)
    if "cache_n" not in (timings := payload.get("timings") or {}):
        return None
    cached_tokens = parse_count(timings, "cache_n")  # llama.cpp's `prompt_n` excludes them.
    prompt_tokens = cached_tokens + parse_count(timings, "prompt_n")
    return Usage(prompt_tokens, parse_count(timings, "predicted_n"), cached_tokens)


def _drop_null_values(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _select_top_candidates(logprobs: Mapping[str, float], count: int) -> tuple[Candidate, ...]:
    top_items = sorted(logprobs.items(), key=lambda item: -item[1])[:count]
    return tuple(Candidate(None, text, clamp_logprob(logprob)) for text, logprob in top_items)


async def tokenize_prompt(post_json: PostJson, model: str, prompt: Prompt) -> StartEvent:
    """Use vLLM's `/tokenize` and `/detokenize`, which do not return the text of each token."""

    async def fetch_token_ids(**fields: object) -> list[int]:
        payload = await post_json("/tokenize", {"model": model, **fields})
        return [int(token_id) for token_id in payload["tokens"]]

    token_ids: list[int] = []
    if isinstance(prompt, ChatPrompt):
        token_ids = await fetch_token_ids(
            **encode_prompt(prompt),
            add_generation_prompt=prompt.ending == "answer",
            continue_final_message=prompt.ending == "continue",
            chat_template_kwargs=prompt.template_options,
        )
    else:
        for part in prompt.parts:
            if isinstance(part, int):
                token_ids.append(part)
            else:
                add_special = prompt.add_special_tokens and not token_ids
                token_ids += await fetch_token_ids(prompt=part, add_special_tokens=add_special)
    payload = await post_json("/detokenize", {"model": model, "tokens": token_ids})
    tokens = await parse_prompt_tokens(lambda token_id: Token(token_id, ""), token_ids)
    return StartEvent(prompt=parse_text(payload["prompt"]), tokens=tokens)
