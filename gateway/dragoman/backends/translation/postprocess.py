"""Emulates features that a backend lacks by postprocessing its output.

These are stop strings, JSON unwrapping, reasoning and tool-call parsing, and `max_tokens: 0`.
"""

from dataclasses import dataclass, replace

from dragoman.backends.adapters.base import DeltaWithUsage
from dragoman.backends.translation.constraint_encoding import JSON_TOOL_CALL_FORMAT
from dragoman.backends.translation.hermes_normalizer import HermesNormalizer
from dragoman.backends.translation.stream_filters import (
    JsonStringDecoder,
    ObjectUnwrapper,
    StreamFilter,
    ToolCallMinifier,
)
from dragoman.contract.events import Delta, Event, FinishEvent, Usage
from dragoman.contract.generation import Generation
from dragoman.text.output_format import OutputFormat
from dragoman.text.output_parser import OutputParser
from dragoman.text.tool_formats import HERMES

PLAIN_OUTPUT_FORMAT = OutputFormat()


@dataclass(slots=True)
class PostprocessOptions:
    """The postprocessing that a translation requires."""

    generation: Generation
    """The client's request, before translation."""
    output_format: OutputFormat = PLAIN_OUTPUT_FORMAT
    scans_stop_strings: bool = False
    awaits_usage: bool = False
    """After a stop string, discard the backend's output until it reports usage."""
    is_wrapped: bool = False
    """As in EncodedConstraint, like `is_quoted`."""
    is_quoted: bool = False
    prompt_tokens: int = 0
    """The gateway's own count, or 0 if it has none. Used if the backend reports no count."""

    @property
    def rewrites_text(self) -> bool:
        """Whether the text that the client gets can differ from the text of the backend."""
        return self.is_wrapped or self.is_quoted or self.output_format != PLAIN_OUTPUT_FORMAT

    @property
    def is_needed(self) -> bool:
        generation = self.generation
        appends_stop_string = generation.keep_stop and bool(generation.stop)
        adjusts_usage = self.prompt_tokens > 0 or generation.max_tokens == 0
        return self.scans_stop_strings or appends_stop_string or adjusts_usage or self.rewrites_text


class OutputPostprocessor:
    """Applies PostprocessOptions to the events of one choice."""

    def __init__(self, options: PostprocessOptions) -> None:
        self._options = options
        generation = options.generation
        if not options.scans_stop_strings:
            generation = replace(generation, stop=())
        self._parser = OutputParser(options.output_format, generation)
        self._filters: list[StreamFilter | HermesNormalizer] = []
        if options.is_wrapped:
            self._filters.append(ObjectUnwrapper())
        if options.is_quoted:
            self._filters.append(JsonStringDecoder())
        if options.output_format.tool_call_format == JSON_TOOL_CALL_FORMAT:
            self._filters.append(ToolCallMinifier())
        elif options.output_format.tool_call_format == HERMES and not generation.grammar:
            self._filters.append(HermesNormalizer())  # A constrained answer may quote a call.
        self._follows_reasoning = False
        """The backend has sent reasoning in its own field, and no answer text since."""
        # Servers leave the newlines after `</think>` in the answer, where a stop string may match.
        self._strips_reasoning_separator = options.scans_stop_strings and not generation.grammar
        self._token_count = 0
        """An estimate: a delta that lists no tokens counts as one token."""
        self.is_finished = False
        """The FinishEvent has been returned, which after a stop string precedes the backend's."""

    def process_events(self, events: list[Event]) -> list[Event]:
        output: list[Event] = []
        for event in events:
            if isinstance(event, FinishEvent):
                return output + self._finish_choice(event)
            if isinstance(event, Delta) and not self._parser.matched_stop_string:
                output += self._process_delta(event)
            if self._parser.matched_stop_string and isinstance(event, DeltaWithUsage):
                return output + self._finish_choice(FinishEvent(0, "stop", event.usage))
        if self._parser.matched_stop_string and not self._options.awaits_usage:
            usage = Usage(completion_tokens=self._token_count)
            output += self._finish_choice(FinishEvent(0, "stop", usage))
        return output

    def _process_delta(self, delta: Delta) -> list[Delta]:
        if self._options.generation.max_tokens == 0:
            return []
        self._token_count += len(delta.tokens) or 1
        self._parser.stop_strings_enabled = self._token_count > self._options.generation.min_tokens
        text = delta.text
        if (delta.reasoning or self._follows_reasoning) and self._strips_reasoning_separator:
            text = text.lstrip("\n")
            self._follows_reasoning = not text
        for stream_filter in self._filters:
            text = stream_filter.feed(text)
        deltas = self._parser.feed(text)
        if delta.reasoning or delta.tool_call or (delta.tokens and not deltas):
            return [Delta(0, "", delta.reasoning, delta.tool_call, delta.tokens), *deltas]
        if deltas:
            deltas[0].tokens = delta.tokens
        return deltas

    def _finish_choice(self, finish: FinishEvent) -> list[Event]:
        """Return the buffered text, and `finish` with its reason and usage corrected."""
        self.is_finished = True
        generation, parser = self._options.generation, self._parser
        backend_reason = finish.finish_reason
        text = ""
        for stream_filter in self._filters:
            text = stream_filter.feed(text) + stream_filter.flush(backend_reason == "eos")
        events: list[Event] = [
            *parser.feed(text),
            *parser.finish(is_truncated=backend_reason == "length"),
        ]
        finish.usage.prompt_tokens = finish.usage.prompt_tokens or self._options.prompt_tokens
        if parser.matched_stop_string:
            finish.finish_reason, finish.stop_reason = "stop", parser.matched_stop_string
        elif generation.max_tokens == 0:
            finish.finish_reason, finish.stop_reason = "length", None
            finish.usage.completion_tokens = 0
        elif generation.keep_stop and isinstance(finish.stop_reason, str):
            events.append(Delta(0, finish.stop_reason))
        return [*events, finish]
