"""Compare a device's logits, computed in irregular chunks, with those of transformers."""

import random

import torch
from transformers import AutoModelForCausalLM

from dragoman_engine.batch import SequenceChunk, count_pages
from dragoman_engine.models.config import read_config
from dragoman_engine.models.loader import Checkpoint

VOCABULARY_SIZE = 1001  # Not a multiple of the block size, like some real vocabularies.
PAGE_COUNT = 32
_random = random.Random(0)
SEQUENCES = [[_random.randrange(VOCABULARY_SIZE) for _ in range(size)] for size in (150, 67, 5)]
CHUNK_SIZES = [[70, 1, 78, 1], [1, 32, 33, 1], [0, 0, 4, 1]]
"""For each sequence, its number of tokens in each forward pass."""


def create_device(device_class, model_directory, *arguments):
    device = device_class(read_config(model_directory), Checkpoint(model_directory), *arguments)
    device.allocate_kv_cache(PAGE_COUNT)
    return device


def compute_chunked_logits(forward, chunk_sizes=CHUNK_SIZES):
    """Return the logits of every position of SEQUENCES, from `forward` on shuffled pages."""
    free_pages = random.Random(1).sample(range(PAGE_COUNT), PAGE_COUNT)
    page_tables = [
        [free_pages.pop() for _ in range(count_pages(len(token_ids)))] for token_ids in SEQUENCES
    ]
    sequence_logits = [[] for _ in SEQUENCES]
    for sizes in zip(*chunk_sizes, strict=True):
        chunks = [
            SequenceChunk(token_ids[len(rows) :][:size], len(rows), page_table, [*range(size)])
            for token_ids, rows, page_table, size in zip(
                SEQUENCES, sequence_logits, page_tables, sizes, strict=True
            )
            if size
        ]
        chunk_logits = forward(chunks).cpu().clone().split(sizes)
        for rows, logits in zip(sequence_logits, chunk_logits, strict=True):
            rows += logits
    return torch.stack([row for rows in sequence_logits for row in rows])


@torch.no_grad()
def compute_transformers_logits(model_directory, sequences=SEQUENCES):
    model = AutoModelForCausalLM.from_pretrained(model_directory, dtype=torch.float32)
    return torch.cat([model(torch.tensor([token_ids])).logits[0] for token_ids in sequences])


def assert_matches_transformers(logits, model_directory, dtype=torch.float32):
    tolerance = {torch.float32: 1e-4, torch.float16: 0.03, torch.bfloat16: 0.25}[dtype]
    expected = compute_transformers_logits(model_directory)
    torch.testing.assert_close(logits, expected, atol=tolerance, rtol=0)
