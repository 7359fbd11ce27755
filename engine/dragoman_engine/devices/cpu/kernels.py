"""The CPU kernels for embedding lookup, RMSNorm and linear layers, written in `llvm_dsl`.

Each is traced once for each shape. `row_count` is a pointer, so that one recorded call serves
batches of any size.
"""

import math

from dragoman_engine.devices.cpu.gemm import BLOCK_SIZE, GemmKernel, Panel, Prefetcher
from dragoman_engine.devices.cpu.jit import ThreadContext
from dragoman_engine.devices.cpu.llvm_dsl import (
    FLOAT_VECTOR,
    LANES,
    Pointer,
    Variable,
    broadcast,
    emit_range,
    exp2,
    fma,
    minimum,
    reduce_lanes,
    rsqrt,
)

LOG2_E = math.log2(math.e)


def gather_rows(
    thread: ThreadContext, row_count: Pointer, table: Pointer, indices: Pointer, output: Pointer
) -> None:
    """Compute `output[row] = table[indices[row]]`."""
    for row in emit_range(*thread.get_task_range(row_count[0])):
        for offset in emit_range(0, output.stride, LANES):
            output.get_row(row).store_vector(
                offset, table.get_row(indices[row]).load_vector(offset)
            )


def apply_rms_norm(
    thread: ThreadContext,
    row_count: Pointer,
    inputs: Pointer,
    weight: Pointer,
    output: Pointer,
    epsilon: float,
) -> None:
    for row in emit_range(*thread.get_task_range(row_count[0])):
        source, square_sum = inputs.get_row(row), Variable(broadcast(0, FLOAT_VECTOR))
        for offset in emit_range(0, inputs.stride, LANES):
            square_sum.value = fma(
                source.load_vector(offset), source.load_vector(offset), square_sum.value
            )
        scale = rsqrt(reduce_lanes(square_sum.value) / inputs.stride + epsilon)
        for offset in emit_range(0, inputs.stride, LANES):
            output.get_row(row).store_vector(
                offset, source.load_vector(offset) * scale * weight.load_vector(offset)
            )


def apply_linear(
    thread: ThreadContext,
    gemm: GemmKernel,
    row_count: Pointer,
    inputs: Pointer,
    weight: Pointer,  # [panels, input_size * 32]; a gated panel has 16 gate and 16 up columns
    bias: Pointer | None,
    output: Pointer,
    is_gated: bool,
    is_accumulating: bool,
) -> None:
    """Multiply by `weight`, with the bias, residual addition and SwiGLU fused into the epilogue.

    Threads divide the panels, so each weight is read by one core.
    """
    gemm.emit_prologue()
    outputs_per_panel = LANES if is_gated else BLOCK_SIZE
    start, end = thread.get_task_range(output.stride // outputs_per_panel)
    # Cache blocking: about 1 MiB of input rows stays in L2 while the weights are streamed.
    block_bytes = BLOCK_SIZE * inputs.stride * inputs.dtype.itemsize
    rows_per_pass = BLOCK_SIZE * max(4, 2**20 // block_bytes)
    for first_row in emit_range(0, row_count[0], rows_per_pass):
        for panel_index in emit_range(start, end):
            next_panel = weight.get_row(minimum(panel_index + 1, end - 1))
            prefetcher = Prefetcher(next_panel, weight.stride)
            for row, low, high in gemm.multiply_panel(
                inputs.get_row(first_row),
                minimum(row_count[0] - first_row, rows_per_pass),
                Panel.from_contiguous(
                    weight.get_row(panel_index), inputs.stride // BLOCK_SIZE, prefetcher
                ),
            ):
                target = output.get_row(first_row + row) + panel_index * outputs_per_panel
                if bias:
                    low += bias.load_vector(panel_index * BLOCK_SIZE)
                    high += bias.load_vector(panel_index * BLOCK_SIZE + LANES)
                if is_accumulating:
                    low, high = low + target.load_vector(), high + target.load_vector(LANES)
                if is_gated:  # silu(low) * high
                    target.store_vector(0, low * high / (exp2(low * -LOG2_E) + 1))
                else:
                    target.store_vector(0, low)
                    target.store_vector(LANES, high)
