"""The input of one forward pass: a chunk of each sequence, concatenated into a flat batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

PAGE_TOKENS = 32
"""The number of token slots in one page of the KV cache."""


@dataclass(slots=True)
class SequenceChunk:
    """The consecutive tokens that one sequence contributes to a forward pass."""

    token_ids: list[int]
    """Never empty."""
    start: int
    """The position of `token_ids[0]`. Every earlier position is cached or in the same batch."""
    page_table: list[int]
    """Position p is in page `page_table[p // PAGE_TOKENS]`. May extend past `end`."""
    logit_offsets: list[int]
    """The offsets into `token_ids` that need logits. May be empty."""

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


class Batch(NamedTuple):
    """Views of one int32 buffer, so that a single copy updates all inputs of a recorded graph.

    A row is one token. A tile is a run of rows of one chunk, whose attention is computed together.
    """

    sizes: Tensor  # [3]: the number of rows, tiles and logit indices in use
    token_ids: Tensor  # [capacity]
    positions: Tensor  # [capacity]
    slots: Tensor  # [capacity]: page * PAGE_TOKENS + offset in the page, or -1 for padding
    logit_indices: Tensor  # [capacity]: the rows that need logits
    tiles: Tensor  # [capacity, 3]: first row, row count (0 for padding), offset into page_tables
    page_tables: Tensor  # the page tables of all chunks, concatenated

    @classmethod
    def from_buffer(cls, buffer: Tensor, capacity: int) -> Batch:
        """View a buffer that has the layout of `pack_batch`, without copying it."""
        boundaries = [3, 3 + 4 * capacity, 3 + 7 * capacity]
        sizes, row_fields, tiles, page_tables = buffer.tensor_split(boundaries)
        token_ids, positions, slots, logit_indices = row_fields.view(4, capacity)
        return cls(
            sizes, token_ids, positions, slots, logit_indices, tiles.view(capacity, 3), page_tables
        )


def pack_batch(chunks: Sequence[SequenceChunk], capacity: int, tile_tokens: int) -> Tensor:
    """Return the host buffer of a Batch that is padded to `capacity` rows."""
    token_ids: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    logit_indices: list[int] = []
    tiles: list[int] = []
    page_tables: list[int] = []
    for chunk in chunks:
        first_row, row_count = len(token_ids), len(chunk.token_ids)
        chunk_positions = range(chunk.start, chunk.end)
        token_ids += chunk.token_ids
        positions += chunk_positions
        slots += (
            chunk.page_table[position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS
            for position in chunk_positions
        )
        logit_indices += (first_row + offset for offset in chunk.logit_offsets)
        for offset in range(0, row_count, tile_tokens):
            tiles += first_row + offset, min(tile_tokens, row_count - offset), len(page_tables)
        page_tables += chunk.page_table[: count_pages(chunk.end)]
    buffer = [len(token_ids), len(tiles) // 3, len(logit_indices)]
    for field, padding in (token_ids, 0), (positions, 0), (slots, -1), (logit_indices, 0):
        buffer += field + [padding] * (capacity - len(field))
    buffer += tiles + [0] * (3 * capacity - len(tiles)) + page_tables
    return torch.from_numpy(np.array(buffer, np.int32))


def get_max_buffer_size(capacity: int, context_tokens: int) -> int:
    """Return the most elements that `pack_batch` can produce: a full page table for every row."""
    return 3 + capacity * (7 + count_pages(context_tokens))


def count_rows(chunks: Sequence[SequenceChunk]) -> tuple[int, int]:
    """Return the number of rows, and the number of those that need logits."""
    return (
        sum(len(chunk.token_ids) for chunk in chunks),
        sum(len(chunk.logit_offsets) for chunk in chunks),
    )


def count_pages(token_count: int) -> int:
    return -(-token_count // PAGE_TOKENS)
