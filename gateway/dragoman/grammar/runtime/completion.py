"""Greedy best-first search for a short suffix that completes a text and satisfies every guard.

The search takes the minimum-cost branch at each choice point, so without guards the suffix is a
shortest one. If a guard rejects the result, it backtracks, trying first the choice points that are
nearest the end of the text.
"""

import heapq
from collections.abc import Iterator
from itertools import count

from dragoman.grammar.ir.budget import Budget, BudgetExceeded
from dragoman.grammar.ir.ranges import MAX_CODE_POINT, Range
from dragoman.grammar.ir.supervisor import check_limits
from dragoman.grammar.regex.lexer import ALL_CHARACTERS
from dragoman.grammar.runtime.recognizer import (
    NO_SEEN_VALUES,
    ByteString,
    Descriptor,
    RecognizerState,
    ReturnEdge,
    StackNode,
    apply_return_guard,
)
from dragoman.grammar.runtime.transition_network import (
    CHARACTER_COST,
    INFINITE_COST,
    GrammarSlot,
    get_slot_cost,
)

MAX_COMPLETION_CHARACTERS = 65_536
_RETRY_PENALTY = CHARACTER_COST // 2
"""Added to a choice point's priority per attempt, so that an infinite one cannot starve others."""

SearchNode = tuple[Descriptor, bytes]
"""A parse position, and the suffix that leads to it from the end of the text."""


def find_completion(state: RecognizerState, text: ByteString, budget: Budget) -> bytes | None:
    """Return a suffix that completes `text`, or None if the search proves that none exists.

    `state` is the recognizer's state after `text`. Raises BudgetExceeded if `budget` runs out
    first, or if the suffix would exceed `MAX_COMPLETION_CHARACTERS`.
    """
    if state.is_accepting and state.offset == len(text):
        return b""
    # Each entry is a choice point: a priority, a LIFO tie-breaker and the untried successors.
    counter = count()
    frontier = [(0, next(counter), _iter_initial_nodes(state, text))]
    while frontier:
        check_limits()
        priority, _, successors = heapq.heappop(frontier)
        if (node := next(successors, None)) is None:
            continue
        (slot, stack_node, _), suffix = node
        if slot is None and stack_node is None:
            return suffix
        budget.spend_steps()
        remaining_cost = get_slot_cost(slot) + _compute_stack_cost(stack_node)
        if remaining_cost > MAX_COMPLETION_CHARACTERS * CHARACTER_COST:
            raise BudgetExceeded
        retry_priority = max(priority, remaining_cost) + _RETRY_PENALTY
        heapq.heappush(frontier, (retry_priority, -next(counter), successors))
        heapq.heappush(frontier, (remaining_cost, -next(counter), _iter_successors(node, text)))
    return None


def _iter_initial_nodes(state: RecognizerState, text: ByteString) -> Iterator[SearchNode]:
    """Yield a search node for each suffix of each active lexeme, in order of total cost."""
    partial_character = bytes(text[state.offset :])
    first_range = _get_utf8_prefix_range(partial_character) if partial_character else ALL_CHARACTERS

    def attach_costs(
        suffixes: Iterator[str], descriptor: Descriptor
    ) -> Iterator[tuple[int, SearchNode]]:
        check_limits()
        remaining_cost = get_slot_cost(descriptor[0]) + _compute_stack_cost(descriptor[1])
        return (
            (
                remaining_cost + len(suffix) * CHARACTER_COST,
                (descriptor, suffix.encode()[len(partial_character) :]),
            )
            for suffix in suffixes
        )

    nodes_by_lexeme = (
        attach_costs(lexeme.iter_suffixes(lexeme_state, first_range), descriptor)
        for lexeme, lexeme_state, descriptor in state.active_lexemes
    )
    return (node for _, node in heapq.merge(*nodes_by_lexeme, key=lambda entry: entry[0]))


def _iter_successors(node: SearchNode, text: ByteString) -> Iterator[SearchNode]:
    """Yield the successors of `node`, cheapest first. A lexeme may have infinitely many."""
    (slot, stack_node, seen), suffix = node
    if slot is None:
        assert stack_node
        for call_site, parent, seen in sorted(stack_node.return_edges, key=_compute_return_cost):
            if not call_site.is_guarded:
                yield (call_site.next_slot, parent, seen), suffix
            else:
                start = stack_node.start_offset
                rule_text = text[start:] + suffix[max(start - len(text), 0) :]
                if resumed := apply_return_guard(call_site, parent, seen, rule_text):
                    yield resumed, suffix
        return
    if (rule_suffix := _find_unguarded_completion(slot)) is not None:
        yield (None, stack_node, seen), suffix + rule_suffix
    if lexeme := slot.lexeme:
        for lexeme_text in lexeme.iter_suffixes(lexeme.start):
            yield (slot.next_slot, stack_node, seen), suffix + lexeme_text.encode()
    elif slot.callee:
        callee_node = StackNode(len(text) + len(suffix))
        callee_node.return_edges.append((slot, stack_node, seen))
        yield (slot.callee, callee_node, NO_SEEN_VALUES), suffix
    else:
        for branch in sorted(slot.branches, key=get_slot_cost):
            yield (branch, stack_node, seen), suffix


def _find_unguarded_completion(start_slot: GrammarSlot) -> bytes | None:
    """Return the text of the minimum-cost path from `start_slot` to the end of its rule.

    Return None if that path passes through a guard. Both results are cached on the slots.
    """
    if start_slot.cached_completion is None and not start_slot.completion_is_guarded:
        segments, top_level_slots = [], []
        stack: list[GrammarSlot | None] = [start_slot]
        while stack:
            if (slot := stack.pop()) is None:
                continue
            check_limits()
            if not stack:
                top_level_slots.append(slot)
            lexeme = slot.lexeme
            segment = next(lexeme.iter_suffixes(lexeme.start), None) if lexeme else ""
            if slot.is_guarded or slot.completion_is_guarded or segment is None:
                for slot in top_level_slots:
                    slot.completion_is_guarded = True
                return None
            if slot.cached_completion is not None:
                segments.append(slot.cached_completion)
            elif lexeme or slot.callee:
                segments.append(segment.encode())
                stack += slot.next_slot, slot.callee
            else:
                stack.append(min(slot.branches, key=get_slot_cost))
        start_slot.cached_completion = b"".join(segments)
    return start_slot.cached_completion


def _compute_return_cost(edge: ReturnEdge) -> int:
    return get_slot_cost(edge[0].next_slot) + _compute_stack_cost(edge[1])


def _compute_stack_cost(stack_node: StackNode | None) -> int:
    """Return the minimum cost from the end of the rule of `stack_node` to the end of the grammar.

    The traversal is iterative, because the GSS is as deep as the nesting in the text.
    """
    if stack_node is None:
        return 0
    pending = [stack_node] if stack_node.completion_cost is None else []
    while pending:
        current = pending[-1]
        current.completion_cost = INFINITE_COST  # Under left recursion a node is its own ancestor.
        uncached_parents = (
            parent
            for _, parent, _ in current.return_edges
            if parent and parent.completion_cost is None
        )
        if uncached_parent := next(uncached_parents, None):
            pending.append(uncached_parent)
        else:
            pending.pop().completion_cost = min(map(_compute_return_cost, current.return_edges)) + 1
    return stack_node.completion_cost or 0


def _get_utf8_prefix_range(prefix: bytes) -> Range:
    """Return the range of code points whose multi-byte UTF-8 encoding starts with `prefix`."""
    byte_count = 2 if prefix[0] < 0xE0 else 3 if prefix[0] < 0xF0 else 4
    high_bits = prefix[0] & 0xFF >> byte_count + 1
    for byte in prefix[1:]:
        high_bits = high_bits << 6 | byte & 0x3F
    missing_bit_count = 6 * (byte_count - len(prefix))
    low = max(high_bits << missing_bit_count, (0x80, 0x800, 0x10000)[byte_count - 2])
    return low, min((high_bits + 1 << missing_bit_count) - 1, MAX_CODE_POINT)
