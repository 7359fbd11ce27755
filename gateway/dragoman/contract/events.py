"""The events of a response: one StartEvent, then per choice any Deltas and one FinishEvent.

Choices may interleave. An error is raised as an exception, and the engine sends it as an
ErrorEvent. Events are built for every chunk of every stream, so they are not frozen dataclasses,
whose constructors are slower. An alias is the field's name in the engine's protocol.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, TypeAdapter

from dragoman.contract.errors import DragomanError, UnsupportedParameter, get_error_class

MIN_LOGPROB = -9999.0
"""Represents probability 0, since JSON has no negative infinity."""


@dataclass(slots=True)
class Candidate:
    """A token that the model could generate at one position."""

    id: int | None
    text: str
    logprob: float | None = None
    """A finite natural logarithm. None if not requested, and for the first token of a prompt."""
    partial_bytes: Annotated[tuple[int, ...], Field(alias="partial")] = ()
    """The token's bytes if they are not complete UTF-8 characters, which makes `text` lossy."""

    @property
    def utf8_bytes(self) -> list[int]:
        return list(self.partial_bytes or self.text.encode())

    @property
    def character_count(self) -> int:
        """The number of characters whose first byte is in this token."""
        return sum(byte & 0xC0 != 0x80 for byte in self.utf8_bytes)


@dataclass(slots=True)
class Token(Candidate):
    """A token of the prompt or the output, with the most probable candidates at its position."""

    top_logprobs: Annotated[tuple[Candidate, ...], Field(alias="top")] = ()
    special: bool = False
    forced: bool = False
    """The grammar determined this token, so it was not sampled."""


@dataclass(frozen=True, slots=True)
class Note:
    """A warning that `field` was not applied as requested. It is formatted like an error."""

    field: str
    message: Annotated[str, Field(alias="remark")]

    def __str__(self) -> str:
        return f"`{self.field}` {self.message}"

    def to_error(self) -> UnsupportedParameter:
        """Return the error that a strict request gets instead of this note."""
        message = f"{self.message} (rejected under `dragoman.strict`)"
        return UnsupportedParameter(message, field=self.field)


@dataclass(slots=True)
class StartEvent:
    """A backend has accepted the request."""

    notes: tuple[Note, ...] = ()
    prompt: str | None = None
    """Set, like `tokens`, if the request has `report_prompt` or `prompt_logprobs`."""
    tokens: tuple[Token, ...] = ()
    kind: Literal["started"] = field(default="started", kw_only=True, repr=False)


@dataclass(slots=True)
class ToolCallDelta:
    """A chunk of one tool call."""

    index: int
    name: str | None = None
    """Set in the first chunk of a call only."""
    arguments: str = ""


@dataclass(slots=True)
class Delta:
    """New output of one choice. Text consists of complete characters, and may lag `tokens`."""

    choice_index: Annotated[int, Field(alias="choice")] = 0
    text: str = ""
    reasoning: str = ""
    tool_call: Annotated[ToolCallDelta | None, Field(alias="call")] = None
    tokens: tuple[Token, ...] = ()
    kind: Literal["delta"] = field(default="delta", kw_only=True, repr=False)


@dataclass(slots=True)
class Usage:
    """The token counts of one choice."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    """Included in `prompt_tokens`."""
    reasoning_tokens: int = 0
    """Included in `completion_tokens`."""


FinishReason = Literal["eos", "stop", "length", "content_filter"]


@dataclass(slots=True)
class FinishEvent:
    """The last event of one choice."""

    choice_index: Annotated[int, Field(alias="choice")]
    finish_reason: Annotated[FinishReason, Field(alias="reason")]
    """`eos` also when the grammar is complete; `stop` for a stop string or a stop token."""
    usage: Usage
    """The prompt's counts are repeated in every choice."""
    stop_reason: Annotated[str | int | None, Field(alias="stop")] = None
    """The stop string or stop token id that matched."""
    seed: int | None = None
    """Reproduces this choice in a request with the same prompt and one choice. None if greedy."""
    kind: Literal["ending"] = field(default="ending", kw_only=True, repr=False)


@dataclass(slots=True)
class ErrorEvent:
    """A DragomanError in the engine's protocol."""

    code: str
    message: Annotated[str, Field(alias="problem")]
    field: str | None = None
    kind: Literal["failed"] = "failed"

    @classmethod
    def from_error(cls, error: DragomanError) -> ErrorEvent:
        return cls(error.code, error.message, error.field)

    def to_error(self) -> DragomanError:
        return get_error_class(self.code)(self.message, field=self.field)


Event = StartEvent | Delta | FinishEvent

EVENT_ADAPTER: TypeAdapter[Event | ErrorEvent] = TypeAdapter(
    Annotated[Event | ErrorEvent, Field(discriminator="kind")],
    config=ConfigDict(serialize_by_alias=True),
)
"""Parses and serializes one line of the engine's NDJSON response."""
