"""Target: one model on one backend, for which a job is translated."""

import asyncio
from dataclasses import dataclass, field

from pydantic_core import to_json

from dragoman.backends.adapters.base import PARSE_ERRORS
from dragoman.backends.adapters.endpoint import PostJson
from dragoman.backends.profiles.profile import Profile
from dragoman.contract.errors import BackendFailure, ContextLengthExceeded, UnsupportedParameter
from dragoman.contract.events import StartEvent
from dragoman.contract.generation import GENERATION_ADAPTER, Generation
from dragoman.contract.model_card import ModelCard
from dragoman.contract.prompt import Prompt, TextPrompt
from dragoman.sandbox.service import ConstraintService
from dragoman.text.prompt_builder import tokenize_prompt
from dragoman.text.prompt_report import build_prompt_event, parse_prompt_event
from dragoman.text.tokenizer import Tokenizer

ASSUMED_CONTEXT_TOKENS = 4096
MAX_REMOTE_TOKENIZER_BYTES = 1 << 20
"""The text that a backend is asked to tokenize, unless the context is long enough to hold more."""
_BYTES_PER_CONTEXT_TOKEN = 8


@dataclass(frozen=True, slots=True)
class Target:
    """Everything that translation needs to know about one model on one backend."""

    name: str
    """Identifies the backend in errors and notes."""
    card: ModelCard
    """Its `name` is the backend's name for the model."""
    profile: Profile
    tokenizer: Tokenizer | None = None
    """A local tokenizer, if one is configured."""
    post_json: PostJson | None = None
    """None when translating offline."""
    worker_ids: frozenset[int] = frozenset()
    constraints: ConstraintService = field(default_factory=ConstraintService)

    @property
    def context_tokens(self) -> int:
        return self.card.context_tokens or ASSUMED_CONTEXT_TOKENS

    @property
    def can_tokenize(self) -> bool:
        return bool(self.tokenizer or (self.post_json and self.profile.remote_tokenizer))

    async def tokenize_prompt(self, generation: Generation) -> StartEvent:
        """Return the templated text and the tokens of the prompt."""
        if self.profile.uses_native_protocol and self.post_json:
            body = GENERATION_ADAPTER.dump_json(generation)
            payload = await self.post_json("/prompt?compact", body)
            return await asyncio.to_thread(parse_prompt_event, payload)
        if self.tokenizer:
            tokenized = await asyncio.to_thread(
                tokenize_prompt, generation, self.tokenizer, self.card.context_tokens
            )
            return await asyncio.to_thread(build_prompt_event, tokenized, self.tokenizer)
        if not (self.post_json and (remote_tokenizer := self.profile.remote_tokenizer)):
            message = f"cannot be tokenized by {self.name}: configure a `tokenizer` for the model"
            raise UnsupportedParameter(message, field="prompt")
        # The response may have an object per byte, and the event loop parses it.
        max_bytes = max(MAX_REMOTE_TOKENIZER_BYTES, _BYTES_PER_CONTEXT_TOKEN * self.context_tokens)
        if (byte_count := _count_text_bytes(generation.prompt)) > max_bytes:
            message = (
                f"has {byte_count} bytes, and the limit for tokenization by {self.name} is "
                f"{max_bytes} bytes"
            )
            raise ContextLengthExceeded(message, field="prompt")
        try:
            return await remote_tokenizer(self.post_json, self.card.name, generation.prompt)
        except PARSE_ERRORS:
            raise BackendFailure(f"{self.name} sent a malformed tokenization response") from None


def _count_text_bytes(prompt: Prompt) -> int:
    """Return the UTF-8 size of the strings in `prompt`, without its images."""
    if isinstance(prompt, TextPrompt):
        return sum(len(part.encode()) for part in prompt.parts if isinstance(part, str))
    texts: list[str | None] = []
    for message in prompt.messages:
        texts += message.text, message.name, message.reasoning, message.tool_call_id
        texts += (call.id + call.name + call.arguments for call in message.tool_calls)
    return sum(len(text.encode()) for text in texts if text) + len(to_json(prompt.template_options))
