"""Token masks and value endings for patterns with backreferences.

llguidance over-approximates a backreference by the language of its group. Where the pattern allows
only a few next characters, as it does inside a backreference, the mask is restricted to them.

Elsewhere the model cannot know what the pattern still requires: `(\\w+)\\1` accepts any word as a
prefix, and almost none as a match. So if the model ends the value too early, the engine injects the
missing text.
"""

from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from dragoman.grammar.ir.budget import BudgetExceeded
from dragoman.grammar.runtime.matcher import Matcher
from dragoman.grammar.runtime.prefix_cursor import PrefixCursor
from dragoman.text.tokenizer import Tokenizer
from dragoman_engine.constraints.token_healing import TokenIds
from dragoman_engine.constraints.vocabulary_index import VocabularyIndex
from dragoman_engine.sampler.params import TokenBitmask, is_token_allowed

MAX_EXPANDED_PREFIXES = 256
"""The budget of one mask. The guards validate the tokens that extend an unexpanded prefix."""

Successors = Sequence[tuple[bytes, PrefixCursor | None]]
"""The bytes that may come next, each with its cursor, or with None if it is not to be expanded."""


def refine_bitmask(
    bitmask: TokenBitmask, cursor: PrefixCursor, index: VocabularyIndex
) -> TokenBitmask:
    """Return llguidance's `bitmask`, adjusted to the text that the groups have captured."""
    try:
        successors: Successors | None = cursor.list_successors()
        if successors is None:
            successors = _expand_last_free_character(bitmask, cursor, index)
        if successors is None:
            return _allow_terminator(bitmask, cursor, index)
        return bitmask & index.build_bitmask(_iter_viable_tokens(successors, index))
    except BudgetExceeded:
        return bitmask


def list_value_endings(token: int, matcher: Matcher, tokenizer: Tokenizer) -> list[list[int]]:
    """If the rejected `token` ends the current value, return valid endings in order of preference.

    An ending that replaces an EOS token does not include one.
    """
    cursor = matcher.get_prefix_cursor()
    if not cursor or (terminator := cursor.get_terminator()) is None:
        return []
    following_text = b""
    if terminator:
        value_text, found, following_text = tokenizer.get_token_bytes(token).partition(terminator)
        if not found or value_text.endswith(b"\\"):
            return []
    elif token not in tokenizer.eos_ids:
        return []
    if not (suffix := cursor.find_value_suffix()) or suffix == terminator:
        return []
    texts = dict.fromkeys([suffix + following_text, suffix])
    return [tokenizer.llguidance_tokenizer.tokenize_bytes(text) for text in texts]


def _expand_last_free_character(
    bitmask: TokenBitmask, cursor: PrefixCursor, index: VocabularyIndex
) -> Successors | None:
    """Return a successor for each first byte if the text after the next character is determined.

    At the last character of the group in `([a-z]{3})\\1`, llguidance allows thousands of tokens, of
    which about 26 are valid. Resampling would have to validate most of them.
    """
    successors: list[tuple[bytes, PrefixCursor | None]] = []
    expanded_bytes = set()
    for byte, token in index.ascii_tokens.items():
        if is_token_allowed(bitmask, token):
            expanded_bytes.add(byte)
            if successor := cursor.consume_bytes(byte):
                if not successors and successor.list_successors() is None:
                    return None
                successors.append((byte, successor))
    if not successors:
        return None
    first_bytes = (bytes([value]) for value in range(256))
    return [*successors, *((byte, None) for byte in first_bytes if byte not in expanded_bytes)]


def _iter_viable_tokens(successors: Successors, index: VocabularyIndex) -> Iterator[TokenIds]:
    """Search the prefixes of the vocabulary breadth-first, and yield the tokens that may follow."""
    yield index.find_equal_tokens(b"")
    queue = deque((b"", *successor) for successor in successors)
    remaining_expansions = MAX_EXPANDED_PREFIXES
    while queue:
        parent, added_bytes, cursor = queue.popleft()
        prefix = parent + added_bytes
        for end in range(len(parent) + 1, len(prefix) + 1):  # A token may end inside a character.
            yield index.find_equal_tokens(prefix[:end])
        if not len(extensions := index.find_tokens_with_prefix(prefix)):
            continue
        remaining_expansions -= bool(cursor)
        children = cursor.list_successors() if cursor and remaining_expansions >= 0 else None
        if children is None:
            yield extensions
        else:
            queue += ((prefix, *child) for child in children)


def _allow_terminator(
    bitmask: TokenBitmask, cursor: PrefixCursor, index: VocabularyIndex
) -> TokenBitmask:
    """Let the model end the value in free text, which it could otherwise continue indefinitely."""
    is_dense = np.count_nonzero(bitmask) > len(bitmask) // 4
    if not is_dense or (terminator := cursor.get_terminator()) is None:
        return bitmask
    return bitmask | (index.quote_bitmask if terminator else index.eos_bitmask)
