"""Unit tests of the scheduler, with real sequences and page tables and no model."""

import pytest

from dragoman.text.hub import resolve_model_directory
from dragoman.text.tokenizer import Tokenizer
from dragoman_engine.core.kv_cache import PagePool
from dragoman_engine.core.metrics import EngineMetrics
from dragoman_engine.core.scheduler import (
    MAX_DECODE_TOKENS,
    MAX_RUNNING_SEQUENCES,
    MAX_SCORED_TOKENS,
    Scheduler,
)
from dragoman_engine.core.sequence import MAX_UNCONSUMED_TOKENS, Sequence
from dragoman_engine.frontend.input_processor import InputProcessor
from tests.engine.harness import make_generation
from tests.tiny_models import TOKENIZER_MODEL

PAGE_TOKENS = 4
OUTPUT_TOKEN = 300


class SchedulerHarness:
    """Drives a `Scheduler` as the engine's step does, with a constant in place of sampling."""

    def __init__(self, input_processor: InputProcessor, page_count=64, max_prefill_tokens=256):
        self.input_processor = input_processor
        self.metrics = EngineMetrics()
        self.pool = PagePool(page_count, PAGE_TOKENS, lambda source, target: None)
        self.scheduler = Scheduler(max_prefill_tokens, self.metrics)

    def add_choices(self, prompt, **settings) -> list[Sequence]:
        request = self.input_processor.process_input(make_generation(prompt, **settings))
        choice_indices = range(settings.get("choices", 1))
        sequences = [Sequence(request, index, self.pool, None) for index in choice_indices]
        self.scheduler.sequences += sequences
        return sequences

    def add_sequence(self, prompt, **settings) -> Sequence:
        [sequence] = self.add_choices(prompt, **settings)
        return sequence

    def run_step(self):
        """Return (sequence, scheduled token count) pairs, in batch order."""
        batch = self.scheduler.schedule_step()
        for scheduled in batch:
            sequence = scheduled.sequence
            sequence.page_table.cache_partial_pages(scheduled.start)
            if scheduled.end == len(sequence.tokens):
                assert sequence.append_token(OUTPUT_TOKEN)
        self.scheduler.free_finished()
        return [(scheduled.sequence, scheduled.end - scheduled.start) for scheduled in batch]


@pytest.fixture(scope="module")
def input_processor():
    return InputProcessor(Tokenizer(resolve_model_directory(TOKENIZER_MODEL)), 2048)


def make_prompt(first_token, length):
    return list(range(first_token, first_token + length))


def test_prefill_is_followed_by_one_decode_token_per_step(input_processor):
    harness = SchedulerHarness(input_processor)
    sequence = harness.add_sequence(make_prompt(1000, 10), max_tokens=3)
    steps = [harness.run_step() for _ in range(4)]
    assert steps == [[(sequence, 10)], [(sequence, 1)], [(sequence, 1)], []]


def test_batch_is_ordered_by_priority_then_arrival(input_processor):
    harness = SchedulerHarness(input_processor)
    low, first, second, high = (
        harness.add_sequence([1000 + index], priority=priority)
        for index, priority in enumerate([1, 0, 0, -1])
    )
    assert harness.run_step() == [(high, 1), (first, 1), (second, 1), (low, 1)]


def test_admission_waits_for_pages_and_keeps_arrival_order(input_processor):
    harness = SchedulerHarness(input_processor, page_count=4)
    running = harness.add_sequence(make_prompt(1000, 10), max_tokens=2)
    large = harness.add_sequence(make_prompt(2000, 10))
    small = harness.add_sequence(make_prompt(3000, 2))
    assert harness.run_step() == [(running, 10)]
    assert large.page_table.pages == small.page_table.pages == []
    assert harness.run_step() == [(running, 1)]
    assert harness.run_step() == [(large, 10), (small, 2)]
    assert harness.metrics.preemptions == 0


def test_batch_size_is_limited(input_processor):
    harness = SchedulerHarness(input_processor, page_count=1024, max_prefill_tokens=1024)
    sequences = [harness.add_sequence([1000 + index]) for index in range(MAX_RUNNING_SEQUENCES + 1)]
    assert harness.run_step() == [(sequence, 1) for sequence in sequences[:MAX_RUNNING_SEQUENCES]]


@pytest.mark.parametrize(
    ("prefill_chunk", "expected"), [(None, [16, 16, 8]), (15, [15, 15, 10]), (99, [16, 16, 8])]
)
def test_prefill_is_chunked(input_processor, prefill_chunk, expected):
    harness = SchedulerHarness(input_processor, max_prefill_tokens=16)
    sequence = harness.add_sequence(make_prompt(1000, 40), prefill_chunk=prefill_chunk)
    assert [harness.run_step() for _ in expected] == [[(sequence, count)] for count in expected]
    assert sequence.output_token_count == 1


def test_concurrent_prompts_get_a_quarter_of_the_prefill_budget_each(input_processor):
    harness = SchedulerHarness(input_processor, max_prefill_tokens=16)
    sequences = [harness.add_sequence(make_prompt(1000 * index, 20)) for index in range(1, 6)]
    assert harness.run_step() == [(sequence, 4) for sequence in sequences[:4]]
    assert sequences[4].page_table.pages == []


def test_decode_is_scheduled_after_the_prefill_budget_is_exhausted(input_processor):
    harness = SchedulerHarness(input_processor, max_prefill_tokens=1)
    decoding = harness.add_sequence([1000])
    harness.run_step()
    prefilling = harness.add_sequence(make_prompt(2000, 8), priority=-1)
    assert harness.run_step() == [(prefilling, 1), (decoding, 1)]


@pytest.mark.parametrize(
    ("token_count", "expected"),
    [(MAX_DECODE_TOKENS, MAX_DECODE_TOKENS), (MAX_DECODE_TOKENS + 1, 8)],
)
def test_only_long_runs_of_forced_tokens_are_chunked(input_processor, token_count, expected):
    harness = SchedulerHarness(input_processor, max_prefill_tokens=8)
    sequence = harness.add_sequence([1000], max_tokens=100)
    harness.run_step()
    for _ in range(token_count - 1):
        sequence.append_token(OUTPUT_TOKEN, is_forced=True)
    assert harness.run_step() == [(sequence, expected)]


@pytest.mark.parametrize(
    ("prompt", "cache_salt", "expected"),
    [
        (make_prompt(1000, 10), "", 9),  # The last token is recomputed for its logits.
        ([*make_prompt(1000, 8), 5, 5], "", 8),
        ([*make_prompt(1000, 6), 5, 5], "", 6),
        (make_prompt(1001, 10), "", 0),
        (make_prompt(1000, 10), "other", 0),
    ],
)
def test_cached_prefix_is_not_recomputed(input_processor, prompt, cache_salt, expected):
    harness = SchedulerHarness(input_processor)
    harness.add_sequence(make_prompt(1000, 10), max_tokens=1)
    harness.run_step()
    sequence = harness.add_sequence(prompt, cache_salt=cache_salt)
    assert harness.run_step() == [(sequence, len(prompt) - expected)]
    assert sequence.request.cached_token_count == harness.metrics.cached_tokens == expected
    assert harness.metrics.prompt_tokens == 10 + len(prompt)


def test_full_pages_are_shared_within_the_step_that_computes_them(input_processor):
    harness = SchedulerHarness(input_processor)
    first, second = harness.add_choices(make_prompt(1000, 9), choices=2)
    assert harness.run_step() == [(first, 9), (second, 1)]
    assert first.page_table.pages[:2] == second.page_table.pages[:2]
    assert first.page_table.pages[2] != second.page_table.pages[2]


def test_sequence_waits_for_a_prefix_that_is_being_computed(input_processor):
    harness = SchedulerHarness(input_processor)
    first, second = harness.add_choices(make_prompt(1000, 17), choices=2, prefill_chunk=8)
    assert harness.run_step() == [(first, 8)]
    assert harness.run_step() == [(first, 8), (second, 1)]


def test_prompt_logprobs_bypass_the_cache_and_limit_the_chunk(input_processor):
    harness = SchedulerHarness(input_processor, page_count=256, max_prefill_tokens=1024)
    harness.add_sequence(make_prompt(1000, 300), max_tokens=1)
    harness.run_step()
    first, _ = harness.add_choices(make_prompt(1000, 300), choices=2, prompt_logprobs=0)
    assert harness.run_step() == [(first, MAX_SCORED_TOKENS)]


def test_last_sequence_is_preempted_and_resumes_from_the_cache(input_processor):
    harness = SchedulerHarness(input_processor, page_count=4)
    first = harness.add_sequence(make_prompt(1000, 8), max_tokens=2)
    second = harness.add_sequence(make_prompt(2000, 8))
    assert harness.run_step() == [(first, 8), (second, 8)]
    assert harness.run_step() == [(first, 1)]
    assert (second.page_table.pages, harness.metrics.preemptions) == ([], 1)
    # Only its second page was evicted, so 4 of its 9 tokens are still cached.
    assert harness.run_step() == [(second, 5)]
    assert (harness.metrics.prompt_tokens, harness.metrics.cached_tokens) == (16, 0)


def test_last_sequence_preempts_itself_when_it_cannot_grow(input_processor):
    harness = SchedulerHarness(input_processor, page_count=3)
    first = harness.add_sequence(make_prompt(1000, 2))
    second = harness.add_sequence(make_prompt(2000, 8))
    harness.run_step()
    assert harness.run_step() == [(first, 1)]
    assert (second.page_table.pages, harness.metrics.preemptions) == ([], 1)


def test_higher_priority_preempts_a_running_sequence(input_processor):
    harness = SchedulerHarness(input_processor, page_count=4)
    running = harness.add_sequence(make_prompt(1000, 10))
    harness.run_step()
    high_priority = harness.add_sequence(make_prompt(2000, 10), priority=-1)
    assert harness.run_step() == [(high_priority, 10)]
    assert (running.page_table.pages, harness.metrics.preemptions) == ([], 1)


def test_paused_sequence_is_skipped_and_preempted_first(input_processor):
    harness = SchedulerHarness(input_processor, page_count=70)
    paused = harness.add_sequence([1000], max_tokens=1000, priority=-1)
    for _ in range(MAX_UNCONSUMED_TOKENS + 1):
        assert harness.run_step() == [(paused, 1)]
    assert harness.run_step() == []
    assert paused.page_table.pages
    other = harness.add_sequence(make_prompt(2000, 40), max_tokens=1)
    assert harness.run_step() == [(other, 40)]
    assert paused.page_table.pages == []
    paused.consumed_token_count = paused.output_token_count
    assert [sequence for sequence, _ in harness.run_step()] == [paused]


def test_finished_and_aborted_sequences_free_their_pages(input_processor):
    harness = SchedulerHarness(input_processor, page_count=16)
    harness.add_sequence(make_prompt(1000, 6), max_tokens=1)
    aborted = harness.add_sequence(make_prompt(2000, 6))
    running = harness.add_sequence(make_prompt(3000, 6))
    harness.run_step()
    assert (harness.scheduler.sequences, harness.pool.available_page_count) == (
        [aborted, running],
        12,
    )
    aborted.is_aborted = True
    harness.scheduler.free_finished()
    assert (harness.scheduler.sequences, harness.pool.available_page_count) == ([running], 14)
