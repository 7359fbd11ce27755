"""Base class of the recursive-descent parsers for regexes, GBNF and Lark."""

import re
from collections.abc import Callable
from typing import NoReturn

from dragoman.contract.errors import InvalidConstraint
from dragoman.contract.grammar_spec import Node
from dragoman.grammar.ir import make_repeat
from dragoman.grammar.ir.ranges import MAX_CODE_POINT
from dragoman.grammar.regex.limits import check_limit

MAX_REPEAT_COUNT = 10_000

SURROGATE = re.compile("[\ud800-\udfff]")
_LOW_SURROGATE_ESCAPE = re.compile(r"\\u([dD][c-fC-F][0-9a-fA-F]{2})")
_HEX_ESCAPE = re.compile(
    r"[xu]\{([0-9a-fA-F]{1,8})\}|x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})"
)
_QUANTIFIER_BOUNDS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_MESSAGE_EXCERPT_LENGTH = 200


class Scanner:
    """Tracks an offset in source text, reports errors by location and enforces parser limits."""

    expected_syntax: str
    """Completes the error prefix "is not ...", for example "valid GBNF"."""
    max_characters: int
    max_nesting_depth: int

    def __init__(self, text: str) -> None:
        check_limit("characters", len(text), self.max_characters)
        self.text = text
        self.offset = 0
        self.repeat_product = 1
        """The largest product of nested repetition counts in the item being parsed."""
        self.nesting_depth = 0
        if surrogate := SURROGATE.search(text):
            self.raise_error("unpaired surrogate", surrogate.start())

    def format_location(self, offset: int) -> str:
        line = self.text.count("\n", 0, offset) + 1
        column = offset - self.text.rfind("\n", 0, offset)
        return f"line {line}, column {column}"

    def raise_error(self, message: str, offset: int | None = None) -> NoReturn:
        """Raise InvalidConstraint located at `offset`, which defaults to the current offset."""
        location = self.format_location(self.offset if offset is None else offset)
        if len(message) > 2 * _MESSAGE_EXCERPT_LENGTH:  # A quoted name can have any length.
            message = f"{message[:_MESSAGE_EXCERPT_LENGTH]}...{message[-_MESSAGE_EXCERPT_LENGTH:]}"
        raise InvalidConstraint(f"is not {self.expected_syntax}: {location}: {message}")

    def raise_expected(self, expected: str) -> NoReturn:
        actual = self.text[self.offset : self.offset + 1]
        self.raise_error(f"expected {expected}, got {repr(actual) if actual else 'end of input'}")

    def consume_text(self, expected: str) -> bool:
        """Advance past `expected` if it is next in the input, and return whether it was."""
        if is_present := self.text.startswith(expected, self.offset):
            self.offset += len(expected)
        return is_present

    def consume_match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Match `pattern` at the current offset, and advance past the match if there is one."""
        if match := pattern.match(self.text, self.offset):
            self.offset = match.end()
        return match

    def consume_character(self, construct: str, start: int) -> str:
        """Return the next character. At end of input, report `construct` at `start` as unclosed."""
        if self.offset == len(self.text):
            self.raise_error(f"this {construct} is never closed", start)
        self.offset += 1
        return self.text[self.offset - 1]

    def parse_hex_escape(self) -> str | None:
        """Parse the text after the backslash of `\\x41`, `\\x{41}`, `\\u0041` or `\\U00000041`."""
        if not (match := self.consume_match(_HEX_ESCAPE)):
            return None
        code_point = int(match[match.lastindex or 0], 16)
        if 0xD800 <= code_point < 0xDC00 and (low := self.consume_match(_LOW_SURROGATE_ESCAPE)):
            code_point = 0x10000 + (code_point - 0xD800 << 10) + int(low[1], 16) - 0xDC00
        if code_point > MAX_CODE_POINT:
            self.raise_error(f"\\{match[0]} exceeds the maximum code point", match.start() - 1)
        return chr(code_point)

    def parse_nested[T](self, parse_body: Callable[[], T], closing_bracket: str, start: int) -> T:
        """Parse the body and the `closing_bracket` of the group that opens at `start`."""
        if self.nesting_depth == self.max_nesting_depth:
            self.raise_error(f"groups may nest at most {self.max_nesting_depth} deep", start)
        self.nesting_depth += 1
        body = parse_body()
        if not self.consume_text(closing_bracket):
            self.raise_error(f"this {self.text[start]} is never closed", start)
        self.nesting_depth -= 1
        return body

    def apply_quantifier(self, item: Node, quantifier: re.Match[str]) -> Node:
        """Return the repetition of `item` that `quantifier` specifies.

        `quantifier` has either an `operator` group, or `min`, `separator` and `max` groups.
        """
        if quantifier["operator"]:
            return make_repeat(item, *_QUANTIFIER_BOUNDS[quantifier["operator"]])
        start = quantifier.start()
        digits = quantifier["min"] or "0", quantifier["max"] or "0"
        if max(map(len, digits)) > 18:
            self.raise_error(f"a repetition count may be at most {MAX_REPEAT_COUNT}", start)
        min_count, max_count = map(int, digits)
        if quantifier["max"] and max_count < min_count:
            self.raise_error(f"minimum count {min_count} exceeds maximum count {max_count}", start)
        self.repeat_product *= max(min_count, max_count, 1)
        if self.repeat_product > MAX_REPEAT_COUNT:
            message = f"the product of nested repetition counts may be at most {MAX_REPEAT_COUNT}"
            self.raise_error(f"{message}, got {self.repeat_product}", start)
        if not quantifier["separator"]:
            return make_repeat(item, min_count, min_count)
        return make_repeat(item, min_count, max_count if quantifier["max"] else None)

    def parse_items(self, parse_item: Callable[[], Node | None]) -> list[Node]:
        """Call `parse_item` until it returns None.

        The repetition counts of siblings do not multiply: `repeat_product` becomes their maximum.
        """
        items: list[Node] = []
        max_product = self.repeat_product
        while True:
            self.repeat_product = 1
            if (item := parse_item()) is None:
                self.repeat_product = max_product
                return items
            items.append(item)
            max_product = max(max_product, self.repeat_product)
