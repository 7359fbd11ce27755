"""Chat messages and tool definitions in OpenAI's format, which other dialects also accept."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field
from pydantic_core import to_json

from dragoman.contract.prompt import (
    ChatPrompt,
    Content,
    ImagePart,
    Message,
    Prompt,
    TextPart,
    ToolCall,
    concatenate_contents,
)
from dragoman.dialects.field_policies import AppendsTo, MapsTo
from dragoman.dialects.request_builder import RequestBuilder
from dragoman.dialects.request_model import FieldGroup, StringList, WireModel
from dragoman.dialects.request_settings import ToolDefinition

MAX_MESSAGES = 10_000
MAX_TOOLS = 1024

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
ImageDetail = Literal["auto", "low", "high", "original"]
ToolChoiceMode = Literal["auto", "required", "none"]


class ImageUrl(WireModel):
    """The `image_url` object of a content part."""

    url: str
    detail: ImageDetail | None = None


class ContentPartParam(WireModel):
    """One text or image in a message's `content` list."""

    type: str
    text: str | None = Field(None, validation_alias=AliasChoices("text", "refusal"))
    image_url: ImageUrl | str | None = None
    detail: ImageDetail | None = None
    """The Responses API has it here, and chat has it in `image_url`."""

    def model_post_init(self, context: Any) -> None:
        """Do nothing, in Python: this lets other threads run while a long list is validated."""

    def to_part(self) -> TextPart | ImagePart:
        if isinstance(image := self.image_url, ImageUrl):
            return ImagePart(image.url, image.detail or self.detail)
        if image:
            return ImagePart(image, self.detail)
        if self.text is None:
            raise ValueError(f"has a part of type {self.type[:40]!r} with no text or image URL")
        return TextPart(self.text)


MessageContent = str | Annotated[list[ContentPartParam], Field(fail_fast=True)] | None


def parse_content(content: MessageContent) -> Content:
    if not isinstance(content, list):
        return content or ""
    return concatenate_contents([tuple([part.to_part() for part in content])])


class FunctionCallParam(WireModel):
    """The function of a tool call. `arguments` is JSON text (OpenAI) or an object (Ollama)."""

    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCallParam(WireModel):
    """A tool call in an earlier assistant message."""

    id: str | None = None
    function: FunctionCallParam

    def to_tool_call(self) -> ToolCall:
        arguments = self.function.arguments
        text = arguments if isinstance(arguments, str) else to_json(arguments).decode()
        return ToolCall(self.id or "", self.function.name, text or "{}")


class MessageParam(WireModel):
    """One message of a conversation, with OpenAI's or Ollama's field names."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: MessageContent = None
    name: str | None = Field(None, validation_alias=AliasChoices("name", "tool_name"))
    reasoning: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning", "thinking")
    )
    tool_calls: Annotated[list[ToolCallParam], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    images: StringList | None = None

    def to_message(self) -> Message:
        content = parse_content(self.content)
        return Message(
            "system" if self.role == "developer" else self.role,
            prepend_images(self.images, content) if self.images else content,
            self.name,
            self.reasoning,
            tuple(call.to_tool_call() for call in self.tool_calls) if self.tool_calls else (),
            self.tool_call_id,
        )


def prepend_images(images: list[str], content: Content) -> Content:
    """Insert Ollama's bare base64 `images` before `content`, where Ollama renders them.

    The media type is always PNG, because backends detect the format from the bytes.
    """
    parts = tuple(ImagePart(f"data:image/png;base64,{image}") for image in images)
    return concatenate_contents([parts, content])


def build_chat_prompts(messages: list[MessageParam]) -> list[Prompt]:
    """Return a batch of one ChatPrompt."""
    return [ChatPrompt(tuple([message.to_message() for message in messages]))]


def _validate_and_build_chat_prompts(messages: list[MessageParam]) -> list[Prompt]:
    """Require `content`. Messages ignore unknown keys, so only this catches a typo in that key."""
    for index, message in enumerate(messages):
        if message.content is None and message.role != "assistant" and not message.images:
            raise ValueError(f"has no `content` in message {index}")
    return build_chat_prompts(messages)


MessageList = Annotated[
    list[MessageParam], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
]
MessagesField = Annotated[MessageList, MapsTo("prompt", _validate_and_build_chat_prompts)]
TemplateKwargsField = Annotated[dict[str, Any] | None, AppendsTo("template_options")]


class ChatTemplateFields(FieldGroup):
    """vLLM's options for the chat template."""

    chat_template_kwargs: TemplateKwargsField = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def resolve_generation_prompt_mode(self, builder: RequestBuilder) -> None:
        """Derive `ending` from the two flags. Setting both to true is a conflict."""
        settings = builder.settings
        if settings.continue_final_message:
            builder.set_value("ending", "continue", "continue_final_message")
        if settings.add_generation_prompt:
            builder.set_value("ending", "answer", "add_generation_prompt")
        elif settings.add_generation_prompt is False and not settings.continue_final_message:
            builder.set_value("ending", "none", "add_generation_prompt")


class FunctionDefinition(WireModel):
    """A function that the model may call. `parameters` is a JSON Schema of type `object`."""

    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def to_tool_definition(self) -> ToolDefinition:
        parameters = self.parameters or {"type": "object", "properties": {}}
        if parameters.get("type", "object") != "object":
            raise ValueError(f"has the function {self.name!r}, whose parameters are not an object")
        return ToolDefinition(self.name, self.description or "", parameters, self.strict)


class FunctionTool(WireModel):
    """One entry of `tools`."""

    type: Literal["function"] = "function"
    function: FunctionDefinition


ToolsField = Annotated[
    Annotated[list[FunctionTool], Field(max_length=MAX_TOOLS)] | None,
    MapsTo("tools", lambda tools: tuple(tool.function.to_tool_definition() for tool in tools)),
]


class FunctionName(WireModel):
    """Selects a function by name."""

    name: ToolName


class NamedToolChoice(WireModel):
    """A `tool_choice` that requires a call to one function."""

    type: Literal["function"] = "function"
    function: FunctionName

    @property
    def name(self) -> str:
        return self.function.name


class MapsToToolChoice(MapsTo):
    """The policy of `tool_choice`. Naming a tool means `required`, and one call by default."""

    def apply_value(
        self, builder: RequestBuilder, value: str | FunctionName | NamedToolChoice, wire_name: str
    ) -> None:
        if not isinstance(value, str):
            builder.set_value("tool_name", value.name, wire_name)
            if "parallel_tool_calls" not in builder.wire_names:
                builder.settings.parallel_tool_calls = False
        builder.set_value(self.target, value if isinstance(value, str) else "required", wire_name)
