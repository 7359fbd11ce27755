"""The CPU kernels for paged attention with an online softmax (FlashAttention), in `llvm_dsl`.

The KV cache is [pages, kv_head_count, 2 (keys, values), head_size / 32, block], where each block
has the packed layout of `gemm`, so that both matrix products read the cache in place.
"""

# ruff: noqa: B023
# The body of a traced loop runs once, so a closure that it creates cannot see a later iteration.

import math

import torch

from dragoman_engine.batch import PAGE_TOKENS
from dragoman_engine.devices.cpu.gemm import (
    BLOCK_SIZE,
    GemmKernel,
    Panel,
    Prefetcher,
    get_block_offset,
)
from dragoman_engine.devices.cpu.jit import ThreadContext
from dragoman_engine.devices.cpu.kernels import LOG2_E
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
    emit_range,
    exp2,
    fma,
    maximum,
    minimum,
    reduce_lanes,
    rsqrt,
    where,
)

assert PAGE_TOKENS == BLOCK_SIZE, "a key page must be one panel, and a value page one block along K"

_KV_CHUNK_PAGES = 8
"""The number of pages whose scores are computed before one online softmax update."""
_LANE_INDICES = Value(I32_VECTOR, f"<{', '.join(f'i32 {lane}' for lane in range(LANES))}>")


def store_kv(
    thread: ThreadContext,
    row_count: Pointer,
    qkv: Pointer,
    positions: Pointer,
    slots: Pointer,
    cos_sin_cache: Pointer,
    key_norm: Pointer | None,
    kv_cache: Pointer,
    head_count: int,
    kv_head_count: int,
    epsilon: float,
) -> None:
    """Apply RoPE to each row's keys, and write its keys and values to its slot of `kv_cache`."""
    head_size, dtype = cos_sin_cache.stride, kv_cache.dtype
    key_offsets = [get_block_offset(dtype, lane, 0) for lane in range(LANES)]
    value_offsets = [get_block_offset(dtype, 0, lane) for lane in range(LANES)]
    # Tasks are ordered by head first, which limits false sharing of cache lines between threads.
    for task in emit_range(*thread.get_task_range(row_count[0] * kv_head_count)):
        kv_head, row = task // row_count[0], task % row_count[0]
        page = kv_cache.get_row(slots[row] // BLOCK_SIZE) + kv_head * 2 * head_size * BLOCK_SIZE
        slot_in_page = slots[row] % BLOCK_SIZE
        key = qkv.get_row(row) + (head_count + kv_head) * head_size
        cos_sin = cos_sin_cache.get_row(positions[row])
        for offset, vector in _apply_rope(key, cos_sin, key_norm, epsilon):
            key_target = page + get_block_offset(dtype, offset, slot_in_page)
            key_target.scatter_vector(key_offsets, vector)
            value_block = page + (head_size + offset // BLOCK_SIZE * BLOCK_SIZE) * BLOCK_SIZE
            value = key.load_vector(kv_head_count * head_size + offset)
            # Store only finite values: the next sequence to use this page multiplies stale values
            # by a weight of 0, and 0 * NaN is NaN.
            value = where((value > -1e38) & (value < 1e38), value, 0)
            value_target = value_block + get_block_offset(dtype, slot_in_page, offset % BLOCK_SIZE)
            value_target.scatter_vector(value_offsets, value)


def compute_paged_attention(
    thread: ThreadContext,
    gemm: GemmKernel,
    batch_sizes: Pointer,
    qkv: Pointer,
    positions: Pointer,
    tiles: Pointer,
    page_tables: Pointer,
    cos_sin_cache: Pointer,
    query_norm: Pointer | None,
    kv_cache: Pointer,
    output: Pointer,
    group_size: int,
    kv_head_count: int,
    sliding_window: int,
    epsilon: float,
) -> None:
    """Apply RoPE to the queries, and compute causal attention over `kv_cache`.

    A task is one tile and one KV head: up to 32 queries (tokens times `group_size`), which share
    one pass over the keys. Keys are processed in chunks that fit in the CPU cache. Chunks start at
    fixed positions, so that a query's result does not depend on the tile that contains it.
    """
    gemm.emit_prologue()
    head_size = cos_sin_cache.stride
    queries = allocate_stack(BLOCK_SIZE, gemm.input_dtype, head_size)
    softmax = _OnlineSoftmax(head_size, gemm.input_dtype)
    # `batch_sizes[1]` is the number of tiles.
    for task in thread.claim_tasks(batch_sizes[1] * kv_head_count):
        kv_head, tile = task // batch_sizes[1], tiles.get_row(task % batch_sizes[1])
        # A tile is (first row, row count, offset into page_tables).
        first_row, query_count, start = tile[0], tile[1] * group_size, positions[tile[0]]
        first_page = maximum(start + 1 - sliding_window, 0) // BLOCK_SIZE
        last_page = (start + tile[1] - 1) // BLOCK_SIZE

        def get_page(logical_page: Value) -> Pointer:
            page = page_tables[tile[2] + minimum(logical_page, last_page)]
            return kv_cache.get_row(page) + kv_head * 2 * head_size * BLOCK_SIZE

        def get_query_head(matrix: Pointer, query: Value) -> Pointer:
            row = matrix.get_row(first_row + query // group_size)
            return row + (kv_head * group_size + query % group_size) * head_size

        for query in emit_range(0, query_count):
            cos_sin = cos_sin_cache.get_row(start + query // group_size)
            rotated = _apply_rope(get_query_head(qkv, query), cos_sin, query_norm, epsilon)
            for offset, vector in rotated:
                queries.get_row(query).store_vector(
                    offset, vector * (LOG2_E / math.sqrt(head_size))
                )
            softmax.reset(query)
        aligned_first_page = first_page - first_page % _KV_CHUNK_PAGES
        for aligned_page in emit_range(aligned_first_page, last_page + 1, _KV_CHUNK_PAGES):
            chunk_page = maximum(aligned_page, first_page)
            page_count = minimum(aligned_page + _KV_CHUNK_PAGES, last_page + 1) - chunk_page
            for index in emit_range(0, page_count):
                next_page = get_page(chunk_page + index + 1)
                prefetcher = Prefetcher(next_page, 2 * head_size * BLOCK_SIZE)
                keys = Panel.from_contiguous(
                    get_page(chunk_page + index), head_size // BLOCK_SIZE, prefetcher
                )
                for query, low, high in gemm.multiply_panel(queries, query_count, keys):
                    softmax.scores.get_row(query).store_vector(index * BLOCK_SIZE, low)
                    softmax.scores.get_row(query).store_vector(index * BLOCK_SIZE + LANES, high)
            for query in emit_range(0, query_count):
                key_count = page_count * BLOCK_SIZE
                query_offset = start + query // group_size - chunk_page * BLOCK_SIZE
                softmax.compute_weights(query, key_count, query_offset, sliding_window)
            for column in emit_range(0, head_size, BLOCK_SIZE):
                values = Panel(
                    page_count,
                    lambda index: get_page(chunk_page + index) + (head_size + column) * BLOCK_SIZE,
                )
                for query, low, high in gemm.multiply_panel(softmax.weights, query_count, values):
                    softmax.accumulate_values(query, column, low)
                    softmax.accumulate_values(query, column + LANES, high)
        for query in emit_range(0, query_count):
            softmax.store_output(query, get_query_head(output, query))


class _OnlineSoftmax:
    """The running maximum, sum and weighted values of 32 queries. Scores are in base 2."""

    def __init__(self, head_size: int, dtype: torch.dtype) -> None:
        # One page of padding avoids a power-of-two stride, which would cause cache set conflicts.
        width = (_KV_CHUNK_PAGES + 1) * BLOCK_SIZE
        self.scores = allocate_stack(BLOCK_SIZE, torch.float32, width)
        self.weights = allocate_stack(BLOCK_SIZE, dtype, width)
        self._accumulators = allocate_stack(BLOCK_SIZE, torch.float32, head_size)
        self._row_maxima, self._row_sums, self._rescale_factors = (
            allocate_stack(BLOCK_SIZE, torch.float32, LANES) for _ in range(3)
        )

    def reset(self, query: Value) -> None:
        # The initial maximum is finite, which avoids inf - inf when a whole chunk is masked.
        self._row_maxima.get_row(query).store_vector(0, broadcast(-1e30, FLOAT_VECTOR))
        self._row_sums.get_row(query).store_vector(0, broadcast(0, FLOAT_VECTOR))
        for offset in range(0, self._accumulators.stride, LANES):
            self._accumulators.get_row(query).store_vector(offset, broadcast(0, FLOAT_VECTOR))

    def compute_weights(
        self, query: Value, key_count: Value, query_offset: Value, sliding_window: int
    ) -> None:
        """Turn one chunk's scores into weights, and update the running maximum and sum.

        `query_offset` is the query's position relative to the chunk. Only the `sliding_window`
        keys that end at that position get a nonzero weight.
        """
        scores = self.scores.get_row(query)
        row_max, row_sum = self._row_maxima.get_row(query), self._row_sums.get_row(query)
        window_start = minimum(query_offset + 1 - sliding_window, key_count)
        # Only the vectors before the window, and from the query's position on, need masking.
        before_window = broadcast(0, INT), window_start
        from_query = maximum(query_offset, 0) & -LANES, key_count  # Rounded down to a vector.
        for start, end in before_window, from_query:
            for offset in emit_range(start, end, LANES):
                first_distance = (query_offset - offset).cast_to("i32", "trunc")
                distance = broadcast(first_distance, I32_VECTOR) - _LANE_INDICES
                is_visible = (distance > -1) & (distance < sliding_window)
                masked = where(is_visible, scores.load_vector(offset), -math.inf)
                scores.store_vector(offset, masked)
        lane_maxima = Variable(row_max.load_vector())
        for offset in emit_range(0, key_count, LANES):
            lane_maxima.value = maximum(lane_maxima.value, scores.load_vector(offset))
        new_max = reduce_lanes(lane_maxima.value, maximum)
        self._rescale_factors.get_row(query).store_vector(
            0, rescale := exp2(row_max.load_vector() - new_max)
        )
        lane_sums = Variable(row_sum.load_vector() * rescale)
        for offset in emit_range(0, key_count, LANES):
            self.weights.get_row(query).store_vector(
                offset, weight := exp2(scores.load_vector(offset) - new_max)
            )
            lane_sums.value += weight
        row_max.store_vector(0, new_max)
        row_sum.store_vector(0, lane_sums.value)

    def accumulate_values(self, query: Value, offset: Index, weighted_values: Value) -> None:
        """Rescale the accumulator to the new maximum, and add one chunk's weighted values."""
        accumulator = self._accumulators.get_row(query) + offset
        previous = accumulator.load_vector()
        rescale = self._rescale_factors.get_row(query).load_vector()
        accumulator.store_vector(0, fma(previous, rescale, weighted_values))

    def store_output(self, query: Value, output: Pointer) -> None:
        """Store the accumulator divided by the sum of the weights."""
        scale = broadcast(1, FLOAT_VECTOR) / reduce_lanes(
            self._row_sums.get_row(query).load_vector()
        )
        for offset in range(0, self._accumulators.stride, LANES):
            accumulator = self._accumulators.get_row(query).load_vector(offset)
            output.store_vector(offset, accumulator * scale)


def _apply_rope(
    head: Pointer, cos_sin: Pointer, norm_weight: Pointer | None, epsilon: float
) -> list[tuple[int, Value]]:
    """Apply the optional QK norm and then RoPE to one head. Return (offset, vector) pairs."""
    head_size, half_size = cos_sin.stride, cos_sin.stride // 2
    vectors = {offset: head.load_vector(offset) for offset in range(0, head_size, LANES)}
    if norm_weight:
        squares = (vector * vector for vector in vectors.values())
        scale = rsqrt(reduce_lanes(sum(squares, broadcast(0, FLOAT_VECTOR))) / head_size + epsilon)
        vectors = {
            offset: vector * scale * norm_weight.load_vector(offset)
            for offset, vector in vectors.items()
        }
    rotated = []
    for offset in range(0, half_size, LANES):
        low, high = vectors[offset], vectors[half_size + offset]
        cos, sin = cos_sin.load_vector(offset), cos_sin.load_vector(half_size + offset)
        rotated += [(offset, low * cos - high * sin), (half_size + offset, high * cos + low * sin)]
    return rotated
