"""Writes `Z` where the model would end a time without the offset that its format requires.

With the closing quote masked, the model's next choice is often `-` or `+`, and it then invents an
offset. So the quote stays in the mask, and if it is sampled, `Z` is resampled in its position.
"""

import re

from dragoman.grammar.runtime.matcher import Matcher
from dragoman_engine.constraints.token_healing import NO_TOKENS, TokenIds
from dragoman_engine.constraints.vocabulary_index import VocabularyIndex
from dragoman_engine.sampler.params import TokenBitmask, is_token_allowed

_LOCAL_TIME = re.compile(rb'"(?:\d{4}-\d\d-\d\d[Tt])?\d\d:\d\d:\d\d(?:\.\d{1,12})?\Z')
_MAX_LOCAL_TIME_BYTES = 33


class TimeOffsetRule:
    """Detects the position after the seconds of a JSON string that requires an offset."""

    def __init__(self, index: VocabularyIndex) -> None:
        self._index = index
        self._utc_token = int(next(iter(index.find_equal_tokens(b"Z")), 0))
        self._other_letter_token = int(next(iter(index.find_equal_tokens(b"Y")), 0))

    def refine_bitmask(self, matcher: Matcher, bitmask: TokenBitmask) -> TokenBitmask:
        """Add the closing quote to `bitmask` if only the missing offset excludes it."""
        quote_bitmask = self._index.quote_bitmask
        if self._is_offset_next(matcher, bitmask) and not (bitmask & quote_bitmask).any():
            return bitmask | quote_bitmask
        return bitmask

    def get_substitutes(self, token: int, matcher: Matcher, bitmask: TokenBitmask) -> TokenIds:
        """Return the tokens that start with `Z` if the rejected `token` ends a local time."""
        is_quote = is_token_allowed(self._index.quote_bitmask, token)
        if is_quote and self._is_offset_next(matcher, bitmask):
            return self._index.find_tokens_with_prefix(b"Z")
        return NO_TOKENS

    def _is_offset_next(self, matcher: Matcher, bitmask: TokenBitmask) -> bool:
        """Return whether the output ends with a local time, and `bitmask` allows `Z` after it.

        A mask that also allows `Y` is that of free text, where `Z` is an ordinary letter.
        """
        return (
            is_token_allowed(bitmask, self._utc_token)
            and not is_token_allowed(bitmask, self._other_letter_token)
            and bool(_LOCAL_TIME.search(matcher.decode_last_tokens(_MAX_LOCAL_TIME_BYTES)))
        )
