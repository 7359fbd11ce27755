"""Triton kernels for SwiGLU, RoPE and paged attention, on the reference device's cache layout.

Attention uses an online softmax (FlashAttention), and splits the keys of a small batch over several
programs (Flash-Decoding). No grid depends on the contents of a batch, so a CUDA graph can replay
these kernels. The fields of a Batch are views at arbitrary offsets, so the kernels do not
specialize on their alignment, which would trigger recompilation.
"""

# mypy: allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls, allow-incomplete-defs
# Triton interprets annotations as compiler directives, so a pointer cannot have one.

import triton
import triton.language as tl

MAX_SPLITS = 32


@triton.jit
def silu_and_mul(gate_up, output, WIDTH: tl.constexpr, BLOCK_SIZE: tl.constexpr):
    """Compute silu(first half) * second half of each row. Grid: (rows, column blocks)."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    gate = tl.load(gate_up + 2 * row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(output + row * WIDTH + column, gate * tl.sigmoid(gate) * up, column < WIDTH)


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def apply_rope_and_store_kv(
    qkv,
    positions,
    slots,
    cos_sin_cache,
    query_norm,
    key_norm,
    key_cache,
    value_cache,
    epsilon,
    HEAD_COUNT: tl.constexpr,
    KV_HEAD_COUNT: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
    PADDED_HEAD_COUNT: tl.constexpr,
):
    """Apply QK norm and RoPE, update queries in place, and cache keys and values. Grid: rows."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row).to(tl.int64)
    if slot < 0:
        return
    head = tl.arange(0, PADDED_HEAD_COUNT)[:, None]
    lane = tl.arange(0, PADDED_HEAD_SIZE // 2)[None, :]
    lane_mask = lane < HEAD_SIZE // 2
    is_query = (head < HEAD_COUNT) & lane_mask
    is_key = (head >= HEAD_COUNT) & (head < HEAD_COUNT + KV_HEAD_COUNT) & lane_mask
    source = qkv + (row * (HEAD_COUNT + 2 * KV_HEAD_COUNT) + head) * HEAD_SIZE + lane
    low = tl.load(source, is_query | is_key, 0.0).to(tl.float32)
    high = tl.load(source + HEAD_SIZE // 2, is_query | is_key, 0.0).to(tl.float32)
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1)[:, None] / HEAD_SIZE + epsilon)
        low *= scale * _load_where(head < HEAD_COUNT, query_norm + lane, key_norm + lane, lane_mask)
        high_lane = lane + HEAD_SIZE // 2
        high *= scale * _load_where(
            head < HEAD_COUNT, query_norm + high_lane, key_norm + high_lane, lane_mask
        )
    cos_sin = cos_sin_cache + tl.load(positions + row).to(tl.int64) * HEAD_SIZE + lane
    cos = tl.load(cos_sin, lane_mask, 0.0)
    sin = tl.load(cos_sin + HEAD_SIZE // 2, lane_mask, 0.0)
    low, high = low * cos - high * sin, high * cos + low * sin
    tl.debug_barrier()  # Several threads may load one element: all loads must precede any store.
    tl.store(source, low, is_query)
    tl.store(source + HEAD_SIZE // 2, high, is_query)
    cache_offset = (slot * KV_HEAD_COUNT + head - HEAD_COUNT) * HEAD_SIZE + lane
    tl.store(key_cache + cache_offset, low, is_key)
    tl.store(key_cache + cache_offset + HEAD_SIZE // 2, high, is_key)
    for half in tl.static_range(2):
        value = tl.load(source + KV_HEAD_COUNT * HEAD_SIZE + half * (HEAD_SIZE // 2), is_key)
        tl.store(value_cache + cache_offset + half * (HEAD_SIZE // 2), value, is_key)


@triton.jit
def _load_where(condition, if_true, if_false, mask):
    return tl.where(condition, tl.load(if_true, mask, 0.0), tl.load(if_false, mask, 0.0))


@triton.jit(do_not_specialize_on_alignment=["positions", "tiles", "page_tables"])
def compute_paged_attention(
    qkv,
    positions,
    tiles,
    page_tables,
    key_cache,
    value_cache,
    output,  # [rows, heads, splits, head_size]
    log_sums,  # [rows, heads, splits]: the base-2 log-sum-exp of the scores; None with one split
    sliding_window,
    scale,  # log2(e) / sqrt(head_size)
    HEAD_COUNT: tl.constexpr,
    KV_HEAD_COUNT: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    QUERY_BLOCK_SIZE: tl.constexpr,
    KEY_BLOCK_SIZE: tl.constexpr,
):
    """Attend from one tile's queries to one range of keys. Grid: (tiles, KV heads, splits)."""
    tile, kv_head, split = tiles + 3 * tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first_row, row_count = tl.load(tile), tl.load(tile + 1)
    page_table = page_tables + tl.load(tile + 2)
    if row_count == 0:
        return
    start, split_count = tl.load(positions + first_row), tl.num_programs(2)
    first_key = tl.maximum(start + 1 - sliding_window, 0)
    key_count = start + row_count - first_key
    split_size = tl.cdiv(key_count, split_count * KEY_BLOCK_SIZE) * KEY_BLOCK_SIZE
    split_start = first_key + split * split_size
    split_end = tl.minimum(split_start + split_size, start + row_count)

    GROUP_SIZE: tl.constexpr = HEAD_COUNT // KV_HEAD_COUNT
    row_in_tile = tl.arange(0, QUERY_BLOCK_SIZE) // GROUP_SIZE
    head = kv_head * GROUP_SIZE + tl.arange(0, QUERY_BLOCK_SIZE) % GROUP_SIZE
    row = (first_row + row_in_tile).to(tl.int64)
    lane = tl.arange(0, PADDED_HEAD_SIZE)[None, :]
    query_mask = (row_in_tile < row_count)[:, None] & (lane < HEAD_SIZE)
    query_offset = (row * (HEAD_COUNT + 2 * KV_HEAD_COUNT) + head)[:, None] * HEAD_SIZE
    query = tl.load(qkv + query_offset + lane, query_mask, 0.0)

    # The initial maximum is finite, which avoids inf - inf when all keys of a block are masked.
    row_max = tl.full([QUERY_BLOCK_SIZE], -1e30, tl.float32)
    row_sum = tl.zeros([QUERY_BLOCK_SIZE], tl.float32)
    accumulator = tl.zeros([QUERY_BLOCK_SIZE, PADDED_HEAD_SIZE], tl.float32)
    for block_start in range(split_start, split_end, KEY_BLOCK_SIZE):
        key_positions = block_start + tl.arange(0, KEY_BLOCK_SIZE)
        page_entries = page_table + key_positions // PAGE_TOKENS
        page = tl.load(page_entries, key_positions < split_end, 0).to(tl.int64)
        slot = page * PAGE_TOKENS + key_positions % PAGE_TOKENS
        cache_offset = (slot * KV_HEAD_COUNT + kv_head)[:, None] * HEAD_SIZE + lane
        key_mask = (key_positions < split_end)[:, None] & (lane < HEAD_SIZE)
        key = tl.load(key_cache + cache_offset, key_mask, 0.0)
        value = tl.load(value_cache + cache_offset, key_mask, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        distance = (start + row_in_tile)[:, None] - key_positions[None, :]
        scores = tl.where((distance >= 0) & (distance < sliding_window), scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        accumulator = tl.dot(
            weights.to(value.dtype), value, accumulator * rescale[:, None], input_precision="ieee"
        )
        row_max = new_max

    row_sum = tl.maximum(row_sum, 1.0)  # It is below 1 only if all keys of the split were masked.
    index = (row * HEAD_COUNT + head) * split_count + split
    tl.store(output + index[:, None] * HEAD_SIZE + lane, accumulator / row_sum[:, None], query_mask)
    if log_sums is not None:
        tl.store(log_sums + index, row_max + tl.log2(row_sum), row_in_tile < row_count)


@triton.jit(do_not_specialize=["split_count"], do_not_specialize_on_alignment=["slots"])
def merge_splits(
    split_outputs,
    log_sums,
    slots,
    output,
    split_count,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
    PADDED_SPLIT_COUNT: tl.constexpr,
):
    """Average the splits' outputs, weighted by their softmax sums. Grid: (rows, heads)."""
    if tl.load(slots + tl.program_id(0)) < 0:
        return
    query = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    split, lane = tl.arange(0, PADDED_SPLIT_COUNT), tl.arange(0, PADDED_HEAD_SIZE)
    index = query * split_count + split
    log_weights = tl.load(log_sums + index, split < split_count, -float("inf"))
    weights = tl.exp2(log_weights - tl.max(log_weights, 0))
    mask = (split < split_count)[:, None] & (lane < HEAD_SIZE)[None, :]
    partial = tl.load(split_outputs + index[:, None] * HEAD_SIZE + lane[None, :], mask, 0.0)
    merged = tl.sum(partial * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + query * HEAD_SIZE + lane, merged, lane < HEAD_SIZE)
