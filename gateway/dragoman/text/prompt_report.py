"""A tokenized prompt as a StartEvent, and that event's JSON in the engine's protocol.

A prompt may have hundreds of thousands of tokens, so these functions belong in a worker thread.
They share one Token among equal ids, and call native code on short slices to release the GIL.
"""

from functools import cache
from itertools import batched
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import to_json

from dragoman.contract.events import StartEvent, Token
from dragoman.text.prompt_builder import TokenizedPrompt
from dragoman.text.tokenizer import Tokenizer

COMPACT_EVENT_PREFIX = b'{"token_ids":'
_SLICE_LENGTH = 1024
_START_EVENT_ADAPTER = TypeAdapter(StartEvent)
_TOKENS_ADAPTER = TypeAdapter(tuple[Token, ...])


def build_prompt_event(prompt: TokenizedPrompt, tokenizer: Tokenizer) -> StartEvent:
    make_token = cache(tokenizer.make_token)
    tokens = tuple([make_token(token_id) for token_id in prompt.token_ids])
    return StartEvent(prompt.notes, prompt.text, tokens)


def serialize_prompt_event(event: StartEvent, *, is_compact: bool) -> bytes:
    """If `is_compact`, `tokens` has each distinct token once, and `token_ids` has the sequence."""
    fields = _START_EVENT_ADAPTER.dump_python(event, by_alias=True, exclude={"tokens"})
    tokens = event.tokens
    if is_compact:
        fields = {"token_ids": [token.id for token in tokens]} | fields
        tokens = tuple({token.id: token for token in tokens}.values())
    slices = [
        _TOKENS_ADAPTER.dump_json(batch, by_alias=True, exclude_defaults=is_compact)[1:-1]
        for batch in batched(tokens, _SLICE_LENGTH, strict=False)
    ]
    return b'%b,"tokens":[%b]}' % (to_json(fields)[:-1], b",".join(slices))


def parse_prompt_event(payload: dict[str, Any]) -> StartEvent:
    """Parse either form that `serialize_prompt_event` writes."""
    event = _START_EVENT_ADAPTER.validate_python(payload | {"tokens": ()})
    tokens: list[Token] = []
    for batch in batched(payload["tokens"], _SLICE_LENGTH, strict=False):
        tokens += _TOKENS_ADAPTER.validate_python(batch)
    if "token_ids" in payload:
        tokens_by_id = {token.id: token for token in tokens}
        tokens = [tokens_by_id[token_id] for token_id in payload["token_ids"]]
    event.tokens = tuple(tokens)
    return event
