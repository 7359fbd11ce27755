"""The page allocator and the prefix cache, checked against a reference model."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from dragoman_engine.core.kv_cache import PagePool, PageTable

PAGE_COUNT = 5
PAGE_TOKENS = 3

# Small domains, so that cache hits and key collisions are frequent.
HASHES = st.sampled_from([b"a", b"b", b"c"])
PAGE_CONTENTS = st.lists(st.integers(0, 1), min_size=1, max_size=PAGE_TOKENS)


def count_common_prefix(first, second):
    length = min(len(first), len(second))
    return next((index for index in range(length) if first[index] != second[index]), length)


class PagePoolMachine(RuleBasedStateMachine):
    """Applies each operation to a `PagePool` and to a model of plain lists and dicts."""

    def __init__(self):
        super().__init__()
        self.copies = []
        self.pool = PagePool(PAGE_COUNT, PAGE_TOKENS, lambda *pages: self.copies.append(pages))
        self.references = []  # One entry per reference to a page.
        self.free_pages = set(range(PAGE_COUNT))
        self.eviction_order = []
        self.full_pages = {}  # hash -> page
        self.partial_pages = {}  # prefix hash -> (page, tokens)
        self.prefix_by_page = {}  # A page follows the same prefix until it is reallocated.

    def has_available_page(self):
        return bool(self.free_pages or self.eviction_order)

    def is_cached(self, page):
        partial_pages = [cached_page for cached_page, _ in self.partial_pages.values()]
        return page in self.full_pages.values() or page in partial_pages

    def check_allocation(self, page):
        """A free page is allocated first, then the least recently released cached page."""
        if self.free_pages:
            assert page in self.free_pages
            self.free_pages.remove(page)
        else:
            assert page == self.eviction_order.pop(0)
        self.full_pages = {key: value for key, value in self.full_pages.items() if value != page}
        self.partial_pages = {
            prefix: entry for prefix, entry in self.partial_pages.items() if entry[0] != page
        }
        self.prefix_by_page.pop(page, None)
        self.references.append(page)

    @precondition(has_available_page)
    @rule()
    def allocate_page(self):
        self.check_allocation(self.pool.allocate_page())

    @precondition(has_available_page)
    @rule(prefix=HASHES, tokens=PAGE_CONTENTS)
    def allocate_with_partial_match(self, prefix, tokens):
        source_page, cached_tokens = self.partial_pages.get(prefix, (None, []))
        self.copies.clear()
        page, match_length = self.pool.allocate_with_partial_match(prefix, tokens)
        self.check_allocation(page)
        assert match_length == count_common_prefix(cached_tokens, tokens)
        assert self.copies == ([(source_page, page)] if match_length else [])
        if match_length:
            self.partial_pages[prefix] = page, tokens[:match_length]
            self.prefix_by_page[page] = prefix

    @rule(page_hash=HASHES)
    def acquire_cached_page(self, page_hash):
        page = self.pool.acquire_cached_page(page_hash)
        assert page == self.full_pages.get(page_hash)
        if page is not None:
            self.references.append(page)
            if page in self.eviction_order:
                self.eviction_order.remove(page)

    @precondition(lambda self: self.references)
    @rule(data=st.data(), page_hash=HASHES)
    def cache_full_page(self, data, page_hash):
        page = data.draw(st.sampled_from(self.references))
        if page not in self.full_pages.values():  # A page has one content, and so one hash.
            self.pool.cache_full_page(page, page_hash)
            self.full_pages.setdefault(page_hash, page)

    @precondition(lambda self: self.references)
    @rule(data=st.data(), prefix=HASHES, tokens=PAGE_CONTENTS)
    def cache_partial_page(self, data, prefix, tokens):
        page = data.draw(st.sampled_from(self.references))
        prefix = self.prefix_by_page.setdefault(page, prefix)
        self.pool.cache_partial_page(page, prefix, tokens)
        self.partial_pages[prefix] = page, tokens

    @precondition(lambda self: self.references)
    @rule(data=st.data())
    def release_pages(self, data):
        pages = data.draw(st.lists(st.sampled_from(self.references), min_size=1, unique=True))
        self.pool.release_pages(pages)
        for page in reversed(pages):
            self.references.remove(page)
            if page in self.references:
                continue
            if self.is_cached(page):
                self.eviction_order.append(page)
            else:
                self.free_pages.add(page)

    @invariant()
    def check_available_count(self):
        assert self.pool.available_page_count == PAGE_COUNT - len(set(self.references))


class PageTableMachine(RuleBasedStateMachine):
    """Runs sequences over a simulated KV cache, in which a slot stores its entire context."""

    def __init__(self):
        super().__init__()
        self.slots = [[None] * PAGE_TOKENS for _ in range(PAGE_COUNT)]
        self.pool = PagePool(PAGE_COUNT, PAGE_TOKENS, self.copy_page)
        self.sequences = []  # (page table, salt, tokens)

    def copy_page(self, source, target):
        self.slots[target] = list(self.slots[source])

    @rule(salt=st.sampled_from("ab"), tokens=st.lists(st.integers(0, 1), min_size=1, max_size=8))
    def admit_sequence(self, salt, tokens):
        table = PageTable(self.pool, salt, tokens)
        table.acquire_cached_prefix(len(tokens) - 1)
        if table.max_capacity < len(tokens):
            table.release_pages()
            return
        table.copy_partial_page(len(tokens) - 1)
        table.reserve_tokens(len(tokens))
        assert table.computed_token_count < len(tokens)
        self.sequences.append((table, salt, tokens))

    @precondition(lambda self: self.sequences)
    @rule(data=st.data(), chunk_size=st.integers(1, 8), next_token=st.integers(0, 1))
    def run_step(self, data, chunk_size, next_token):
        table, salt, tokens = data.draw(st.sampled_from(self.sequences))
        if table.computed_token_count == len(tokens) < table.max_capacity:
            tokens.append(next_token)
            table.reserve_tokens(len(tokens))
        start = table.computed_token_count
        end = min(start + chunk_size, len(tokens))
        table.mark_computed(end)
        ref_counts = Counter(page for other, _, _ in self.sequences for page in other.pages)
        for position in range(start, end):
            page = table.pages[position // PAGE_TOKENS]
            assert ref_counts[page] == 1, "a shared page must not be written"
            self.slots[page][position % PAGE_TOKENS] = salt, tokens[: position + 1]
        table.cache_partial_pages(start)

    @precondition(lambda self: self.sequences)
    @rule(data=st.data())
    def release_sequence(self, data):
        table, _, _ = self.sequences.pop(data.draw(st.integers(0, len(self.sequences) - 1)))
        table.release_pages()

    @invariant()
    def check_computed_slots(self):
        for table, salt, tokens in self.sequences:
            for position in range(table.computed_token_count):
                slot = self.slots[table.pages[position // PAGE_TOKENS]][position % PAGE_TOKENS]
                assert slot == (salt, tokens[: position + 1])

    @invariant()
    def check_available_count(self):
        used_pages = {page for table, _, _ in self.sequences for page in table.pages}
        assert self.pool.available_page_count == PAGE_COUNT - len(used_pages)


TestPagePool = PagePoolMachine.TestCase
TestPageTable = PageTableMachine.TestCase
TestPagePool.settings = TestPageTable.settings = settings(max_examples=60, stateful_step_count=50)
