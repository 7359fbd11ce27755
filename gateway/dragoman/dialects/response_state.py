"""Accumulates a response's events. Streaming and non-streaming renderers both read this state."""

import secrets
from dataclasses import dataclass, field
from itertools import batched
from statistics import fmean
from time import perf_counter, time
from typing import Any, Literal

from pydantic_core import from_json

from dragoman.contract.events import Delta, FinishEvent, StartEvent, Token, Usage
from dragoman.contract.generation import Generation


@dataclass(slots=True)
class ToolCallState:
    """One tool call, with the arguments received so far."""

    name: str
    arguments: str = ""
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}")

    def parse_arguments(self) -> dict[str, Any] | None:
        """Return None if the call is truncated, or if unverified arguments are no JSON object."""
        try:
            arguments = from_json(self.arguments, allow_inf_nan=False)
        except ValueError:
            return None
        return arguments if isinstance(arguments, dict) else None


class ChoiceState:
    """The output of one choice so far."""

    __slots__ = (
        "_reasoning_chunks",
        "_text_chunks",
        "finish_event",
        "generation",
        "start_event",
        "tokens",
        "tool_calls",
    )

    finish_event: FinishEvent
    """Unset until the choice finishes."""

    def __init__(self, generation: Generation, start_event: StartEvent) -> None:
        self.generation = generation
        self.start_event = start_event
        self.tool_calls: list[ToolCallState] = []
        self.tokens: list[Token] = []
        self._text_chunks: list[str] = []
        self._reasoning_chunks: list[str] = []

    def add_delta(self, delta: Delta) -> None:
        self._text_chunks.append(delta.text)
        if delta.reasoning:
            self._reasoning_chunks.append(delta.reasoning)
        if delta.tokens:
            self.tokens += delta.tokens
        if call_delta := delta.tool_call:
            if call_delta.index == len(self.tool_calls):
                self.tool_calls.append(ToolCallState(call_delta.name or ""))
            self.tool_calls[call_delta.index].arguments += call_delta.arguments

    @property
    def text(self) -> str:
        return "".join(self._text_chunks)

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning_chunks)

    @property
    def prompt(self) -> str:
        """The prompt text that the backend reported, or else the text that the client sent."""
        if self.start_event.prompt is not None or self.generation.prompt.kind != "text":
            return self.start_event.prompt or ""
        return "".join(part for part in self.generation.prompt.parts if isinstance(part, str))

    @property
    def finish_reason(self) -> Literal["stop", "length", "content_filter", "tool_calls"]:
        """The finish reason in OpenAI's terms."""
        if self.finish_event.finish_reason in ("length", "content_filter"):
            return self.finish_event.finish_reason
        return "tool_calls" if self.tool_calls else "stop"

    @property
    def mean_logprob(self) -> float:
        return fmean([token.logprob or 0.0 for token in self.tokens] or [0.0])


@dataclass(slots=True)
class ResponseState:
    """The choices of all prompts of one request, and the response's timing."""

    id: str
    model: str
    choices: list[ChoiceState] = field(default_factory=list)
    """Ordered by prompt: all choices of the first prompt, then all of the second."""
    created: int = field(default_factory=lambda: int(time()))
    start_time: float = field(default_factory=perf_counter)
    first_delta_time: float = 0.0

    def start_choices(self, generation: Generation, start_event: StartEvent) -> None:
        self.choices += [ChoiceState(generation, start_event) for _ in range(generation.choices)]

    def add_delta(self, delta: Delta) -> None:
        self.first_delta_time = self.first_delta_time or perf_counter()
        self.choices[delta.choice_index].add_delta(delta)

    def finish_choice(self, finish_event: FinishEvent) -> None:
        self.first_delta_time = self.first_delta_time or perf_counter()
        self.choices[finish_event.choice_index].finish_event = finish_event

    def rank_choices(self) -> list[list[ChoiceState]]:
        """Return each prompt's choices in descending order of mean logprob, for `best_of`."""
        groups = batched(self.choices, self.choices[0].generation.choices, strict=True)
        return [sorted(group, key=lambda choice: -choice.mean_logprob) for group in groups]

    @property
    def usage(self) -> Usage:
        """The sum over all choices, with each prompt's tokens counted once."""
        total, choices_per_prompt = Usage(), self.choices[0].generation.choices
        for index, choice in enumerate(self.choices):
            usage = choice.finish_event.usage
            total.completion_tokens += usage.completion_tokens
            total.reasoning_tokens += usage.reasoning_tokens
            if index % choices_per_prompt == 0:
                total.prompt_tokens += usage.prompt_tokens
                total.cached_tokens += usage.cached_tokens
        return total

    def measure_durations(self) -> tuple[float, float]:
        """Return the time to the first token and the time since then, in seconds."""
        return self.first_delta_time - self.start_time, perf_counter() - self.first_delta_time
