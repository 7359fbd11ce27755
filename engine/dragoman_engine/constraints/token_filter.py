"""Token restrictions other than the grammar: allowed and banned ids, `min_tokens`, bad words."""

import re
from collections.abc import Collection, Iterable

import numpy as np

from dragoman.contract.errors import InvalidRequest
from dragoman.contract.generation import Generation
from dragoman.contract.sampling import LogitBias
from dragoman.text.tokenizer import Tokenizer
from dragoman_engine.sampler.params import TokenBitmask, is_token_allowed

MAX_BAD_WORDS = 1024
MAX_BAD_WORD_BYTES = 256
MAX_BIAS_CHARACTERS = 1 << 18
"""The total length of the biases that are given as text."""


class TokenFilter:
    """One request's token restrictions. It is immutable, so all choices share it.

    Restrictions on token ids are precomputed as bitmasks. Bad words depend on the preceding text,
    so only `is_allowed` checks them.
    """

    def __init__(
        self,
        generation: Generation,
        biases: Iterable[tuple[int, LogitBias]],
        tokenizer: Tokenizer,
        *,
        is_constrained: bool,
    ) -> None:
        sampling, bad_words = generation.sampling, generation.sampling.bad_words
        self._tokenizer = tokenizer
        self._min_tokens = generation.min_tokens
        self._bad_word_patterns = _compile_bad_words(bad_words)
        self._max_word_bytes = max((len(word.encode()) for word in bad_words), default=0)
        self.eos_token_ids = frozenset(tokenizer.eos_ids if generation.eos == "stop" else ())
        """The EOS tokens that finish a sequence. Empty if the request ignores or bans them."""
        self.stop_token_ids = frozenset(generation.stop_token_ids)

        allowed = np.ones(_count_bitmask_bits(tokenizer.vocab_size), bool)
        if sampling.allowed_token_ids is not None:
            allowed[:] = False
            allowed[list(sampling.allowed_token_ids)] = True
        # A matcher cannot advance past an EOS token, so with a grammar "ignore" implies "ban".
        is_eos_banned = generation.eos == "ban" or (generation.eos == "ignore" and is_constrained)
        # The loop below applies these in order. `min_tokens` is last, as only its ban expires.
        banned_ids_by_field: dict[str, Collection[int]] = {
            "allowed_token_ids": (),
            "bias": [token for token, bias in biases if bias.mode == "ban"],
            "eos": tokenizer.eos_ids if is_eos_banned else (),
            "min_tokens": self.eos_token_ids | self.stop_token_ids if self._min_tokens else (),
        }
        restrictions = {
            "allowed_token_ids": sampling.allowed_token_ids,
            "bias": banned_ids_by_field["bias"],
            "bad_words": bad_words,
        }
        self.restricting_field = next((name for name, value in restrictions.items() if value), None)
        """The request field that an error names if a sequence has no valid next token."""
        # The bans are cumulative, so the error names the first field that leaves no token.
        bitmasks = {}
        for field, banned_ids in banned_ids_by_field.items():
            allowed[list(banned_ids)] = False
            if not allowed[: tokenizer.vocab_size].any():
                raise InvalidRequest("bans every token that is otherwise allowed", field=field)
            bitmasks[field] = None if allowed.all() else np.packbits(allowed, bitorder="little")
        self._bitmask_below_min_tokens = bitmasks["min_tokens"]
        self._bitmask = bitmasks["eos"]  # Every ban before that of `min_tokens`.

    def get_bitmask(self, output_token_count: int) -> TokenBitmask | None:
        """Return the tokens allowed after `output_token_count` tokens, or None if all are."""
        if output_token_count < self._min_tokens:
            return self._bitmask_below_min_tokens
        return self._bitmask

    def build_full_bitmask(self) -> TokenBitmask:
        """Return a bitmask that allows the entire vocabulary."""
        vocab_size = self._tokenizer.vocab_size
        return np.packbits(
            np.arange(_count_bitmask_bits(vocab_size)) < vocab_size, bitorder="little"
        )

    def is_allowed(self, token: int, history: list[int], output_token_count: int) -> bool:
        """Return whether `token` may follow `history`, which ends with the output tokens."""
        if not is_token_allowed(self.get_bitmask(output_token_count), token):
            return False
        if not (patterns := self._bad_word_patterns):
            return True
        get_token_bytes = self._tokenizer.get_token_bytes
        # EOS text is not output, so only an exact match bans it: `<` does not ban `</s>`.
        if token in self.eos_token_ids:
            return get_token_bytes(token) not in patterns
        # Decode one token more than the longest word can span, to test for a word boundary.
        recent_tokens = history[len(history) - min(output_token_count, self._max_word_bytes + 1) :]
        recent_text = b"".join(map(get_token_bytes, recent_tokens))
        start = max(len(recent_text) - self._max_word_bytes, 0)
        text = recent_text + get_token_bytes(token)
        # One alternation of all words would retry each common prefix at every offset.
        return not any(patterns[word].search(text, start) for word in patterns if word in text)


def expand_biases(
    biases: Collection[LogitBias], tokenizer: Tokenizer
) -> list[tuple[int, LogitBias]]:
    """Pair each bias with every token id that it applies to."""
    character_count = sum(len(bias.token) for bias in biases if isinstance(bias.token, str))
    if character_count > MAX_BIAS_CHARACTERS:
        message = (
            f"must hold at most {MAX_BIAS_CHARACTERS} characters of text, got {character_count}"
        )
        raise InvalidRequest(message, field="bias")
    pairs = [
        (token, bias)
        for bias in biases
        for token in (tokenizer.encode(bias.token) if isinstance(bias.token, str) else [bias.token])
    ]
    tokenizer.validate_token_ids((token for token, _ in pairs), "bias")
    return pairs


def _count_bitmask_bits(vocab_size: int) -> int:
    """Round `vocab_size` up to a multiple of 32, the word size of llguidance's bitmasks."""
    return (vocab_size + 31) // 32 * 32


def _compile_bad_words(words: tuple[str, ...]) -> dict[bytes, re.Pattern[bytes]]:
    """Return each word's pattern over bytes, so that it is banned in every tokenization."""
    if len(words) > MAX_BAD_WORDS:
        message = f"must contain at most {MAX_BAD_WORDS} words, got {len(words)}"
        raise InvalidRequest(message, field="bad_words")
    patterns = {}
    for word in map(str.encode, words):
        if not 0 < len(word) <= MAX_BAD_WORD_BYTES:
            message = (
                f"must contain words of 1 to {MAX_BAD_WORD_BYTES} bytes, got {len(word)} bytes"
            )
            raise InvalidRequest(message, field="bad_words")
        # A word boundary is required at each end that is an ASCII letter or digit, so `cat` does
        # not ban `concat`. A word that ends the text so far counts as being at a boundary.
        left_boundary = rb"\b" if word[:1].isalnum() else b""
        right_boundary = rb"\b" if word[-1:].isalnum() else b""
        patterns[word] = re.compile(left_boundary + re.escape(word) + right_boundary)
    return patterns
