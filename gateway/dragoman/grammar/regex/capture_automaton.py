"""Matches a pattern with backreferences one character at a time, without backtracking.

This is a Thompson simulation whose threads carry the text of their capture groups. A lookahead is
a nested set of threads, which advances with its parent until its result is known.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from functools import reduce
from operator import and_, itemgetter
from typing import NamedTuple

from dragoman.contract.grammar_spec import (
    Alternatives,
    Chars,
    Literal,
    Node,
    Ref,
    Regex,
    Repeat,
    Sequence,
)
from dragoman.grammar.ir import ANY_CHAR, EMPTY, get_char_ranges, get_children
from dragoman.grammar.ir.analysis import UNBOUNDED
from dragoman.grammar.ir.budget import Budget
from dragoman.grammar.ir.derivatives import Lookaround
from dragoman.grammar.ir.ranges import Range, Ranges
from dragoman.grammar.regex.capture_parser import (
    END_ANCHOR,
    START_ANCHOR,
    Backreference,
    CaptureParser,
    GroupBoundary,
)
from dragoman.grammar.regex.unicode_sets import find_case_variants


class Summary(NamedTuple):
    """The static properties of a part of a pattern."""

    min_length: int = 0
    """A lower bound on the length of a match, excluding copies of text captured earlier."""
    copy_counts: Counter[int] = Counter()
    """By group: how often every match repeats the text that the group has at its start."""
    read_groups: frozenset[int] = frozenset()
    written_groups: frozenset[int] = frozenset()
    enclosing_groups: frozenset[int] = frozenset()
    """The groups that end in this part and start before it."""


class Position:
    """A node of the pattern, and the position after it."""

    __slots__ = ("next", "node", "summary")

    def __init__(self, node: Node, next_position: Position | None, summary: Summary) -> None:
        self.node = node
        self.next = next_position or self
        self.summary = summary
        """Describes the rest of the pattern, from `node` on."""


_END = Position(EMPTY, None, Summary())
"""The pattern has matched, provided that the text ends here."""
_MATCHED = Position(ANY_CHAR, None, Summary())
"""The pattern has matched, and any text may follow."""


class Thread(NamedTuple):
    """One way to match the text so far."""

    position: Position
    captures: tuple[str | None, ...]
    """None for a group that has not matched, or that the rest of the pattern does not read."""
    open_groups: frozenset[int] = frozenset()
    lookaheads: frozenset[tuple[bool, Threads]] = frozenset()
    """Each undecided lookahead: whether it is negated, and the threads of its body."""
    offset: int = 0
    """The number of characters consumed of the literal or backreference at `position`."""


Threads = frozenset[Thread]


class CaptureAutomaton:
    """The transitions between sets of threads. A method with a `budget` raises BudgetExceeded."""

    def __init__(self, regex: Regex, *, search: bool) -> None:
        parser = CaptureParser(regex.pattern, search=search)
        self.regex = regex
        self._operations = parser.operations
        self._tree = parser.tree
        self._is_search = search
        self._no_captures = (None,) * parser.group_count
        self._positions: dict[tuple[object, Position], Position] = {}
        self._summaries: dict[int, Summary] = {}
        operations = parser.operations.values()
        lookarounds = [item for item in operations if isinstance(item, Lookaround)]
        lookaround_bodies = [lookaround.body for lookaround in lookarounds]
        backreferences = [item for item in operations if isinstance(item, Backreference)]
        self.nodes = (parser.tree, *lookaround_bodies)
        self.has_backreference = bool(backreferences)
        self.has_dead_ends = not parser.is_exact or any(
            lookaround not in (START_ANCHOR, END_ANCHOR) for lookaround in lookarounds
        )
        """Whether a thread may be unable to reach a match."""
        self.is_class_invariant = not (
            any(backreference.ignores_case for backreference in backreferences)
            or any(self._summarize_node(body).read_groups for body in lookaround_bodies)
        )
        """Whether a match remains one if each character is replaced by the first of its class."""

    def __getstate__(self) -> dict[str, object]:
        """Pickle without the caches, whose keys are object ids."""
        return vars(self) | {"_positions": {}, "_summaries": {}}

    @property
    def _matched_thread(self) -> Thread:
        return Thread(_MATCHED, self._no_captures)

    def compute_start(self, budget: Budget) -> Threads:
        position = self._get_position(self._tree, _MATCHED if self._is_search else _END)
        return self._compute_closure([Thread(position, self._no_captures)], "", budget)

    def consume_character(self, threads: Threads, character: str, budget: Budget) -> Threads:
        """Return the threads after `character`, which are none if the pattern cannot match."""
        budget.spend_steps(len(threads))
        successors = []
        for thread in threads:
            if not _contains_character(self._get_next_ranges(thread), character):
                continue
            position, captures, open_groups, lookaheads, offset = thread
            if lookaheads:
                undecided = self._filter_lookaheads(
                    (is_negated, self.consume_character(body, character, budget))
                    for is_negated, body in lookaheads
                )
                if undecided is None:
                    continue
                lookaheads = undecided
            if (offset := offset + 1) >= len(self._get_text(thread)):
                position, offset = position.next, 0
            for group in open_groups:
                captures = _replace_capture(captures, group, (captures[group] or "") + character)
            successors.append(Thread(position, captures, open_groups, lookaheads, offset))
        return self._compute_closure(successors, character, budget)

    def is_accepting(self, threads: Threads) -> bool:
        return any(
            thread.position in (_END, _MATCHED)
            and all(self.is_accepting(body) != is_negated for is_negated, body in thread.lookaheads)
            for thread in threads
        )

    def collect_next_ranges(self, threads: Threads) -> set[Range]:
        """Return ranges that contain every character that may follow. They may overlap."""
        return {span for ranges in set(map(self._get_next_ranges, threads)) for span in ranges}

    def compute_min_length(self, thread: Thread) -> int:
        """Return a lower bound on the number of characters that `thread` still needs."""
        summary = thread.position.summary
        copied_lengths = (
            count * len(thread.captures[group] or "")
            for group, count in summary.copy_counts.items()
        )
        return summary.min_length + sum(copied_lengths) - thread.offset

    def estimate_distance(self, threads: Threads) -> int:
        """Estimate the characters up to a match. Each positive lookahead adds its own distance."""
        return min(map(self._estimate_thread_distance, threads))

    def get_required_character(self, threads: Threads) -> str:
        """Return the next character of the thread that is nearest a match, or "" if it has none."""
        _, character = min(
            (self._estimate_thread_distance(thread), self._get_text(thread)[thread.offset :][:1])
            for thread in threads
        )
        return character

    def _estimate_thread_distance(self, thread: Thread) -> int:
        return self.compute_min_length(thread) + sum(
            self.estimate_distance(body) for is_negated, body in thread.lookaheads if not is_negated
        )

    def _get_text(self, thread: Thread) -> str:
        """Return the text of the literal or backreference that `thread` is in, or else ""."""
        node = thread.position.node
        if isinstance(node, Ref):
            return thread.captures[self._get_backreference(node).group] or ""
        return node.text if isinstance(node, Literal) else ""

    def _get_backreference(self, node: Ref) -> Backreference:
        operation = self._operations[node.rule]
        assert isinstance(operation, Backreference)
        return operation

    def _get_next_ranges(self, thread: Thread) -> Ranges:
        if isinstance(node := thread.position.node, Chars):
            return node.ranges
        if thread.position is _END:
            return ()
        code_point = ord(self._get_text(thread)[thread.offset])
        ranges = ((code_point, code_point),)
        if isinstance(node, Ref) and self._get_backreference(node).ignores_case:
            return tuple(find_case_variants(ranges)) or ranges
        return ranges

    def _compute_closure(self, threads: list[Thread], previous: str, budget: Budget) -> Threads:
        """Advance `threads` to where they consume a character. `previous` is "" at the start."""
        results, visited = set(), set()
        worklist = [(thread, False) for thread in threads]
        while worklist:
            if (entry := worklist.pop()) in visited:
                continue
            visited.add(entry)
            budget.spend_steps()
            thread, is_at_end = entry
            position, node = thread.position, thread.position.node
            if position is _END or (is_at_end and position is _MATCHED):
                results.add(Thread(_END, self._no_captures, lookaheads=thread.lookaheads))
            elif isinstance(node, Ref) and not self._is_copying(thread, node):
                if self._operations[node.rule] == END_ANCHOR:
                    worklist.append((Thread(position.next, *thread[1:]), True))
                elif successor := self._apply_operation(thread, node, previous, budget):
                    worklist.append((successor, is_at_end))
            elif isinstance(node, Chars | Ref) or (isinstance(node, Literal) and node.text):
                if not is_at_end and (self._is_search or _has_required_captures(thread)):
                    results.add(_drop_unread_captures(thread))
            else:
                branches = self._get_branches(position, budget)
                worklist += ((Thread(branch, *thread[1:]), is_at_end) for branch in branches)
        return frozenset([self._matched_thread] if self._matched_thread in results else results)

    def _is_copying(self, thread: Thread, node: Ref) -> bool:
        operation = self._operations[node.rule]
        return isinstance(operation, Backreference) and bool(thread.captures[operation.group])

    def _apply_operation(
        self, thread: Thread, node: Ref, previous: str, budget: Budget
    ) -> Thread | None:
        """Return `thread` after an operation that consumes no character, or None if it fails."""
        position, captures, open_groups, lookaheads, _ = thread
        match operation := self._operations[node.rule]:
            case GroupBoundary(group, True):
                captures, open_groups = _replace_capture(captures, group, ""), open_groups | {group}
            case GroupBoundary(group):
                open_groups -= {group}
            case Backreference(group):
                # A group that has not matched counts as empty only in ECMA-262.
                if captures[group] is None and not self._is_search:
                    return None
            case Lookaround(is_lookbehind=True):
                ranges = get_char_ranges(operation.body)
                if bool(previous and _contains_character(ranges, previous)) == operation.is_negated:
                    return None
            case Lookaround():
                start = Thread(self._get_position(operation.body, _MATCHED), captures)
                body = self._compute_closure([start], previous, budget)
                if (undecided := self._filter_lookaheads([(operation.is_negated, body)])) is None:
                    return None
                lookaheads |= undecided
        return Thread(position.next, captures, open_groups, lookaheads)

    def _filter_lookaheads(
        self, lookaheads: Iterable[tuple[bool, Threads]]
    ) -> frozenset[tuple[bool, Threads]] | None:
        """Return the undecided `lookaheads`, or None if one has failed."""
        undecided = []
        for is_negated, body in lookaheads:
            if body and self._matched_thread not in body:
                undecided.append((is_negated, body))
            elif bool(body) == is_negated:
                return None
        return frozenset(undecided)

    def _get_branches(self, position: Position, budget: Budget) -> list[Position]:
        """Return the targets of the epsilon transitions from `position`."""
        following = position.next
        budget.spend_steps(len(get_children(position.node)) // 4)
        match position.node:
            case Alternatives(items):
                return [self._get_position(item, following) for item in items]
            case Sequence(items):
                for item in reversed(items):
                    following = self._get_position(item, following)
            case Repeat(item, min_count, max_count) if max_count != 0:
                tail = Repeat(item, max(min_count - 1, 0), max_count and max_count - 1)
                iteration = self._get_position(item, self._get_position(tail, following))
                return [iteration] if min_count else [iteration, following]
        return [following]

    def _get_position(self, node: Node, following: Position) -> Position:
        # Unrolling creates new Repeat nodes, so those are keyed by their content.
        key = (id(node.item), node.min, node.max) if isinstance(node, Repeat) else id(node)
        if position := self._positions.get((key, following)):
            return position
        summary = _concatenate_summaries(self._compute_summary(node), following.summary)
        return self._positions.setdefault((key, following), Position(node, following, summary))

    def _summarize_node(self, node: Node) -> Summary:
        """Memoize `_compute_summary`. `node` must be part of the tree, which keeps its id alive."""
        if id(node) not in self._summaries:
            self._summaries[id(node)] = self._compute_summary(node)
        return self._summaries[id(node)]

    def _compute_summary(self, node: Node) -> Summary:
        children = list(map(self._summarize_node, get_children(node)))
        match self._operations[node.rule] if isinstance(node, Ref) else node:
            case Literal(text):
                return Summary(len(text))
            case Chars():
                return Summary(1)
            case GroupBoundary(group, True):
                return Summary(written_groups=frozenset([group]))
            case GroupBoundary(group):
                return Summary(enclosing_groups=frozenset([group]))
            case Backreference(group):
                return Summary(0, Counter([group]), frozenset([group]))
            case Lookaround(body):
                return Summary(read_groups=self._summarize_node(body).read_groups)
            case Sequence():
                return reduce(lambda rest, item: _concatenate_summaries(item, rest), children[::-1])
            case Alternatives():
                if not children:
                    return Summary(UNBOUNDED)
                lengths, copy_counts, read_groups, written_groups, _ = zip(*children, strict=True)
                return Summary(
                    min(lengths),
                    reduce(and_, copy_counts),
                    frozenset().union(*read_groups),
                    frozenset().union(*written_groups),
                )
            case Repeat(_, min_count):
                [item] = children
                counts = {group: count * min_count for group, count in item.copy_counts.items()}
                return Summary(item.min_length * min_count, +Counter(counts), *item[2:])
        return Summary()


def _concatenate_summaries(first: Summary, second: Summary) -> Summary:
    inherited_counts = {
        group: count
        for group, count in second.copy_counts.items()
        if group not in first.written_groups
    }
    copy_count = sum(second.copy_counts[group] for group in second.enclosing_groups)
    return Summary(
        first.min_length * (1 + copy_count) + second.min_length,
        first.copy_counts + Counter(inherited_counts),
        first.read_groups | second.read_groups,
        first.written_groups | second.written_groups,
        first.enclosing_groups | (second.enclosing_groups - first.written_groups),
    )


def _has_required_captures(thread: Thread) -> bool:
    return all(thread.captures[group] is not None for group in thread.position.summary.copy_counts)


def _drop_unread_captures(thread: Thread) -> Thread:
    """Normalize `thread`, so that threads merge if they differ only in text that is never read."""
    position, captures, open_groups, lookaheads, offset = thread
    read_groups = position.summary.read_groups
    if len(read_groups) == len(captures):
        return thread
    captures = tuple(text if group in read_groups else None for group, text in enumerate(captures))
    return Thread(position, captures, open_groups & read_groups, lookaheads, offset)


def _replace_capture(
    captures: tuple[str | None, ...], group: int, text: str
) -> tuple[str | None, ...]:
    return (*captures[:group], text, *captures[group + 1 :])


def _contains_character(ranges: Ranges, character: str) -> bool:
    index = bisect_left(ranges, ord(character), key=itemgetter(1))
    return index < len(ranges) and ranges[index][0] <= ord(character)
