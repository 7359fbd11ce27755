"""Field types that several dialects share: sampling parameters, token limits and text prompts."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field

from dragoman.contract.generation import MAX_CHOICES, MAX_STOP_CHARACTERS, MAX_STOP_STRINGS
from dragoman.contract.prompt import Prompt, TextPrompt
from dragoman.contract.sampling import LogitBias, TokenId
from dragoman.dialects.field_policies import MapsTo
from dragoman.dialects.validation_errors import format_value

MAX_BIASES = 65_536


def _negative_to_none(value: int) -> int | None:
    """A negative limit means no limit."""
    return value if value >= 0 else None


ChoiceCount = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
PositiveFloat = Annotated[float, Field(gt=0)]
TopK = Annotated[
    Annotated[float, Field(ge=-1, lt=2**32, multiple_of=1)] | None,  # Some clients send 40.0.
    MapsTo("top_k", lambda top_k: int(top_k) if top_k > 0 else None),
]
Seed = Annotated[
    Annotated[int, Field(ge=-(2**63), lt=2**64)] | None,
    MapsTo("seed", lambda seed: None if seed == -1 else seed),
]
MaxTokens = Annotated[Annotated[int, Field(ge=-2)] | None, MapsTo("max_tokens", _negative_to_none)]
ThinkingTokenLimit = Annotated[
    Annotated[int, Field(ge=-1)] | None, MapsTo("max_thinking_tokens", _negative_to_none)
]
PenaltyWindow = Annotated[
    Annotated[int, Field(ge=-1)] | None, MapsTo("penalty_window", _negative_to_none)
]
_StopString = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
StopStrings = Annotated[
    _StopString | Annotated[list[_StopString], Field(max_length=MAX_STOP_STRINGS)] | None,
    MapsTo("stop", lambda stop: tuple(filter(None, [stop] if isinstance(stop, str) else stop))),
]

PromptValue = (
    str | Annotated[list[str | TokenId | list[str | TokenId]], Field(min_length=1, fail_fast=True)]
)


def build_text_prompts(value: str | list[Any]) -> list[Prompt]:
    """Convert a PromptValue. A list with a token id is one prompt; any other list is a batch."""
    if isinstance(value, list) and any(isinstance(part, int) for part in value):
        if any(isinstance(part, list) for part in value):
            raise ValueError("mixes token ids with nested lists")
        return [TextPrompt(tuple(value))]
    batch = [value] if isinstance(value, str) else value
    if len(batch) > MAX_CHOICES:
        raise ValueError(f"must hold at most {MAX_CHOICES} prompts, got {len(batch)}")
    return [TextPrompt((prompt,) if isinstance(prompt, str) else tuple(prompt)) for prompt in batch]


BIAS_COUNT_LIMIT = Field(max_length=MAX_BIASES, fail_fast=True)
BiasValue = (
    Annotated[dict[str, float | Literal[False]], BIAS_COUNT_LIMIT]
    | Annotated[list[tuple[TokenId | str, float | Literal[False]]], BIAS_COUNT_LIMIT]
)


def parse_additive_biases(
    value: dict[str, Any] | list[Any], limit: float = math.inf
) -> tuple[LogitBias, ...]:
    """Convert a BiasValue. A non-numeric key is text, and the bias `false` bans the token."""
    biases = []
    for key, bias in value.items() if isinstance(value, dict) else value:
        if abs(bias) > limit:
            raise ValueError(f"must hold values from -{limit} to {limit}, got {bias}")
        is_id = isinstance(value, dict) and key.isascii() and key.removeprefix("-").isdigit()
        token = parse_token_id(key) if is_id else key
        biases.append(LogitBias(token, mode="ban") if bias is False else LogitBias(token, bias))
    return tuple(biases)


def parse_token_id(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= 10 and int(text) < 2**32):
        raise ValueError(f"must use token ids from 0 to {2**32 - 1}, got {format_value(text)}")
    return int(text)
