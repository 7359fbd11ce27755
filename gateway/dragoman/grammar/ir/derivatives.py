"""Brzozowski derivatives of regular nodes, with intersection, complement and lookaround.

The derivative of a language by a character is the set of suffixes that may follow the character.
Lookaround follows Miyazaki and Minamide. An undecided lookahead remains in the derivative as a
condition on the remaining input. Each lookbehind is derived in parallel from the start of the
input.

A regular node is a grammar node whose leaves are all `Literal` or `Chars`. A character class is a
set of characters that those leaves do not distinguish (see `Alphabet`), so one derivative per class
is enough.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import reduce
from operator import and_, or_

from dragoman.contract import grammar_spec as spec
from dragoman.contract.grammar_spec import Node
from dragoman.grammar.ir.alphabet import Alphabet, iter_class_indices
from dragoman.grammar.ir.budget import Budget, BudgetExceeded

_MAX_DEPTH = 150


@dataclass(frozen=True, slots=True)
class Lookaround:
    """A lookahead or lookbehind assertion. In a tree it is represented by a `Ref` to its name."""

    body: Node
    is_lookbehind: bool = False
    is_negated: bool = False


class _Op(Enum):
    EMPTY_STRING = auto()
    CHAR = auto()  # Parameters: the mask of character classes.
    CONCAT = auto()
    OR = auto()
    AND = auto()
    NOT = auto()
    REPEAT = auto()  # Parameters: the minimum count, and the maximum count or -1.
    LOOKAHEAD = auto()  # The entire remaining input must match the argument.
    LOOKBEHIND = auto()  # Parameters: an index into the LookbehindState, and `is_negated`.


@dataclass(eq=False, slots=True)
class Term:
    """A hash-consed regular expression. Terms of one TermTable are compared by identity."""

    op: _Op
    args: tuple[Term, ...]
    parameters: tuple[int, ...]
    is_nullable: bool
    """With `has_lookaround`, True means only that the term may match the empty string."""
    first_mask: int
    """A superset of the character classes with which a match can start."""
    has_lookaround: bool
    depth: int
    serial_number: int
    """The creation order, by which the arguments of OR and AND are sorted canonically."""


LookbehindState = tuple[Term, ...]
"""The derivative of each of `TermTable.lookbehinds` by the input consumed so far.

The caller advances it, by deriving each element by each character, as `Dfa.from_node` does.
"""


class TermTable:
    """Converts `nodes` to terms, and memoizes their derivatives. Methods raise BudgetExceeded."""

    def __init__(
        self, nodes: Iterable[Node], budget: Budget, lookarounds: Mapping[str, Lookaround] = {}
    ) -> None:
        self.alphabet = Alphabet(
            [*nodes, *(lookaround.body for lookaround in lookarounds.values())], budget
        )
        self.lookbehinds: list[Term] = []
        self._budget = budget
        self._lookarounds = lookarounds
        self._interned: dict[tuple[_Op, tuple[Term, ...], tuple[int, ...]], Term] = {}
        # Each entry keeps its node alive, so that no other node can reuse the id.
        self._terms_by_node_id: dict[int, tuple[Node, Term]] = {}
        self._derivatives: dict[tuple[Term, int, LookbehindState], Term] = {}
        self._transitions: dict[Term, dict[Term, int]] = {}
        self.empty_language = self._intern_term(_Op.OR)
        """Matches no string. It is the union of zero terms."""
        self._empty_string = self._intern_term(_Op.EMPTY_STRING)
        self._any_text = self._make_repeat(
            self._intern_term(_Op.CHAR, (), self.alphabet.full_mask), 0, -1
        )

    def get_term(self, node: Node) -> Term:
        if id(node) not in self._terms_by_node_id:
            self._terms_by_node_id[id(node)] = node, self._convert_node(node)
        return self._terms_by_node_id[id(node)][1]

    def get_derivative(
        self, term: Term, class_index: int, lookbehind_state: LookbehindState = ()
    ) -> Term:
        """Return the derivative of `term` by a character of the class `class_index`."""
        self._budget.spend_steps()
        if not term.first_mask >> class_index & 1:
            return self.empty_language
        key = term, class_index, lookbehind_state if term.has_lookaround else ()
        if key not in self._derivatives:
            self._derivatives[key] = self._compute_derivative(*key)
        return self._derivatives[key]

    def get_transitions(self, term: Term) -> dict[Term, int]:
        """Map each derivative of `term`, except `empty_language`, to the mask of its classes."""
        if term not in self._transitions:
            transitions = self._transitions[term] = {}
            for class_index in iter_class_indices(term.first_mask):
                if (
                    derivative := self.get_derivative(term, class_index)
                ) is not self.empty_language:
                    transitions[derivative] = transitions.get(derivative, 0) | 1 << class_index
        return self._transitions[term]

    def is_accepting(self, term: Term, lookbehind_state: LookbehindState = ()) -> bool:
        """Return whether `term` matches the empty string at the end of the input."""
        if not term.has_lookaround:
            return term.is_nullable
        if term.op not in (_Op.OR, _Op.AND, _Op.NOT):
            return self.is_accepting(
                self._compute_empty_condition(term, lookbehind_state), lookbehind_state
            )
        results = [self.is_accepting(arg, lookbehind_state) for arg in term.args]
        if term.op is _Op.NOT:
            return not results[0]
        return all(results) if term.op is _Op.AND else any(results)

    def _convert_node(self, node: Node) -> Term:
        match node:
            case spec.Literal(text):
                self._budget.spend_steps(len(text))
                masks = (1 << self.alphabet.get_class_index(character) for character in text)
                return self._concat_all([self._intern_term(_Op.CHAR, (), mask) for mask in masks])
            case spec.Chars(ranges):
                return self._intern_term(_Op.CHAR, (), self.alphabet.get_class_mask(ranges))
            case spec.Sequence(items):
                return self._concat_all(list(map(self.get_term, items)))
            case spec.Alternatives(items):
                return self._make_or(map(self.get_term, items))
            case spec.And(items):
                return self._make_and(map(self.get_term, items))
            case spec.Not(item):
                return self._make_not(self.get_term(item))
            case spec.Repeat(item, min_count, max_count):
                return self._make_repeat(
                    self.get_term(item), min_count, -1 if max_count is None else max_count
                )
            case spec.Regex(_, tree):
                return self.get_term(tree)
            case spec.Ref(name):
                return self._convert_lookaround(self._lookarounds[name])
        raise TypeError(f"{node.kind} nodes have no derivatives")

    def _convert_lookaround(self, lookaround: Lookaround) -> Term:
        if not lookaround.is_lookbehind:
            condition = self._make_concat(self.get_term(lookaround.body), self._any_text)
            return self._make_lookahead(
                self._make_not(condition) if lookaround.is_negated else condition
            )
        condition = self._make_concat(self._any_text, self.get_term(lookaround.body))
        if condition not in self.lookbehinds:
            self.lookbehinds.append(condition)
        return self._intern_term(
            _Op.LOOKBEHIND, (), self.lookbehinds.index(condition), lookaround.is_negated
        )

    def _compute_derivative(self, term: Term, class_index: int, state: LookbehindState) -> Term:
        match term.op:
            case _Op.CHAR:
                return self._empty_string
            case _Op.OR:
                return self._make_or(
                    [self.get_derivative(arg, class_index, state) for arg in term.args]
                )
            case _Op.AND:
                return self._make_and(
                    [self.get_derivative(arg, class_index, state) for arg in term.args]
                )
            case _Op.NOT:
                return self._make_not(self.get_derivative(term.args[0], class_index, state))
            case _Op.REPEAT:
                return self._derive_repeat(term, class_index, state)
        # In a concatenation, an item consumes the character if all earlier items match the empty
        # string. `condition` is what the remaining input must match for them to do so.
        branches = []
        condition = self._any_text
        while term.op is _Op.CONCAT and condition is not self.empty_language:
            head, term = term.args
            derivative = self.get_derivative(head, class_index, state)
            branches += self._distribute_concat(condition, derivative, term)
            head_condition = self._compute_empty_condition(head, state)
            condition = self._make_and(
                [condition, self.get_derivative(head_condition, class_index, state)]
            )
        if condition is not self.empty_language:
            derivative = self.get_derivative(term, class_index, state)
            branches += self._distribute_concat(condition, derivative, self._empty_string)
        return self._make_or(branches)

    def _derive_repeat(self, term: Term, class_index: int, state: LookbehindState) -> Term:
        (item,), (min_count, max_count) = term.args, term.parameters
        derivative = self.get_derivative(item, class_index, state)
        tail = self._make_repeat(item, max(min_count - 1, 0), max(max_count - 1, -1))
        branches = self._distribute_concat(self._any_text, derivative, tail)
        # Empty iterations, where the lookaround allows them, also count toward `min_count`.
        if item.has_lookaround and min_count > 1:
            condition = self.get_derivative(
                self._compute_empty_condition(item, state), class_index, state
            )
            branches += self._distribute_concat(
                condition, derivative, self._make_repeat(item, 0, max(max_count - 2, -1))
            )
        return self._make_or(branches)

    def _distribute_concat(self, condition: Term, head: Term, tail: Term) -> list[Term]:
        """Return `(?=condition) branch tail` for each branch of `head`.

        Without this distribution over OR, the set of distinct derivatives would be infinite.
        """
        branches = head.args if head.op is _Op.OR else (head,)
        self._budget.spend_steps(len(branches))
        return [
            self._make_concat(self._make_lookahead(condition), self._make_concat(branch, tail))
            for branch in branches
        ]

    def _compute_empty_condition(self, term: Term, state: LookbehindState) -> Term:
        """Return what the remaining input must match for `term` to match the empty string here."""
        if not (term.has_lookaround and term.is_nullable):
            return self._any_text if term.is_nullable else self.empty_language
        self._budget.spend_steps()
        match term.op:
            case _Op.LOOKAHEAD:
                return term.args[0]
            case _Op.LOOKBEHIND:
                condition = self._compute_empty_condition(state[term.parameters[0]], state)
                return self._make_not(condition) if term.parameters[1] else condition
            case _Op.OR:
                return self._make_or(
                    [self._compute_empty_condition(arg, state) for arg in term.args]
                )
            case _Op.REPEAT:
                return (
                    self._compute_empty_condition(term.args[0], state)
                    if term.parameters[0]
                    else self._any_text
                )
        conditions = []
        while term.op is _Op.CONCAT:
            head, term = term.args
            conditions.append(self._compute_empty_condition(head, state))
        return self._make_and([*conditions, self._compute_empty_condition(term, state)])

    def _concat_all(self, terms: list[Term]) -> Term:
        return reduce(
            lambda tail, head: self._make_concat(head, tail), reversed(terms), self._empty_string
        )

    def _make_concat(self, head: Term, tail: Term) -> Term:
        """Concatenate two terms, merging adjacent lookaheads into one."""
        if self.empty_language in (head, tail):
            return self.empty_language
        if self._empty_string in (head, tail):
            return tail if head is self._empty_string else head
        # Reassociate so that a leading lookahead is the head, where the next case can merge it.
        # Unmerged, lookaheads could accumulate with each derivative.
        if head.op is _Op.CONCAT and head.args[0].op is _Op.LOOKAHEAD:
            return self._make_concat(head.args[0], self._make_concat(head.args[1], tail))
        if head.op is _Op.LOOKAHEAD:
            second, remainder = tail.args if tail.op is _Op.CONCAT else (tail, self._empty_string)
            if second.op is _Op.LOOKAHEAD:
                return self._make_concat(
                    self._make_lookahead(self._make_and(head.args + second.args)), remainder
                )
        return self._intern_term(_Op.CONCAT, (head, tail))

    def _make_lookahead(self, condition: Term) -> Term:
        if condition is self._any_text:
            return self._empty_string
        return (
            condition
            if condition is self.empty_language
            else self._intern_term(_Op.LOOKAHEAD, (condition,))
        )

    def _make_or(self, terms: Iterable[Term]) -> Term:
        return self._combine_terms(_Op.OR, terms, self.empty_language)

    def _make_and(self, terms: Iterable[Term]) -> Term:
        return self._combine_terms(_Op.AND, terms, self._any_text)

    def _combine_terms(self, op: _Op, terms: Iterable[Term], identity: Term) -> Term:
        """Build an OR or AND, normalized for associativity, commutativity and idempotence."""
        operands = {arg for term in terms for arg in (term.args if term.op is op else (term,))}
        operands.discard(identity)
        if (absorbing := self._make_not(identity)) in operands:
            return absorbing
        if len(operands) <= 1:
            return operands.pop() if operands else identity
        return self._intern_term(op, tuple(sorted(operands, key=lambda term: term.serial_number)))

    def _make_not(self, term: Term) -> Term:
        if term in (self.empty_language, self._any_text):
            return self._any_text if term is self.empty_language else self.empty_language
        return term.args[0] if term.op is _Op.NOT else self._intern_term(_Op.NOT, (term,))

    def _make_repeat(self, item: Term, min_count: int, max_count: int) -> Term:
        """Build a repeat. A `max_count` of -1 means unbounded."""
        if item.is_nullable and not item.has_lookaround:
            min_count = 0
        return (
            self._intern_term(_Op.REPEAT, (item,), min_count, max_count)
            if max_count
            else self._empty_string
        )

    def _intern_term(self, op: _Op, args: tuple[Term, ...] = (), *parameters: int) -> Term:
        self._budget.spend_steps(len(args))
        if existing := self._interned.get((op, args, parameters)):
            return existing
        has_lookaround = op in (_Op.LOOKAHEAD, _Op.LOOKBEHIND) or any(
            arg.has_lookaround for arg in args
        )
        depth = max((arg.depth for arg in args), default=0) + 1
        is_nullable, first_mask = True, 0
        match op:
            case _Op.CHAR:
                is_nullable, first_mask = False, parameters[0]
            case _Op.CONCAT:
                head, tail = args
                is_nullable = head.is_nullable and tail.is_nullable
                first_mask = (
                    head.first_mask | tail.first_mask if head.is_nullable else head.first_mask
                )
                # Tails are traversed iteratively, so they add no recursion depth.
                depth = max(head.depth + 1, tail.depth)
            case _Op.OR:
                is_nullable = any(arg.is_nullable for arg in args)
                first_mask = reduce(or_, (arg.first_mask for arg in args), 0)
            case _Op.AND:
                is_nullable = all(arg.is_nullable for arg in args)
                first_mask = reduce(and_, (arg.first_mask for arg in args))
            case _Op.NOT:
                is_nullable = has_lookaround or not args[0].is_nullable
                first_mask = self.alphabet.full_mask
            case _Op.REPEAT:
                is_nullable = args[0].is_nullable or not parameters[0]
                first_mask = args[0].first_mask
        if depth > _MAX_DEPTH:
            raise BudgetExceeded
        serial_number = len(self._interned)
        term = Term(
            op, args, parameters, is_nullable, first_mask, has_lookaround, depth, serial_number
        )
        self._interned[op, args, parameters] = term
        return term
