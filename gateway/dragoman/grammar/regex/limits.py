"""Size limits on a complete grammar, independent of its source language."""

from collections.abc import Callable
from typing import NoReturn

from dragoman.contract.errors import InvalidConstraint
from dragoman.contract.grammar_spec import (
    Chars,
    GrammarSpec,
    Literal,
    Marker,
    Node,
    Ref,
    Repeat,
    Sequence,
)
from dragoman.grammar.ir import NOTHING, analyze_node, get_children, walk_nodes
from dragoman.grammar.ir.transforms import find_references, simplify_grammar, sort_rules_postorder

MAX_SCHEMAS = 512
MAX_DEPTH = 80
MAX_SIZE = 1_500_000
MAX_CLASS_RANGES = 20_000
MAX_TOTAL_RANGES = 200_000
MAX_SHORTEST_MATCH_LENGTH = 100_000


def check_limit(unit: str, count: int, limit: int) -> None:
    """Raise InvalidConstraint if `count` exceeds `limit`. `unit` names what was counted."""
    if count > limit:
        raise InvalidConstraint(f"may have at most {limit} {unit}, got {count}")


def _reject_unproductive_rule(name: str) -> NoReturn:
    raise InvalidConstraint(f"has an unproductive rule, `{name}`, which matches no text")


def validate_spec(
    spec: GrammarSpec, on_unproductive_rule: Callable[[str], None] = _reject_unproductive_rule
) -> GrammarSpec:
    """Return `spec`, or raise InvalidConstraint if it exceeds a limit or matches no text.

    `on_unproductive_rule` receives the name of each rule that matches no text, root causes first.
    """
    bodies = [analyze_node(node) for node in (spec.start, *spec.rules.values())]
    check_limit("levels of nesting", max(body.depth for body in bodies), MAX_DEPTH)
    check_limit("nodes, ranges and characters", sum(body.size for body in bodies), MAX_SIZE)
    grammar = simplify_grammar(spec)
    for name in grammar.unproductive_rules:
        on_unproductive_rule(name)
    if grammar.start is NOTHING:
        raise InvalidConstraint("matches no text")
    nodes = walk_nodes(grammar.start, *grammar.rules.values())
    range_counts = [len(node.ranges) for node in nodes if isinstance(node, Chars)]
    check_limit("ranges in one class", max(range_counts, default=0), MAX_CLASS_RANGES)
    check_limit("ranges in all its classes", sum(range_counts), MAX_TOTAL_RANGES)
    check_shortest_match_lengths(spec)
    return spec


def check_shortest_match_lengths(spec: GrammarSpec) -> None:
    """Reject `spec` if the shortest match of any node exceeds MAX_SHORTEST_MATCH_LENGTH.

    llguidance materializes all forced text, and a few nested repetitions can force gigabytes.
    """
    min_lengths: dict[int | str, int] = {}  # Keyed by node id or by rule name.

    def compute_min_length(node: Node) -> int:
        if id(node) not in min_lengths:
            child_lengths = list(map(compute_min_length, get_children(node)))
            match node:
                case Literal(text) | Marker(text):
                    length = len(text)
                case Ref(name):
                    length = min_lengths.get(name, 0)
                case Sequence():
                    length = sum(child_lengths)
                case Repeat(_, min_count):
                    length = min_count * child_lengths[0]
                case _:
                    length = min(child_lengths, default=1)
            check_limit(
                "characters in the shortest match of any subexpression",
                length,
                MAX_SHORTEST_MATCH_LENGTH,
            )
            min_lengths[id(node)] = length
        return min_lengths[id(node)]

    for name in sort_rules_postorder(
        find_references(spec.start), lambda name: find_references(spec.rules[name])
    ):
        min_lengths[name] = compute_min_length(spec.rules[name])
    compute_min_length(spec.start)
