"""Two-level Gumbel-max sampling and argmax: select a block of the vocabulary, then a token in it.

Rounding errors differ between batch shapes. They almost never change the result of Gumbel-max
sampling, unlike that of inverse-CDF sampling. With two levels, a row needs a few hundred random
numbers instead of one for every token.
"""

from collections.abc import Sequence
from hashlib import shake_128

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from dragoman_engine.sampler.params import SamplingRow
from dragoman_engine.sampler.transfer import upload_array

BLOCK_SIZE = 128


def argmax_blockwise(scores: Tensor) -> Tensor:
    """Return each row's argmax, the lowest id on a tie. On a CPU this is faster than `argmax`."""
    blocks = _split_into_blocks(scores, -torch.inf)
    block_indices = blocks.amax(2).argmax(1)
    return block_indices * BLOCK_SIZE + _select_blocks(blocks, block_indices).argmax(1)


def sample_gumbel(scores: Tensor, rows: Sequence[SamplingRow]) -> Tensor:
    """Sample one token id from the softmax of each row of `scores`."""
    blocks = _split_into_blocks(scores.softmax(1), 0)
    noise = _generate_noise(rows, blocks.shape[1] + BLOCK_SIZE, scores.device)
    block_indices = (blocks.sum(2).log() + noise[:, BLOCK_SIZE:]).argmax(1)
    offsets = (_select_blocks(blocks, block_indices).log() + noise[:, :BLOCK_SIZE]).argmax(1)
    return block_indices * BLOCK_SIZE + offsets


def _generate_noise(rows: Sequence[SamplingRow], size: int, device: torch.device) -> Tensor:
    """Return Gumbel noise [rows, size] that is independent of batching, drafting and the device.

    The bits are a hash of the rejection count, output position and seed, which takes less time
    than seeding a random number generator.
    """
    keys = (
        (row.rejection_count, row.position - row.prompt_token_count, row.seed % 2**64)
        for row in rows
    )
    random_bytes = bytearray().join(shake_128(b"%d %d %d" % key).digest(4 * size) for key in keys)
    integers = upload_array(np.frombuffer(random_bytes, "<i4").reshape(-1, size), np.int32, device)
    # Map int32 to the open interval (0, 1), and then apply the Gumbel transform, -log(-log(u)).
    uniform = (integers.double() + (2**31 + 0.5)) / 2**32
    return uniform.log_().neg_().log_().neg_().float()


def _split_into_blocks(values: Tensor, padding_value: float) -> Tensor:
    """Reshape [rows, vocabulary] to [rows, blocks, BLOCK_SIZE], padding the last block."""
    if padding := -values.shape[1] % BLOCK_SIZE:
        values = pad(values, (0, padding), value=padding_value)
    return values.reshape(len(values), -1, BLOCK_SIZE)


def _select_blocks(blocks: Tensor, block_indices: Tensor) -> Tensor:
    return blocks[torch.arange(len(blocks), device=blocks.device), block_indices]
