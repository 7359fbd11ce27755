"""A sequence: the tokens, the status and the page table of one choice of a request."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from dragoman.contract.errors import DragomanError
from dragoman.contract.events import FinishReason
from dragoman_engine.constraints.resample import DeviceCaller, append_or_resample, get_token_id
from dragoman_engine.core.kv_cache import PagePool, PageTable
from dragoman_engine.core.request import EngineRequest
from dragoman_engine.sampler.params import SamplingRow, TokenBitmask
from dragoman_engine.sampler.sampler import SampledToken
from dragoman_engine.spec_decode.acceptance_model import FeatureWeights
from dragoman_engine.spec_decode.proposer import DraftProposer

MAX_UNCONSUMED_TOKENS = 256
"""Backpressure: a sequence pauses while more output tokens than this await the frontend."""


class OutputToken(NamedTuple):
    """A generated token. `sample` has its logprobs, and is None if no logits were computed."""

    token: int
    sample: SampledToken | None
    is_forced: bool


class PreparedPosition(NamedTuple):
    """The constraint on the next token of an offloaded sequence."""

    forced_token: int | None
    token_bitmask: TokenBitmask | None


class Sequence:
    """One choice of a request.

    After `EngineCore.add_sequences` only the engine thread mutates it, except that the frontend
    sets `is_aborted` and `consumed_token_count`, and that a job appends tokens while `has_job`.
    """

    def __init__(
        self,
        request: EngineRequest,
        choice_index: int,
        page_pool: PagePool,
        draft_weights: FeatureWeights | None,
    ) -> None:
        """`draft_weights` is None if speculative decoding is disabled."""
        self.request = request
        self.choice_index = choice_index
        seed = request.seed + choice_index
        self.seed = seed - 2**64 if seed >= 2**64 else seed
        self.tokens = list(request.prompt.token_ids)
        """The prompt followed by the output. Append-only."""
        self.page_table = PageTable(page_pool, request.generation.cache_salt, self.tokens)
        self.constraints = request.create_constraint_state()
        self.proposer = None
        if draft_weights is not None:
            schema_keys = request.grammar.schema_keys if request.grammar else b""
            self.proposer = DraftProposer(
                request.tokenizer, self.tokens, schema_keys, draft_weights
            )

        self.pending_validation: Iterator[None] | None = None
        """An `append_or_resample` generator for the next token that has not run to its end."""
        self.deferred_token: int | None = None
        """A sampled token that enters the next forward pass before `pending_validation` starts."""
        self.consecutive_misses = 0
        """The number of consecutive output tokens that were neither forced nor drafted."""
        self.is_offloaded = False
        """Whether the constraint work runs outside the step. See `core.offload`."""
        self.has_job = False
        self.prepared_position: PreparedPosition | None = None
        """The result of the last job. None until an offloaded sequence has a new matcher."""
        self.unpublished_tokens: list[OutputToken] = []
        self.finish_reason: FinishReason | DragomanError | None = None
        self.is_aborted = False
        self.consumed_token_count = 0
        """The number of output tokens that the frontend has processed."""

    @property
    def output_token_count(self) -> int:
        return len(self.tokens) - self.request.prompt_token_count

    @property
    def required_capacity(self) -> int:
        """The number of tokens that the page table must have capacity for in the next step."""
        return len(self.tokens) + (self.deferred_token is not None)

    @property
    def remaining_token_count(self) -> int:
        return self.request.max_tokens - self.output_token_count

    @property
    def is_paused(self) -> bool:
        """Whether the sequence waits for its job, its client, or choice 0 to score the prompt."""
        has_backlog = self.output_token_count - self.consumed_token_count > MAX_UNCONSUMED_TOKENS
        awaits_scores = bool(self.choice_index and self.request.unscored_positions)
        return self.has_job or has_backlog or awaits_scores

    @property
    def max_cached_tokens(self) -> int:
        """The longest prefix that the cache may supply.

        The cache stores no logits, so it cannot supply a token whose logits are still needed.
        """
        unscored_positions = self.request.unscored_positions
        return (unscored_positions.start if unscored_positions else len(self.tokens)) - 1

    def append_token(
        self, token: int, sample: SampledToken | None = None, *, is_forced: bool = False
    ) -> bool:
        """Validate and append `token`, or return False. All output is appended by this method."""
        assert not self.finish_reason
        constraints, token_filter = self.constraints, self.request.token_filter
        if not constraints.try_consume_token(token, self.tokens):
            if constraints.matcher:
                constraints.matcher.raise_if_exhausted()
            constraints.injected_tokens.clear()
            return False
        is_eos = token in token_filter.eos_token_ids
        if not is_eos and not constraints.reserve_completion(token, self.remaining_token_count - 1):
            if not constraints.injected_tokens:  # The document was complete before `token`.
                self.finish_reason = "length"
            return False

        self.tokens.append(token)
        self.unpublished_tokens.append(OutputToken(token, sample, is_forced))
        if is_forced:
            self.consecutive_misses = 0
        if self.proposer:
            self.proposer.append_token(token)
        constraints.record_output_token(token)

        if constraints.is_force_completing and not constraints.injected_tokens:
            self.finish_reason = "length"
        elif is_eos:
            self.finish_reason = "eos"
        elif token in token_filter.stop_token_ids:
            self.finish_reason = "stop"
        else:
            self._check_stop_conditions()
        return True

    def append_forced_tokens(self) -> None:
        """Append forced tokens without a forward pass, unless their logprobs are requested."""
        constraints = self.constraints
        self._check_stop_conditions()
        while self.request.generation.logprobs is None and not self.finish_reason:
            forced_tokens = constraints.get_forced_tokens()
            if not forced_tokens:
                return
            was_injecting = bool(constraints.injected_tokens)
            for token in forced_tokens:
                if not self.append_token(token, is_forced=True):
                    return
                # When an injection starts or ends, the rest of `forced_tokens` is stale.
                if self.finish_reason or bool(constraints.injected_tokens) != was_injecting:
                    break

    def drop_deferred_token(self) -> None:
        """Discard the deferred token, whose validation references an entire batch's logits.

        Sampling depends only on the seed and the position, so a later step samples it again.
        """
        if self.deferred_token is not None:
            self.deferred_token = self.pending_validation = None
            self.mark_last_token_uncomputed()

    def mark_last_token_uncomputed(self) -> None:
        """Make the next step compute the last token, whose logits it needs."""
        table = self.page_table
        table.mark_computed(min(table.computed_token_count, len(self.tokens) - 1))

    def start_offloading(self) -> None:
        """Discard the interrupted work. The first job replaces the matcher."""
        self.is_offloaded = True
        self.proposer = self.pending_validation = self.deferred_token = None

    def run_job(
        self,
        sampled: tuple[SamplingRow, SampledToken, Tensor] | None,
        call_on_device: DeviceCaller,
    ) -> None:
        """Append the `sampled` token and any forced tokens, and set `prepared_position`."""
        request, constraints = self.request, self.constraints
        if not self.prepared_position:
            assert constraints.matcher
            if not request.offloaded_matcher:
                request.offloaded_matcher = constraints.matcher.create_offloaded()
            constraints.matcher = request.offloaded_matcher.copy()
            constraints.matcher.replay_tokens(self.tokens[request.prompt_token_count :])
            constraints.initialize_completion()
        elif sampled and self.prepared_position.forced_token is None:
            for _ in append_or_resample(self, *sampled, call_on_device):
                pass
        elif sampled:
            sample = None if request.generation.logprobs is None else sampled[1]
            self.append_token(get_token_id(sampled[1]), sample, is_forced=True)
        self.append_forced_tokens()
        if self.finish_reason:
            return
        forced_tokens = constraints.get_forced_tokens()
        if forced_tokens and constraints.is_token_valid(forced_tokens[0], self.tokens):
            self.prepared_position = PreparedPosition(forced_tokens[0], None)
        else:
            bitmask = constraints.compute_bitmask(self.output_token_count)
            self.prepared_position = PreparedPosition(None, bitmask)

    def _check_stop_conditions(self) -> None:
        if self.finish_reason:
            return
        if self.constraints.is_terminated:
            self.finish_reason = "eos"
        elif not self.remaining_token_count:
            self.finish_reason = "length"
