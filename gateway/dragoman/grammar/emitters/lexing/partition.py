"""Chooses lexemes for which llguidance's maximal-munch lexer preserves the grammar's language.

A conflict is a position at which a lexeme must end but the lexer would keep consuming characters,
so that it rejects valid text. Shorter lexemes avoid conflicts. But when llguidance computes a token
mask, each lexeme boundary inside a model token costs a parser step, for every token of the
vocabulary. The lexemes are therefore kept as long as possible:

1. Adjacent regular nodes are merged into maximal lexemes (`merge.py`).
2. Conflicts are found (`conflicts.py`) and their lexemes split (`split.py`), to a fixed point.
3. If that exceeds its budget, the fallback is one lexeme per run of text between whitespace rules
   or, for a grammar without such rules, one lexeme per character.
"""

from collections.abc import Collection
from contextlib import suppress

from dragoman.contract.errors import InvalidConstraint
from dragoman.contract.grammar_spec import (
    Alternatives,
    GrammarSpec,
    JsonSchemaNode,
    Literal,
    Marker,
    Node,
    Ref,
    Repeat,
    Sequence,
)
from dragoman.grammar.emitters.lexing.conflicts import ConflictAnalyzer, is_atomic_leaf
from dragoman.grammar.emitters.lexing.lexeme_nfa import LexemeNfa
from dragoman.grammar.emitters.lexing.merge import merge_lexemes
from dragoman.grammar.emitters.lexing.split import MAX_SMALL_SIZE, LexemePartition, LexemeSplitter
from dragoman.grammar.ir import (
    NOTHING,
    analyze_node,
    get_char_ranges,
    get_children,
    left_factor,
    walk_nodes,
)
from dragoman.grammar.ir.budget import Budget, BudgetExceeded
from dragoman.grammar.ir.ranges import make_character_ranges, subtract_ranges
from dragoman.grammar.ir.transforms import (
    IGNORE_RULE,
    SimplifiedGrammar,
    simplify_grammar,
    substitute_nodes,
)
from dragoman.grammar.json_schema.compiler import lower_schema

MAX_ANALYSIS_STEPS = 1_000_000
MAX_QUICK_ANALYSIS_STEPS = 60_000
"""The budget where the fallback is adequate.

An `exact` partition validates text and computes no masks, so it can use one lexeme per character.
A grammar with `%ignore` was written for a conventional lexer, so it can be split at whitespace.
"""
_MAX_LOWERED_ANALYSIS_STEPS = 250_000
"""The budget for the optional second analysis, after conflicting schemas are lowered to rules."""

_WHITESPACE = make_character_ranges(" \t\n\v\f\r")


def partition_grammar(
    spec: GrammarSpec, special_tokens: Collection[str], *, exact: bool
) -> LexemePartition:
    """Divide `spec` between the lexer and the parser. See `to_lark` for the parameters."""
    if (grammar := simplify_grammar(spec, special_tokens)).start is NOTHING:
        raise InvalidConstraint("matches no text")
    partition = merge_lexemes(grammar)
    uses_ignore = not exact and any(name.endswith(IGNORE_RULE) for name in grammar.inlined_rules)
    max_steps = MAX_QUICK_ANALYSIS_STEPS if exact or uses_ignore else MAX_ANALYSIS_STEPS
    try:
        unresolved = _resolve_conflicts(partition, max_steps, exact, keep_words=uses_ignore)
    except BudgetExceeded:
        whitespace_rules = {
            name
            for name, body in grammar.inlined_rules.items()
            if not exact and _is_whitespace_rule(name, body)
        }
        if not whitespace_rules:
            return _split_into_characters(partition)
        grammar = simplify_grammar(spec, special_tokens, preserved_rules=whitespace_rules)
        return _partition_at_whitespace(grammar, whitespace_rules)
    with suppress(BudgetExceeded):
        # A JsonSchemaNode cannot be split, but the lexemes of its lowered rules can.
        if lowered_specs := {
            id(node): lower_schema(node).spec
            for node in unresolved
            if isinstance(node, JsonSchemaNode)
        }:
            grammar = simplify_grammar(substitute_nodes(spec, lowered_specs), special_tokens)
            lowered_partition = merge_lexemes(grammar)
            _resolve_conflicts(
                lowered_partition, _MAX_LOWERED_ANALYSIS_STEPS, exact, keep_words=True
            )
            return lowered_partition
    return partition


def _resolve_conflicts(
    partition: LexemePartition, max_steps: int, exact: bool, *, keep_words: bool
) -> list[Node]:
    """Split lexemes until none conflicts, and return the conflicting nodes that cannot be split.

    Raise BudgetExceeded after `max_steps`, or if `keep_words` is set and a repetition such as
    `[a-z]+` must be split between two word characters. The caller has a fallback for both.
    """
    if not _needs_parser(partition.start):
        return []
    budget = Budget(max_steps)
    analyzer = ConflictAnalyzer([partition.start, *partition.rules.values()], budget, exact=exact)
    splitter = LexemeSplitter(partition, analyzer, budget)
    unresolved: dict[int, Node] = {}
    while conflicts := [
        conflict
        for conflict in analyzer.find_conflicts(
            LexemeNfa(partition.start, partition.rules, partition.expansions, budget)
        )
        if id(conflict.node) not in unresolved
    ]:
        for conflict in conflicts:
            if id(conflict.node) in partition.expansions:
                continue
            if expansion := splitter.split_lexeme(conflict):
                partition.expansions[id(conflict.node)] = expansion
            else:
                unresolved[id(conflict.node)] = conflict.node
        if keep_words and splitter.has_split_word:
            raise BudgetExceeded
    partition.is_narrower = analyzer.requires_spaces or bool(unresolved)
    return list(unresolved.values())


def _partition_at_whitespace(
    grammar: SimplifiedGrammar, whitespace_rules: set[str]
) -> LexemePartition:
    """Make the text between two `whitespace_rules` one lexeme, as in a conventional lexer."""
    partition = merge_lexemes(grammar)
    for name in whitespace_rules & partition.rules.keys():
        if isinstance(body := partition.rules[name], Repeat) and isinstance(
            body.item, Alternatives
        ):
            # If `(space | comment)*` were one lexeme, the lexer would consume a `/` operator after
            # a space as the start of a comment.
            partition.assign_to_parser(body)
    # Conflicts were not analyzed, so llguidance may reject some text that the grammar allows.
    partition.is_narrower = True
    return partition


def _is_whitespace_rule(name: str, body: Node) -> bool:
    if name.endswith(IGNORE_RULE):
        return True
    if analyze_node(body).size > MAX_SMALL_SIZE or not analyze_node(body).is_boolean_free:
        return False
    return all(get_children(node) or _is_whitespace(node) for node in walk_nodes(body))


def _is_whitespace(leaf: Node) -> bool:
    ranges = (
        make_character_ranges(leaf.text) if isinstance(leaf, Literal) else get_char_ranges(leaf)
    )
    return not subtract_ranges(ranges, _WHITESPACE)


def _split_into_characters(partition: LexemePartition) -> LexemePartition:
    """Split every lexeme into single characters, which never conflict but make token masks slow."""
    pending = [partition.start]
    visited = set()
    while pending:
        if id(node := pending.pop()) in visited or analyze_node(node).max_length <= 1:
            continue
        visited.add(id(node))
        if id(node) not in partition.expansions and not _needs_parser(node):
            if is_atomic_leaf(node) or not (
                expansion := _expand_one_level(node) or partition.convert_to_rules(node)
            ):
                partition.is_narrower = True
                continue
            partition.expansions[id(node)] = expansion
        node = partition.expansions.get(id(node), node)
        pending += [partition.rules[node.rule]] if isinstance(node, Ref) else get_children(node)
    return partition


def _expand_one_level(node: Node) -> Node | None:
    """Return an equivalent node whose children are smaller lexemes, or None if there is none."""
    match node:
        case Literal(text) if len(text) > MAX_SMALL_SIZE:
            return Sequence((Literal(text[: len(text) // 2]), Literal(text[len(text) // 2 :])))
        case Literal(text):
            return Sequence(tuple(map(Literal, text)))
        case Alternatives():
            return left_factor(node)
    return node if isinstance(node, Sequence | Repeat) else None


def _needs_parser(node: Node) -> bool:
    """Return whether `node` is a Ref, a Marker or a compound node that is not regular."""
    return isinstance(node, Ref | Marker) or (
        bool(get_children(node)) and not analyze_node(node).is_regular
    )
