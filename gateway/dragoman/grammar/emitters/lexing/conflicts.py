"""Finds maximal-munch conflicts: valid text that llguidance's lexer would reject.

The lexer runs all the lexemes that the parser expects in parallel. It ends a lexeme only at a byte
that none of them can consume, and it never backtracks. Valid text is therefore rejected where one
lexeme must end, but it or another can also consume the first byte of the next lexeme.

The analysis simulates the lexer on all inputs, by subset construction over Brzozowski derivatives
and the LexemeNfa. It finds every real conflict and a few spurious ones.

A mask here is a bit set over the character classes of `ConflictAnalyzer.alphabet`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import product
from operator import and_, is_not, or_
from typing import NamedTuple

from dragoman.contract.grammar_spec import (
    Chars,
    JsonSchemaNode,
    Literal,
    Marker,
    Node,
    Not,
    Repeat,
    Sequence,
)
from dragoman.grammar.emitters.lexing.lexeme_nfa import ExpectedLexemes, LexemeNfa, Transition
from dragoman.grammar.ir import ANY_CHAR, analyze_node, get_children, make_repeat
from dragoman.grammar.ir.budget import Budget
from dragoman.grammar.ir.constructors import replace_children
from dragoman.grammar.ir.derivatives import Term, TermTable
from dragoman.grammar.ir.ranges import (
    MAX_CODE_POINT,
    Ranges,
    make_character_ranges,
    merge_ranges,
    parse_range_endpoints,
)

_NON_ASCII = Chars(merge_ranges([(0x80, MAX_CODE_POINT)]))
_WORD_CHARACTER = Chars(merge_ranges(parse_range_endpoints("09AZ__az") + _NON_ASCII.ranges))
_NUMBER_CONTINUATIONS = make_character_ranges("0123456789.eE")
_FIRST_CHARACTERS_BY_JSON_TYPE = {
    "object": "{",
    "array": "[",
    "string": '"',
    "boolean": "tf",
    "null": "n",
    "integer": "-0123456789",
    "number": "-0123456789",
}
_MAX_EXACT_REPEAT_COUNT = 8
"""The largest repeat count that is simulated. A repetition with a larger one becomes unbounded."""
_MAX_FREE_TEXT_SIZE = 100


class LexerConflict(NamedTuple):
    """`node` can keep matching across a position at which a lexeme must end.

    `node` is a lexeme, a JsonSchemaNode or an Opaque node. The two masks hold the characters
    before and after that position.
    """

    node: Node
    before_mask: int
    after_mask: int


class _AcceptState(NamedTuple):
    """A lexer position at which at least one lexeme can end."""

    accepted: frozenset[tuple[Term, int]]
    """Each such lexeme, with the mask of the characters after which it would still accept."""
    is_after_word_character: bool


class _FollowSet(NamedTuple):
    """The characters that can follow a lexeme."""

    mask: int
    required_mask: int
    """Those that the next lexeme cannot omit. The space in ` *,` is not one of them."""
    no_space_mask: int
    """Those that cannot be preceded by a space."""


_LexerState = frozenset[tuple[Term, Term]]
"""The active lexemes, each as its initial term and its current derivative."""


class ConflictAnalyzer:
    """Finds the conflicts among the lexemes of a LexemeNfa.

    Unless `exact` is set, a conflict between two adjacent words is not reported if the grammar
    allows a space between them. `requires_spaces` then records that the space has become required.
    """

    def __init__(self, lexemes: Iterable[Node], budget: Budget, *, exact: bool) -> None:
        self._terms = TermTable([_NON_ASCII, _WORD_CHARACTER, Literal(" "), *lexemes], budget)
        self.alphabet = self._terms.alphabet
        self.word_mask = self.alphabet.get_class_mask(_WORD_CHARACTER.ranges)
        self.requires_spaces = False
        self._exact = exact
        self._budget = budget
        self._non_ascii_mask = self.alphabet.get_class_mask(_NON_ASCII.ranges)
        self._space_index = self.alphabet.get_class_index(" ")
        self._leaf_terms: dict[int, tuple[Node, Term]] = {}
        self._relaxed_nodes: dict[int, tuple[Node, Node]] = {}
        self._accept_states: dict[_LexerState, dict[_AcceptState, dict[Term, int]]] = {}
        self._follow_sets: dict[int, _FollowSet] = {}
        self._conflicts: dict[tuple[int, bool], LexerConflict] = {}

    def find_conflicts(self, nfa: LexemeNfa) -> list[LexerConflict]:
        """Return the conflicts in every reachable parser state. May raise BudgetExceeded."""
        self._conflicts, self._follow_sets, self.requires_spaces = {}, {}, False
        pending = [nfa.initial_expected]
        visited = set(pending)
        simulated: set[frozenset[tuple[Transition, Term]]] = set()
        while pending:
            expected = pending.pop()
            successors = set(self._simulate_atomic_leaves(nfa, expected))
            lexemes = [(edge, self._get_term(edge.leaf)) for edge in expected]
            for active, _ in self._iter_successors(lexemes):
                if active not in simulated:
                    simulated.add(active)
                    successors.update(self._simulate_lexemes(nfa, active))
            pending += successors - visited
            visited |= successors
        # The order of discovery depends on memory addresses, by which the sets above are hashed.
        # The order of the result determines where lexemes are split, so it must not.
        keys = product(nfa.leaf_ids, (False, True))
        return [self._conflicts[key] for key in keys if key in self._conflicts]

    def _simulate_lexemes(
        self, nfa: LexemeNfa, active: frozenset[tuple[Transition, Term]]
    ) -> Iterator[ExpectedLexemes]:
        """Record the conflicts of the `active` lexemes, and yield the next parser states.

        `active` pairs each transition with its derivative after the first character.
        """
        if not any(self._get_follow_set(nfa, edge).mask for edge, _ in active):
            # Only a special token or the end of input follows, and no lexeme can consume either.
            yield nfa.get_expected_after(edge for edge, _ in active)
            return
        edges_by_lexeme: dict[Term, list[Transition]] = defaultdict(list)
        for edge, _ in active:
            edges_by_lexeme[self._get_term(edge.leaf)].append(edge)
        state = frozenset((self._get_term(edge.leaf), derivative) for edge, derivative in active)
        for (accepted, is_after_word), continuations in self._find_accept_states(state).items():
            edges = [(edge, mask) for lexeme, mask in accepted for edge in edges_by_lexeme[lexeme]]
            self._budget.spend_steps(len(edges) + len(continuations))
            yield nfa.get_expected_after(edge for edge, _ in edges)
            continuation_mask = reduce(or_, continuations.values())
            conflict_mask = 0
            for edge, extension_mask in edges:
                conflict_mask |= self._compute_conflict_mask(
                    nfa, edge, extension_mask, is_after_word, continuation_mask
                )
            for lexeme, mask in continuations.items() if conflict_mask else ():
                for edge in edges_by_lexeme[lexeme]:
                    self._record_conflict(edge.leaf, is_after_word, mask & conflict_mask)

    def _compute_conflict_mask(
        self,
        nfa: LexemeNfa,
        edge: Transition,
        extension_mask: int,
        is_after_word: bool,
        continuation_mask: int,
    ) -> int:
        """Return the characters that may follow `edge` but that an active lexeme would consume.

        A character is harmless if the lexeme of `edge` still accepts after it (`extension_mask`)
        and the next lexeme can omit it.
        """
        follow_set = self._get_follow_set(nfa, edge)
        harmless = (
            extension_mask & ~follow_set.required_mask if self._has_exact_counts(edge.leaf) else 0
        )
        conflict_mask = continuation_mask & self._widen_non_ascii(follow_set.mask & ~harmless)
        if is_after_word and not self._exact:
            consumes_space = extension_mask >> self._space_index & 1
            no_space_mask = 0 if consumes_space else self._widen_non_ascii(follow_set.no_space_mask)
            resolved_by_space = conflict_mask & self.word_mask & ~no_space_mask
            self.requires_spaces |= bool(resolved_by_space)
            conflict_mask &= ~resolved_by_space
        return conflict_mask

    def _simulate_atomic_leaves(
        self, nfa: LexemeNfa, expected: ExpectedLexemes
    ) -> Iterator[ExpectedLexemes]:
        """Record the conflicts of the atomic leaves in `expected`, and yield the next states."""
        edges_by_leaf: dict[int | str, list[Transition]] = defaultdict(list)
        for edge in expected:
            if self._get_term(leaf := edge.leaf) is self._terms.empty_language:
                edges_by_leaf[leaf.text if isinstance(leaf, Marker) else id(leaf)].append(edge)
        for edges in edges_by_leaf.values():
            yield nfa.get_expected_after(edges)
            if not isinstance(leaf := edges[0].leaf, Marker):
                self._budget.spend_steps(len(expected))
                other_first_masks = (
                    self._get_first_mask(edge.leaf) for edge in expected if edge.leaf is not leaf
                )
                overlap_mask = self._get_first_mask(leaf) & reduce(or_, other_first_masks, 0)
                self._record_conflict(leaf, False, overlap_mask)
                follow_mask = reduce(or_, (self._get_follow_set(nfa, edge).mask for edge in edges))
                continuation_mask = self.alphabet.get_class_mask(_get_boundary_ranges(leaf)[1])
                self._record_conflict(leaf, False, continuation_mask & follow_mask)

    def _find_accept_states(self, start: _LexerState) -> dict[_AcceptState, dict[Term, int]]:
        """Map each accept state reachable from `start` to the continuation mask of each lexeme.

        A continuation mask holds the characters that the lexeme can still consume in that state.
        """
        if start in self._accept_states:
            return self._accept_states[start]
        accept_states = self._accept_states[start] = defaultdict(lambda: defaultdict(int))
        get_transitions = self._terms.get_transitions
        incoming_masks = {
            start: reduce(and_, (get_transitions(lexeme)[term] for lexeme, term in start))
        }
        for state in (states := [start]):
            for successor, mask in self._iter_successors(state):
                states += [] if successor in incoming_masks else [successor]
                incoming_masks[successor] = incoming_masks.get(successor, 0) | mask
        for state, mask in incoming_masks.items():
            if accepted := frozenset(
                (lexeme, self._compute_extension_mask(term))
                for lexeme, term in state
                if term.is_nullable
            ):
                # The set has both values if word and non-word characters both lead to `state`.
                for is_after_word in {bool(mask & self.word_mask), not mask & ~self.word_mask}:
                    continuations = accept_states[_AcceptState(accepted, is_after_word)]
                    for lexeme, term in state:
                        continuations[lexeme] |= term.first_mask
        return accept_states

    def _iter_successors[T](
        self, keyed_terms: Iterable[tuple[T, Term]]
    ) -> Iterator[tuple[frozenset[tuple[T, Term]], int]]:
        """Yield each set of derivatives after one character, with the mask that leads to it."""
        derivatives: dict[int, list[tuple[T, Term]]] = defaultdict(list)
        for key, term in keyed_terms:
            self._budget.spend_steps()
            for derivative, mask in self._terms.get_transitions(term).items():
                derivatives[mask].append((key, derivative))
        # A minterm is a maximal set of characters that no mask in `derivatives` distinguishes.
        minterms = [self.alphabet.full_mask]
        # The masks are sorted because their order, which may come from a set, determines the order
        # of the results and the number of steps spent.
        for mask in sorted(derivatives):
            self._budget.spend_steps(len(minterms) // 4)
            minterms = [
                refined
                for minterm in minterms
                for refined in (minterm & mask, minterm & ~mask)
                if refined
            ]
        for minterm in minterms:
            if state := frozenset(
                pair for mask in derivatives if mask & minterm for pair in derivatives[mask]
            ):
                self._budget.spend_steps(len(state))
                yield state, minterm

    def _compute_extension_mask(self, term: Term) -> int:
        """Return the characters that take `term` to an accepting state."""
        transitions = self._terms.get_transitions(term)
        return sum(mask for derivative, mask in transitions.items() if derivative.is_nullable)

    def _get_follow_set(self, nfa: LexemeNfa, edge: Transition) -> _FollowSet:
        if edge.target not in self._follow_sets:
            mask = required_mask = no_space_mask = 0
            for leaf in (next_edge.leaf for next_edge in nfa.get_expected_after([edge])):
                mask |= (first_mask := self._get_first_mask(leaf))
                term = self._get_term(leaf)
                self_loop_mask = (
                    self._terms.get_transitions(term).get(term, 0)
                    if self._has_exact_counts(leaf)
                    else 0
                )
                required_mask |= first_mask & ~self_loop_mask
            adjacent_edges = nfa.compute_closure([edge.target], self._is_nullable_non_space)
            for leaf in (next_edge.leaf for next_edge in adjacent_edges):
                after_space = self._terms.get_derivative(self._get_term(leaf), self._space_index)
                no_space_mask |= self._get_first_mask(leaf) & ~after_space.first_mask
            self._follow_sets[edge.target] = _FollowSet(mask, required_mask, no_space_mask)
        return self._follow_sets[edge.target]

    def _is_nullable_non_space(self, leaf: Node) -> bool:
        """Return whether `leaf` matches the empty string but not a single space."""
        return (
            analyze_node(leaf).is_nullable
            and not self._terms.get_derivative(self._get_term(leaf), self._space_index).is_nullable
        )

    def _record_conflict(self, node: Node, is_after_word: bool, after_mask: int) -> None:
        if after_mask:
            key = id(node), is_after_word
            non_word_mask = self.alphabet.full_mask & ~self.word_mask
            before_mask = self.word_mask if is_after_word else non_word_mask
            previous = self._conflicts.get(key, LexerConflict(node, before_mask, 0))
            self._conflicts[key] = LexerConflict(
                node, before_mask, previous.after_mask | after_mask
            )

    def _get_first_mask(self, leaf: Node) -> int:
        term = self._get_term(leaf)
        if term is self._terms.empty_language:
            return self.alphabet.get_class_mask(_get_boundary_ranges(leaf)[0])
        return term.first_mask

    def _widen_non_ascii(self, mask: int) -> int:
        """Treat all non-ASCII characters alike: they can share the first byte the lexer reads."""
        return mask | self._non_ascii_mask if mask & self._non_ascii_mask else mask

    def _get_term(self, leaf: Node) -> Term:
        """Return the term of `leaf`, which is `TermTable.empty_language` for an atomic leaf."""
        if id(leaf) not in self._leaf_terms:
            term = (
                self._terms.empty_language
                if is_atomic_leaf(leaf)
                else self._terms.get_term(self._relax_repeat_counts(leaf))
            )
            self._leaf_terms[id(leaf)] = leaf, term
        return self._leaf_terms[id(leaf)][1]

    def _has_exact_counts(self, leaf: Node) -> bool:
        """Return whether `leaf` is simulated with its real repeat counts."""
        return self._relax_repeat_counts(leaf) is leaf

    def _relax_repeat_counts(self, node: Node) -> Node:
        """Make large repetitions unbounded, which saves a state per count and hides no conflict."""
        if id(node) not in self._relaxed_nodes:
            children = (
                []
                if isinstance(node, Not)
                else list(map(self._relax_repeat_counts, get_children(node)))
            )
            if isinstance(node, Repeat) and max(node.min, node.max or 0) > _MAX_EXACT_REPEAT_COUNT:
                relaxed = make_repeat(children[0], min(node.min, 2))
            else:
                is_changed = any(map(is_not, children, get_children(node), strict=False))
                relaxed = replace_children(node, children) if is_changed else node
            self._relaxed_nodes[id(node)] = node, relaxed
        return self._relaxed_nodes[id(node)][1]


def is_atomic_leaf(leaf: Node) -> bool:
    """Return whether `leaf` can be neither simulated nor split.

    That is true of a Marker, a JsonSchemaNode, an Opaque node, and free text whose terminators
    exceed _MAX_FREE_TEXT_SIZE.
    """
    # Free text is a Not node. In a merged lexeme it is last, or followed by its terminator.
    last_items = leaf.items[-2:] if isinstance(leaf, Sequence) else (leaf,)
    is_large_free_text = any(
        isinstance(item, Not) and analyze_node(item).size > _MAX_FREE_TEXT_SIZE
        for item in last_items
    )
    return is_large_free_text or not analyze_node(leaf).is_regular


def _get_boundary_ranges(atomic_leaf: Node) -> tuple[Ranges, Ranges]:
    """Return the characters that can start `atomic_leaf`, and those that can extend a match."""
    if isinstance(atomic_leaf, Marker):
        return (), ()
    if not isinstance(atomic_leaf, JsonSchemaNode):
        return ANY_CHAR.ranges, ANY_CHAR.ranges
    match atomic_leaf.schema:
        # Older JSON Schema drafts ignore the siblings of `$ref`.
        case {"type": str(json_type), **keywords} if "$ref" not in keywords:
            initials = _FIRST_CHARACTERS_BY_JSON_TYPE[json_type]
        case _:
            initials = "".join(_FIRST_CHARACTERS_BY_JSON_TYPE.values())
    can_be_number = "0" in initials  # No other JSON value can be extended once it is complete.
    return make_character_ranges(initials), _NUMBER_CONTINUATIONS if can_be_number else ()
