"""The CUDA device: on a GPU if there is one, and otherwise under Triton's interpreter."""

import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from dragoman.contract.errors import InvalidRequest
from dragoman_engine.batch import SequenceChunk
from dragoman_engine.models.config import read_config
from dragoman_engine.models.loader import Checkpoint
from tests.engine.reference_logits import (
    SEQUENCES,
    VOCABULARY_SIZE,
    assert_matches_transformers,
    compute_chunked_logits,
    create_device,
)
from tests.tiny_models import write_tiny_weights

triton = pytest.importorskip("triton")

from dragoman_engine.devices.cuda import device as device_module  # noqa: E402
from dragoman_engine.devices.cuda.device import CudaDevice  # noqa: E402

HAS_GPU, IS_INTERPRETED = torch.cuda.is_available(), "TRITON_INTERPRET" in os.environ
TORCH_DEVICE = torch.device("cuda" if HAS_GPU else "cpu")

MODELS = {
    "llama": ("llama", {"num_key_value_heads": 1, "num_attention_heads": 2}),
    "qwen3 with a sliding window and non-power-of-two sizes": (
        "qwen3",
        {"num_key_value_heads": 2, "num_attention_heads": 6, "head_dim": 24}
        | {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 0},
    ),
}
# The interpreter is slow, and its bfloat16 arithmetic is incorrect.
CASES = (
    [(name, dtype) for name in MODELS for dtype in (torch.float32, torch.float16, torch.bfloat16)]
    if HAS_GPU
    else list(zip(MODELS, (torch.float16, torch.float32), strict=True))
)


@pytest.fixture
def model_directory(tmp_path):
    return write_tiny_weights(
        tmp_path, vocab_size=VOCABULARY_SIZE, num_hidden_layers=1, **MODELS["llama"][1]
    )


@pytest.fixture(autouse=True)
def small_grids(monkeypatch):
    if not HAS_GPU:
        monkeypatch.setattr(device_module, "_TARGET_GRID_SIZE", 32)
        monkeypatch.setattr(device_module, "_SELF_TEST_TOKENS", 8)
        monkeypatch.setattr(device_module, "BUCKET_SIZES", (2, 4, 40, 104))


@pytest.mark.skipif(not (HAS_GPU or IS_INTERPRETED), reason="runs in a subprocess")
@pytest.mark.parametrize(("name", "dtype"), CASES, ids=str)
def test_padded_batches_match_transformers(name, dtype, tmp_path):
    architecture, config = MODELS[name]
    write_tiny_weights(
        tmp_path, architecture, vocab_size=VOCABULARY_SIZE, num_hidden_layers=1 + HAS_GPU, **config
    )
    device = create_device(CudaDevice, tmp_path, TORCH_DEVICE, dtype)
    device.kv_cache.fill_(torch.nan)
    assert device.use_fast_path
    assert_matches_transformers(compute_chunked_logits(device.compute_logits), tmp_path, dtype)


@pytest.mark.skipif(not HAS_GPU, reason="covered above by the interpreter's small buckets")
def test_batch_larger_than_any_bucket_matches_smaller_batches(model_directory):
    device = create_device(CudaDevice, model_directory, TORCH_DEVICE, torch.float32)
    token_ids, page_table = SEQUENCES[0] * 4, list(range(20))
    expected = device.compute_logits([SequenceChunk(token_ids, 0, page_table, [599])])
    device.kv_cache.fill_(torch.nan)
    device.compute_logits([SequenceChunk(token_ids[:500], 0, page_table, [])])
    actual = device.compute_logits([SequenceChunk(token_ids[500:], 500, page_table, [99])])
    torch.testing.assert_close(actual, expected)


@pytest.mark.skipif(not HAS_GPU, reason="covered below with meta tensors")
@pytest.mark.parametrize("row_count", [1, 600])
def test_forward_pass_does_not_synchronize(model_directory, row_count):
    device = create_device(CudaDevice, model_directory, TORCH_DEVICE, torch.bfloat16)
    chunk = SequenceChunk([7] * row_count, 0, list(range(20)), [row_count - 1])
    torch.cuda.set_sync_debug_mode("error")
    try:
        logits = device.compute_logits([chunk])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert logits.isfinite().all()


def test_incorrect_logits_are_logged_and_cause_fallback(model_directory, monkeypatch, caplog):
    monkeypatch.setattr(device_module, "kernels", MagicMock(MAX_SPLITS=1))
    device = create_device(CudaDevice, model_directory, TORCH_DEVICE, torch.float32)
    assert not device.use_fast_path
    assert "FAILED ITS CHECK" in caplog.text
    assert "logits differ" in caplog.text
    assert_matches_transformers(compute_chunked_logits(device.compute_logits), model_directory)


@pytest.mark.skipif(HAS_GPU or IS_INTERPRETED, reason="needs Triton to fail at launch")
def test_launch_failure_is_logged_and_causes_fallback(model_directory, caplog):
    device = create_device(CudaDevice, model_directory, TORCH_DEVICE, torch.float32)
    assert "FAILED ITS CHECK" in caplog.text
    assert_matches_transformers(compute_chunked_logits(device.compute_logits), model_directory)


@pytest.mark.skipif(HAS_GPU or IS_INTERPRETED, reason="the kernels run in this process")
def test_kernels_pass_under_triton_interpreter():
    # A subprocess is needed, because Triton reads TRITON_INTERPRET at import time.
    test_id = f"{__file__}::test_padded_batches_match_transformers"
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", test_id],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout
    assert "2 passed" in result.stdout


@pytest.mark.skipif(HAS_GPU or IS_INTERPRETED, reason="needs Triton's compiler and no driver")
@pytest.mark.parametrize(("capability", "architecture"), [(80, "qwen3"), (90, "llama")])
def test_kernels_compile_for_8b_model_head_shape(capability, architecture, tmp_path, monkeypatch):
    """With a fake driver, each of the device's launches compiles its kernel without running it.

    The tensors are on the `meta` device, so a forward pass that synchronized would raise.
    """
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: None,
        get_current_target=lambda: target,
    )
    compiled_kernels, run = set(), triton.JITFunction.run
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(
        triton.JITFunction,
        "run",
        lambda *args, **kwargs: compiled_kernels.add(run(*args, **kwargs | {"warmup": True})),
    )
    head_shape = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    write_tiny_weights(tmp_path, architecture, vocab_size=VOCABULARY_SIZE, **head_shape)
    device = create_device(CudaDevice, tmp_path, torch.device("meta"), torch.bfloat16)
    device.use_fast_path = True
    for row_count in 1, 3, 105, 107:
        device.compute_logits([SequenceChunk(SEQUENCES[0][:row_count], 0, [0, 1, 2, 3], [0])])
    # A new batch size must not add a specialization, whose compilation would stall a server.
    assert sorted(kernel.name for kernel in compiled_kernels) == [
        "apply_rope_and_store_kv",
        "compute_paged_attention",  # With splits.
        "compute_paged_attention",  # Without splits.
        "merge_splits",
        "silu_and_mul",
    ]
    for kernel in compiled_kernels:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= 99 << 10


def test_default_kv_cache_uses_most_free_memory(model_directory, monkeypatch):
    config, weights = read_config(model_directory), Checkpoint(model_directory)
    device = CudaDevice(config, weights, TORCH_DEVICE, torch.float16)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (60 << 30, 80 << 30))
    assert device.estimate_kv_cache_tokens() == 256 * 2048
    device.config = replace(device.config, kv_head_count=1024)
    assert 50 << 30 < device.estimate_kv_cache_tokens() * (2 * 1024 * 32 * 2) < 55 << 30
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (500 << 20, 80 << 30))
    with pytest.raises(InvalidRequest, match="500 MiB free"):
        device.estimate_kv_cache_tokens()
