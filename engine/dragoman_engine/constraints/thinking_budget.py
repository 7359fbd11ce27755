"""Counts reasoning tokens against `max_thinking_tokens`."""

from dataclasses import replace

from dragoman.contract.generation import Generation
from dragoman.text.output_format import REASONING_END, OutputFormat
from dragoman.text.output_parser import OutputParser
from dragoman.text.tokenizer import Tokenizer


class ThinkingBudget:
    """The reasoning tokens that one sequence may still generate."""

    def __init__(
        self,
        generation: Generation,
        output_format: OutputFormat,
        tokenizer: Tokenizer,
        token_limit: int,
    ) -> None:
        self._remaining_token_count = token_limit
        self._parser = OutputParser(output_format, replace(generation, stop=()))
        self.end_tokens = tokenizer.encode_continuation(REASONING_END + "\n\n")
        """The tokens to inject when the budget is exhausted."""

    @property
    def is_exhausted(self) -> bool:
        return self._parser.is_reasoning and self._remaining_token_count <= 0

    def count_token(self, token_bytes: bytes) -> None:
        self._remaining_token_count -= self._parser.is_reasoning
        # Latin-1 decodes any bytes. Only the reasoning markers matter here, and they are ASCII.
        self._parser.feed(token_bytes.decode("latin-1"))
