"""Profile: the capabilities of one type of server."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from dragoman.backends.adapters.endpoint import (
    EndpointCapabilities,
    ParameterMapping,
    RemoteTokenizer,
    ToolSupport,
)

COMMON_BOS_TOKENS = (
    "<s>",
    "<bos>",
    "<|begin_of_text|>",
    "<|startoftext|>",
    "<｜begin▁of▁sentence｜>",
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Profile:
    """A server's endpoints and behaviour. Discovery adjusts a copy for each model of a server."""

    chat: EndpointCapabilities | None = None
    """The endpoint that accepts messages."""
    text: EndpointCapabilities | None = None
    """The endpoint that accepts a raw prompt."""
    uses_native_protocol: bool = False
    """The server accepts a Generation unchanged, so `chat` and `text` are unused."""
    health_path: str = "/health"
    remote_tokenizer: RemoteTokenizer | None = None
    bos_tokens: tuple[str, ...] = COMMON_BOS_TOKENS
    """The possible texts of the BOS token that it adds to a raw prompt. Empty if it adds none."""
    supports_reasoning: bool | None = None
    """None if unknown."""
    limits_stop_strings_to_answer: bool = False
    """Other servers also match stop strings in reasoning and in tool calls."""

    def map_endpoints(
        self, transform: Callable[[EndpointCapabilities], EndpointCapabilities]
    ) -> Self:
        """Return a copy with `transform` applied to each endpoint."""
        return replace(
            self, chat=self.chat and transform(self.chat), text=self.text and transform(self.text)
        )

    def with_chat_overrides(
        self,
        *,
        tool_support: ToolSupport,
        supports_images: bool | None = None,
        parameters: Mapping[str, ParameterMapping] = {},
    ) -> Self:
        """Return a copy with a changed chat endpoint. `parameters` are added to its mappings."""
        if not self.chat:
            return self
        chat = replace(self.chat.with_parameters(parameters), tool_support=tool_support)
        if supports_images is not None:
            chat = replace(chat, supports_images=supports_images)
        return replace(self, chat=chat)
