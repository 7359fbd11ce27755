"""Finds the tokens of a vocabulary by a prefix of their bytes."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from dragoman.text.tokenizer import Tokenizer
from dragoman_engine.constraints.token_healing import TokenIds
from dragoman_engine.sampler.params import TokenBitmask


class VocabularyIndex:
    """The tokens in the order of their bytes. A special token counts as empty."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        special_tokens = {*tokenizer.special_tokens.values(), *tokenizer.eos_ids}
        texts = [
            b"" if token in special_tokens else tokenizer.get_token_bytes(token)
            for token in range(tokenizer.vocab_size)
        ]
        self._token_ids = np.array(sorted(range(len(texts)), key=texts.__getitem__), np.intp)
        self._texts = sorted(texts)
        self.ascii_tokens = {
            text: int(token)
            for text in (bytes([value]) for value in range(ord("z"), -1, -1))
            for token in self.find_equal_tokens(text)
        }
        """The one-byte tokens up to `z`, letters first."""
        self.eos_bitmask = self.build_bitmask([np.array(list(tokenizer.eos_ids), np.intp)])
        self.quote_bitmask = self.build_bitmask([self.find_tokens_with_prefix(b'"')])
        """The tokens that start with a double quote."""

    def find_equal_tokens(self, text: bytes) -> TokenIds:
        return self._token_ids[bisect_left(self._texts, text) : bisect_right(self._texts, text)]

    def find_tokens_with_prefix(self, prefix: bytes) -> TokenIds:
        end = bisect_right(self._texts, prefix, key=lambda text: text[: len(prefix)])
        return self._token_ids[bisect_left(self._texts, prefix) : end]

    def build_bitmask(self, token_groups: Iterable[TokenIds]) -> TokenBitmask:
        is_allowed = np.zeros(-(-len(self._texts) // 32) * 32, bool)
        for token_ids in token_groups:
            is_allowed[token_ids] = True
        return np.packbits(is_allowed, bitorder="little")


@lru_cache(maxsize=4)
def get_vocabulary_index(tokenizer: Tokenizer) -> VocabularyIndex:
    return VocabularyIndex(tokenizer)
