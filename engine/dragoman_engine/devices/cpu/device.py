"""The optimized CPU device: records the decoder as a KernelGraph, and replays it for each batch.

The residual stream is float32. The weights and the KV cache have the model's dtype.
"""

import math
import mmap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dragoman_engine.batch import Batch, SequenceChunk, count_rows, get_max_buffer_size, pack_batch
from dragoman_engine.devices.cpu import attention, kernels
from dragoman_engine.devices.cpu.gemm import BLOCK_SIZE, GemmKernel, InstructionSet, view_as_panels
from dragoman_engine.devices.cpu.jit import HAS_GNU_OPENMP, KernelGraph
from dragoman_engine.devices.cpu.llvm_dsl import LANES
from dragoman_engine.devices.reference import ReferenceDevice
from dragoman_engine.models.config import ModelConfig
from dragoman_engine.models.llama import AttentionParams, Linear

_ARENA_BYTES = 64 << 20


class CpuDevice(ReferenceDevice):
    """A device whose operations append kernel calls to `graph` instead of computing a result."""

    graph: KernelGraph
    row_count: Tensor
    """The element of `Batch.sizes` from which the calls being recorded will read their size."""

    def __init__(
        self,
        config: ModelConfig,
        weights: Mapping[str, Tensor],
        dtype: torch.dtype,
        instruction_set: InstructionSet,
    ) -> None:
        self.tile_tokens = BLOCK_SIZE // config.gqa_group_size
        self.gemm = GemmKernel(instruction_set)
        self._thread_count = torch.get_num_threads()
        self._arena = torch.empty(0, dtype=torch.uint8)
        super().__init__(config, weights, torch.device("cpu"), dtype)

    @staticmethod
    def supports_model(config: ModelConfig, dtype: torch.dtype) -> bool:
        sizes = config.hidden_size, config.intermediate_size, config.head_size
        return (
            HAS_GNU_OPENMP
            and all(size % BLOCK_SIZE == 0 for size in sizes)
            and config.gqa_group_size <= BLOCK_SIZE
            and dtype != torch.float16
        )

    def allocate_kv_cache(self, page_count: int) -> None:
        config = self.config
        # Page-major, so that memory becomes resident only as the cache fills.
        head_elements = 2 * config.head_size * BLOCK_SIZE
        shape = page_count, config.layer_count * config.kv_head_count, head_elements
        self.kv_cache = self._allocate_zeros(self.dtype, *shape)
        self._record_graph(BLOCK_SIZE)

    def get_page(self, index: int) -> Tensor:
        return self.kv_cache[index]

    def compute_logits(self, chunks: Sequence[SequenceChunk]) -> Tensor:
        row_count, logit_count = count_rows(chunks)
        if row_count > len(self._logits):
            self._record_graph(1 << (row_count - 1).bit_length())  # The next power of two.
        packed = pack_batch(chunks, len(self._logits), self.tile_tokens).numpy()
        self._batch_buffer[: len(packed)] = packed
        self.graph.run()
        return self._logits[:logit_count]

    def create_linear(
        self, weight: Tensor, bias: Tensor | None, norm_weight: Tensor | None, is_gated: bool
    ) -> Linear:
        def arrange_outputs(tensor: Tensor) -> Tensor:
            """Interleave the gate and up outputs in runs of 16, or pad to a multiple of 32."""
            if is_gated:
                return torch.unflatten(tensor, 0, (2, -1, LANES)).transpose(0, 1).flatten(0, 2)
            if padding := -len(tensor) % BLOCK_SIZE:  # Only the vocabulary size can need padding.
                return torch.cat([tensor, tensor.new_zeros(padding, *tensor.shape[1:])])
            return tensor

        panels = view_as_panels(arrange_outputs(self.load_weight(weight)))
        packed_weight = self._allocate_zeros(self.dtype, *panels.shape).copy_(panels)
        bias = None if bias is None else arrange_outputs(bias.float())
        norm_weight = None if norm_weight is None else norm_weight.float()
        return _PackedLinear(self, packed_weight, bias, norm_weight, is_gated)

    def compute_attention(self, qkv: Tensor, params: AttentionParams, batch: Batch) -> Tensor:
        config = self.config
        layer_cache = self.kv_cache[:, params.layer_index * config.kv_head_count :]
        output = self.get_scratch_buffer(
            "attention", self.gemm.input_dtype, len(qkv), config.head_count * config.head_size
        )
        self.graph.add_call(
            attention.store_kv,
            *(self.row_count, qkv, batch.positions, batch.slots, self.cos_sin_cache),
            *(params.key_norm, layer_cache, config.head_count, config.kv_head_count),
            config.norm_epsilon,
        )
        self.graph.add_call(
            attention.compute_paged_attention,
            *(self.gemm, batch.sizes, qkv, batch.positions, batch.tiles, batch.page_tables),
            *(self.cos_sin_cache, params.query_norm, layer_cache, output, config.gqa_group_size),
            *(config.kv_head_count, params.sliding_window, config.norm_epsilon),
        )
        return output

    def get_scratch_buffer(
        self, name: str, dtype: torch.dtype, row_count: int, width: int
    ) -> Tensor:
        """Return an activation buffer that all layers share, so that it stays in the CPU cache."""
        if (name, width) not in self._scratch_buffers:
            self._scratch_buffers[name, width] = self._allocate_zeros(dtype, row_count, width)
        return self._scratch_buffers[name, width]

    def _allocate_zeros(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Bump-allocate from an arena: 64-byte aligned, on huge pages if any, resident on use."""
        size_bytes = math.prod(shape) * dtype.itemsize
        if size_bytes > len(self._arena):
            memory = mmap.mmap(-1, max(size_bytes, _ARENA_BYTES), access=mmap.ACCESS_COPY)
            if hasattr(mmap, "MADV_HUGEPAGE"):
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._arena = torch.frombuffer(memory, dtype=torch.uint8)
        allocation = self._arena[:size_bytes]
        self._arena = self._arena[size_bytes + -size_bytes % 64 :]
        return allocation.view(dtype).view(shape)

    def _record_graph(self, capacity: int) -> None:
        """Record the forward pass on new buffers, for batches of up to `capacity` rows."""
        config, decoder = self.config, self.decoder
        self._scratch_buffers: dict[tuple[str, int], Tensor] = {}
        buffer_size = get_max_buffer_size(capacity, config.context_tokens)
        self._batch_buffer = np.empty(buffer_size, np.int32)
        batch = Batch.from_buffer(torch.from_numpy(self._batch_buffer), capacity)
        hidden_states, head_inputs = self._allocate_zeros(
            torch.float32, 2, capacity, config.hidden_size
        )
        self.graph = KernelGraph(self._thread_count)
        self.row_count = batch.sizes[0:]  # All rows.
        self.graph.add_call(
            kernels.gather_rows, self.row_count, decoder.embedding, batch.token_ids, hidden_states
        )
        decoder.forward(hidden_states, batch)
        self.row_count = batch.sizes[2:]  # The rows that need logits.
        self.graph.add_call(
            kernels.gather_rows, self.row_count, hidden_states, batch.logit_indices, head_inputs
        )
        self._logits = decoder.lm_head(head_inputs)[:, : config.vocabulary_size]


@dataclass(frozen=True, slots=True)
class _PackedLinear:
    """A Linear with its weight in the packed layout of `gemm`."""

    device: CpuDevice
    weight: Tensor
    bias: Tensor | None
    norm_weight: Tensor | None
    is_gated: bool

    def __call__(self, inputs: Tensor) -> Tensor:
        device, panel_count = self.device, len(self.weight)
        input_dtype = device.gemm.input_dtype
        if self.norm_weight is not None:
            normalized = device.get_scratch_buffer("normalized", input_dtype, *inputs.shape)
            tensors = device.row_count, inputs, self.norm_weight, normalized
            device.graph.add_call(kernels.apply_rms_norm, *tensors, device.config.norm_epsilon)
            inputs = normalized
        if self.is_gated:
            name, dtype, width = "gated", input_dtype, panel_count * LANES
        else:
            name, dtype, width = "projected", torch.float32, panel_count * BLOCK_SIZE
        output = device.get_scratch_buffer(name, dtype, len(inputs), width)
        self._record_gemm(inputs, output, is_accumulating=False)
        return output

    def accumulate_output(self, inputs: Tensor, *, residual: Tensor) -> None:
        self._record_gemm(inputs, residual, is_accumulating=True)

    def _record_gemm(self, inputs: Tensor, output: Tensor, *, is_accumulating: bool) -> None:
        device = self.device
        tensors = device.row_count, inputs, self.weight, self.bias, output
        device.graph.add_call(
            kernels.apply_linear, device.gemm, *tensors, self.is_gated, is_accumulating
        )
