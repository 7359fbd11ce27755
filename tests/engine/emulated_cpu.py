"""Emulate the bfloat16 intrinsics of AVX-512 and AMX, for testing on CPUs that lack them."""

import torch

from dragoman_engine.devices.cpu.llvm_dsl import (
    FLOAT_VECTOR,
    I32_VECTOR,
    LANES,
    allocate_stack,
    broadcast,
    emit_range,
    fma,
)


class IntrinsicEmulator:
    """A replacement for `emit_call`. The intrinsic `llvm.x86.NAME` maps to the method `emit_NAME`.

    Every AMX tile has 16 rows of 64 bytes.
    """

    def __call__(self, return_type, function, *arguments):
        operands = (
            int(argument.removeprefix("i8 ")) if isinstance(argument, str) else argument
            for argument in arguments
        )
        name = function.removeprefix("llvm.x86.").replace(".", "_")
        return getattr(self, f"emit_{name}")(*operands)

    def emit_avx512bf16_dpbf16ps_512(self, accumulator, left, right):
        for widen_half in (lambda bits: bits & -0x10000), (lambda bits: bits << 16):
            factors = (
                widen_half(operand.cast_to(I32_VECTOR)).cast_to(FLOAT_VECTOR)
                for operand in (left, right)
            )
            accumulator = fma(*factors, accumulator)
        return accumulator

    def emit_ldtilecfg(self, _):
        self.tiles = [allocate_stack(LANES, torch.float32, LANES) for _ in range(8)]

    def emit_tilezero(self, tile):
        for row in emit_range(0, LANES):
            self.tiles[tile].get_row(row).store_raw(broadcast(0, FLOAT_VECTOR))

    def emit_tileloadd64(self, tile, memory, stride_bytes):
        for row in emit_range(0, LANES):
            source = memory + row * stride_bytes // memory.dtype.itemsize
            self.tiles[tile].get_row(row).store_raw(source.load_raw(FLOAT_VECTOR))

    emit_tileloaddt164 = emit_tileloadd64

    def emit_tilestored64(self, tile, memory, stride_bytes):
        for row in emit_range(0, LANES):
            target = memory + row * stride_bytes // memory.dtype.itemsize
            target.store_raw(self.tiles[tile].get_row(row).load_vector())

    def emit_tdpbf16ps(self, *tiles):
        accumulators, left, right = (self.tiles[tile] for tile in tiles)
        for row in emit_range(0, LANES):
            for k_pair in emit_range(0, LANES):
                accumulator = accumulators.get_row(row)
                result = self.emit_avx512bf16_dpbf16ps_512(
                    accumulator.load_vector(),
                    broadcast(left.get_row(row)[k_pair], FLOAT_VECTOR),
                    right.get_row(k_pair).load_vector(),
                )
                accumulator.store_raw(result)
