"""Parses a pattern into a tree that keeps its capture groups and backreferences."""

from typing import NamedTuple, override

from dragoman.contract.grammar_spec import Alternatives, Node, Ref, Repeat, Sequence
from dragoman.grammar.ir import ANY_CHAR, ANY_TEXT, EMPTY, get_char_ranges, make_sequence
from dragoman.grammar.ir.derivatives import Lookaround
from dragoman.grammar.regex.parser import RegexParser

START_ANCHOR = Lookaround(ANY_CHAR, is_lookbehind=True, is_negated=True)
END_ANCHOR = Lookaround(ANY_CHAR, is_negated=True)


class GroupBoundary(NamedTuple):
    """The start or the end of the capture group with index `group`."""

    group: int
    is_start: bool


class Backreference(NamedTuple):
    """Matches the text of the capture group with index `group`."""

    group: int
    ignores_case: bool


Operation = GroupBoundary | Backreference | Lookaround


class CaptureParser(RegexParser):
    """Builds `tree`, in which each Ref is a key of `operations`.

    The tree over-approximates atomic groups, lookbehind of more than one character, and a
    backreference to a group that encloses it or that is inside a finished lookaround.
    """

    def __init__(self, pattern: str, *, search: bool) -> None:
        """With `search`, the pattern has ECMA-262 semantics and may start anywhere in the text."""
        super().__init__(pattern, ecma=search)
        self.operations: dict[str, Operation] = {}
        self._untracked_groups: set[int] = set()
        tree = self._parse_alternatives()
        self.is_exact = not self._approximation_count
        self.group_count = len(self._group_bodies)
        self.tree = (
            make_sequence(ANY_TEXT, tree) if search and not self._is_anchored(tree) else tree
        )

    @override
    def _parse_group_body(self, group_prefix: str, start: int, outer_flags: set[str]) -> Node:
        group_count = len(self._group_bodies)
        if group_prefix != "(":
            body = super()._parse_group_body(group_prefix, start, outer_flags)
            if group_prefix.endswith(("=", "!")):
                self._untracked_groups.update(range(group_count, len(self._group_bodies)))
            return body
        self._untracked_groups.add(group := group_count - 1)
        body = super()._parse_group_body(group_prefix, start, outer_flags)
        self._untracked_groups.remove(group)
        return make_sequence(
            self._add_operation(GroupBoundary(group, is_start=True)),
            body,
            self._add_operation(GroupBoundary(group, is_start=False)),
        )

    @override
    def _add_assertion(self, lookaround: Lookaround) -> Node:
        if lookaround.is_lookbehind and not get_char_ranges(lookaround.body):
            self._approximation_count += 1
            return EMPTY
        return self._add_operation(lookaround)

    @override
    def _make_backreference(self, number: int) -> Node:
        if number - 1 in self._untracked_groups:
            self._approximation_count += 1
            return ANY_TEXT
        return self._add_operation(Backreference(number - 1, "i" in self.flags))

    def _add_operation(self, operation: Operation) -> Ref:
        self.operations[name := str(len(self.operations))] = operation
        return Ref(name)

    def _is_anchored(self, node: Node) -> bool:
        """Return whether every match of `node` starts at the start of the text."""
        match node:
            case Ref(name):
                return self.operations[name] == START_ANCHOR
            case Sequence(items):
                return any(map(self._is_anchored, items))
            case Alternatives(items):
                return all(map(self._is_anchored, items))
            case Repeat(item, min_count):
                return min_count > 0 and self._is_anchored(item)
        return False
