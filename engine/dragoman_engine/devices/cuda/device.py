"""The optimized CUDA device: pads a batch to a bucket size, and replays that size's CUDA graph.

With CPU tensors, under Triton's interpreter, it runs the same padded forward pass without a graph.
"""

import logging
import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from dragoman.contract.errors import InvalidRequest
from dragoman_engine.batch import (
    PAGE_TOKENS,
    Batch,
    SequenceChunk,
    count_pages,
    count_rows,
    get_max_buffer_size,
    pack_batch,
)
from dragoman_engine.devices.cuda import kernels
from dragoman_engine.devices.reference import ReferenceDevice
from dragoman_engine.models.llama import AttentionParams

logger = logging.getLogger(__name__)

BUCKET_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 448, 512)
"""The row counts that have a graph. In a larger batch, kernel time hides the launch overhead."""
_TARGET_GRID_SIZE = 512
"""Enough Triton programs to occupy a large GPU. With fewer, each sequence's keys are split."""
_SILU_BLOCK_SIZE = 1024
_SELF_TEST_TOKENS = 100
_MAX_CACHED_CONTEXTS = 256
"""Limits the default KV cache, so that a small model does not fill a GPU with unusable pages."""


class CudaDevice(ReferenceDevice):
    """The reference device with Triton kernels for attention and SwiGLU, and CUDA graphs."""

    use_fast_path = True
    """False after a failed self-test. Every operation then uses the reference implementation."""

    def estimate_kv_cache_tokens(self) -> int:
        torch.cuda.empty_cache()
        free_bytes, _ = torch.cuda.mem_get_info(self.torch_device)
        # The remainder is reserved for graphs, activations, logits and the sampler.
        cache_bytes = int(0.9 * free_bytes) - (2 << 30)
        token_count = cache_bytes // (self.config.kv_elements_per_token * self.dtype.itemsize)
        if token_count < PAGE_TOKENS:
            raise InvalidRequest(
                f"the weights leave {free_bytes >> 20} MiB free on {self.torch_device}, too little "
                "for the default KV cache: set --cache-tokens, or choose a smaller model"
            )
        return min(token_count, _MAX_CACHED_CONTEXTS * self.config.context_tokens)

    def allocate_kv_cache(self, page_count: int) -> None:
        """Allocate the cache, capture the graphs, and run the self-test."""
        super().allocate_kv_cache(max(page_count, count_pages(_SELF_TEST_TOKENS) + 1))
        config, max_rows = self.config, BUCKET_SIZES[-1]
        buffer_size = get_max_buffer_size(max_rows, config.context_tokens)
        self._batch_buffer = torch.empty(buffer_size, dtype=torch.int32, device=self.torch_device)
        self._hidden_states = self.kv_cache.new_empty(max_rows, config.hidden_size)
        self._query_block_size = max(64, next_power_of_2(config.gqa_group_size))
        self.tile_tokens = self._query_block_size // config.gqa_group_size
        try:
            with torch.cuda.device(self.kv_cache.get_device()):
                self._replay_functions = self._capture_graphs()
            self._run_self_test()
        except Exception:  # Triton and CUDA raise many types, for example without a C compiler.
            self.use_fast_path, self.tile_tokens = False, ReferenceDevice.tile_tokens
            logger.exception(
                "THE FAST GPU PATH FAILED ITS CHECK. Serving with the PyTorch reference "
                "implementation, which is correct but many times slower. Please report this, with "
                "the following traceback."
            )

    def compute_logits(self, chunks: Sequence[SequenceChunk]) -> Tensor:
        row_count, logit_count = count_rows(chunks)
        # Triton launches on the thread's current GPU, regardless of where the tensors are.
        with torch.cuda.device(self.kv_cache.get_device()):
            if not self.use_fast_path or row_count > BUCKET_SIZES[-1]:
                return super().compute_logits(chunks)
            capacity = BUCKET_SIZES[bisect_left(BUCKET_SIZES, row_count)]
            batch = self._upload_batch(chunks, capacity)
            self._replay_functions[capacity]()
            # The LM head is outside the graph, so it computes only the rows that need logits. It is
            # enqueued while the graph runs.
            head_inputs = self._hidden_states[batch.logit_indices[:logit_count]]
            return self.decoder.lm_head(head_inputs).float()

    def silu_and_mul(self, gate_up: Tensor) -> Tensor:
        if not self.use_fast_path:
            return super().silu_and_mul(gate_up)
        width = self.config.intermediate_size
        output = gate_up.new_empty(len(gate_up), width)
        grid = len(gate_up), cdiv(width, _SILU_BLOCK_SIZE)
        kernels.silu_and_mul[grid](gate_up, output, width, _SILU_BLOCK_SIZE, enable_fp_fusion=True)
        return output

    def compute_attention(self, qkv: Tensor, params: AttentionParams, batch: Batch) -> Tensor:
        if not self.use_fast_path:
            return super().compute_attention(qkv, params, batch)
        config, row_count = self.config, len(qkv)
        key_cache, value_cache = self.kv_cache[params.layer_index]
        head_counts = {"HEAD_COUNT": config.head_count, "KV_HEAD_COUNT": config.kv_head_count}
        common_options = {
            "HEAD_SIZE": config.head_size,
            "PADDED_HEAD_SIZE": max(16, next_power_of_2(config.head_size)),
            "enable_fp_fusion": True,
        }
        kernels.apply_rope_and_store_kv[(row_count,)](
            *(qkv, batch.positions, batch.slots, self.cos_sin_cache),
            *(params.query_norm, params.key_norm, key_cache, value_cache, config.norm_epsilon),
            PADDED_HEAD_COUNT=next_power_of_2(config.head_count + config.kv_head_count),
            **head_counts | common_options,
        )
        output = split_outputs = qkv.new_empty(row_count, config.head_count * config.head_size)
        log_sums = None
        unsplit_grid_size = row_count * config.kv_head_count
        split_count = max(1, min(_TARGET_GRID_SIZE // unsplit_grid_size, kernels.MAX_SPLITS))
        if split_count > 1:
            log_sums = qkv.new_empty(row_count, config.head_count, split_count, dtype=torch.float32)
            split_outputs = log_sums.new_empty(*log_sums.shape, config.head_size)
        kernels.compute_paged_attention[row_count, config.kv_head_count, split_count](
            *(qkv, batch.positions, batch.tiles, batch.page_tables, key_cache, value_cache),
            *(split_outputs, log_sums, params.sliding_window),
            math.log2(math.e) / math.sqrt(config.head_size),
            PAGE_TOKENS=PAGE_TOKENS,
            QUERY_BLOCK_SIZE=self._query_block_size,
            # Stays within the 99 kB of shared memory that consumer GPUs have.
            KEY_BLOCK_SIZE=128 // self.dtype.itemsize,
            num_stages=2,
            **head_counts | common_options,
        )
        if split_count > 1:
            kernels.merge_splits[row_count, config.head_count](
                *(split_outputs, log_sums, batch.slots, output, split_count),
                PADDED_SPLIT_COUNT=kernels.MAX_SPLITS,
                **common_options,
            )
        return output

    def _upload_batch(self, chunks: Sequence[SequenceChunk], capacity: int) -> Batch:
        packed = pack_batch(chunks, capacity, self.tile_tokens)
        # CUDA stages pageable memory before this call returns, so `packed` can be freed afterwards.
        self._batch_buffer[: len(packed)].copy_(packed, non_blocking=True)
        return Batch.from_buffer(self._batch_buffer, capacity)

    def _run_decoder(self, capacity: int) -> None:
        """Run the part that a graph captures, from `_batch_buffer` to `_hidden_states`."""
        batch = Batch.from_buffer(self._batch_buffer, capacity)
        hidden_states = self._hidden_states[:capacity]
        torch.index_select(self.decoder.embedding, 0, batch.token_ids, out=hidden_states)
        self.decoder.forward(hidden_states, batch)

    def _capture_graphs(self) -> dict[int, Callable[[], None]]:
        """Return, for each bucket size, a function that is equivalent to `_run_decoder`."""
        replay_functions: dict[int, Callable[[], None]] = {
            capacity: partial(self._run_decoder, capacity) for capacity in BUCKET_SIZES
        }
        if not self.kv_cache.is_cuda:
            return replay_functions
        # The graphs can share a memory pool: they run one at a time, and their results are outside.
        pool = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for capacity in reversed(BUCKET_SIZES):
                self._upload_batch([], capacity)
                # Warm up, because Triton compilation and cuBLAS initialization cannot be captured.
                self._run_decoder(capacity)
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    self._run_decoder(capacity)
                replay_functions[capacity] = graph.replay
        torch.cuda.synchronize()
        return replay_functions

    def _run_self_test(self) -> None:
        """Raise unless a prefill and a decode step match the reference implementation's logits."""
        # The fast path runs first, so that it cannot read keys that the reference path cached.
        fast_logits = self._compute_self_test_logits()
        self.use_fast_path = False
        reference_logits = self._compute_self_test_logits()
        self.use_fast_path = True
        tolerance = 0.001 if self.dtype == torch.float32 else 0.15
        for actual, expected in zip(fast_logits, reference_logits, strict=True):
            error = float((actual - expected).std() / expected.std())
            if not error <= tolerance:  # Also true for NaN.
                raise ArithmeticError(f"logits differ by {error:.2g} standard deviations")

    def _compute_self_test_logits(self) -> list[Tensor]:
        """Run a prefill and a decode step of one long and one short sequence."""
        length = min(_SELF_TEST_TOKENS, self.config.context_tokens) - 1
        token_ids = [  # Arbitrary ids, which repeat every 23 tokens.
            (1000 + 37 * (position % 23)) % self.config.vocabulary_size
            for position in range(length)
        ]
        # In reverse order, so that a kernel that ignores the page table fails the test.
        short_page, *long_pages = reversed(range(count_pages(_SELF_TEST_TOKENS) + 1))
        prefill = [
            SequenceChunk(token_ids[:3], 0, [short_page], [2]),
            SequenceChunk(token_ids, 0, long_pages, [*range(length)]),
        ]
        decode = [
            SequenceChunk(token_ids[:1], length, long_pages, [0]),
            SequenceChunk(token_ids[3:5], 3, [short_page], [0, 1]),
        ]
        return [self.compute_logits(prefill), self.compute_logits(decode)]
