"""Tokenizes long text in overlapping windows, with the same result as in one call.

The tokenizers library needs hundreds of bytes per character, and its result is converted and freed
under the GIL. Windows bound both costs, and let a caller stop once it has enough tokens.
"""

from collections import deque
from collections.abc import Callable, Iterator
from functools import lru_cache

WINDOW_CHARACTERS = 1 << 15
_OVERLAP_TOKENS = 64


class WindowedEncoder:
    """Applies `encode` to windows. `max_token_length` bounds the characters of any one token."""

    def __init__(
        self,
        encode: Callable[[str], list[int]],
        decode: Callable[[list[int]], str],
        max_token_length: int,
    ) -> None:
        self._encode, self._decode = encode, decode
        self._max_token_length = max_token_length

    def iter_chunks(self, text: str, start: int = 0) -> Iterator[list[int]]:
        """Yield the tokens of `text[start:]` in order, one list per window."""
        encode = lru_cache(maxsize=8)(self._encode)  # The windows of a periodic text repeat.
        end = start + WINDOW_CHARACTERS
        token_ids, yielded_count = encode(text[start:end]), 0
        while end < len(text):
            for start, overlap_ids in self._iter_overlaps(text, end, token_ids, encode):
                # The overlap's first half lacks left context, and its second half right context.
                middle = len(overlap_ids) // 2
                splice_index = len(token_ids) - len(overlap_ids[middle:])
                if splice_index < yielded_count or token_ids[splice_index:] != overlap_ids[middle:]:
                    continue
                next_ids = encode(text[start : start + WINDOW_CHARACTERS])
                if next_ids[:middle] == overlap_ids[:middle]:
                    break
            else:  # No overlap agrees, so a token boundary is forced at the end of the window.
                start, middle, splice_index = end, 0, len(token_ids)
                next_ids = encode(text[start : start + WINDOW_CHARACTERS])
            yield token_ids[yielded_count:splice_index]
            token_ids, yielded_count, end = next_ids, middle, start + WINDOW_CHARACTERS
        yield token_ids[yielded_count:]

    def encode_tail(self, text: str, token_count: int) -> list[int]:
        """Return the last `token_count` tokens of `text`, or all of them if there are fewer."""
        probe_length = 6 * self._max_token_length
        tail_length = WINDOW_CHARACTERS + 4 * token_count
        while True:
            start = max(len(text) - tail_length, 0)
            tail_length *= 2
            probe = text[start : start + probe_length]
            if start and not self._is_independent_of_prefix(probe):
                continue
            discarded_count = len(self._encode(probe)) + _OVERLAP_TOKENS if start else 0
            token_ids = deque[int](maxlen=token_count + discarded_count)
            for chunk in self.iter_chunks(text, start):
                token_ids += chunk
            if not start or len(token_ids) == token_ids.maxlen:
                return list(token_ids)[-token_count:]

    def _iter_overlaps(
        self, text: str, end: int, token_ids: list[int], encode: Callable[[str], list[int]]
    ) -> Iterator[tuple[int, list[int]]]:
        """Yield candidate starts of the next window, each with its tokens up to `end`.

        The first is a token boundary. It fails if the tokenizer prepends a space to its input.
        """
        overlap_length = len(self._decode(token_ids[-_OVERLAP_TOKENS:]))
        boundary = end - min(overlap_length, WINDOW_CHARACTERS // 2)
        shift_count = min(self._max_token_length, WINDOW_CHARACTERS // 4)
        for start in range(boundary, boundary - shift_count, -1):
            yield start, encode(text[start:end])

    def _is_independent_of_prefix(self, probe: str) -> bool:
        """Return whether the second half of `probe` has the same tokens wherever the first starts.

        Inside a run, such as one of spaces or digits, the tokens depend on where the run starts.
        """
        token_count = len(self._encode(probe[len(probe) // 2 :]))
        expected_ids = self._encode(probe)[-token_count:]
        return all(
            self._encode(probe[shift:])[-token_count:] == expected_ids
            for shift in range(1, self._max_token_length)
        )
