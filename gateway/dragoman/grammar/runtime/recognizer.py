"""An incremental GLL-style recognizer with a graph-structured stack (GSS) and guards.

It advances all parses in parallel, one character at a time. Parses that enter the same rule at the
same offset share one stack node, so ambiguity does not cause exponential growth.
"""

import codecs
from collections.abc import Hashable, Iterable
from typing import NamedTuple, Self

from dragoman.grammar.ir.budget import Budget
from dragoman.grammar.ir.supervisor import check_limits
from dragoman.grammar.json_schema.values import make_equality_key, parse_json
from dragoman.grammar.regex.lexer import Lexeme
from dragoman.grammar.runtime.transition_network import GrammarSlot, TransitionNetwork

_MAX_CLOSURE_STEPS = 200_000

ByteString = bytes | bytearray
SeenValues = frozenset[Hashable]
"""The earlier keys or items of the current object or array, for the uniqueness guard."""
NO_SEEN_VALUES: SeenValues = frozenset()


class StackNode:
    """A GSS node: the invocation of one rule at `start_offset`."""

    __slots__ = ("completion_cost", "has_empty_match", "return_edges", "start_offset")

    def __init__(self, start_offset: int) -> None:
        self.start_offset = start_offset
        self.return_edges: list[ReturnEdge] = []
        self.has_empty_match = False
        """Whether the rule returned at `start_offset`. Edges added later then return at once."""
        self.completion_cost: int | None = None
        """The cost from the end of the rule to the end of the grammar, once it is computed."""


ReturnEdge = tuple[GrammarSlot, StackNode | None, SeenValues]
"""A call site, with the stack node and the seen values of the rule that contains it."""
Descriptor = tuple[GrammarSlot | None, StackNode | None, SeenValues]
"""The position of one parse. The slot is None at the end of a rule, and the stack node is None in
the outermost rule."""
ActiveLexeme = tuple[Lexeme, Hashable, Descriptor]
"""A partially matched lexeme, its state, and the descriptor at which parsing resumes after it."""


class RecognizerState(NamedTuple):
    """An immutable snapshot of all parses after `offset` bytes of input."""

    offset: int
    active_lexemes: tuple[ActiveLexeme, ...]
    is_accepting: bool

    @classmethod
    def from_network(cls, network: TransitionNetwork) -> Self:
        active_lexemes, is_accepting = _compute_closure(
            [(network.start_slot, None, NO_SEEN_VALUES)], b"", 0
        )
        return cls(0, tuple(active_lexemes), is_accepting)

    @property
    def is_viable(self) -> bool:
        """Whether any parse remains. Guards may still reject every continuation of it."""
        return self.is_accepting or bool(self.active_lexemes)

    def consume_text(self, text: ByteString) -> Self:
        """Return the state after `text[self.offset:]`. `text` is the input from offset 0.

        Stop before an incomplete UTF-8 sequence at the end, or after the first character that
        leaves no parse. Raises BudgetExceeded.
        """
        offset, is_accepting = self.offset, self.is_accepting
        active_lexemes: Iterable[ActiveLexeme] = self.active_lexemes
        for character in codecs.utf_8_decode(text[offset:], "surrogateescape", False)[0]:
            offset += 1 if character < "\x80" else len(character.encode(errors="surrogateescape"))
            check_limits()
            next_lexemes: dict[ActiveLexeme, None] = {}
            resumed_descriptors, is_accepting = [], False
            for lexeme, state, descriptor in active_lexemes:
                if (state := lexeme.step(state, character)) is not None:
                    if lexeme.is_accepting(state):
                        resumed_descriptors.append(descriptor)
                    if lexeme.can_continue(state):
                        next_lexemes[lexeme, state, descriptor] = None
            if resumed_descriptors:
                started_lexemes, is_accepting = _compute_closure(resumed_descriptors, text, offset)
                next_lexemes |= started_lexemes
            active_lexemes = next_lexemes
            if not (next_lexemes or is_accepting):
                break
        return type(self)(offset, tuple(active_lexemes), is_accepting)


def apply_return_guard(
    call_site: GrammarSlot, stack_node: StackNode | None, seen: SeenValues, rule_text: ByteString
) -> Descriptor | None:
    """Return the descriptor after a guarded `call_site`, or None if `rule_text` is rejected."""
    if call_site.predicate:
        is_valid = call_site.predicate(bytes(rule_text))
        return (call_site.next_slot, stack_node, seen) if is_valid else None
    if (value := make_equality_key(parse_json(rule_text.decode()))) in seen:
        return None
    return call_site.next_slot, stack_node, seen | {value}


def _compute_closure(
    worklist: list[Descriptor], text: ByteString, offset: int
) -> tuple[dict[ActiveLexeme, None], bool]:
    """Follow every branch, call and return from the descriptors in `worklist`, consuming no input.

    Return the lexemes that can start at `offset`, and whether the input may end there.
    """
    active_lexemes: dict[ActiveLexeme, None] = {}
    new_stack_nodes: dict[GrammarSlot, StackNode] = {}
    visited: set[Descriptor] = set()
    budget, is_accepting = Budget(_MAX_CLOSURE_STEPS), False

    def return_from_rule(
        start_offset: int, call_site: GrammarSlot, parent: StackNode | None, seen: SeenValues
    ) -> None:
        if not call_site.is_guarded:
            worklist.append((call_site.next_slot, parent, seen))
        elif resumed := apply_return_guard(call_site, parent, seen, text[start_offset:offset]):
            worklist.append(resumed)

    while worklist:
        if (descriptor := worklist.pop()) in visited:
            continue
        check_limits()
        visited.add(descriptor)
        slot, stack_node, seen = descriptor
        if slot is None:
            if stack_node is None:
                is_accepting = True
                continue
            stack_node.has_empty_match |= stack_node.start_offset == offset
            for edge in stack_node.return_edges:
                return_from_rule(stack_node.start_offset, *edge)
        elif lexeme := slot.lexeme:
            active_lexemes[lexeme, lexeme.start, (slot.next_slot, stack_node, seen)] = None
            if lexeme.is_accepting(lexeme.start):
                worklist.append((slot.next_slot, stack_node, seen))
        elif callee := slot.callee:
            if callee not in new_stack_nodes:
                new_stack_nodes[callee] = StackNode(offset)
                worklist.append((callee, new_stack_nodes[callee], NO_SEEN_VALUES))
            new_stack_nodes[callee].return_edges.append((slot, stack_node, seen))
            if new_stack_nodes[callee].has_empty_match:
                return_from_rule(offset, slot, stack_node, seen)
        else:
            budget.spend_steps()
            worklist += ((branch, stack_node, seen) for branch in slot.branches)
    return active_lexemes, is_accepting
