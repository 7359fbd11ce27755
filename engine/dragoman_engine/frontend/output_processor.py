"""Incremental detokenization of a sequence's output into events, off the engine thread."""

from codecs import getincrementaldecoder

from dragoman.contract.errors import DragomanError
from dragoman.contract.events import Delta, FinishEvent, FinishReason, StartEvent, Token, Usage
from dragoman.text.output_parser import OutputParser
from dragoman.text.tokenizer import Tokenizer
from dragoman_engine.core.engine_core import SequenceOutput
from dragoman_engine.core.request import EngineRequest
from dragoman_engine.core.sequence import OutputToken, Sequence
from dragoman_engine.sampler.sampler import SampledToken


def build_start_event(request: EngineRequest) -> StartEvent:
    generation, prompt, tokenizer = request.generation, request.prompt, request.tokenizer
    if not generation.report_prompt and generation.prompt_logprobs is None:
        return StartEvent(prompt.notes)
    sample_by_position = dict(enumerate(request.prompt_samples, 1))
    tokens = tuple(
        _build_token(tokenizer, token_id, sample_by_position.get(position))
        for position, token_id in enumerate(prompt.token_ids)
    )
    return StartEvent(prompt.notes, prompt.text, tokens)


class OutputProcessor:
    """Decodes one sequence's tokens, and parses reasoning, tool calls and stop strings."""

    def __init__(self, sequence: Sequence) -> None:
        self.is_finished = False
        self._sequence = sequence
        self._request = request = sequence.request
        self._generation = generation = request.generation
        tokenizer, output_format = request.tokenizer, request.prompt.output_format
        self._parser = OutputParser(output_format, generation, sequence.choice_index)
        self._utf8_decoder = getincrementaldecoder("utf-8")("replace")
        self._reasoning_token_count = 0

        marker_ids = {tokenizer.special_tokens.get(text) for text in output_format.markers}
        # A special token that the client's grammar requires is part of the matched text.
        should_skip = generation.skip_special_tokens and not generation.grammar
        self._skipped_token_ids = tokenizer.control_ids - marker_ids if should_skip else frozenset()

    def process_output(self, output: SequenceOutput) -> list[Delta | FinishEvent]:
        """Return the events for one step's `output`. Raise its error if the sequence failed."""
        events: list[Delta | FinishEvent] = []
        for output_token in output.tokens:
            events += self._process_token(output_token)
            if self._parser.matched_stop_string:
                return events + self._finish_sequence("stop", self._parser.matched_stop_string)
        match output.finish_reason:
            case None:
                return events
            case DragomanError() as error:
                raise error
            case "stop":
                return events + self._finish_sequence("stop", output.tokens[-1].token)
            case finish_reason:
                return events + self._finish_sequence(finish_reason)

    def _process_token(self, output_token: OutputToken) -> list[Delta]:
        sequence, generation, parser = self._sequence, self._generation, self._parser
        tokenizer = self._request.tokenizer
        token_id, sample, is_forced = output_token
        sequence.consumed_token_count += 1
        is_eos = token_id in self._request.token_filter.eos_token_ids
        is_skipped = token_id in self._skipped_token_ids or (
            is_eos and (generation.grammar or not generation.keep_stop)
        )

        was_reasoning = parser.is_reasoning
        parser.stop_strings_enabled = sequence.consumed_token_count > generation.min_tokens
        text = "" if is_skipped else self._utf8_decoder.decode(tokenizer.get_token_bytes(token_id))
        deltas = parser.feed(text)
        self._reasoning_token_count += was_reasoning and parser.is_reasoning and not is_forced

        if generation.report_tokens or generation.logprobs is not None:
            deltas = deltas or [Delta(sequence.choice_index)]
            deltas[0].tokens = (_build_token(tokenizer, token_id, sample, is_forced=is_forced),)
        return deltas

    def _finish_sequence(
        self, finish_reason: FinishReason, stop_reason: str | int | None = None
    ) -> list[Delta | FinishEvent]:
        """Flush the parser and return the last events. An incomplete UTF-8 character is dropped."""
        sequence, request = self._sequence, self._request
        # After a stop string the engine core is still generating, until it sees `is_aborted`.
        self.is_finished = sequence.is_aborted = True
        is_truncated = finish_reason == "length" and not sequence.constraints.is_force_completing
        deltas = self._parser.finish(is_truncated=is_truncated)
        if self._parser.matched_stop_string:
            finish_reason, stop_reason = "stop", self._parser.matched_stop_string
        usage = Usage(
            prompt_tokens=request.prompt_token_count,
            completion_tokens=sequence.consumed_token_count,
            cached_tokens=request.cached_token_count or 0,
            reasoning_tokens=self._reasoning_token_count,
        )
        seed = None if request.generation.sampling.is_greedy else sequence.seed
        event = FinishEvent(sequence.choice_index, finish_reason, usage, stop_reason, seed)
        return [*deltas, event]


def _build_token(
    tokenizer: Tokenizer, token_id: int, sample: SampledToken | None, *, is_forced: bool = False
) -> Token:
    if not sample:
        return tokenizer.make_token(token_id, forced=is_forced)
    top_logprobs = tuple(tokenizer.make_candidate(*candidate) for candidate in sample.top_logprobs)
    return tokenizer.make_token(token_id, sample.logprob, top_logprobs, forced=is_forced)
