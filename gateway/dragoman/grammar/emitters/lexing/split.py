"""Resolves a lexer conflict by splitting the lexeme into smaller ones that the parser combines."""

from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise

from dragoman.contract.grammar_spec import (
    Alternatives,
    And,
    Chars,
    Literal,
    Node,
    Not,
    Repeat,
    Sequence,
)
from dragoman.grammar.emitters.lexing.conflicts import (
    ConflictAnalyzer,
    LexerConflict,
    is_atomic_leaf,
)
from dragoman.grammar.ir import (
    EMPTY,
    NOTHING,
    analyze_node,
    get_char_ranges,
    get_children,
    left_factor,
    make_alternatives,
    make_chars,
    make_repeat,
    make_sequence,
)
from dragoman.grammar.ir.budget import Budget, BudgetExceeded
from dragoman.grammar.ir.dfa import Dfa

MAX_SMALL_SIZE = 32
"""The number of children, nodes or characters up to which the heuristics treat a node as small."""
_START, _END = 0, -1
"""The two sides of a node. Each is also the index of that side's character in a string."""


@dataclass(slots=True)
class LexemePartition:
    """A grammar divided between the lexer and the parser.

    Each maximal regular node is one lexeme, unless it has an entry in `expansions`.
    """

    start: Node
    rules: dict[str, Node]
    expansions: dict[int, Node] = field(default_factory=dict)
    """Maps the id of a regular node to the equivalent node that the parser matches instead."""
    is_narrower: bool = False
    """Whether llguidance may reject some text that the grammar allows."""
    _dfa_budget: Budget = field(default_factory=Budget)

    def is_lexeme(self, node: Node) -> bool:
        return analyze_node(node).is_regular and id(node) not in self.expansions

    def assign_to_parser(self, node: Node) -> Node:
        """Make the parser match `node` even if it is regular, and return `node`."""
        self.expansions[id(node)] = node
        return node

    def convert_to_rules(self, node: Node) -> Node | None:
        """Convert an And or Not node to left-linear rules through its DFA.

        Return None for any other node, or if the DFA exceeds the budget.
        """
        with suppress(BudgetExceeded):
            if isinstance(node, And | Not):
                dfa = Dfa.from_node(node, self._dfa_budget)
                start, rules = dfa.to_rules(f"({len(self.rules)}):", left_recursive=True)
                self.rules |= rules
                return self.assign_to_parser(Sequence((start,)))
        return None


class LexemeSplitter:
    """Splits a lexeme at the outermost positions between the two character sets of a conflict.

    Each `_split_*` method returns the segments whose concatenation equals its node, or an empty
    list if the node has no such position.
    """

    def __init__(
        self, partition: LexemePartition, analyzer: ConflictAnalyzer, budget: Budget
    ) -> None:
        self._partition = partition
        self._alphabet = analyzer.alphabet
        self._word_mask = analyzer.word_mask
        self._budget = budget
        self.has_split_word = False
        """Whether a repetition was split between word characters, which makes token masks slow."""
        self._boundary_masks: dict[tuple[int, int], tuple[Node, int]] = {}

    def split_lexeme(self, conflict: LexerConflict) -> Node | None:
        """Return the expansion of `conflict.node`, or None if it cannot be split."""
        segments = (
            [] if is_atomic_leaf(conflict.node) else self._split_node(conflict.node, conflict)
        )
        return Sequence(tuple(segments)) if segments else None

    def _split_node(self, node: Node, conflict: LexerConflict) -> list[Node]:
        self._budget.spend_steps(len(get_children(node)) + 1)
        match node:
            case Literal(text):
                return self._split_literal(text, conflict)
            case Sequence(items):
                return self._split_between_items(items, conflict) or self._split_inside_items(
                    items, conflict
                )
            case Alternatives():
                return self._split_alternatives(node, conflict)
            case Repeat():
                return self._split_repeat(node, conflict)
        start = self._partition.convert_to_rules(node)
        return [start] if start else []

    def _split_literal(self, text: str, conflict: LexerConflict) -> list[Node]:
        self._budget.spend_steps(len(text))
        masks = [1 << self._alphabet.get_class_index(character) for character in text]
        offsets = [
            offset
            for offset, (left, right) in enumerate(pairwise(masks), 1)
            if left & conflict.before_mask and right & conflict.after_mask
        ]
        bounds = pairwise([0, *offsets, len(text)])
        return [Literal(text[start:end]) for start, end in bounds if offsets]

    def _split_between_items(self, items: tuple[Node, ...], conflict: LexerConflict) -> list[Node]:
        indices = []
        last_mask = 0
        for index, item in enumerate(items):
            if (
                last_mask & conflict.before_mask
                and self._get_boundary_mask(item, _START) & conflict.after_mask
            ):
                indices.append(index)
            inherited_mask = last_mask if analyze_node(item).is_nullable else 0
            last_mask = self._get_boundary_mask(item, _END) | inherited_mask
        bounds = pairwise([0, *indices, len(items)])
        return [make_sequence(*items[start:end]) for start, end in bounds if indices]

    def _split_inside_items(self, items: tuple[Node, ...], conflict: LexerConflict) -> list[Node]:
        """Split each item. Its first and last segments stay joined to the adjacent items."""
        runs: list[list[Node]] = [[]]
        for item in items:
            for index, segment in enumerate(self._split_node(item, conflict) or [item]):
                if id(segment) in self._partition.expansions and segment is not item:
                    runs += [[segment], []]
                elif index:
                    runs.append([segment])
                else:
                    runs[-1].append(segment)
        if len(runs) == 1:
            return []
        return [make_sequence(*run) if len(run) > 1 else run[0] for run in runs if run]

    def _split_alternatives(self, node: Alternatives, conflict: LexerConflict) -> list[Node]:
        """Split the branches that conflict. The other branches remain one lexeme."""
        if sum(isinstance(item, Literal) for item in node.items) > MAX_SMALL_SIZE:
            if not isinstance(trie := left_factor(node), Alternatives):
                return self._split_node(trie, conflict)
            node = trie
        assign_to_parser = self._partition.assign_to_parser
        splits = [self._split_node(item, conflict) for item in node.items]
        unsplit = make_alternatives(
            *(item for item, segments in zip(node.items, splits, strict=True) if not segments)
        )
        branches = [assign_to_parser(Sequence(tuple(segments))) for segments in splits if segments]
        remainder = [] if unsplit is NOTHING else [unsplit]
        return [assign_to_parser(Alternatives((*branches, *remainder)))] if branches else []

    def _split_repeat(self, node: Repeat, conflict: LexerConflict) -> list[Node]:
        """Unroll `(safe | unsafe)*` to `safe* (unsafe safe*)*` or to `(safe* unsafe)* safe*`.

        The unsafe branches are those that take part in the conflict. Each run of safe branches
        remains one lexeme, together with one unsafe branch.
        """
        item, min_count, max_count = node.item, node.min, node.max
        assign_to_parser = self._partition.assign_to_parser
        if max_count == 1:
            segments = self._split_node(item, conflict)
            body = segments and assign_to_parser(Sequence(tuple(segments)))
            return [assign_to_parser(Repeat(body, min_count, 1))] if body else []
        before_mask, after_mask = conflict.before_mask, conflict.after_mask
        spans_iterations = (
            self._get_boundary_mask(item, _END) & before_mask
            and self._get_boundary_mask(item, _START) & after_mask
        )
        # Model tokens consist mostly of letters, so split after the punctuation where possible.
        word_mask = self._word_mask
        side = _END if after_mask & word_mask and not before_mask & word_mask else _START
        split_mask = (before_mask if side == _END else after_mask) if spans_iterations else 0
        self.has_split_word |= bool(
            spans_iterations and before_mask & word_mask and split_mask & word_mask
        )
        safe_branches, unsafe_branches = [], []
        for branch in item.items if isinstance(item, Alternatives) else [item]:
            if get_char_ranges(branch):
                mask = self._get_boundary_mask(branch, _START)
                safe_branches.append(make_chars(self._alphabet.get_ranges(mask & ~split_mask)))
                unsafe_branches.append(make_chars(self._alphabet.get_ranges(mask & split_mask)))
            elif self._get_boundary_mask(branch, side) & split_mask or self._split_node(
                branch, conflict
            ):
                unsafe_branches.append(branch)
            else:
                safe_branches.append(branch)
        safe_run = make_repeat(make_alternatives(*safe_branches))
        unsafe = make_alternatives(*unsafe_branches)
        if unsafe is NOTHING:
            return []
        if max_count is not None or safe_run == EMPTY:
            return [assign_to_parser(Repeat(item, min_count, max_count))]
        required_items = make_repeat(item, min_count, min_count)
        if side == _END:
            loop = assign_to_parser(Repeat(make_sequence(safe_run, unsafe)))
            return [loop, Sequence((safe_run, required_items))]
        loop = assign_to_parser(Repeat(make_sequence(unsafe, safe_run)))
        return [Sequence((required_items, safe_run)), loop]

    def _get_boundary_mask(self, node: Node, side: int) -> int:
        """Return a superset of the FIRST (`_START`) or LAST (`_END`) characters of `node`."""
        if (id(node), side) not in self._boundary_masks:
            mask = self._alphabet.full_mask if isinstance(node, Not) else 0
            if isinstance(node, Literal | Chars):
                edge = Literal(node.text[side]) if isinstance(node, Literal) and node.text else node
                mask = self._alphabet.get_class_mask(get_char_ranges(edge))
            for child in get_children(node)[:: -1 if side == _END else 1]:
                mask |= self._get_boundary_mask(child, side)
                if isinstance(node, Sequence) and not analyze_node(child).is_nullable:
                    break
            self._boundary_masks[id(node), side] = node, mask
        return self._boundary_masks[id(node), side][1]
