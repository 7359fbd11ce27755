"""Detects output in which a backend may have matched a stop string inside reasoning."""

from dragoman.contract.events import Delta, Event, FinishEvent
from dragoman.contract.generation import Generation
from dragoman.text.output_format import REASONING_START


class ReasoningDetector:
    """Classifies the start of each choice of a request whose stop strings were sent upstream."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._pending_texts = dict.fromkeys(range(generation.choices), "")
        """The text so far of each choice that may still start with reasoning, by choice index."""
        self.has_reasoning = False
        self.needs_retry = False
        """A choice has reasoning, or stopped without an answer, as it would in hidden reasoning."""

    @property
    def is_decided(self) -> bool:
        return self.needs_retry or not self._pending_texts

    def add_events(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, Delta) and event.choice_index in self._pending_texts:
                self._pending_texts[event.choice_index] += event.text
                self.has_reasoning |= bool(event.reasoning.strip())
            elif isinstance(event, FinishEvent) and event.choice_index in self._pending_texts:
                self._finish_choice(event)
        for index, text in list(self._pending_texts.items()):
            if not REASONING_START[:-1].startswith(text.lstrip()):
                self._check_inline_reasoning(self._pending_texts.pop(index))
        self.needs_retry |= self.has_reasoning

    def _check_inline_reasoning(self, text: str) -> None:
        # A constrained output is all answer, even if it starts with the tag.
        self.has_reasoning |= text.startswith(REASONING_START) and not self._generation.grammar

    def _finish_choice(self, finish: FinishEvent) -> None:
        text = self._pending_texts.pop(finish.choice_index)
        self._check_inline_reasoning(text)
        if self._generation.keep_stop and isinstance(finish.stop_reason, str):
            text = text.removesuffix(finish.stop_reason)
        # The stop string may also have matched inside the start tag.
        if finish.finish_reason in ("eos", "stop") and REASONING_START.startswith(text):
            self.needs_retry = True
            # Every token but EOS has at least one byte, so any further tokens were hidden.
            byte_count = len(text) + max(len(stop.encode()) for stop in self._generation.stop)
            token_count = finish.usage.completion_tokens
            self.has_reasoning |= finish.usage.reasoning_tokens > 0 or token_count > byte_count + 1
