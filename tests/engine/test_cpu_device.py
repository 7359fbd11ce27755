"""The JIT-compiled CPU kernels: accuracy, batch invariance and cross-compilation."""

import re
from functools import cache
from typing import get_args
from unittest.mock import MagicMock

import llvmlite.binding as llvm
import pytest
import torch

from dragoman_engine.batch import SequenceChunk
from dragoman_engine.devices.cpu import gemm, jit, llvm_dsl
from dragoman_engine.devices.cpu.device import CpuDevice
from dragoman_engine.devices.cpu.gemm import InstructionSet, detect_instruction_sets
from tests.engine.emulated_cpu import IntrinsicEmulator
from tests.engine.reference_logits import (
    PAGE_COUNT,
    SEQUENCES,
    VOCABULARY_SIZE,
    assert_matches_transformers,
    compute_chunked_logits,
    compute_transformers_logits,
    create_device,
)
from tests.tiny_models import write_tiny_weights

VARIANTS = [
    (torch.float32, "portable"),
    (torch.float32, "avx512"),
    *((torch.bfloat16, instruction_set) for instruction_set in get_args(InstructionSet)),
]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    shape = {"hidden_size": 96, "num_attention_heads": 6, "head_dim": 64}
    window = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}
    directory = tmp_path_factory.mktemp("model")
    return write_tiny_weights(
        directory, "qwen3", vocab_size=VOCABULARY_SIZE, attention_bias=True, **shape, **window
    )


@pytest.mark.parametrize(("dtype", "instruction_set"), VARIANTS, ids=str)
def test_logits_match_transformers_and_are_batch_invariant(
    model_directory, dtype, instruction_set, monkeypatch
):
    if instruction_set not in detect_instruction_sets(dtype):
        monkeypatch.setattr(gemm, "emit_call", IntrinsicEmulator())
    device = create_device(CpuDevice, model_directory, dtype, instruction_set)
    logits = compute_chunked_logits(device.compute_logits)
    assert_matches_transformers(logits, model_directory, dtype)
    single_tokens = [[int(step < len(token_ids)) for step in range(150)] for token_ids in SEQUENCES]
    assert torch.equal(logits, compute_chunked_logits(device.compute_logits, single_tokens))
    full_sequences = [[len(token_ids)] for token_ids in SEQUENCES]
    assert torch.equal(logits, compute_chunked_logits(device.compute_logits, full_sequences))


@pytest.mark.parametrize("window", [None, 300])
def test_long_sequence_matches_transformers_for_any_chunk_size(window, tmp_path):
    write_tiny_weights(tmp_path, "mistral", sliding_window=window, vocab_size=VOCABULARY_SIZE)
    device, token_ids = create_device(CpuDevice, tmp_path, *VARIANTS[0]), SEQUENCES[0] * 6

    def compute_in_chunks(chunk_size):
        logits = []
        for start in range(0, len(token_ids), chunk_size):
            chunk_ids = token_ids[start : start + chunk_size]
            chunk = SequenceChunk(chunk_ids, start, [*range(PAGE_COUNT)], [*range(len(chunk_ids))])
            logits.append(device.compute_logits([chunk]).clone())
        return torch.cat(logits)

    expected = compute_transformers_logits(tmp_path, [token_ids])
    torch.testing.assert_close(compute_in_chunks(900), expected, atol=1e-4, rtol=0)
    assert torch.equal(compute_in_chunks(900), compute_in_chunks(7))


def test_logits_do_not_depend_on_thread_count(model_directory):
    original_thread_count, logits = torch.get_num_threads(), []
    try:
        for thread_count in 1, 5:
            torch.set_num_threads(thread_count)
            device = create_device(CpuDevice, model_directory, *VARIANTS[0])
            logits.append(compute_chunked_logits(device.compute_logits))
    finally:
        torch.set_num_threads(original_thread_count)
    assert torch.equal(*logits)


@pytest.mark.parametrize(
    ("triple", "cpu", "instruction_set", "multiply_pattern"),
    [
        ("x86_64-linux-gnu", "haswell", "portable", r"vfmadd\w+\s+%ymm"),
        ("x86_64-linux-gnu", "znver5", "avx512_bf16", r"vdpbf16ps\s.*%zmm"),
        ("x86_64-linux-gnu", "sapphirerapids", "amx", "tdpbf16ps"),
        ("aarch64-linux-gnu", "neoverse-n1", "portable", "fmla"),
    ],
)
def test_kernels_cross_compile_without_library_calls(
    model_directory, triple, cpu, instruction_set, multiply_pattern, monkeypatch
):
    listings = []

    def record_assembly(module, machine):
        listings.append(machine.emit_assembly(module))
        return MagicMock()

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, jit=True)
    monkeypatch.setattr(jit, "_create_host_machine", lambda: machine)
    monkeypatch.setattr(jit, "_compile_kernel", cache(jit._compile_kernel.__wrapped__))
    monkeypatch.setattr(llvm, "create_mcjit_compiler", record_assembly)
    create_device(CpuDevice, model_directory, torch.bfloat16, instruction_set)
    assembly = "\n".join(listings)
    assert re.search(multiply_pattern, assembly)
    symbols = set(re.findall(r"(?:movabsq\s+\$|:abs_g0_nc:|\bbl\s+)([a-z_]\w+)", assembly))
    assert symbols == {"omp_get_thread_num", "omp_get_num_threads"}


def test_exp2_is_accurate_to_float32_precision():
    def apply_exp2(thread, exponents, output):
        for offset in llvm_dsl.emit_range(0, 16000, llvm_dsl.LANES):
            output.store_vector(offset, llvm_dsl.exp2(exponents.load_vector(offset)))

    exponents, output = torch.linspace(-99, 99, 16000), torch.empty(16000)
    exponents[:2] = torch.tensor([-torch.inf, -101])
    graph = jit.KernelGraph(thread_count=1)
    graph.add_call(apply_exp2, exponents, output)
    graph.run()
    assert output[:2].tolist() == [0, 0]
    expected = exponents[2:].double().exp2()
    torch.testing.assert_close(output[2:].double(), expected, atol=0, rtol=2e-7)
