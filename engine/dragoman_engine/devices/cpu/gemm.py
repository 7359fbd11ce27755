"""Register-blocked GEMM microkernels, one for each CPU instruction set.

The right-hand matrix (weights, or a page of keys or values) is packed in blocks of 32 by 32. A
panel is a strip of blocks: 32 columns over the whole reduction axis K. In bfloat16, two elements
that are adjacent along K are adjacent in memory (the VNNI layout), as AMX and AVX-512 require.
Every row is summed in the same fixed order, so its result does not depend on the rest of the batch.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

import llvmlite.binding as llvm
import torch
from torch import Tensor

from dragoman_engine.devices.cpu.llvm_dsl import (
    FLOAT_VECTOR,
    I32_VECTOR,
    INT,
    LANES,
    Index,
    Pointer,
    Value,
    Variable,
    allocate_stack,
    broadcast,
    emit_call,
    emit_if,
    emit_range,
    fma,
    minimum,
)

BLOCK_SIZE = 2 * LANES
BLOCK_ELEMENTS = BLOCK_SIZE * BLOCK_SIZE
_CACHE_LINE_BYTES = 64
_PREFETCH_STREAMS = 4
_PACK_BYTES = 4
"""The size of a run of elements that are adjacent along K: two bfloat16, or one float32."""

InstructionSet = Literal["amx", "avx512_bf16", "avx512", "portable"]
"""`avx512` and `portable` multiply in float32, and widen bfloat16 weights in registers."""
_MICROKERNEL_HEIGHTS: dict[InstructionSet, tuple[int, ...]] = {
    "amx": (16, 32),
    "avx512_bf16": (1, 2, 4, 8),
    "avx512": (1, 2, 4, 8),
    "portable": (1, 2, 3, 4, 5, 6),
}
"""The row counts for which a microkernel is generated. Its accumulators must fit in registers."""


def detect_instruction_sets(dtype: torch.dtype) -> list[InstructionSet]:
    """Return the instruction sets that this CPU supports for `dtype`, fastest first."""
    features = llvm.get_host_cpu_features()
    is_bfloat16 = dtype == torch.bfloat16
    support: dict[InstructionSet, bool] = {
        # _init_amx requests the operating system's permission to use the tile registers.
        "amx": is_bfloat16 and features.get("amx-bf16") and torch.cpu._init_amx(),
        "avx512_bf16": is_bfloat16 and features.get("avx512bf16"),
        "avx512": features.get("avx512f"),
        "portable": True,
    }
    return [name for name, is_supported in support.items() if is_supported]


def get_block_offset(dtype: torch.dtype, k_index: Index, column: Index) -> Index:
    """Return the offset, in elements, of the entry (`k_index`, `column`) of a packed panel."""
    pack_size = _PACK_BYTES // dtype.itemsize
    return (k_index // pack_size * BLOCK_SIZE + column) * pack_size + k_index % pack_size


def view_as_panels(weight: Tensor) -> Tensor:
    """View [output_size, input_size] in packed order, with one panel for every 32 outputs."""
    pack_size = _PACK_BYTES // weight.dtype.itemsize
    return weight.view(-1, BLOCK_SIZE, weight.shape[1] // pack_size, pack_size).transpose(1, 2)


class Prefetcher:
    """Software prefetching of `length` elements, interleaved with a microkernel's arithmetic.

    The range is split into several streams that advance together, because one sequential stream
    does not saturate a core's memory bandwidth.
    """

    def __init__(self, start: Pointer, length: int) -> None:
        self.line_length = _CACHE_LINE_BYTES // start.dtype.itemsize
        self.stream_length = length // _PREFETCH_STREAMS
        self._start, self._offset = start, Variable(broadcast(0, INT))

    def prefetch_lines(self, streams: Iterable[Index], step: Index) -> None:
        """Prefetch one cache line of each of `streams`, then advance by `step` elements."""
        for stream in streams:
            start = self._start + stream % _PREFETCH_STREAMS * self.stream_length
            (start + self._offset.value).prefetch_line()
        self._offset.value += step


class Panel(NamedTuple):
    """32 columns of a right-hand matrix, whose blocks need not be contiguous."""

    block_count: Index
    get_block: Callable[[Value], Pointer]
    prefetcher: Prefetcher | None = None
    """Prefetches the next panel while this one is multiplied."""

    @classmethod
    def from_contiguous(cls, start: Pointer, block_count: int, prefetcher: Prefetcher) -> Panel:
        return cls(block_count, lambda index: start + index * BLOCK_ELEMENTS, prefetcher)


@dataclass(frozen=True, slots=True)
class GemmKernel:
    """Emits matrix multiplications for one instruction set."""

    instruction_set: InstructionSet

    @property
    def input_dtype(self) -> torch.dtype:
        """The dtype that the left-hand matrix must have."""
        return torch.bfloat16 if self.instruction_set in ("amx", "avx512_bf16") else torch.float32

    def emit_prologue(self) -> None:
        """Emit the set-up that a kernel must run before its first `multiply_panel`."""
        if self.instruction_set == "amx":
            # Palette 1, with 8 tiles of 16 rows of 64 bytes. The layout is a 16-byte header, then
            # the bytes per row (uint16) and the row count (uint8) of each of 16 tiles.
            tile_config = bytes([1] + [0] * 15 + [64, 0] * 8 + [0] * 16 + [16] * 8 + [0] * 8)
            constant = f"<{', '.join(f'i8 {byte}' for byte in tile_config)}>"
            buffer = allocate_stack(LANES, torch.int32)
            buffer.store_raw(Value("<64 x i8>", constant))
            emit_call("void", "llvm.x86.ldtilecfg", buffer)

    def multiply_panel(
        self, left: Pointer, row_count: Value, panel: Panel
    ) -> Iterator[tuple[Value, Value, Value]]:
        """Emit a loop over the rows of `left @ panel`: (row, columns 0 to 15, columns 16 to 31).

        `left` may be read past `row_count`, up to the next multiple of 32. Those rows are ignored.
        """
        heights = _MICROKERNEL_HEIGHTS[self.instruction_set]
        max_height = heights[-1]
        results = allocate_stack(max_height, torch.float32, BLOCK_SIZE)
        emit_microkernel = (
            self._emit_amx_microkernel
            if self.instruction_set == "amx"
            else self._emit_vector_microkernel
        )
        group_count = _divide_ceil(row_count, max_height)
        for group in emit_range(0, group_count):
            first_row = group * max_height
            group_size = minimum(row_count - first_row, max_height)
            # Dispatch to the smallest microkernel that covers this group of rows.
            for previous_height, height in pairwise((0, *heights)):
                with emit_if((group_size > previous_height) & (group_size < height + 1)):
                    emit_microkernel(left.get_row(first_row), height, panel, group_count, results)
            for row in emit_range(0, group_size):
                yield (
                    first_row + row,
                    results.get_row(row).load_vector(),
                    results.get_row(row).load_vector(LANES),
                )

    def _emit_amx_microkernel(
        self, left: Pointer, height: int, panel: Panel, group_count: Value, results: Pointer
    ) -> None:
        """Multiply `height` rows with AMX, and do 1 / `group_count` of the panel's prefetching.

        Tile registers 0 to 3 are accumulators, 4 and 5 hold 16 rows of `left` each, and 6 and 7
        hold the two halves of a block.
        """

        def emit_amx(name: str, *operands: int | Pointer | Value) -> None:
            arguments = (
                f"i8 {operand}" if isinstance(operand, int) else operand for operand in operands
            )
            emit_call("void", f"llvm.x86.{name}", *arguments)

        row_tile_count, stride_bytes = height // LANES, broadcast(4 * BLOCK_SIZE, INT)
        for tile in range(2 * row_tile_count):
            emit_amx("tilezero", tile)
        for block_index in emit_range(0, panel.block_count):
            block = panel.get_block(block_index)
            if prefetcher := panel.prefetcher:
                line_count = prefetcher.stream_length // prefetcher.line_length
                for _ in emit_range(0, _divide_ceil(line_count, group_count * panel.block_count)):
                    prefetcher.prefetch_lines(range(_PREFETCH_STREAMS), prefetcher.line_length)
            for row_tile in range(row_tile_count):
                rows = left.get_row(row_tile * LANES) + block_index * BLOCK_SIZE
                emit_amx("tileloaddt164", 4 + row_tile, rows, broadcast(2 * left.stride, INT))
                for half in range(2):
                    if row_tile == 0:
                        emit_amx("tileloadd64", 6 + half, block + half * BLOCK_SIZE, stride_bytes)
                    emit_amx("tdpbf16ps", 2 * row_tile + half, 4 + row_tile, 6 + half)
        for tile in range(2 * row_tile_count):
            row_tile, half = divmod(tile, 2)
            target = results.get_row(row_tile * LANES) + half * LANES
            emit_amx("tilestored64", tile, target, stride_bytes)

    def _emit_vector_microkernel(
        self, left: Pointer, height: int, panel: Panel, group_count: Value, results: Pointer
    ) -> None:
        """Multiply `height` rows with SIMD, and do 1 / `group_count` of the panel's prefetching."""
        # Narrow registers hold the accumulators of more than 2 rows for only 16 columns at a time.
        pass_count = 2 if self.instruction_set == "portable" and height > 2 else 1
        halves, step_count = range(2 // pass_count), panel.block_count * LANES * pass_count
        if prefetcher := panel.prefetcher:
            assert isinstance(step_count, int)
            lines_per_step = math.ceil(
                _PREFETCH_STREAMS * prefetcher.stream_length / prefetcher.line_length / step_count
            )
            prefetch_step = _divide_ceil(prefetcher.stream_length, group_count * step_count)
        for first_half in emit_range(0, pass_count):
            accumulators = [
                [Variable(broadcast(0, FLOAT_VECTOR)) for _ in halves] for _ in range(height)
            ]
            for block_index in emit_range(0, panel.block_count):
                block = panel.get_block(block_index)
                block_halves = [
                    block + get_block_offset(block.dtype, 0, (first_half + half) * LANES)
                    for half in halves
                ]
                for k_pair in emit_range(0, LANES):
                    if prefetcher:
                        streams = (k_pair * lines_per_step + line for line in range(lines_per_step))
                        prefetcher.prefetch_lines(streams, prefetch_step)
                    left_pairs = [
                        left.get_row(row) + (block_index * BLOCK_SIZE + 2 * k_pair)
                        for row in range(height)
                    ]
                    right_pairs = [start + 2 * k_pair * BLOCK_SIZE for start in block_halves]
                    self._accumulate_k_pair(accumulators, left_pairs, right_pairs)
            for row in range(height):
                for half in halves:
                    results.get_row(row).store_vector(
                        (first_half + half) * LANES, accumulators[row][half].value
                    )

    def _accumulate_k_pair(
        self,
        accumulators: list[list[Variable]],  # [rows][halves]
        left_pairs: list[Pointer],  # [rows]
        right_pairs: list[Pointer],  # [halves]
    ) -> None:
        """Add the products of two consecutive indices along K to `accumulators`."""
        if self.instruction_set == "avx512_bf16":
            pair_type, intrinsic = f"<{BLOCK_SIZE} x bfloat>", "llvm.x86.avx512bf16.dpbf16ps.512"
            for left, row_accumulators in zip(left_pairs, accumulators, strict=True):
                left_pair = broadcast(left.load_raw("i32"), I32_VECTOR).cast_to(pair_type)
                for right, accumulator in zip(right_pairs, row_accumulators, strict=True):
                    operands = accumulator.value, right.load_raw(pair_type), left_pair
                    accumulator.value = emit_call(FLOAT_VECTOR, intrinsic, *operands)
            return
        for k_offset in range(2):
            right_vectors = [_load_as_float32(right, k_offset) for right in right_pairs]
            for left, row_accumulators in zip(left_pairs, accumulators, strict=True):
                for vector, accumulator in zip(right_vectors, row_accumulators, strict=True):
                    accumulator.value = fma(vector, left[k_offset], accumulator.value)


def _load_as_float32(pair: Pointer, k_offset: int) -> Value:
    """Load 16 columns at the first (`k_offset` 0) or second (1) index of a packed pair along K."""
    if pair.dtype == torch.float32:
        return pair.load_vector(k_offset * BLOCK_SIZE)
    bits = pair.load_raw(I32_VECTOR)
    # A bfloat16 is the upper half of a float32. The second of a pair is already in that position.
    return (bits & ~0xFFFF if k_offset else bits << 16).cast_to(FLOAT_VECTOR)


def _divide_ceil(dividend: Index, divisor: Index) -> Value:
    return (broadcast(dividend, INT) + divisor - 1) // divisor
