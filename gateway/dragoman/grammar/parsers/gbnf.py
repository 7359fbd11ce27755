"""Recursive-descent parser for GBNF, the grammar language of llama.cpp."""

import re

from dragoman.contract.grammar_spec import FreeText, GrammarSpec, Literal, Node
from dragoman.grammar.ir import ANY_CHAR, make_alternatives, make_chars, make_sequence
from dragoman.grammar.ir.ranges import invert_ranges
from dragoman.grammar.parsers.rule_parser import QUANTIFIER, RuleParser

_TRIVIA = re.compile(r"(?:\s++|#.*+)*+")  # Whitespace and comments.
_RULE_NAME = re.compile(r"[\w-]++", re.ASCII)
_RULE_HEAD = re.compile(rf"({_RULE_NAME.pattern}){_TRIVIA.pattern}::=", re.ASCII)
_UNESCAPED_TEXT = re.compile(r'[^"\\]+')
_RANGE_DASH = re.compile(r"-(?!\])")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


def parse_gbnf(text: str) -> GrammarSpec:
    return _GbnfParser(text).parse()


class _GbnfParser(RuleParser):
    """A rule extends to the next rule head, so line breaks are not significant."""

    expected_syntax = "valid GBNF"

    def parse(self) -> GrammarSpec:
        self.consume_match(_TRIVIA)
        while self.offset < len(self.text):
            if not (head := self.consume_match(_RULE_HEAD)):
                self.raise_expected("a rule, as in `name ::= ...`")
            self.define_rule(head[1], self._parse_alternatives(), head.start())
        return self.build_spec(self.get_start_rule("root"))

    def _parse_alternatives(self) -> Node:
        branches = [make_sequence(*self.parse_items(self._parse_item))]
        while self.consume_text("|"):
            self.count_items()
            branches.append(make_sequence(*self.parse_items(self._parse_item)))
        return make_alternatives(*branches)

    def _parse_item(self) -> Node | None:
        self.consume_match(_TRIVIA)
        next_character = self.text[self.offset : self.offset + 1]
        # At the end of the text `next_character` is "", which is also in the string.
        if next_character in "|)" or _RULE_HEAD.match(self.text, self.offset):
            return None
        self.count_items()
        item = self._parse_atom()
        while self.consume_match(_TRIVIA) and (quantifier := self.consume_match(QUANTIFIER)):
            self.count_items()
            item = self.apply_quantifier(item, quantifier)
        return self.limit_depth(item)

    def _parse_atom(self) -> Node:
        start = self.offset
        if self.consume_text('"'):
            return self._parse_string(start)
        if self.consume_text("["):
            return self._parse_class(start)
        if self.consume_text("("):
            return self.parse_nested(self._parse_alternatives, ")", start)
        if self.consume_text("."):
            return ANY_CHAR
        if name := self.consume_match(_RULE_NAME):
            return self.add_reference(name[0], start)
        if self.consume_text("!"):
            if (marker := self.parse_special_token()) and self.consume_text("*"):
                return FreeText((marker.text,))
            self.raise_error("a negated token must be followed by `*`, as in `!</think>*`", start)
        return self.parse_special_token() or self.raise_expected(
            "a string, a class, a name or a group"
        )

    def _parse_string(self, start: int) -> Node:
        segments = []
        while not self.consume_text('"'):
            match = self.consume_match(_UNESCAPED_TEXT)
            segments.append(match[0] if match else self._parse_character("string", start))
        return Literal(self.reject_surrogates("".join(segments), start))

    def _parse_class(self, start: int) -> Node:
        is_negated = self.consume_text("^")
        ranges = []
        while not self.consume_text("]"):
            offset = self.offset
            low = high = self._parse_character("[", start)
            if self.consume_match(_RANGE_DASH) and low > (
                high := self._parse_character("[", start)
            ):
                self.raise_error(f"the range {low!r} to {high!r} is out of order", offset)
            ranges.append((ord(low), ord(high)))
        return make_chars(invert_ranges(ranges) if is_negated else ranges)

    def _parse_character(self, construct: str, start: int) -> str:
        """Parse one character or escape inside the `construct` that opens at `start`."""
        if (character := self.consume_character(construct, start)) != "\\":
            return character
        if decoded := self.parse_hex_escape():
            return decoded
        letter = self.consume_character(construct, start)
        if letter.isalnum() and letter not in _ESCAPES:
            self.raise_error(f"\\{letter} is an unknown or incomplete escape", self.offset - 2)
        return _ESCAPES.get(letter, letter)
