"""The tokenization routes. TGI, llama.cpp and vLLM share `/tokenize`, with different fields."""

from itertools import accumulate, pairwise
from typing import Annotated

from pydantic import Field

from dragoman.contract.events import StartEvent, Token
from dragoman.contract.model_card import ModelCard
from dragoman.contract.prompt import TextPrompt
from dragoman.contract.sampling import TokenId
from dragoman.dialects.base import JsonObject, TokenizeRoute
from dragoman.dialects.field_policies import Ignored, MapsTo, ReadByRoute, Rejected
from dragoman.dialects.messages import (
    ChatTemplateFields,
    MessageList,
    ToolsField,
    build_chat_prompts,
)
from dragoman.dialects.request_builder import RequestBuilder
from dragoman.dialects.request_model import RequestModel
from dragoman.dialects.sampling_fields import build_text_prompts

_TextField = Annotated[str | None, MapsTo("prompt", build_text_prompts)]


class TokenizeRequest(RequestModel, ChatTemplateFields):
    """The body of `/tokenize`, `/apply-template` and `/chat_tokenize`."""

    # TGI
    inputs: _TextField = None
    parameters: Ignored = None
    # llama.cpp
    content: _TextField = None
    add_special: Annotated[bool | None, MapsTo("add_special_tokens")] = None
    parse_special: Annotated[bool | None, Rejected("special tokens are always parsed", True)] = None
    with_pieces: Annotated[bool | None, ReadByRoute()] = None
    # vLLM
    prompt: _TextField = None
    messages: Annotated[MessageList | None, MapsTo("prompt", build_chat_prompts)] = None
    tools: ToolsField = None
    add_special_tokens: bool | None = None
    return_token_strs: Annotated[bool | None, ReadByRoute()] = None

    def apply_cross_field_rules(self, builder: RequestBuilder) -> None:
        self.resolve_generation_prompt_mode(builder)
        if self.content is not None and builder.settings.add_special_tokens is None:
            builder.settings.add_special_tokens = False  # llama.cpp's default.


class DetokenizeRequest(RequestModel):
    """The body of `/detokenize`."""

    tokens: Annotated[
        list[TokenId],
        Field(fail_fast=True),
        MapsTo("prompt", lambda token_ids: [TextPrompt(tuple(token_ids))]),
    ]


def _render_tokens(
    request: TokenizeRequest, start_event: StartEvent, card: ModelCard
) -> JsonObject | list[JsonObject]:
    """Respond in the format of the server whose fields the request uses."""
    tokens = start_event.tokens
    if request.inputs is not None:
        return render_token_offsets(tokens, request.inputs)
    if request.with_pieces:
        pieces = [{"id": token.id, "piece": token.partial_bytes or token.text} for token in tokens]
        return {"tokens": pieces}
    token_ids = [token.id for token in tokens]
    if request.content is not None:
        return {"tokens": token_ids}
    return {
        "count": len(token_ids),
        "max_model_len": card.context_tokens,
        "tokens": token_ids,
        "token_strs": [token.text for token in tokens] if request.return_token_strs else None,
    }


def render_token_offsets(tokens: tuple[Token, ...], text: str) -> list[JsonObject]:
    """Render each token with its character range in `text`, as TGI does.

    A token that the tokenizer prepended, such as BOS, gets an empty range.
    """
    prefix_length = sum(token.character_count for token in tokens) - len(text)
    offsets = accumulate((token.character_count for token in tokens), initial=-prefix_length)
    return [
        {"id": token.id, "text": token.text, "start": max(start, 0), "stop": max(stop, 0)}
        for token, (start, stop) in zip(tokens, pairwise(offsets), strict=True)
    ]


def _render_text(
    request: DetokenizeRequest, start_event: StartEvent, card: ModelCard
) -> JsonObject:
    """llama.cpp clients read `content`, and vLLM clients read `prompt`."""
    return {"content": start_event.prompt, "prompt": start_event.prompt}


TOKENIZE_ROUTE = TokenizeRoute(
    TokenizeRequest,
    _render_tokens,
    "Tokenize TGI's `inputs`, llama.cpp's `content`, or vLLM's `prompt` or `messages`.",
    detect_dialect=lambda request: None if request.inputs is None else "tgi",
)
DETOKENIZE_ROUTE = TokenizeRoute(DetokenizeRequest, _render_text, "Decode token ids to text.")
