"""Token healing: avoids non-canonical tokenizations of punctuation that a grammar would cause.

A model that predicts a line break after `[` samples the token ` [`. If the grammar then allows only
`"` or `]`, the output contains ` [` followed by `"`. The model has seen that text only as the
single token ` ["`, so the quality of the following output drops.

A punctuation token is partial if, for every byte that the grammar allows after it, the token
extended by that byte is also an allowed token. A partial token is rejected, and one of the tokens
that start with its text is sampled instead, so every text remains reachable. `ConstraintState`
exempts tokens that have a logit bias.
"""

import re

import numpy as np
from numpy.typing import NDArray

from dragoman.grammar.runtime.matcher import Matcher
from dragoman.text.tokenizer import Tokenizer
from dragoman_engine.sampler.params import TokenBitmask, is_token_allowed

TokenIds = NDArray[np.intp]
NO_TOKENS: TokenIds = np.empty(0, np.intp)

# A subword is never partial: `p` + `urs` + `er` may be canonical although `pu` is a token.
_PUNCTUATION = re.compile(rb"[^A-Za-z0-9\x80-\xff]+")


class TokenHealer:
    """An index from each punctuation token to the tokens that extend it, built per vocabulary."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        special_tokens = {*tokenizer.special_tokens.values(), *tokenizer.eos_ids}
        texts = [
            b"" if token in special_tokens else tokenizer.get_token_bytes(token)
            for token in range(tokenizer.vocab_size)
        ]
        punctuation_tokens = {
            text: token for token, text in enumerate(texts) if _PUNCTUATION.fullmatch(text)
        }
        self._first_bytes = [text[:1] for text in texts]
        # Keyed by punctuation token, then by the added byte.
        self._one_byte_extensions: dict[int, dict[bytes, int]] = {}
        extensions: dict[int, list[int]] = {}
        for token, text in enumerate(texts):
            if (prefix_token := punctuation_tokens.get(text[:-1])) is not None:
                self._one_byte_extensions.setdefault(prefix_token, {})[text[-1:]] = token
            leading_punctuation = _PUNCTUATION.match(text[:-1])
            for index in range(leading_punctuation.end() if leading_punctuation else 0):
                if (prefix_token := punctuation_tokens.get(text[: index + 1])) is not None:
                    extensions.setdefault(prefix_token, []).append(token)
        self._extensions = {token: np.array(ids, np.intp) for token, ids in extensions.items()}

    def get_extensions(self, partial_token: int) -> TokenIds:
        """Return the tokens that have the text of `partial_token` as a proper prefix."""
        return self._extensions[partial_token]

    def is_partial_token(self, token: int, matcher: Matcher, bitmask: TokenBitmask) -> bool:
        """Return whether `token`, sampled under `bitmask`, is partial. `matcher` is restored."""
        extension_bytes = {
            byte
            for byte, extension in self._one_byte_extensions.get(token, {}).items()
            if is_token_allowed(bitmask, extension)
        }
        if not extension_bytes or not matcher.consume_token(token):
            return False
        next_bitmask = np.empty_like(bitmask)
        matcher.fill_mask(next_bitmask.ctypes.data, next_bitmask.nbytes)
        # A dense bitmask indicates free text, where the grammar does not determine what follows.
        is_dense = np.count_nonzero(next_bitmask) > len(next_bitmask) // 4
        is_unrestricted = matcher.is_accepting or is_dense
        matcher.rollback(1)
        if is_unrestricted:
            return False
        next_tokens = np.flatnonzero(np.unpackbits(next_bitmask, bitorder="little").view(bool))
        return all(self._first_bytes[next_token] in extension_bytes for next_token in next_tokens)
