"""Builds the prompt of a Generation: chat templating, tokenization and left truncation."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from hashlib import blake2s
from itertools import pairwise
from typing import Any

from pydantic_core import from_json

from dragoman.contract.errors import ContextLengthExceeded, InvalidRequest, UnsupportedParameter
from dragoman.contract.events import Note
from dragoman.contract.generation import Generation
from dragoman.contract.prompt import ChatPrompt, Message, TextPrompt, ToolCall
from dragoman.text.chat_template import MAX_RENDERED_CHARACTERS, ChatTemplate
from dragoman.text.output_format import REASONING_END, REASONING_START, OutputFormat
from dragoman.text.tokenizer import Tokenizer
from dragoman.text.tool_formats import (
    HERMES,
    TOOL_PROMPT_NOTE,
    detect_tool_format,
    inject_tool_prompt,
    serialize_tool,
)

MAX_TOKENIZED_TOKENS = 1 << 18
"""The limit on a prompt that is only tokenized, unless the model's context is longer."""
MAX_ARGUMENT_VALUES = 300_000
"""The JSON values in the arguments of all earlier tool calls, which are parsed for the template."""
_ESCAPE_WINDOW_CHARACTERS = 1 << 16
_MIN_TAIL_TOKENS = 64
"""Enough tokens to find a reasoning delimiter at the end of a truncated prompt."""

# Sentinels mark positions in the client's text, and are found again after the template has
# rendered it. They are random so that no client's text contains them.
_TOKEN_BOUNDARY_SENTINEL = secrets.token_hex(8)
_PROMPT_END_SENTINEL = secrets.token_hex(16)

# By reasoning mode, the prompt suffix that skips reasoning if a template ignores `enable_thinking`.
_SKIP_REASONING_SUFFIXES = {
    "never": "",
    "started": f"\n{REASONING_END}\n\n",
    "optional": f"{REASONING_START}\n\n{REASONING_END}\n\n",
}


@dataclass(frozen=True, slots=True)
class TokenizedPrompt:
    """A prompt as the model receives it, and the format of the output that follows it."""

    text: str
    token_ids: list[int]
    output_format: OutputFormat
    notes: tuple[Note, ...] = ()


@dataclass(frozen=True, slots=True)
class _Segment:
    """Text that is tokenized on its own, so that both of its ends are token boundaries."""

    text: str
    add_special_tokens: bool = False
    is_continuation: bool = False


@dataclass(frozen=True, slots=True)
class _BoundedEncoder:
    """Tokenizes no more of a prompt than its limit and its truncation need."""

    tokenizer: Tokenizer
    max_token_count: int
    limit_description: str
    tail_token_count: int | None
    """If set, only this many of the last tokens are needed, and segments arrive last to first."""

    def check_character_count(self, character_count: int) -> None:
        max_characters = self.max_token_count * self.tokenizer.max_token_bytes
        if not self.tail_token_count and character_count > max_characters:
            raise self.make_error(f"{character_count} characters")

    def make_error(self, size: str) -> ContextLengthExceeded:
        return ContextLengthExceeded(f"has {size}, and {self.limit_description}", field="prompt")

    def encode_segments(self, segments: Iterable[_Segment | list[int]]) -> list[int]:
        if self.tail_token_count:
            return self._encode_tail(segments, self.tail_token_count)
        token_ids: list[int] = []
        for segment in segments:
            for chunk in self._iter_chunks(segment, None):
                if chunk and len(token_ids) > self.max_token_count:
                    raise self.make_error(f"more than {len(token_ids)} tokens")
                token_ids += chunk
        return token_ids

    def _encode_tail(self, segments: Iterable[_Segment | list[int]], token_count: int) -> list[int]:
        reversed_ids: list[int] = []
        for segment in segments:
            missing_count = token_count - len(reversed_ids)
            for chunk in reversed(list(self._iter_chunks(segment, missing_count))):
                reversed_ids += reversed(chunk[-missing_count:])
            if len(reversed_ids) >= token_count:
                break
        return reversed_ids[:token_count][::-1]

    def _iter_chunks(
        self, segment: _Segment | list[int], tail_token_count: int | None
    ) -> Iterable[list[int]]:
        if isinstance(segment, list):
            return [segment]
        return self.tokenizer.iter_token_chunks(
            segment.text,
            add_special_tokens=segment.add_special_tokens,
            is_continuation=segment.is_continuation,
            tail_token_count=tail_token_count,
        )


def tokenize_prompt(
    generation: Generation,
    tokenizer: Tokenizer,
    context_tokens: int | None = None,
    *,
    must_fit_context: bool = False,
) -> TokenizedPrompt:
    """Template, tokenize and truncate the prompt. It blocks, but holds the GIL only briefly.

    Raise ContextLengthExceeded, without tokenizing the rest, once the result exceeds
    `context_tokens` if `must_fit_context`, and otherwise also `MAX_TOKENIZED_TOKENS`.
    """
    if must_fit_context and context_tokens:
        max_token_count = context_tokens
        description = f"the context length is {context_tokens} tokens"
    else:
        max_token_count = max(context_tokens or 0, MAX_TOKENIZED_TOKENS)
        description = f"the limit for tokenization is {max_token_count} tokens"
    tail_count = context_tokens if generation.truncate == "fit" else generation.truncate
    if tail_count:  # One token more shows whether the prompt is longer.
        tail_count = max(min(tail_count, max_token_count) + 1, _MIN_TAIL_TOKENS)
    encoder = _BoundedEncoder(tokenizer, max_token_count, description, tail_count)

    match generation.prompt:
        case TextPrompt() as text:
            prompt = _tokenize_text_prompt(text, generation, encoder)
        case ChatPrompt() as chat:
            prompt = _tokenize_chat_prompt(chat, generation, encoder)
    prompt = _truncate_prompt(prompt, generation, tokenizer, context_tokens)
    if (token_count := len(prompt.token_ids)) > max_token_count:
        raise encoder.make_error(f"{'at least ' if tail_count else ''}{token_count} tokens")
    return prompt


def _truncate_prompt(
    prompt: TokenizedPrompt,
    generation: Generation,
    tokenizer: Tokenizer,
    context_tokens: int | None,
) -> TokenizedPrompt:
    limit, token_count = generation.truncate, len(prompt.token_ids)
    if limit == "fit":
        limit = (
            get_fit_token_limit(generation, token_count, context_tokens) if context_tokens else None
        )
    if limit is None or limit >= token_count:
        return prompt
    token_ids = prompt.token_ids[-limit:]
    return replace(prompt, text=tokenizer.decode(token_ids), token_ids=token_ids)


def get_fit_token_limit(
    generation: Generation, prompt_token_count: int, context_tokens: int
) -> int | None:
    """Return the most prompt tokens that `truncate: "fit"` keeps, or None for no truncation.

    A prompt is truncated only if it and `max_tokens` (at least 1) exceed the context.
    """
    if prompt_token_count + (generation.max_tokens or 1) <= context_tokens:
        return None
    return generation.get_prompt_token_limit(context_tokens)


def supports_reasoning(template: ChatTemplate | None) -> bool:
    return template is not None and REASONING_END in template.source


def _tokenize_text_prompt(
    prompt: TextPrompt, generation: Generation, encoder: _BoundedEncoder
) -> TokenizedPrompt:
    tokenizer = encoder.tokenizer
    tokenizer.validate_token_ids((part for part in prompt.parts if isinstance(part, int)), "prompt")
    encoder.check_character_count(sum(len(part) for part in prompt.parts if isinstance(part, str)))
    indices = range(len(prompt.parts))
    token_ids = encoder.encode_segments(
        _Segment(part, prompt.add_special_tokens and index == 0)
        if isinstance(part := prompt.parts[index], str)
        else [part]
        for index in (reversed(indices) if encoder.tail_token_count else indices)
    )
    match prompt.parts:
        case (str(text),):
            pass
        case _:
            text = tokenizer.decode(token_ids)
    # The output of a text prompt is parsed for reasoning only if the client set a thinking budget.
    output_format = OutputFormat()
    if generation.max_thinking_tokens is not None and supports_reasoning(tokenizer.chat_template):
        output_format = _infer_reasoning_format(text)
    if generation.callable_tools:
        output_format = replace(output_format, tool_call_format=HERMES)
    return TokenizedPrompt(text, token_ids, output_format)


def _tokenize_chat_prompt(
    chat: ChatPrompt, generation: Generation, encoder: _BoundedEncoder
) -> TokenizedPrompt:
    tokenizer = encoder.tokenizer
    if not (template := tokenizer.chat_template):
        raise UnsupportedParameter("needs a chat template, and this model has none", field="prompt")
    if chat.has_images:
        raise UnsupportedParameter("contains an image, but the model is text-only", field="prompt")

    notes = []
    tools = generation.callable_tools
    # A template may omit the other strings, so only the rendered prompt's tokens count for them.
    encoder.check_character_count(
        sum(len(message.text) for message in chat.messages)
        + sum(len(tool.description) for tool in tools)
    )
    variables: dict[str, Any] = {"add_generation_prompt": chat.ending == "answer", "tools": None}
    if not (call_format := detect_tool_format(template.source)):
        chat, call_format = inject_tool_prompt(chat, tools), HERMES
        notes += [TOOL_PROMPT_NOTE] if tools else []
    elif tools:
        variables["tools"] = [serialize_tool(tool) for tool in tools]

    effort = generation.reasoning_effort
    if effort == "none" or generation.max_thinking_tokens == 0:
        variables["enable_thinking"] = False
    elif effort and "reasoning_effort" in template.source:
        variables["reasoning_effort"] = effort
    elif effort:
        notes.append(Note("reasoning_effort", "has no effect: the model has no such setting"))

    _check_argument_values(chat.messages)
    messages = [_serialize_message(message) for message in chat.messages]
    if chat.ending == "continue":
        messages[-1]["content"] += _PROMPT_END_SENTINEL
    variables |= chat.template_options
    escape_special_tokens = _ControlTokenEscaper(tokenizer).escape_text
    rendered = template.render(
        _map_strings(messages, escape_special_tokens),
        _map_strings(variables, escape_special_tokens),
    )
    if chat.ending == "continue":
        rendered, sentinel, _ = rendered.partition(_PROMPT_END_SENTINEL)
        if not sentinel:
            raise InvalidRequest("cannot be continued with this model's template", field="prompt")

    output_format = OutputFormat()
    if supports_reasoning(template):
        output_format = _infer_reasoning_format(rendered)
    if variables.get("enable_thinking") is False and chat.ending == "answer":
        rendered += _SKIP_REASONING_SUFFIXES[output_format.reasoning_mode]
        output_format = OutputFormat()
    if tools:
        output_format = replace(output_format, tool_call_format=call_format)

    segments = _split_segments(rendered, is_reversed=bool(encoder.tail_token_count))
    token_ids = encoder.encode_segments(segments)
    # If the prompt is truncated, the caller replaces its text.
    is_truncated = len(token_ids) == encoder.tail_token_count
    text = "" if is_truncated else rendered.replace(_TOKEN_BOUNDARY_SENTINEL, "")
    return TokenizedPrompt(text, token_ids, output_format, tuple(notes))


class _ControlTokenEscaper:
    """Forces a token boundary inside each control token, so that it is tokenized as text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._character_count = 0

    def escape_text(self, text: str) -> str:
        """Search in windows, since one search holds the GIL until it finds a match."""
        pattern, pieces, start = self._tokenizer.control_token_pattern, [], 0
        while start < len(text):
            end = start + _ESCAPE_WINDOW_CHARACTERS
            boundaries = [start]
            for match in pattern.finditer(text, start, end + self._tokenizer.max_token_bytes):
                if match.start() < end:
                    boundaries.append(match.start() + 1)
            boundaries.append(end)
            piece = _TOKEN_BOUNDARY_SENTINEL.join([text[i:j] for i, j in pairwise(boundaries)])
            pieces.append(piece)
            start = end
            self._character_count += len(piece)
            if self._character_count > MAX_RENDERED_CHARACTERS:
                message = f"has more than {MAX_RENDERED_CHARACTERS} characters after escaping"
                raise InvalidRequest(message, field="prompt")
        return "".join(pieces)


def _split_segments(rendered: str, *, is_reversed: bool) -> Iterator[_Segment]:
    """Split at the token boundary sentinels lazily, as there may be a million of them."""
    sentinel, start, end = _TOKEN_BOUNDARY_SENTINEL, 0, len(rendered)
    while (index := (rendered.rfind if is_reversed else rendered.find)(sentinel, start, end)) >= 0:
        if is_reversed:
            yield _Segment(rendered[index + len(sentinel) : end], is_continuation=True)
            end = index
        else:
            yield _Segment(rendered[start:index], is_continuation=start > 0)
            start = index + len(sentinel)
    yield _Segment(rendered[start:end], is_continuation=start > 0)


def _check_argument_values(messages: Sequence[Message]) -> None:
    """Bound the cost of parsing the arguments, which a body's own limits count as strings."""
    arguments = [call.arguments for message in messages for call in message.tool_calls]
    if sum(text.count(symbol) for text in arguments for symbol in ",[{") > MAX_ARGUMENT_VALUES:
        message = f"has more than {MAX_ARGUMENT_VALUES} commas and brackets in tool call arguments"
        raise InvalidRequest(message, field="prompt")


def _infer_reasoning_format(prompt: str) -> OutputFormat:
    """Derive the reasoning mode from the delimiter, if any, that `prompt` ends with."""
    prompt = prompt.rstrip()
    if prompt.endswith(REASONING_END):
        return OutputFormat("never")
    return OutputFormat("started" if prompt.endswith(REASONING_START) else "optional")


def _serialize_message(message: Message) -> dict[str, Any]:
    optional_fields = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        "tool_calls": [_serialize_tool_call(call) for call in message.tool_calls],
        "tool_call_id": message.role == "tool" and _hash_call_id(message.tool_call_id or ""),
    }
    present_fields = {key: value for key, value in optional_fields.items() if value}
    return {"role": message.role, "content": message.text, **present_fields}


def _serialize_tool_call(call: ToolCall) -> dict[str, Any]:
    arguments: object = call.arguments
    with suppress(ValueError):  # The arguments of a truncated call stay a string.
        arguments = from_json(call.arguments)
    function = {"name": call.name, "arguments": arguments}
    return {"id": _hash_call_id(call.id), "type": "function", "function": function}


def _hash_call_id(call_id: str) -> str:
    """Return nine alphanumeric characters, since Mistral's templates reject any other id."""
    return blake2s(call_id.encode()).hexdigest()[:9]


def _map_strings(value: Any, transform: Callable[[str], str]) -> Any:
    """Apply `transform` to every string in a JSON value, object keys included."""
    match value:
        case str():
            return transform(value)
        case list():
            return [_map_strings(item, transform) for item in value]
        case dict():
            return {transform(key): _map_strings(item, transform) for key, item in value.items()}
    return value
