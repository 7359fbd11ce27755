"""Alphabet compression: partitions Unicode into the equivalence classes of a grammar."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise

from dragoman.contract.grammar_spec import Chars, Literal, Node
from dragoman.grammar.ir.analysis import walk_nodes
from dragoman.grammar.ir.budget import Budget, BudgetExceeded
from dragoman.grammar.ir.constructors import ANY_CHAR
from dragoman.grammar.ir.ranges import Range, Ranges

_MAX_CHARACTER_SETS = 8192


class Alphabet:
    """The classes (minterms) of characters that `nodes` do not distinguish.

    A set of classes is a bitmask, in which bit `i` represents `classes[i]`.
    """

    def __init__(self, nodes: Iterable[Node], budget: Budget) -> None:
        character_sets = {ANY_CHAR.ranges: None}
        characters: set[str] = set()
        for node in walk_nodes(*nodes):
            if isinstance(node, Chars):
                character_sets[node.ranges] = None
            elif isinstance(node, Literal):
                characters.update(node.text)
        character_sets |= {((code, code),): None for code in sorted(map(ord, characters))}
        if len(character_sets) > _MAX_CHARACTER_SETS:
            raise BudgetExceeded
        budget.spend_steps(sum(map(len, character_sets)))
        # Sweep the code points. Bit `i` of `membership` is set inside character set `i`, and
        # set 0 is ANY_CHAR, so bit 0 excludes the surrogates.
        toggles: dict[int, int] = defaultdict(int)
        for index, ranges in enumerate(character_sets):
            for low, high in ranges:
                toggles[low] ^= 1 << index
                toggles[high + 1] ^= 1 << index
        ranges_by_membership: dict[int, list[Range]] = defaultdict(list)
        membership = 0
        for start, end in pairwise(sorted(toggles)):
            if (membership := membership ^ toggles[start]) & 1:
                ranges_by_membership[membership].append((start, end - 1))
        self.classes = list(ranges_by_membership.values())
        self.full_mask = (1 << len(self.classes)) - 1
        self._range_starts = sorted(
            (low, class_index) for class_index, spans in enumerate(self.classes) for low, _ in spans
        )
        self._mask_cache: dict[Ranges, int] = {}
        self._budget = budget

    def get_class_index(self, character: str) -> int:
        return self._range_starts[self._find_range_index(ord(character))][1]

    def get_class_mask(self, ranges: Ranges) -> int:
        """Return the mask of the classes that contain any character of `ranges`."""
        if ranges not in self._mask_cache:
            mask = 0
            for low, high in ranges:
                overlapping = self._range_starts[
                    self._find_range_index(low) : self._find_range_index(high) + 1
                ]
                self._budget.spend_steps(len(overlapping) // 8)
                for _, class_index in overlapping:
                    mask |= 1 << class_index
            self._mask_cache[ranges] = mask
        return self._mask_cache[ranges]

    def get_ranges(self, mask: int) -> list[Range]:
        return [span for index in iter_class_indices(mask) for span in self.classes[index]]

    def _find_range_index(self, code_point: int) -> int:
        """Return the index of the last entry of `_range_starts` at or below `code_point`."""
        return bisect_right(self._range_starts, (code_point + 1, -1)) - 1


def iter_class_indices(mask: int) -> Iterator[int]:
    """Yield the indices of the set bits of `mask`, in ascending order."""
    while mask:
        yield (mask & -mask).bit_length() - 1
        mask &= mask - 1
