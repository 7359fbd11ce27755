"""Regular languages for numeric ranges, exact to the last digit and of bounded length.

A range is converted to fixed-point integers, and decomposed into blocks with a common digit prefix.
"""

import math
import re
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from dragoman.contract.grammar_spec import Alternatives, Chars, Literal, Node, Repeat, Sequence
from dragoman.grammar.ir import make_complement, make_intersection
from dragoman.grammar.ir.ranges import MAX_CODE_POINT, Range
from dragoman.grammar.json_schema.layout import make_preprinted_lexeme
from dragoman.grammar.json_schema.normal_form import Bound, NumberSchema
from dragoman.grammar.json_schema.values import format_positional
from dragoman.grammar.regex.compiler import parse_regex

DEFAULT_INTEGER_DIGITS = 24
DEFAULT_FRACTION_DIGITS = 20
MAX_DIGITS = 400
"""Each default digit limit is raised up to this value if a bound needs more digits."""

_MAX_EFFECTIVE_BOUND = 10**80
"""A larger outer bound stands for "unbounded", and does not raise the digit limit."""
_NEAR_MAX_FLOAT = Decimal("1e308")
_SCIENTIFIC = parse_regex(r"[1-9](\.\d{1,20})?[eE][+-]?(\d\d?|[12]\d\d|30[0-7])").tree
_INTEGER = parse_regex(r"-?\d+(\.0+)?").tree
_ZERO = parse_regex(r"-?0(\.0+)?").tree
_DIGIT = Chars(((ord("0"), ord("9")),))


class SteppedRange(NamedTuple):
    """The multiples of `step` from `low` to `high` inclusive, all in units of `10**-scale`."""

    low: int
    high: int
    step: int
    scale: int

    @staticmethod
    def from_disjunct(disjunct: NumberSchema) -> SteppedRange:
        return _build_stepped_range(disjunct.lower, disjunct.upper, disjunct.multiple_of)

    @property
    def size(self) -> int:
        return max((self.high - self.low) // self.step + 1, 0)

    def can_represent(self, text: str) -> bool:
        """Return whether the number `text` is within the bounds and the scale, ignoring `step`."""
        units: Fraction = Fraction(text) * 10**self.scale
        return units.denominator == 1 and self.low <= units <= self.high

    def to_decimal(self, units: int) -> Decimal:
        return Decimal(f"{units}e-{self.scale}")

    def iter_values(self) -> Iterator[Decimal]:
        return map(self.to_decimal, range(self.low, self.high + 1, self.step))


class MultipleOfLexeme:
    """A `Lexeme` that accepts only the prefixes of numbers in a range. The state is the prefix."""

    start = ""

    def __init__(self, numbers: SteppedRange) -> None:
        self._numbers = numbers
        fraction = rf"(?:(\.)([0-9]{{0,{numbers.scale}}}))?" if numbers.scale else "()()"
        self._prefix_regex = re.compile(rf"(-?)(?:(0|[1-9][0-9]*){fraction})?")

    def step(self, state: str, character: str) -> str | None:
        return (
            None if next(self.iter_suffixes(state + character), None) is None else state + character
        )

    def is_accepting(self, state: str) -> bool:
        return next(self.iter_suffixes(state), None) == ""

    def can_continue(self, state: str) -> bool:
        return True

    def iter_suffixes(self, state: str, first: Range = (0, MAX_CODE_POINT)) -> Iterator[str]:
        if first[0] or not (match := self._prefix_regex.fullmatch(state)):
            return
        sign, integer, point, fraction = match.groups("")
        low, high, step, scale = self._numbers
        low, high = (max(-high, not scale), -low) if sign else (max(low, 0), high)
        # The magnitudes with this digit prefix are the `block_size` from `prefix * block_size` on.
        prefix, block_size = int(integer + fraction or 0), 10 ** (scale - len(fraction))
        block_size = block_size if integer else max(high + 1, 1)
        while prefix * block_size <= high:
            first_multiple = -(-max(prefix * block_size, low) // step) * step
            for units in range(first_multiple, min((prefix + 1) * block_size, high + 1), step):
                text = sign + format_positional(self._numbers.to_decimal(units))
                yield text[len(state) :] or "0" * state.endswith(".")
            if point or not prefix:
                break
            block_size *= 10
        if not state and self._numbers.low < 0:
            yield from ("-" + suffix for suffix in self.iter_suffixes("-"))


@lru_cache(maxsize=256)
def _build_stepped_range(lower: Bound, upper: Bound, multiple_of: Decimal | None) -> SteppedRange:
    finite_bounds = [bound.value for bound in (lower, upper) if bound.value.is_finite()]
    scale = min(
        _count_fraction_digits(multiple_of)
        if multiple_of
        else max([DEFAULT_FRACTION_DIGITS, *map(_count_fraction_digits, finite_bounds)]),
        MAX_DIGITS,
    )
    step = max(int(Fraction(multiple_of or 0) * 10**scale), 1)
    magnitudes = (abs(bound) for bound in finite_bounds if abs(bound) < _MAX_EFFECTIVE_BOUND)
    digit_counts = [
        bound.adjusted() + 2 for bound in (lower.value, -upper.value, *magnitudes) if bound > 0
    ]
    max_units = 10 ** (min(max([DEFAULT_INTEGER_DIGITS, *digit_counts]), MAX_DIGITS) + scale) - 1
    negated_lower = Bound(lower.value.copy_negate(), lower.is_exclusive)
    low = -(_scale_upper_bound(negated_lower, scale, max_units) // step) * step
    high = _scale_upper_bound(upper, scale, max_units) // step * step
    return SteppedRange(low, high, step, scale)


def build_number_lexeme(disjunct: NumberSchema) -> Node:
    """Return a lexeme for the numbers within the bounds and the scale, ignoring the step."""
    is_continuous = not (disjunct.multiple_of or disjunct.excludes_integers)
    lower, upper = disjunct.lower.value, disjunct.upper.value
    allows_all_positive = is_continuous and lower <= 0 and upper >= _NEAR_MAX_FLOAT
    allows_all_negative = is_continuous and upper >= 0 and lower <= -_NEAR_MAX_FLOAT
    return _build_range_lexeme(
        SteppedRange.from_disjunct(disjunct),
        allows_all_positive,
        allows_all_negative,
        disjunct.excludes_integers,
    )


@lru_cache(maxsize=256)
def _build_range_lexeme(
    numbers: SteppedRange,
    allows_all_positive: bool,
    allows_all_negative: bool,
    excludes_integers: bool,
) -> Node:
    low, high, _, scale = numbers
    # A range that starts just after zero needs one block per fraction digit. It is smaller to
    # include zero and subtract it afterwards.
    excluded = (
        _INTEGER if excludes_integers else _ZERO if scale and (low == 1 or high == -1) else None
    )
    if excluded and scale:
        low, high = 0 if low == 1 else low, 0 if high == -1 else high
    min_negative_magnitude = 0 if scale else 1
    positive = [*_decompose_range(max(low, 0), high, scale), *[_SCIENTIFIC] * allows_all_positive]
    negative = [
        *_decompose_range(max(-high, min_negative_magnitude), -low, scale),
        *[_SCIENTIFIC] * allows_all_negative,
    ]
    tree: Node = Alternatives(tuple(positive))
    if positive == negative and low < 0:
        tree = Sequence((Repeat(Literal("-"), 0, 1), tree))
    elif low < 0:
        tree = Alternatives((*positive, Sequence((Literal("-"), Alternatives(tuple(negative))))))
    return make_preprinted_lexeme(
        make_intersection(tree, make_complement(excluded)) if excluded else tree
    )


def _count_fraction_digits(number: Decimal) -> int:
    return len(f"{number:f}".partition(".")[2].rstrip("0"))


def _scale_upper_bound(upper: Bound, scale: int, max_units: int) -> int:
    """Return the largest fixed-point value that `upper` allows, capped at `max_units`."""
    if not upper.value.is_finite():
        return max_units
    value, is_exclusive = upper
    # Stop at the adjacent float, so that a client that parses floats cannot round to the bound.
    if is_exclusive and 0 < abs(value) < 1e15:
        value, is_exclusive = Decimal(repr(math.nextafter(float(value), -math.inf))), False
    scaled = Fraction(value) * 10**scale
    return min(math.ceil(scaled) - 1 if is_exclusive else math.floor(scaled), max_units)


def _decompose_range(low: int, high: int, scale: int) -> Iterator[Node]:
    """Cover the non-negative range with blocks: a fixed prefix, a digit range, then any digits."""
    while low <= high:
        width = max(len(str(low)), scale + 1)
        if low == 10 ** (width - 1) and (max_width := len(str(high + 1)) - 1) > width:
            digits = Repeat(_DIGIT, width - scale - 1, max_width - scale - 1)
            yield Sequence((_make_digit_range(1, 9), digits, *_make_optional_fraction(scale)))
            low = 10**max_width
            continue
        text = str(low).zfill(width)
        suffix_length = min(width - len(text.rstrip("0")), width - 1, len(str(high - low + 1)) - 1)
        first_digit = int(text[width - suffix_length - 1])
        last_digit = min(first_digit + (high - low + 1) // 10**suffix_length - 1, 9)
        yield from _build_block(
            text[: width - suffix_length - 1], first_digit, last_digit, width - scale, scale
        )
        low += (last_digit - first_digit + 1) * 10**suffix_length


def _build_block(
    prefix: str, first_digit: int, last_digit: int, integer_digit_count: int, scale: int
) -> Iterator[Node]:
    digit_range = _make_digit_range(first_digit, last_digit)
    if len(prefix) < integer_digit_count:
        suffix_length = integer_digit_count - len(prefix) - 1
        suffix = [Repeat(_DIGIT, suffix_length, suffix_length)] if suffix_length else []
        literal = [Literal(prefix)] if prefix else []
        yield Sequence((*literal, digit_range, *suffix, *_make_optional_fraction(scale)))
        return
    integer, fraction = prefix[:integer_digit_count], prefix[integer_digit_count:]
    suffix_length = scale - len(fraction) - 1
    suffix = [Repeat(_DIGIT, 0, suffix_length)] if suffix_length else []
    yield Sequence((Literal(f"{integer}.{fraction}"), digit_range, *suffix))
    if first_digit == 0:  # The block's lowest number may omit its trailing zeros.
        if trimmed := fraction.rstrip("0"):
            zeros = Repeat(Literal("0"), 0, scale - len(trimmed))
            yield Sequence((Literal(f"{integer}.{trimmed}"), zeros))
        else:
            zero_fraction = Sequence((Literal("."), Repeat(Literal("0"), 1, scale)))
            yield Sequence((Literal(integer), Repeat(zero_fraction, 0, 1)))


def _make_digit_range(first_digit: int, last_digit: int) -> Node:
    return Chars(((ord("0") + first_digit, ord("0") + last_digit),))


def _make_optional_fraction(scale: int) -> list[Node]:
    return [Repeat(Sequence((Literal("."), Repeat(_DIGIT, 1, scale))), 0, 1)] if scale else []
