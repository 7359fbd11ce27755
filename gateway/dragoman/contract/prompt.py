"""The model's input: text, token ids or chat messages."""

from collections.abc import Iterable
from dataclasses import InitVar, dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from dragoman.contract.sampling import TokenId

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True, slots=True)
class TextPrompt:
    """A raw prompt. The text of a special token in it is tokenized as that token."""

    parts: tuple[str | TokenId, ...]
    """One string, a list of ids, or a mix of the two."""
    add_special_tokens: bool = True
    """Applies if the first part is a string, and never adds a second BOS."""
    kind: Literal["text"] = field(default="text", kw_only=True, repr=False)


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A tool call in an earlier assistant message."""

    id: str
    name: str
    arguments: str
    """JSON text."""


@dataclass(frozen=True, slots=True)
class TextPart:
    """Text in a message's content."""

    text: str
    kind: Literal["text"] = field(default="text", kw_only=True, repr=False)


@dataclass(frozen=True, slots=True)
class ImagePart:
    """An image in a message's content."""

    url: str
    """Usually a `data:` URL. The gateway forwards it and never fetches it."""
    detail: str | None = None
    """The resolution at which the model sees the image, such as `low`, `high` or `auto`."""
    kind: Literal["image"] = field(default="image", kw_only=True, repr=False)


ContentPart = Annotated[TextPart | ImagePart, Field(discriminator="kind")]
Content = str | tuple[ContentPart, ...]


def concatenate_contents(contents: Iterable[Content]) -> Content:
    """Return the parts of `contents` in order. At most one text part becomes a string."""
    parts: list[ContentPart] = []
    for content in filter(None, contents):
        parts += (TextPart(content),) if isinstance(content, str) else content
    match parts:
        case []:
            return ""
        case [TextPart(text)]:
            return text
    return tuple(parts)


@dataclass(frozen=True, slots=True)
class Message:
    """One message of a chat prompt."""

    role: Role
    content: Content = ""
    name: str | None = None
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    images: InitVar[tuple[()]] = ()
    """Not stored. Older gateways send an empty `images` in every message to the engine."""

    @property
    def text(self) -> str:
        """The content's text parts, joined by newlines."""
        if isinstance(self.content, str):
            return self.content
        return "\n".join([part.text for part in self.content if isinstance(part, TextPart)])

    @property
    def image_parts(self) -> list[ImagePart]:
        if isinstance(self.content, str):
            return []
        return [part for part in self.content if isinstance(part, ImagePart)]


@dataclass(frozen=True, slots=True)
class ChatPrompt:
    """Messages for the model's chat template. Special tokens in their content are escaped."""

    messages: tuple[Message, ...]
    ending: Literal["answer", "continue", "none"] = "answer"
    """Start an assistant message, continue the last message, or add no generation prompt."""
    template_options: dict[str, Any] = field(default_factory=dict)
    """Extra variables for the chat template, as in vLLM's `chat_template_kwargs`."""
    kind: Literal["chat"] = field(default="chat", kw_only=True, repr=False)

    @property
    def has_images(self) -> bool:
        return any(message.image_parts for message in self.messages)


Prompt = TextPrompt | ChatPrompt
