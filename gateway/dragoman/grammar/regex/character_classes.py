"""Parser for the regex atoms that match one character: literals, `.`, escapes and classes."""

import re
import unicodedata
from contextlib import suppress

from dragoman.grammar.ir import ANY_CHAR
from dragoman.grammar.ir.ranges import Range, Ranges, invert_ranges, merge_ranges
from dragoman.grammar.regex.limits import MAX_TOTAL_RANGES
from dragoman.grammar.regex.scanner import Scanner
from dragoman.grammar.regex.unicode_sets import (
    ECMA_LINE_TERMINATORS,
    ECMA_WHITESPACE,
    POSIX_CLASSES,
    UNICODE_WHITESPACE,
    find_case_variants,
    get_property_ranges,
)

MAX_UNICODE_PROPERTIES = 32
_CASE_VARIANTS_PER_RANGE = 4
"""The number of case variants that count as one range toward MAX_TOTAL_RANGES."""

_ESCAPES = {"a": "\a", "e": "\x1b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}
_CODE_POINT_ESCAPE = re.compile(
    r"(?P<octal>0[0-7]{0,2}|[1-3][0-7]{2})|c(?P<control>[a-zA-Z])|N\{(?P<name>[^}]{1,99})\}"
)
_POSIX_CLASS = re.compile(r"\[:(?P<caret>\^?)(?P<name>[a-z]+):\]")
_PROPERTY_ESCAPE = re.compile(
    r"(?P<prefix>[pP])(?:\{(?P<caret>\^?)(?P<name>[\w =:&.-]{1,64})\}|(?P<letter>[A-Z]))", re.ASCII
)
_RANGE_DASH = re.compile(r"-(?!\]|-\[)")


class CharacterClassUsage:
    """Resources used by the character classes of one regex, or of all regexes in one grammar."""

    def __init__(self) -> None:
        self.property_names: set[str] = set()
        self.range_count = 0


class CharacterClassParser(Scanner):
    """Parses single-character atoms into code point ranges. `ecma` selects ECMA-262 semantics."""

    expected_syntax = "a valid regex"
    max_characters = 16_384
    max_nesting_depth = 32

    def __init__(
        self,
        text: str,
        *,
        ecma: bool = False,
        flags: str = "",
        usage: CharacterClassUsage | None = None,
    ) -> None:
        super().__init__(text)
        self.flags = set(flags)
        self._is_ecma = ecma
        self._usage = usage or CharacterClassUsage()

    def format_location(self, offset: int) -> str:
        return f"character {offset + 1}"

    def parse_character_atom(self) -> Ranges:
        start = self.offset
        if self.consume_text("["):
            return self._parse_class(start)
        if self.consume_text("."):
            terminators = ECMA_LINE_TERMINATORS if self._is_ecma else _to_ranges("\n")
            return ANY_CHAR.ranges if "s" in self.flags else invert_ranges(terminators)
        atom = self._parse_character_or_escape(start)
        return self.apply_case_folding(_to_ranges(atom)) if isinstance(atom, str) else atom

    def apply_case_folding(self, ranges: Ranges) -> Ranges:
        """Add the case variants of `ranges` if the `i` flag is set."""
        if "i" not in self.flags:
            return ranges
        variants = find_case_variants(ranges)
        self._count_ranges(len(variants) // _CASE_VARIANTS_PER_RANGE)
        return merge_ranges([*ranges, *variants])

    def _parse_class(self, start: int) -> Ranges:
        is_negated = self.consume_text("^")
        literal_ranges: list[Range] = []
        # The ranges of members such as `\d`, `\p{Lu}` and `[:alpha:]`, which need no more folding.
        predefined_ranges: list[Range] = []
        # In ECMAScript `[]` matches no character and `[^]` matches any. In the other dialects a
        # leading `]` is a literal, provided that a later `]` can close the class.
        first_member_offset = (
            self.offset if not self._is_ecma and self.text.find("]", self.offset + 1) > 0 else None
        )
        while self.offset == first_member_offset or not self.consume_text("]"):
            member_offset = self.offset
            if not isinstance(low := self._parse_class_member(start), str):
                predefined_ranges += low
            elif not self.consume_match(_RANGE_DASH):
                literal_ranges += _to_ranges(low)
            elif not isinstance(high := self._parse_class_member(start), str):
                literal_ranges += _to_ranges(low) + _to_ranges("-")
                predefined_ranges += high
            elif low > high:
                self.raise_error(f"the range {low!r} to {high!r} is out of order", member_offset)
            else:
                literal_ranges.append((ord(low), ord(high)))
        ranges = self.apply_case_folding(merge_ranges(literal_ranges)) + tuple(predefined_ranges)
        return invert_ranges(ranges) if is_negated else ranges

    def _parse_class_member(self, start: int) -> str | Ranges:
        if not self._is_ecma and self.text.startswith(("&&[", "--["), self.offset):
            self.raise_error("set operations on classes are not supported")
        if match := self.consume_match(_POSIX_CLASS):
            if match["name"] not in POSIX_CLASSES:
                self.raise_error(f"unknown POSIX class {match[0]}", match.start())
            ranges = self.apply_case_folding(POSIX_CLASSES[match["name"]])
            return invert_ranges(ranges) if match["caret"] else ranges
        return "\b" if self.consume_text(r"\b") else self._parse_character_or_escape(start)

    def _parse_character_or_escape(self, start: int) -> str | Ranges:
        """Return one character, or the ranges of a class escape such as `\\d` or `\\p{Lu}`."""
        offset = self.offset
        if (character := self.consume_character(construct="[", start=start)) != "\\":
            return character
        if self.offset == len(self.text):
            self.raise_error("trailing backslash", offset)
        if character := self.parse_hex_escape() or self._parse_code_point_escape(offset):
            return character
        if match := self.consume_match(_PROPERTY_ESCAPE):
            name = match["name"] or match["letter"]
            ranges = self.apply_case_folding(self._resolve_property(name, offset))
            is_negated = (match["prefix"] == "P") != bool(match["caret"])  # `\P{^L}` is `\p{L}`.
            return invert_ranges(ranges) if is_negated else ranges
        letter = self.consume_character(construct="\\", start=offset)
        if letter in "dDsSwW":
            ranges = self._get_shorthand_ranges(letter.lower())
            return invert_ranges(ranges) if letter.isupper() else ranges
        if letter.isascii() and letter.isalnum() and letter not in _ESCAPES:
            self.raise_error(f"\\{letter} is an unknown or incomplete escape", offset)
        return _ESCAPES.get(letter, letter)

    def _parse_code_point_escape(self, offset: int) -> str:
        """Parse an octal, control or named-character escape. Return "" if none is next."""
        if not (match := self.consume_match(_CODE_POINT_ESCAPE)):
            return ""
        if match["octal"]:
            return chr(int(match["octal"], 8))
        if match["control"]:
            return chr(ord(match["control"]) % 32)  # `\cA` and `\ca` are U+0001.
        character = ""
        with suppress(KeyError):
            character = unicodedata.lookup(match["name"])
        if len(character) != 1:
            self.raise_error(f"unknown character name {match['name']!r}", offset)
        return character

    def _get_shorthand_ranges(self, letter: str) -> Ranges:
        if letter == "s" and "a" not in self.flags:
            return ECMA_WHITESPACE if self._is_ecma else UNICODE_WHITESPACE
        return POSIX_CLASSES[{"d": "digit", "s": "space", "w": "word"}[letter]]

    def _resolve_property(self, name: str, offset: int) -> Ranges:
        self._usage.property_names.add(name)
        if len(self._usage.property_names) > MAX_UNICODE_PROPERTIES:
            self.raise_error(
                f"at most {MAX_UNICODE_PROPERTIES} distinct Unicode properties are allowed", offset
            )
        if (ranges := get_property_ranges(name)) is None:
            self.raise_error(f"unknown Unicode property {name!r}", offset)
        self._count_ranges(len(ranges))
        return ranges

    def _count_ranges(self, range_count: int) -> None:
        self._usage.range_count += range_count
        if self._usage.range_count > MAX_TOTAL_RANGES:
            self.raise_error(
                f"character classes may contain at most {MAX_TOTAL_RANGES} ranges in total"
            )


def _to_ranges(character: str) -> Ranges:
    return ((ord(character), ord(character)),)
