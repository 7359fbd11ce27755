"""The tool-call syntax of each model family, and a fallback for templates without tools."""

import json
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from dragoman.contract.events import Note
from dragoman.contract.generation import Tool
from dragoman.contract.prompt import (
    ChatPrompt,
    Content,
    Message,
    TextPart,
    ToolCall,
    concatenate_contents,
)

_MAX_TRIGGERS = 32  # llguidance's lexer exceeds its limits at about 100.


@dataclass(frozen=True, slots=True)
class ToolCallFormat:
    """The literal text around tool calls in a model's output.

    calls = start call (separator call)* end
    call  = name_prefix NAME arguments_prefix ARGUMENTS arguments_suffix
    """

    start: str
    name_prefix: str
    arguments_prefix: str
    arguments_suffix: str
    separator: str | None
    """None if the format allows only one call per message."""
    end: str = ""
    markers: tuple[str, ...] = ()
    """The substrings that may be special tokens. The first one starts a call."""

    def format_call_header(self, name: str) -> str:
        return self.name_prefix + name + self.arguments_prefix

    def get_triggers(self, tools: tuple[Tool, ...]) -> tuple[str, ...]:
        """Return the strings that start a call, and that free text therefore must not contain."""
        if self.markers or len(tools) > _MAX_TRIGGERS:
            return self.markers[:1] or (self.name_prefix,)
        return tuple(self.format_call_header(tool.name) for tool in tools)

    def serialize_calls(self, calls: tuple[ToolCall, ...]) -> str:
        serialized_calls = (
            self.format_call_header(call.name) + call.arguments + self.arguments_suffix
            for call in calls
        )
        return self.start + (self.separator or "").join(serialized_calls) + self.end


HERMES = ToolCallFormat(
    start="<tool_call>",
    name_prefix='\n{"name": "',
    arguments_prefix='", "arguments": ',
    arguments_suffix="}\n</tool_call>",
    separator="\n<tool_call>",
    markers=("<tool_call>", "</tool_call>"),
)
LLAMA = ToolCallFormat(
    start="",
    name_prefix='{"name": "',
    arguments_prefix='", "parameters": ',
    arguments_suffix="}",
    separator=None,
)
MISTRAL = ToolCallFormat(
    start="[TOOL_CALLS][",
    name_prefix='{"name": "',
    arguments_prefix='", "arguments": ',
    arguments_suffix="}",
    separator=", ",
    end="]",
    markers=("[TOOL_CALLS]",),
)
MISTRAL_SPACED = replace(MISTRAL, start="[TOOL_CALLS] [")
MISTRAL_TEKKEN = ToolCallFormat(
    start="",
    name_prefix="[TOOL_CALLS]",
    arguments_prefix="[ARGS]",
    arguments_suffix="",
    separator="",
    markers=("[TOOL_CALLS]", "[ARGS]"),
)

# The first of these substrings that a template contains selects its format. None marks an
# unsupported format, whose arguments are not JSON.
_TEMPLATE_SIGNATURES = {
    "<function=": None,
    "<tool_call>": HERMES,
    "[ARGS]": MISTRAL_TEKKEN,
    "[TOOL_CALLS] [": MISTRAL_SPACED,
    "[TOOL_CALLS]": MISTRAL,
    '"parameters": ': LLAMA,
}

TOOL_PROMPT_NOTE = Note("tools", "are written into the prompt, as the model's template has none")


def detect_tool_format(template_source: str) -> ToolCallFormat | None:
    """Return the format of a chat template, or None if it has no supported tool syntax."""
    if "tools" not in template_source:
        return None
    for signature, call_format in _TEMPLATE_SIGNATURES.items():
        if signature in template_source:
            return call_format
    return None


def serialize_tool(tool: Tool) -> dict[str, Any]:
    """Return `tool` in the form that chat templates and OpenAI-compatible servers accept."""
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def inject_tool_prompt(chat: ChatPrompt, tools: tuple[Tool, ...]) -> ChatPrompt:
    """Rewrite `chat` for a template without tool support.

    Tool definitions go into the system message. Earlier calls and their results become message
    text in the Hermes format.
    """
    messages: list[Message] = []
    for is_tool_result, group in groupby(chat.messages, lambda message: message.role == "tool"):
        if is_tool_result:
            results = (
                content
                for message in group
                for content in ("<tool_response>", _get_parts(message), "</tool_response>")
            )
            messages.append(Message("user", concatenate_contents(results)))
        else:
            messages += map(_inline_tool_calls, group)
    chat = replace(chat, messages=tuple(messages))
    if not tools:
        return chat
    definitions = "\n".join(
        json.dumps(serialize_tool(tool)["function"], ensure_ascii=False) for tool in tools
    )
    example = HERMES.serialize_calls((ToolCall("", "TOOL_NAME", '{"ARGUMENT": "VALUE"}'),))
    return append_system_prompt(
        chat, f"You can use these tools:\n{definitions}\n\nTo call one, write:\n{example}"
    )


def append_system_prompt(chat: ChatPrompt, instruction: str) -> ChatPrompt:
    """Append to the first system message, or create it. Many templates accept only one."""
    first_message, *other_messages = chat.messages
    if first_message.role != "system":
        return replace(chat, messages=(Message("system", instruction), *chat.messages))
    system_message = replace(
        first_message, content=concatenate_contents([_get_parts(first_message), f"\n{instruction}"])
    )
    return replace(chat, messages=(system_message, *other_messages))


def _get_parts(message: Message) -> Content:
    """Return the content as parts, so that an empty string still occupies a line."""
    return (TextPart(message.content),) if isinstance(message.content, str) else message.content


def _inline_tool_calls(message: Message) -> Message:
    if not message.tool_calls:
        return message
    content = concatenate_contents([message.content, HERMES.serialize_calls(message.tool_calls)])
    return replace(message, content=content, tool_calls=())
