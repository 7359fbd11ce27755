"""Named character sets (POSIX classes, whitespace, Unicode properties) and case folding."""

import sys
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from functools import cache, lru_cache

import regex

from dragoman.grammar.ir.ranges import (
    MAX_CODE_POINT,
    Ranges,
    make_character_ranges,
    merge_ranges,
    parse_range_endpoints,
)

POSIX_CLASSES = {
    "alnum": parse_range_endpoints("09AZaz"),
    "alpha": parse_range_endpoints("AZaz"),
    "ascii": parse_range_endpoints("\0\x7f"),
    "blank": make_character_ranges(" \t"),
    "cntrl": parse_range_endpoints("\0\x1f\x7f\x7f"),
    "digit": parse_range_endpoints("09"),
    "graph": parse_range_endpoints("!~"),
    "lower": parse_range_endpoints("az"),
    "print": parse_range_endpoints(" ~"),
    "punct": parse_range_endpoints("!/:@[`{~"),
    "space": make_character_ranges(" \t\n\v\f\r"),
    "upper": parse_range_endpoints("AZ"),
    "word": parse_range_endpoints("09AZ__az"),
    "xdigit": parse_range_endpoints("09AFaf"),
}

_COMMON_WHITESPACE = (
    *make_character_ranges(" \t\n\v\f\r\xa0\u1680\u2028\u2029\u202f\u205f\u3000"),
    (0x2000, 0x200A),
)
UNICODE_WHITESPACE = merge_ranges(_COMMON_WHITESPACE + make_character_ranges("\x85"))
ECMA_WHITESPACE = merge_ranges(_COMMON_WHITESPACE + make_character_ranges("\ufeff"))
ECMA_LINE_TERMINATORS = make_character_ranges("\n\r\u2028\u2029")


@lru_cache(maxsize=256)
def get_property_ranges(name: str) -> Ranges | None:
    """Return the code points that have the Unicode property `name`, or None if it is unknown."""
    try:
        pattern = regex.compile(rf"\p{{{name}}}+", cache_pattern=False)
    except regex.error, ArithmeticError:  # `regex` parses a value such as `nv=1e999` as a number.
        return None
    runs = pattern.finditer(_join_all_code_points())
    return merge_ranges((run.start(), run.end() - 1) for run in runs)


def find_case_variants(ranges: Ranges) -> list[tuple[int, int]]:
    """Return one range for each case variant of each cased character in `ranges`."""
    cased_code_points, variants = _build_case_table()
    return [
        (variant, variant)
        for low, high in ranges
        for code_point in cased_code_points[
            bisect_left(cased_code_points, low) : bisect_right(cased_code_points, high)
        ]
        for variant in variants[code_point]
    ]


def _join_all_code_points() -> str:
    """Return the string whose character at each index has that code point."""
    encoded = array("I", range(MAX_CODE_POINT + 1)).tobytes()
    return encoded.decode(f"utf-32-{sys.byteorder[0]}e", "surrogatepass")


@cache
def _build_case_table() -> tuple[list[int], dict[int, list[int]]]:
    """Return the sorted cased code points, and the case equivalence class of each.

    As in ECMAScript, ASCII folds only to ASCII: `(?i)k` does not match the Kelvin sign.
    """
    case_classes = defaultdict(list)
    for character in map(chr, range(0x1F000)):
        if (upper := character.upper()) != character.lower():
            folded = upper.lower() if len(upper) == 1 else character.lower()
            case_classes[folded, character.isascii()].append(ord(character))
    variants = {code_point: members for members in case_classes.values() for code_point in members}
    return sorted(variants), variants
