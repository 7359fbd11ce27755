"""Character sets, represented as sorted, disjoint, inclusive ranges of code points."""

from collections.abc import Iterable

Range = tuple[int, int]
Ranges = tuple[Range, ...]

MAX_CODE_POINT = 0x10FFFF
SURROGATES = (0xD800, 0xDFFF)


def invert_ranges(ranges: Iterable[Range]) -> Ranges:
    """Return the complement of `ranges`. The result never contains a surrogate."""
    complement = []
    start = 0
    for low, high in sorted([*ranges, SURROGATES, (MAX_CODE_POINT + 1, MAX_CODE_POINT + 1)]):
        if low > start:
            complement.append((start, low - 1))
        start = max(start, high + 1)
    return tuple(complement)


def merge_ranges(ranges: Iterable[Range]) -> Ranges:
    """Sort `ranges`, merge those that overlap or are adjacent, and remove the surrogates."""
    return invert_ranges(invert_ranges(ranges))


def subtract_ranges(ranges: Ranges, excluded: Ranges) -> Ranges:
    return invert_ranges(invert_ranges(ranges) + excluded)


def intersect_ranges(left: Ranges, right: Ranges) -> Ranges:
    return subtract_ranges(left, invert_ranges(right))


def parse_range_endpoints(endpoints: str) -> Ranges:
    """Parse pairs of first and last characters: `"09AZ"` is `[0-9A-Z]`."""
    return merge_ranges(zip(map(ord, endpoints[::2]), map(ord, endpoints[1::2]), strict=True))


def make_character_ranges(characters: str) -> Ranges:
    return merge_ranges((code, code) for code in map(ord, characters))
