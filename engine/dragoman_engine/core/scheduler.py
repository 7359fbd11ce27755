"""Continuous batching with chunked prefill, prefix caching and preemption by recomputation."""

from dragoman_engine.core.kv_cache import PrefixHash
from dragoman_engine.core.metrics import EngineMetrics
from dragoman_engine.core.scheduled_sequence import ScheduledSequence
from dragoman_engine.core.sequence import Sequence

MAX_RUNNING_SEQUENCES = 256
MAX_SCORED_TOKENS = 256
"""The limit per step on prompt tokens with requested logprobs. Each costs a row of logits."""
MAX_DECODE_TOKENS = 32
"""A run of up to this many forced tokens is scheduled in full, outside the prefill budget."""
PREFILL_BUDGET_DIVISOR = 4
"""While other requests are active, one prompt gets 1/4 of the budget and so cannot block them."""

PendingPrefix = tuple[PrefixHash, int | None]
"""The hash of the page that a sequence will compute next, and that sequence's `prefill_chunk`."""


class Scheduler:
    """Selects the sequences of each step, by priority and then by arrival, and their token counts.

    A sequence that needs pages preempts the sequences behind it in the queue, the last one first.
    """

    def __init__(self, max_prefill_tokens: int, metrics: EngineMetrics) -> None:
        self.sequences: list[Sequence] = []
        self._max_prefill_tokens = max_prefill_tokens
        self._metrics = metrics

    def schedule_step(self) -> list[ScheduledSequence]:
        """Return the next batch.

        Scheduled tokens are marked as computed immediately, so that later sequences of the same
        batch can share their pages.
        """
        self.sequences.sort(key=lambda sequence: sequence.request.generation.priority)
        active: list[Sequence] = []
        paused: list[Sequence] = []
        for sequence in self.sequences:
            (paused if sequence.is_paused else active).append(sequence)
        queue = active + paused
        batch: list[ScheduledSequence] = []
        pending_prefixes: set[PendingPrefix] = set()
        prefill_budget, scoring_budget = self._max_prefill_tokens, MAX_SCORED_TOKENS
        max_chunk_size = prefill_budget
        if any(sequence.request is not active[0].request for sequence in active):
            max_chunk_size = -(-prefill_budget // PREFILL_BUDGET_DIVISOR)

        for sequence in active:
            table, is_scoring = sequence.page_table, bool(sequence.request.unscored_positions)
            prefill_chunk = sequence.request.generation.prefill_chunk
            chunk_size = min(prefill_budget, max_chunk_size, prefill_chunk or max_chunk_size)
            if is_scoring:
                chunk_size = min(chunk_size, scoring_budget)
            is_waiting = not table.pages  # New, or preempted.
            if is_waiting and not (chunk_size and self._match_prefix(sequence, pending_prefixes)):
                continue
            if not self._preempt_until_fits(sequence, queue):
                self._metrics.preemptions += not is_waiting
                break
            if is_waiting:
                self._admit_sequence(sequence)
            table.reserve_tokens(sequence.required_capacity)

            token_count = len(sequence.tokens) - table.computed_token_count
            is_prefill = not sequence.output_token_count or token_count > MAX_DECODE_TOKENS
            has_cacheable_tokens = is_prefill and token_count > 1
            if is_prefill:
                token_count = min(token_count, chunk_size)
                prefill_budget -= token_count
                scoring_budget -= token_count if is_scoring else 0
            # If all of a sequence's tokens are computed, its input is its deferred token.
            if token_count or table.computed_token_count == len(sequence.tokens):
                batch.append(ScheduledSequence(sequence, token_count))
                table.mark_computed(table.computed_token_count + token_count)
            if has_cacheable_tokens:
                next_page_hash = table.hash_next_page(len(sequence.tokens) - 1)
                pending_prefixes.add((next_page_hash, prefill_chunk))
            if len(batch) == MAX_RUNNING_SEQUENCES:
                break
        for sequence in set(queue).difference(scheduled.sequence for scheduled in batch):
            sequence.drop_deferred_token()
        return batch

    def free_finished(self) -> None:
        """Remove finished and aborted sequences, and release their pages."""
        unfinished = []
        for sequence in self.sequences:
            if sequence.finish_reason or sequence.is_aborted:
                sequence.drop_deferred_token()
                sequence.page_table.release_pages()
            else:
                unfinished.append(sequence)
        self.sequences = unfinished

    def _match_prefix(self, sequence: Sequence, pending_prefixes: set[PendingPrefix]) -> bool:
        """Acquire the cached full pages of `sequence`.

        Return False, with no pages acquired, if an earlier sequence is about to compute the same
        next page at the same `prefill_chunk`: waiting for that page avoids computing it twice.
        """
        table, token_limit = sequence.page_table, sequence.max_cached_tokens
        table.acquire_cached_prefix(token_limit)
        prefill_chunk = sequence.request.generation.prefill_chunk
        if (
            table.computed_token_count < token_limit
            and (table.hash_next_page(token_limit), prefill_chunk) in pending_prefixes
        ):
            table.release_pages()
            return False
        return True

    def _preempt_until_fits(self, sequence: Sequence, queue: list[Sequence]) -> bool:
        """Preempt from the end of `queue` until the pool has pages for all tokens of `sequence`.

        If that is not enough, release the pages of `sequence` too and return False.
        """
        victims = reversed(queue)
        while sequence.page_table.max_capacity < sequence.required_capacity:
            victim = next(victims)
            if victim is sequence:
                sequence.page_table.release_pages()
                return False
            self._metrics.preemptions += bool(victim.page_table.pages)
            victim.page_table.release_pages()
        return True

    def _admit_sequence(self, sequence: Sequence) -> None:
        """Extend the prefix match into a partial page, and count cache hits once per request."""
        request, table = sequence.request, sequence.page_table
        table.copy_partial_page(sequence.max_cached_tokens)
        if request.cached_token_count is None:
            request.cached_token_count = table.computed_token_count
            self._metrics.prompt_tokens += request.prompt_token_count
            self._metrics.cached_tokens += table.computed_token_count
