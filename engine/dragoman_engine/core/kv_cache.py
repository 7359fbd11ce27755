"""Page allocation for the KV cache, with hash-based prefix caching and LRU eviction.

A full page is identified by a hash chain over the cache salt and all tokens up to the page's end,
and is shared by reference counting. A page that matches only in part is copied, so a cached prefix
is reused to the exact token. This module tracks page numbers; the device stores the tensors.
"""

from array import array
from collections import OrderedDict
from collections.abc import Callable
from hashlib import blake2b
from typing import NamedTuple

PrefixHash = bytes
"""The hash of a cache salt and a token prefix."""


def hash_page(prefix_hash: PrefixHash, tokens: list[int]) -> PrefixHash:
    """Return the hash of the prefix `prefix_hash` extended by one page's `tokens`."""
    # A cryptographic hash, because a collision would expose one client's context to another.
    return blake2b(array("I", tokens), key=prefix_hash, digest_size=32).digest()


class PartialPage(NamedTuple):
    """The page most recently written after a given prefix, and the tokens computed in it."""

    page: int
    tokens: list[int]


class PagePool:
    """A reference-counting page allocator with two indexes of cached pages.

    Full pages are indexed by the hash that includes their own tokens, for sharing. The source pages
    for partial matches are indexed by the hash of the prefix before them, for copying. An indexed
    page with no references stays cached until an allocation evicts it.
    """

    def __init__(
        self, page_count: int, page_tokens: int, copy_page: Callable[[int, int], None]
    ) -> None:
        """`copy_page(source, target)` copies one page's keys and values on the device."""
        self.page_count = page_count
        self.page_tokens = page_tokens
        self._copy_page = copy_page
        self._ref_counts = [0] * page_count
        self._free_pages = list(reversed(range(page_count)))
        self._evictable_pages: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._full_page_by_hash: dict[PrefixHash, int] = {}
        self._hash_by_full_page: dict[int, PrefixHash] = {}
        self._partial_page_by_prefix: dict[PrefixHash, PartialPage] = {}
        self._prefix_by_partial_page: dict[int, PrefixHash] = {}

    @property
    def available_page_count(self) -> int:
        return len(self._free_pages) + len(self._evictable_pages)

    def allocate_page(self) -> int:
        """Return a free page, or else evict the least recently used cached page."""
        if self._free_pages:
            page = self._free_pages.pop()
        else:
            page, _ = self._evictable_pages.popitem(last=False)
        if page in self._hash_by_full_page:
            del self._full_page_by_hash[self._hash_by_full_page.pop(page)]
        if page in self._prefix_by_partial_page:
            del self._partial_page_by_prefix[self._prefix_by_partial_page.pop(page)]
        self._ref_counts[page] = 1
        return page

    def allocate_with_partial_match(
        self, prefix_hash: PrefixHash, tokens: list[int]
    ) -> tuple[int, int]:
        """Allocate a page for the `tokens` after `prefix_hash`, and copy any cached match into it.

        Return the page and the number of leading `tokens` that are already computed in it.
        """
        source = self._partial_page_by_prefix.get(prefix_hash)
        page, match_length = self.allocate_page(), 0
        for cached_token, token in zip(source.tokens if source else (), tokens, strict=False):
            if cached_token != token:
                break
            match_length += 1
        if source and match_length:
            self._copy_page(source.page, page)
            self.cache_partial_page(page, prefix_hash, source.tokens[:match_length])
        return page, match_length

    def acquire_cached_page(self, page_hash: PrefixHash) -> int | None:
        """Add a reference to the full page cached under `page_hash`. Return None on a miss."""
        page = self._full_page_by_hash.get(page_hash)
        if page is not None:
            self._ref_counts[page] += 1
            self._evictable_pages.pop(page, None)
        return page

    def cache_full_page(self, page: int, page_hash: PrefixHash) -> None:
        """Index `page` for sharing. It must be full by the end of the next forward pass."""
        if page_hash not in self._full_page_by_hash:
            self._full_page_by_hash[page_hash] = page
            self._hash_by_full_page[page] = page_hash

    def cache_partial_page(self, page: int, prefix_hash: PrefixHash, tokens: list[int]) -> None:
        """Index `page` for copying. The keys and values of `tokens` must already be in it."""
        if previous := self._partial_page_by_prefix.get(prefix_hash):
            del self._prefix_by_partial_page[previous.page]
        self._partial_page_by_prefix[prefix_hash] = PartialPage(page, tokens)
        self._prefix_by_partial_page[page] = prefix_hash

    def release_pages(self, pages: list[int]) -> None:
        """Drop one reference to each of a sequence's `pages`."""
        # The last page is evicted first, because a lookup stops at the first page that is missing.
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            if page in self._hash_by_full_page or page in self._prefix_by_partial_page:
                self._evictable_pages[page] = None
            else:
                self._free_pages.append(page)


class PageTable:
    """One sequence's pages, and the number of its tokens whose keys and values are in them."""

    def __init__(self, pool: PagePool, cache_salt: str, tokens: list[int]) -> None:
        """`tokens` is the sequence's own append-only list, and is not copied."""
        self.pages: list[int] = []
        self.computed_token_count = 0
        self._pool = pool
        self._page_tokens = pool.page_tokens
        self._tokens = tokens
        self._prefix_hashes = [blake2b(cache_salt.encode(), digest_size=32).digest()]

    @property
    def max_capacity(self) -> int:
        """The capacity in tokens if every available page were allocated to this table."""
        return (len(self.pages) + self._pool.available_page_count) * self._page_tokens

    def acquire_cached_prefix(self, token_limit: int) -> None:
        """Fill an empty table with the cached full pages within the first `token_limit` tokens."""
        assert not self.pages
        while self.computed_token_count + self._page_tokens <= token_limit:
            page_hash = self._get_prefix_hash(len(self.pages) + 1)
            if (page := self._pool.acquire_cached_page(page_hash)) is None:
                return
            self.pages.append(page)
            self.computed_token_count += self._page_tokens

    def copy_partial_page(self, token_limit: int) -> None:
        """Allocate the page after the shared ones, with a copy of any cached partial match."""
        prefix_hash, tokens = self._get_next_page(token_limit)
        page, match_length = self._pool.allocate_with_partial_match(prefix_hash, tokens)
        self.pages.append(page)
        self.computed_token_count += match_length

    def hash_next_page(self, token_limit: int) -> PrefixHash:
        """Return the hash of the next page to compute, ignoring tokens past `token_limit`."""
        return hash_page(*self._get_next_page(token_limit))

    def reserve_tokens(self, token_count: int) -> None:
        """Allocate pages until the table has capacity for `token_count` tokens in total."""
        while len(self.pages) * self._page_tokens < token_count:
            self.pages.append(self._pool.allocate_page())

    def mark_computed(self, token_count: int) -> None:
        """Set `computed_token_count`, and cache the pages that are full after this step."""
        page_tokens = self._page_tokens
        for index in range(self.computed_token_count // page_tokens, token_count // page_tokens):
            self._pool.cache_full_page(self.pages[index], self._get_prefix_hash(index + 1))
        self.computed_token_count = token_count

    def cache_partial_pages(self, start: int) -> None:
        """Index for copying the pages that a finished forward pass wrote from position `start`."""
        page_tokens, end = self._page_tokens, self.computed_token_count
        for page_start in range(start - start % page_tokens, end, page_tokens):
            index = page_start // page_tokens
            tokens = self._tokens[page_start : min(page_start + page_tokens, end)]
            self._pool.cache_partial_page(self.pages[index], self._get_prefix_hash(index), tokens)

    def release_pages(self) -> None:
        self._pool.release_pages(self.pages)
        self.pages = []
        self.computed_token_count = 0

    def _get_next_page(self, token_limit: int) -> tuple[PrefixHash, list[int]]:
        """Return the prefix hash and the tokens of the next page to compute."""
        index = min(self.computed_token_count, token_limit) // self._page_tokens
        start = index * self._page_tokens
        end = min(start + self._page_tokens, token_limit)
        return self._get_prefix_hash(index), self._tokens[start:end]

    def _get_prefix_hash(self, page_count: int) -> PrefixHash:
        """Return the memoized hash of the cache salt and the first `page_count` pages."""
        for index in range(len(self._prefix_hashes) - 1, page_count):
            tokens = self._tokens[index * self._page_tokens : (index + 1) * self._page_tokens]
            self._prefix_hashes.append(hash_page(self._prefix_hashes[-1], tokens))
        return self._prefix_hashes[page_count]
