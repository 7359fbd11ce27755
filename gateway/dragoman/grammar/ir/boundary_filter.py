"""Restricts a regular language to the strings whose first or last character is in a set."""

from dragoman.contract.grammar_spec import Alternatives, Literal, Node, Repeat, Sequence
from dragoman.grammar.ir.analysis import analyze_node
from dragoman.grammar.ir.constructors import (
    ANY_CHAR,
    ANY_TEXT,
    NOTHING,
    get_char_ranges,
    make_alternatives,
    make_chars,
    make_intersection,
    make_repeat,
    make_sequence,
)
from dragoman.grammar.ir.ranges import Ranges, intersect_ranges


def restrict_first_character(node: Node, allowed: Ranges) -> Node:
    return _restrict_boundary(node, allowed, 1)


def restrict_last_character(node: Node, allowed: Ranges) -> Node:
    return _restrict_boundary(node, allowed, -1)


def _restrict_boundary(node: Node, allowed: Ranges, direction: int) -> Node:
    """Restrict the first character if `direction` is 1, and the last if it is -1."""

    def join_nodes(boundary: Node, remainder: Node) -> Node:
        return make_sequence(*(boundary, remainder)[::direction])

    if allowed == ANY_CHAR.ranges and not analyze_node(node).is_nullable:
        return node
    match node:
        case Literal(text):
            boundary_ranges = get_char_ranges(Literal(text[::direction][:1]))
            return node if intersect_ranges(boundary_ranges, allowed) else NOTHING
        case Alternatives(items):
            return make_alternatives(
                *(_restrict_boundary(item, allowed, direction) for item in items)
            )
        case Repeat(item, min_count, max_count):
            other_iterations = make_repeat(
                item, max(min_count - 1, 0), None if max_count is None else max_count - 1
            )
            return join_nodes(_restrict_boundary(item, allowed, direction), other_iterations)
        case Sequence(items):
            # Splitting in halves avoids deep nesting and quadratic size on many optional items.
            middle = len(items) // 2
            halves = make_sequence(*items[:middle]), make_sequence(*items[middle:])
            boundary_half, other_half = halves[::direction]
            empty_half_branch = NOTHING
            if analyze_node(boundary_half).is_nullable:
                empty_half_branch = _restrict_boundary(other_half, allowed, direction)
            restricted_half = _restrict_boundary(boundary_half, allowed, direction)
            return make_alternatives(join_nodes(restricted_half, other_half), empty_half_branch)
    if ranges := get_char_ranges(node):
        return make_chars(intersect_ranges(ranges, allowed))
    return make_intersection(join_nodes(make_chars(allowed), ANY_TEXT), node)
