"""One sequence's work in one step: its input tokens, draft verification and the commit.

Speculative decoding: the sequence's uncomputed tokens are followed by lookahead tokens, either
forced by the grammar or drafted, and the forward pass returns logits for those positions too. A
lookahead token is accepted only if it equals the token that is appended at its position anyway, so
the output is the same with and without lookahead.

Deferred validation: on an asynchronous device, a sequence whose recent tokens were neither forced
nor drafted passes its sampled token directly to the next step. The host validates and appends that
token while the next forward pass runs, so the device does not wait for the host.
"""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from dragoman_engine.batch import SequenceChunk
from dragoman_engine.constraints.resample import append_or_resample, get_token_id
from dragoman_engine.core.offload import Job
from dragoman_engine.core.sequence import Sequence
from dragoman_engine.sampler.params import SamplingRow
from dragoman_engine.sampler.sampler import SampledToken
from dragoman_engine.spec_decode.proposer import DraftProposer, DraftToken


@dataclass(slots=True)
class LookaheadSlot:
    """An output position that this step may fill."""

    expected_token: int | None = None
    """The forced or drafted token that later slots assume at this position."""
    is_forced: bool = False
    drafts: list[DraftToken] = field(default_factory=list)
    """All proposals for this position, so that the acceptance model learns from unused ones too."""
    row: SamplingRow | None = None
    """None if no logits are needed: the token is forced and logprobs are not requested."""

    def was_drafted(self, token: int) -> bool:
        return any(draft.token == token for draft in self.drafts)


class ScheduledSequence:
    """A sequence in one batch.

    The forward pass computes positions `start` to `end` (exclusive). Tokens before `known_end` are
    already in the sequence, or deferred; the rest are lookahead tokens. A step calls
    `plan_lookahead`, launches the forward pass on `chunk`, calls `commit_deferred_token` and
    `fill_bitmasks`, samples `rows`, and calls `commit_samples` and `create_job`.
    """

    def __init__(self, sequence: Sequence, token_count: int) -> None:
        """Schedule the next `token_count` uncomputed tokens of `sequence`."""
        self.sequence = sequence
        self.start = sequence.page_table.computed_token_count
        self.known_end = self.start + token_count
        self.drafted_token_count = self.accepted_token_count = self.deferred_token_count = 0
        self._history = sequence.tokens  # `plan_lookahead` extends a copy with lookahead tokens.
        self._slots: list[LookaheadSlot] = []
        self._matcher_offset = 0  # The number of lookahead tokens that the matcher has consumed.
        self._is_last_chunk = self.known_end == len(sequence.tokens)

        unscored = sequence.request.unscored_positions
        top_logprob_count = sequence.request.generation.prompt_logprobs
        self.rows = [
            self._build_row(position, self._history[position], top_logprob_count)
            for position in range(unscored.start, min(unscored.stop, self.known_end + 1))
        ]
        """One row per prompt position to score, then one per slot that needs logits."""
        self._prompt_row_count = len(self.rows)

    @property
    def end(self) -> int:
        """The end of the input. The last slot is sampled, but is not an input of this step."""
        return self.known_end + max(len(self._slots) - 1, 0)

    @property
    def chunk(self) -> SequenceChunk:
        logit_offsets = [row.position - 1 - self.start for row in self.rows]
        pages = self.sequence.page_table.pages
        return SequenceChunk(self._history[self.start : self.end], self.start, pages, logit_offsets)

    def plan_lookahead(self, max_lookahead: int, acceptance_threshold: float) -> None:
        """Create the slots and their sampling rows.

        Add at most `max_lookahead` input tokens, and stop drafting when the probability that all
        drafts are accepted would fall below `acceptance_threshold`.
        """
        sequence = self.sequence
        is_resampling = sequence.pending_validation and sequence.deferred_token is None
        if not self._is_last_chunk or is_resampling:
            return
        top_logprob_count = sequence.request.generation.logprobs
        if prepared := sequence.prepared_position:
            row = self._build_row(self.known_end, prepared.forced_token, top_logprob_count)
            row.token_bitmask = prepared.token_bitmask
            self.rows.append(row)
            return
        sequence.constraints.initialize_completion()
        self._history = list(sequence.tokens)
        if sequence.deferred_token is None:
            slots = list(self._generate_slots(max_lookahead, acceptance_threshold))
        else:
            self._history.append(sequence.deferred_token)
            self.known_end += 1
            slots = [LookaheadSlot()]
        for position, slot in enumerate(slots, self.known_end):
            if not slot.is_forced or top_logprob_count is not None:
                known_token = slot.expected_token if slot.is_forced else None
                slot.row = self._build_row(position, known_token, top_logprob_count)
                self.rows.append(slot.row)
        while slots and not slots[-1].row:
            slots.pop()
        self._slots = slots
        self.drafted_token_count = sum(not slot.is_forced for slot in slots[:-1])

    def commit_deferred_token(self) -> None:
        """Validate and append the token that the previous step deferred.

        This step's slot is discarded if the token is rejected, finishes the sequence or is followed
        by forced tokens.
        """
        sequence = self.sequence
        if sequence.deferred_token is None or not self._is_last_chunk:
            return
        sequence.deferred_token, self.deferred_token_count = None, 1
        self._run_validation(deadline=-math.inf)  # One attempt, with no resampling.
        if sequence.finish_reason or len(sequence.tokens) < self.known_end:
            self.known_end -= 1
            self._slots = []
        elif sequence.constraints.get_forced_tokens():
            self._slots = []
        else:
            self._slots[0].drafts = self._propose_drafts(sequence.proposer)

    def fill_bitmasks(self) -> None:
        """Compute each slot's bitmask, last slot first, while rolling back the lookahead tokens."""
        if self.sequence.is_offloaded:
            return
        constraints, output_count = self.sequence.constraints, self.sequence.output_token_count
        for index, slot in reversed(list(enumerate(self._slots))):
            if slot.row and not slot.is_forced:
                self._roll_back_matcher(index)
                slot.row.token_bitmask = constraints.compute_bitmask(output_count + index)
        self._roll_back_matcher(0)

    def commit_samples(
        self,
        samples: list[SampledToken],
        logits: Tensor,
        deadline: float,
        defer_after_misses: float,
    ) -> None:
        """Append this step's sampled tokens to the sequence. `samples` has one entry per row.

        Resampling of a rejected token is suspended at `deadline` (`perf_counter` seconds) and
        resumes in the next step. After `defer_after_misses` consecutive tokens that were neither
        forced nor drafted, validation is deferred so that it overlaps the next forward pass.
        """
        sequence = self.sequence
        for sample in samples[: self._prompt_row_count]:
            get_token_id(sample)  # Raises if the logits are not finite.
            sequence.request.prompt_samples.append(sample)
        if not sequence.is_offloaded:
            should_defer = sequence.consecutive_misses >= defer_after_misses
            is_deferred = should_defer and self._try_defer_token(samples, logits)
            if self._is_last_chunk and not is_deferred:
                self._verify_and_append(samples, logits, deadline)
        sequence.page_table.cache_partial_pages(self.start)

    def create_job(self, samples: list[SampledToken], logits: Tensor) -> Job | None:
        """Return the constraint work of an offloaded sequence before its next step, if any."""
        sequence = self.sequence
        if not (sequence.is_offloaded and self._is_last_chunk) or sequence.finish_reason:
            return None
        if not sequence.prepared_position:
            return partial(sequence.run_job, None)
        # The next forward pass overwrites `logits`.
        return partial(sequence.run_job, (self.rows[-1], samples[-1], logits[-1].clone()))

    def _try_defer_token(self, samples: list[SampledToken], logits: Tensor) -> bool:
        """Defer this step's only sampled token, unless it is final, forced or drafted."""
        sequence = self.sequence
        if len(self._slots) != 1 or sequence.remaining_token_count == 1:
            return False
        [slot], token = self._slots, get_token_id(samples[-1])
        is_eos = token in sequence.request.token_filter.eos_token_ids
        if slot.is_forced or slot.was_drafted(token) or is_eos:
            return False
        assert slot.row
        sequence.pending_validation = append_or_resample(
            sequence, slot.row, samples[-1], logits[-1]
        )
        sequence.deferred_token = token
        sequence.page_table.mark_computed(self.known_end)
        self._record_draft_result(slot, token)
        return True

    def _verify_and_append(
        self, samples: list[SampledToken], logits: Tensor, deadline: float
    ) -> None:
        """Append one token per slot, up to the first that differs from the expected token."""
        sequence, constraints = self.sequence, self.sequence.constraints
        row_index = self._prompt_row_count
        position = self.known_end  # The keys and values of all earlier positions are valid.
        self._run_validation(deadline)  # Resumes any resampling that an earlier step suspended.
        for slot in self._slots:
            was_injecting = bool(constraints.injected_tokens)
            if not slot.row:
                assert slot.expected_token is not None
                sequence.append_token(slot.expected_token, is_forced=True)
            elif slot.is_forced:
                sample = samples[row_index]
                sequence.append_token(get_token_id(sample), sample, is_forced=True)
            else:
                sequence.pending_validation = append_or_resample(
                    sequence, slot.row, samples[row_index], logits[row_index]
                )
                self._run_validation(deadline)
            row_index += bool(slot.row)
            if len(sequence.tokens) == position:  # Nothing was appended.
                break
            self._record_draft_result(slot, sequence.tokens[position])
            if position == self.end or sequence.tokens[position] != slot.expected_token:
                break
            position += 1
            self.accepted_token_count += not slot.is_forced
            if sequence.finish_reason or (constraints.injected_tokens and not was_injecting):
                break
        if not sequence.pending_validation:
            sequence.append_forced_tokens()
        # The next step needs the last token's logits, so that token is always computed again.
        sequence.page_table.mark_computed(min(position, len(sequence.tokens) - 1))

    def _record_draft_result(self, slot: LookaheadSlot, token: int) -> None:
        sequence = self.sequence
        if slot.is_forced or slot.was_drafted(token):
            sequence.consecutive_misses = 0
        else:
            sequence.consecutive_misses += 1
        if sequence.proposer:
            sequence.proposer.update_model(slot.drafts, token)

    def _run_validation(self, deadline: float) -> None:
        """Run `pending_validation` to its end, or to its first yield after `deadline`."""
        sequence = self.sequence
        for _ in sequence.pending_validation or ():
            if time.perf_counter() > deadline:
                return
        sequence.pending_validation = None

    def _generate_slots(
        self, max_lookahead: int, acceptance_threshold: float
    ) -> Iterator[LookaheadSlot]:
        """Yield consecutive slots, up to the first that has no forced or drafted token."""
        sequence, matcher = self.sequence, self.sequence.constraints.matcher
        proposer, forced_tokens = sequence.proposer, sequence.constraints.get_forced_tokens()
        joint_probability = 1.0  # That all drafts so far are accepted.
        for _ in range(min(max_lookahead + 1, sequence.remaining_token_count)):
            if matcher and matcher.is_terminated:
                return
            slot = LookaheadSlot()
            if forced_tokens:
                token = forced_tokens.pop(0)
                if self._try_extend_lookahead(token):
                    slot.expected_token, slot.is_forced = token, True
            else:
                slot.drafts = self._propose_drafts(proposer)
                for draft in slot.drafts:
                    probability = joint_probability * draft.probability
                    is_profitable = probability >= acceptance_threshold
                    if is_profitable and self._try_extend_lookahead(draft.token):
                        slot.expected_token, joint_probability = draft.token, probability
                        break
            yield slot
            if slot.expected_token is None:
                return
            if proposer:
                proposer = proposer.fork() if proposer is sequence.proposer else proposer
                proposer.append_token(slot.expected_token)
            forced_tokens = forced_tokens or (matcher.compute_forced_tokens() if matcher else [])

    def _propose_drafts(self, proposer: DraftProposer | None) -> list[DraftToken]:
        if not proposer:
            return []
        matcher = self.sequence.constraints.matcher
        forced_bytes = matcher.compute_forced_bytes() if matcher else b""
        return proposer.propose_tokens(forced_bytes, self._is_token_valid)

    def _is_token_valid(self, token: int) -> bool:
        return self.sequence.constraints.is_token_valid(token, self._history)

    def _try_extend_lookahead(self, token: int) -> bool:
        """Advance the matcher and `_history` by `token`, unless it is invalid or an EOS token."""
        is_eos = token in self.sequence.request.tokenizer.eos_ids
        if is_eos or not self.sequence.constraints.try_consume_token(token, self._history):
            return False
        self._history.append(token)
        self._matcher_offset += 1
        return True

    def _roll_back_matcher(self, offset: int) -> None:
        """Restore the matcher's state after the first `offset` lookahead tokens."""
        matcher = self.sequence.constraints.matcher
        if matcher and self._matcher_offset > offset:
            matcher.rollback(self._matcher_offset - offset)
            self._matcher_offset = offset

    def _build_row(
        self, position: int, known_token: int | None, top_logprob_count: int | None
    ) -> SamplingRow:
        request = self.sequence.request
        return SamplingRow(
            request.sampler_config,
            self._history,
            position,
            request.prompt_token_count,
            self.sequence.seed,
            known_token_id=known_token,
            top_logprob_count=top_logprob_count,
        )
