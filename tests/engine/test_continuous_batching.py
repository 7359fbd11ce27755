"""Prefix caching, fairness, backpressure and failure isolation in a running engine."""

import asyncio
import shutil
from contextlib import ExitStack, aclosing

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.multiprocessing.reductions import StorageWeakRef

from dragoman.contract.errors import DragomanError, InvalidRequest, Overloaded
from dragoman.contract.events import FinishEvent
from dragoman_engine.config import EngineConfig
from dragoman_engine.devices.reference import ReferenceDevice
from dragoman_engine.frontend.async_engine import AsyncEngine
from tests.engine.harness import compile_regex, make_generation, start_engine
from tests.tiny_models import write_tiny_model

UNLIMITED_OUTPUT = {"seed": 1, "eos": "ban", "max_tokens": None}


def make_prompt(first_token, length=200):
    return list(range(first_token, first_token + length))


def test_prefix_is_shared_only_under_the_same_salt(tiny_engine):
    def count_cached_tokens(tokens, salt):
        return tiny_engine.generate(tokens, cache_salt=salt).usage.cached_tokens

    assert count_cached_tokens(make_prompt(2000), "a") == 0
    assert count_cached_tokens(make_prompt(2000), "b") == 0
    assert count_cached_tokens(make_prompt(2000), "a") == 199
    assert count_cached_tokens([*make_prompt(2000, 70), 9], "b") == 70
    assert count_cached_tokens([9, *make_prompt(2001)], "a") == 0


def test_output_is_cached_for_the_next_turn(tiny_engine):
    output = tiny_engine.generate(make_prompt(2500, 10), max_tokens=60, seed=1)
    next_output = tiny_engine.generate(make_prompt(2500, 10) + output.token_ids)
    assert next_output.usage.cached_tokens == 69


@pytest.mark.parametrize("prefill_chunk", [None, 20])
@pytest.mark.parametrize("length", [20, 320, 321, 335])
def test_choices_prefill_their_prompt_once(tiny_engine, length, prefill_chunk):
    salt = f"{length} {prefill_chunk}"
    with tiny_engine.track_metrics() as increase:
        tiny_engine.generate_choices(
            make_prompt(3000, length),
            choices=8,
            max_tokens=1,
            prefill_chunk=prefill_chunk,
            cache_salt=salt,
        )
    assert increase["step_tokens"] == length + 7


def test_concurrent_requests_prefill_a_shared_prefix_once(tiny_engine):
    with tiny_engine.track_metrics() as increase:
        tiny_engine.generate_concurrently(
            [{"prompt": [*make_prompt(4000, 640), index], "max_tokens": 1} for index in range(8)]
        )
    assert increase["step_tokens"] == 640 + 8


def test_prefill_chunk_limits_prompt_tokens_per_step(tiny_engine):
    with tiny_engine.track_metrics() as increase:
        tiny_engine.generate(make_prompt(5000, 50), prefill_chunk=8, max_tokens=1)
    assert increase["steps"] == 7


def test_decode_continues_during_a_long_prefill(tiny_engine):
    with (
        tiny_engine.stream_events(**UNLIMITED_OUTPUT),
        tiny_engine.track_metrics(wait_for_idle=False) as increase,
    ):
        tiny_engine.generate(make_prompt(6000, 1500), max_tokens=0)
    assert increase["written_tokens"] >= 1500 // 256


def test_short_prompt_is_not_blocked_by_a_long_prompt(engine_model_directory):
    with (
        start_engine(engine_model_directory, max_prefill_tokens=4) as engine,
        engine.stream_events(make_prompt(1, 2000)),
    ):
        engine.wait_until(lambda metrics: metrics["steps"])
        engine.generate(make_prompt(3000, 3), max_tokens=1)
        assert engine.get_metrics()["step_tokens"] < 2000


def test_forced_tokens_need_no_extra_steps(tiny_engine):
    with tiny_engine.track_metrics() as increase:
        output = tiny_engine.generate(
            grammar=compile_regex("It is metrics [0-9] past eleven, give or take"), max_tokens=30
        )
    assert increase["steps"] <= 2
    assert increase["forced_tokens"] == sum(token.forced for token in output.tokens) > 6


def test_higher_priority_request_preempts_an_earlier_request(small_cache_engine):
    def count_preemptions(priority):
        slow_prefill = {"prefill_chunk": 1, "cache_salt": str(priority), "max_tokens": 1}
        with (
            small_cache_engine.track_metrics() as increase,
            small_cache_engine.stream_events(make_prompt(7000, 250), **slow_prefill) as first,
        ):
            small_cache_engine.wait_until(lambda metrics: metrics["held_pages"])
            small_cache_engine.generate(make_prompt(8000), max_tokens=1, priority=priority)
            assert isinstance(list(first)[-1], FinishEvent)
        return increase["preemptions"]

    assert (count_preemptions(0), count_preemptions(-1)) == (0, 1)


@pytest.mark.parametrize(
    "settings", [UNLIMITED_OUTPUT, {"prompt": make_prompt(9000, 2000), "prefill_chunk": 1}]
)
def test_client_disconnect_aborts_the_request(tiny_engine, settings):
    with tiny_engine.track_metrics() as increase, tiny_engine.stream_events(**settings) as events:
        next(events)
    assert increase["steps"] < 500


async def test_abort_takes_effect_within_one_step(engine_model_directory):
    config = EngineConfig(kv_cache_tokens=2048)
    async with AsyncEngine.open("tiny", engine_model_directory, config) as engine:
        async with aclosing(engine.generate(make_generation(**UNLIMITED_OUTPUT))) as batches:
            await anext(batches), await anext(batches)
        step_count = engine.metrics.steps
        while engine.metrics.used_pages or engine.metrics.running_sequences:
            await asyncio.sleep(0.005)
        assert engine.metrics.steps <= step_count + 1


@pytest.mark.usefixtures("force_overlap")
async def test_paused_sequence_references_no_logits(engine_model_directory, monkeypatch):
    storage_refs, compute_logits = [], ReferenceDevice.compute_logits

    def record_logits(device, chunks):
        logits = compute_logits(device, chunks)
        storage_refs.append(StorageWeakRef(logits.untyped_storage()))
        return logits

    monkeypatch.setattr(ReferenceDevice, "compute_logits", record_logits)
    config = EngineConfig(
        device="cpu", kv_cache_tokens=2048, step_overhead_tokens=0.1, speculative_decoding=False
    )
    async with (
        AsyncEngine.open("tiny", engine_model_directory, config) as engine,
        aclosing(engine.generate(make_generation(**UNLIMITED_OUTPUT))) as batches,
    ):
        await anext(batches)
        while not engine.metrics.waiting_sequences:
            await asyncio.sleep(0.005)
        assert engine.metrics.deferred_tokens
        assert all(storage_ref.expired() for storage_ref in storage_refs)


def test_full_queue_rejects_immediately_and_recovers(small_cache_engine):
    with ExitStack() as open_streams:
        open_streams.enter_context(
            small_cache_engine.stream_events(
                make_prompt(10000, 100), choices=16, **UNLIMITED_OUTPUT
            )
        )
        with pytest.raises(Overloaded, match="16"):
            small_cache_engine.generate()
    small_cache_engine.wait_until_idle()
    assert len(small_cache_engine.generate_choices(choices=16, max_tokens=1)) == 16
    with pytest.raises(InvalidRequest, match=r"`choices` must be at most 16.* got 17"):
        small_cache_engine.generate_choices(choices=17)


def test_tokenizer_larger_than_the_embedding_is_rejected_at_startup(tmp_path):
    with (
        pytest.raises(InvalidRequest, match="49152 tokens"),
        start_engine(write_tiny_model(tmp_path, vocab_size=64)),
    ):
        pass


def test_failed_request_does_not_affect_its_batch(engine_model_directory, tmp_path):
    model_directory = shutil.copytree(engine_model_directory, tmp_path / "model")
    weights = load_file(model_directory / "model.safetensors")
    weights["model.embed_tokens.weight"][13] = torch.nan
    save_file(weights, model_directory / "model.safetensors")
    valid_request = {"seed": 1, "max_tokens": 40, "top_p": 0.9}
    dead_end = {"grammar": compile_regex("[0-9]{9} cat"), "bad_words": ("cat",)}

    with start_engine(model_directory, kv_cache_tokens=256) as engine:
        expected_tokens = engine.generate(**valid_request).token_ids
        first_future, nan_future, dead_end_future, last_future = engine.generate_concurrently(
            [valid_request, {"prompt": [13] * 30}, dead_end, valid_request]
        )
        with pytest.raises(DragomanError, match="not finite"):
            engine.generate([13] * 250)
        assert first_future.result().token_ids == last_future.result().token_ids == expected_tokens
        assert engine.generate(**valid_request).token_ids == expected_tokens
    assert "not finite" in str(nan_future.exception())
    assert isinstance(dead_end_future.exception(), InvalidRequest)


async def test_slow_client_pauses_only_its_own_sequence(engine_model_directory):
    config = EngineConfig(kv_cache_tokens=512)
    async with AsyncEngine.open("tiny", engine_model_directory, config) as engine:
        settings = {"allowed_token_ids": (300,), "max_tokens": 500}
        async with aclosing(engine.generate(make_generation(**settings))) as slow_stream:
            await anext(slow_stream)
            while not engine.metrics.waiting_sequences:
                await asyncio.sleep(0.005)
            assert engine.metrics.generated_tokens < 400
            other_events = [
                event
                async for events in engine.generate(make_generation(make_prompt(1, 400)))
                for event in events
            ]
            remaining_events = [event async for events in slow_stream for event in events]
    assert other_events[-1].usage.completion_tokens == 12
    assert remaining_events[-1].usage.completion_tokens == 500
