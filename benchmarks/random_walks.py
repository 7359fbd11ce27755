"""Generate text from a grammar by a random walk over a byte-level Matcher. The tests use it too."""

import ctypes
from functools import lru_cache
from itertools import chain

from dragoman.grammar.runtime.matcher import BYTE_TOKENIZER

NON_PUNCTUATION_BYTES = bytes(set(range(256)) - set(b'",:]}'))
"""Often avoided, because a walk would otherwise use all its choices inside its first string."""
NON_ASCII_BYTES = bytes(range(128, 256))


class DeadEnd(Exception):
    """The matcher accepts no further byte, and the text is not complete."""


def get_allowed_bytes(matcher):
    """Return the bytes that the matcher's token bitmask allows next, in ascending order."""
    bitmask = ctypes.create_string_buffer(-(-BYTE_TOKENIZER.vocab_size // 32) * 4)
    matcher.fill_mask(ctypes.addressof(bitmask), len(bitmask))
    return _decode_bitmask(bitmask.raw)


@lru_cache(maxsize=1024)
def _decode_bitmask(bitmask):
    bits = int.from_bytes(bitmask, "little")
    return bytes(byte for byte in range(256) if bits >> byte & 1)


def generate_random_text(matcher, random, max_choice_count):
    """Advance `matcher` by random bytes, and return them.

    Only a position that allows several bytes counts towards `max_choice_count`.
    """
    text = bytearray()
    while max_choice_count and not matcher.is_terminated:
        allowed = get_allowed_bytes(matcher)
        max_choice_count -= len(allowed) > 1
        avoided = random.choices((NON_PUNCTUATION_BYTES, NON_ASCII_BYTES, b""), (3, 6, 1))[0]
        preferred = allowed.translate(None, avoided) or allowed
        # A guard can reject a byte that the bitmask allows, so all allowed bytes are the fallback.
        candidates = chain(random.choices(preferred, k=3) if preferred else (), allowed)
        if (byte := next(filter(matcher.consume_token, candidates), None)) is not None:
            text.append(byte)
        elif matcher.is_accepting:
            break
        else:
            raise DeadEnd(bytes(text))
    return bytes(text)
