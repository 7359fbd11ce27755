"""Recursive-descent parser for the regex syntax of Python, PCRE and ECMAScript."""

import re
from functools import cached_property

from dragoman.contract.errors import InvalidConstraint
from dragoman.contract.grammar_spec import Literal, Node, Ref, Regex, Repeat, Sequence
from dragoman.grammar.ir import (
    ANY_CHAR,
    ANY_TEXT,
    EMPTY,
    NOTHING,
    analyze_node,
    get_char_ranges,
    get_children,
    make_alternatives,
    make_chars,
    make_optional,
    make_sequence,
)
from dragoman.grammar.ir.budget import Budget
from dragoman.grammar.ir.derivatives import Lookaround
from dragoman.grammar.ir.dfa import MAX_DEPTH, is_empty
from dragoman.grammar.ir.ranges import invert_ranges, make_character_ranges
from dragoman.grammar.regex.character_classes import CharacterClassParser, CharacterClassUsage
from dragoman.grammar.regex.lookaround import drop_assertions, eliminate_assertions
from dragoman.grammar.regex.unicode_sets import ECMA_LINE_TERMINATORS, POSIX_CLASSES

_QUANTIFIER = re.compile(
    r"(?P<operator>[*+?])|\{(?=,?[0-9]|,\})(?P<min>[0-9]*+)(?:(?P<separator>,)(?P<max>[0-9]*))?\}"
)
# A quantifier applies to one character, so the run stops before a character that may have one.
_LITERAL_RUN = re.compile(r"[\w@/:=,'\"<>-]+(?![*+?{\s#(])")
_COMMENTS = re.compile(r"(?:\(\?#[^)]*\))+")
_VERBOSE_COMMENTS = re.compile(r"(?:[ \t-\r]|#.*|\(\?#[^)]*\))+")
_INLINE_FLAGS = re.compile(r"\?(?!\))([aimsux]*)(?:-([imsx]+))?([:)])")
_LOOKAROUND = re.compile(r"\?(<?)([=!])")
_GROUP_NAME = re.compile(r"\?(?:P?<([\w$]+)>|'(\w+)')")
_BACKREFERENCE = re.compile(
    r"\\(?![1-3][0-7]{2})([1-9][0-9]?)|\\[gk]<([\w$]+)>|\\[gk]\{(\w+)\}|\(\?P=(\w+)\)"
)
_ANCHOR = re.compile(r"[$^]|\\[AZzbB]")
_QUOTED_TEXT = re.compile(r"\\Q(.*?)(?:\\E|\Z)", re.DOTALL)
_MAX_COPIED_GROUP_SIZE = 256


class RegexParser(CharacterClassParser):
    """Parses one pattern into a regular tree.

    Backreferences, atomic groups and most possessive quantifiers need backtracking. The tree
    over-approximates them, and the resulting Regex node is not `exact`.
    """

    def __init__(
        self,
        text: str,
        *,
        ecma: bool = False,
        flags: str = "",
        usage: CharacterClassUsage | None = None,
    ) -> None:
        super().__init__(text, ecma=ecma, flags=flags, usage=usage)
        self.lookarounds: dict[str, Lookaround] = {}
        self.has_lazy_quantifier = False
        self.fragments: list[str | Node] = []
        """The pattern normalized for a backtracking engine: syntax as text, atoms as nodes."""
        self._group_bodies: list[Node] = []
        self._group_numbers: dict[str, int] = {}
        self._approximation_count = 0

    def parse(self, budget: Budget, *, search: bool = False) -> Regex:
        return self.build_regex(self.parse_tree(), budget, search=search)

    def parse_tree(self) -> Node:
        """Return the syntax tree, in which each assertion is a Ref into `lookarounds`."""
        tree = self._parse_alternatives()
        if self.offset < len(self.text):
            self.raise_error("unmatched )")
        if (depth := analyze_node(tree).depth) > MAX_DEPTH:
            raise InvalidConstraint(f"may nest at most {MAX_DEPTH} operators deep, got {depth}")
        return tree

    def build_regex(self, tree: Node, budget: Budget, *, search: bool = False) -> Regex:
        """Eliminate the assertions of `tree`. With `search`, it may match anywhere in the text."""
        if search:
            tree = make_sequence(ANY_TEXT, tree, ANY_TEXT)
        tree, is_exact = eliminate_assertions(tree, self.lookarounds, budget)
        if is_empty(tree, budget):
            return Regex(self.text, NOTHING)
        return Regex(self.text, tree, is_exact and not self._approximation_count)

    def has_boundary_lookaround(self, tree: Node) -> bool:
        """Return whether `tree` starts with a lookbehind or ends with a lookahead.

        Anchors to the start or end of the text do not count.
        """

        def has_lookaround_at_edge(node: Node, at_start: bool) -> bool:
            if isinstance(node, Ref):
                lookaround = self.lookarounds[node.rule]
                return lookaround.is_lookbehind == at_start and lookaround.body is not ANY_CHAR
            children = get_children(node)
            if isinstance(node, Sequence):
                children = children[:1] if at_start else children[-1:]
            return any(
                has_lookaround_at_edge(child, at_start)
                for child in children
                if not analyze_node(child).is_regular
            )

        return any(has_lookaround_at_edge(tree, at_start) for at_start in (True, False))

    def _parse_alternatives(self) -> Node:
        branches = [make_sequence(*self.parse_items(self._parse_item))]
        while self.consume_text("|"):
            self.fragments.append("|")
            branches.append(make_sequence(*self.parse_items(self._parse_item)))
        return make_alternatives(*branches)

    def _parse_item(self) -> Node | None:
        self._skip_comments()
        if self.text[self.offset : self.offset + 1] in "|)":
            return None
        if _QUANTIFIER.match(self.text, self.offset):
            self.raise_error("nothing to repeat")
        quoted_prefix, atom = self._parse_quoted_text() or (EMPTY, self._parse_atom())
        self._skip_comments()
        if quantifier := self.consume_match(_QUANTIFIER):
            atom = self.apply_quantifier(atom, quantifier)
            if self.consume_text("?"):
                self.has_lazy_quantifier = True
            elif self.consume_text("+"):
                atom = self._make_possessive(atom)
            self.fragments.append(self.text[quantifier.start() : self.offset])
        return atom if quoted_prefix is EMPTY else make_sequence(quoted_prefix, atom)

    def _skip_comments(self) -> None:
        self.consume_match(_VERBOSE_COMMENTS if "x" in self.flags else _COMMENTS)

    def _parse_quoted_text(self) -> tuple[Node, Node] | None:
        """Parse `\\Q...\\E` into a prefix and the last character, to which a quantifier applies."""
        match = self.consume_match(_QUOTED_TEXT)
        return match and (self._make_literal(match[1][:-1]), self._make_literal(match[1][-1:]))

    def _make_literal(self, text: str) -> Node:
        node: Node = Literal(text)
        if "i" in self.flags:
            node = make_sequence(
                *(
                    make_chars(self.apply_case_folding(make_character_ranges(character)))
                    for character in text
                )
            )
        self.fragments.append(node if text else "(?:)")
        return node

    def _parse_atom(self) -> Node:
        start = self.offset
        if match := self.consume_match(_LITERAL_RUN):
            return self._make_literal(match[0])
        if match := self.consume_match(_ANCHOR):
            return self._make_anchor(match[0][-1])
        if match := self.consume_match(_BACKREFERENCE):
            return self._parse_backreference(match[match.lastindex or 0], start)
        if self.consume_text("("):
            return self._parse_group(start)
        self.fragments.append(node := make_chars(self.parse_character_atom()))
        return node

    def _parse_group(self, start: int) -> Node:
        outer_flags = self.flags
        if match := self.consume_match(_INLINE_FLAGS):
            self.flags = (outer_flags | set(match[1])) - set(match[2] or "")
            if match[3] == ")":
                self.fragments.append("(?:)")
                return EMPTY
            return self._parse_group_body("(?:", start, outer_flags)
        if match := self.consume_match(_LOOKAROUND):
            previous_count = self._approximation_count
            body = self._parse_group_body("(" + match[0], start, outer_flags)
            lookaround = Lookaround(body, is_lookbehind=bool(match[1]), is_negated=match[2] == "!")
            # Negating an over-approximated body would reject valid text, so drop the assertion.
            is_exact = previous_count == self._approximation_count
            return self._add_assertion(lookaround) if is_exact else EMPTY
        if self.consume_text("?>"):
            self._approximation_count += 1
            return self._parse_group_body("(?>", start, outer_flags)
        self._group_bodies.append(ANY_TEXT)
        number = len(self._group_bodies)
        self._group_numbers[str(number)] = number
        if match := self.consume_match(_GROUP_NAME):
            if self._group_numbers.setdefault(name := match[1] or match[2], number) != number:
                self.raise_error(f"duplicate group name {name!r}", start)
        elif self.text.startswith("?", self.offset):
            self.raise_error(f"unsupported group syntax {self.text[start : start + 3]}", start)
        body = self._parse_group_body("(", start, outer_flags)
        is_small = analyze_node(body).size <= _MAX_COPIED_GROUP_SIZE
        self._group_bodies[number - 1] = body if is_small else ANY_TEXT
        return body

    def _parse_group_body(self, group_prefix: str, start: int, outer_flags: set[str]) -> Node:
        self.fragments.append(group_prefix)
        body = self.parse_nested(self._parse_alternatives, ")", start)
        self.fragments.append(")")
        self.flags = outer_flags
        return body

    def _add_assertion(self, lookaround: Lookaround) -> Node:
        self.lookarounds[name := str(len(self.lookarounds))] = lookaround
        return Ref(name)

    def _make_anchor(self, symbol: str) -> Node:
        """Express an anchor or a word boundary as one-character lookarounds."""
        if symbol in "bB":
            word = make_chars(POSIX_CLASSES["word"])
            self.fragments.append(rf"(?a:\{symbol})")
            branches = (
                make_sequence(
                    self._add_assertion(Lookaround(word, is_lookbehind=True, is_negated=negated)),
                    self._add_assertion(Lookaround(word, is_negated=negated != (symbol == "b"))),
                )
                for negated in (False, True)
            )
            return make_alternatives(*branches)
        is_lookbehind = symbol in "^A"
        forbidden = self._non_newline if symbol in "^$" and "m" in self.flags else ANY_CHAR
        self.fragments += ["(?<!" if is_lookbehind else "(?!", forbidden, ")"]
        return self._add_assertion(Lookaround(forbidden, is_lookbehind, is_negated=True))

    @cached_property
    def _non_newline(self) -> Node:
        terminators = ECMA_LINE_TERMINATORS if self._is_ecma else make_character_ranges("\n")
        return make_chars(invert_ranges(terminators))

    def _make_possessive(self, node: Node) -> Node:
        """Rewrite `x*+` as `x*(?!x)` if `x` is one character, and otherwise over-approximate it."""
        if (
            isinstance(node, Repeat)
            and node.max is None
            and get_char_ranges(node.item)
            and self._is_last_atom_ungrouped
        ):
            return make_sequence(node, self._add_assertion(Lookaround(node.item, is_negated=True)))
        self._approximation_count += 1
        return node

    @property
    def _is_last_atom_ungrouped(self) -> bool:
        """False after a group, whose own match priorities affect a possessive quantifier."""
        return not isinstance(self.fragments[-1], str)

    def _parse_backreference(self, name: str, start: int) -> Node:
        if name not in self._group_numbers:
            self.raise_error(f"backreference to undefined group {name}", start)
        number = self._group_numbers[name]
        self.fragments.append(rf"(?{'i' * ('i' in self.flags)}:\g<{number}>)")
        return self._make_backreference(number)

    def _make_backreference(self, number: int) -> Node:
        """Over-approximate a backreference, which is not regular, by its group's language."""
        self._approximation_count += 1
        body = ANY_TEXT if "i" in self.flags else drop_assertions(self._group_bodies[number - 1])
        return make_optional(body) if self._is_ecma else body
