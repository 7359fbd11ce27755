"""Traversal and cached properties of grammar nodes.

Nodes form a DAG, because subtrees are often shared. A shared subtree is visited once.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from dragoman.contract.grammar_spec import (
    Alternatives,
    And,
    Chars,
    GrammarSpec,
    Literal,
    Node,
    Not,
    Regex,
    Repeat,
    Sequence,
)
from dragoman.grammar.ir.budget import BudgetExceeded

UNBOUNDED = 1 << 40
"""The value at which lengths and sizes saturate. It stands for infinity."""


class NodeProperties(NamedTuple):
    """The properties of a subtree, computed bottom-up without following rule references."""

    min_length: int
    """A lower bound on the characters in a match. A rule reference counts as one."""
    max_length: int
    size: int
    """The number of nodes, ranges and characters. A shared subtree counts at each use."""
    depth: int = 1
    is_regular: bool = True
    """Every leaf is a `Literal` or a `Chars`."""
    is_boolean_free: bool = True
    """The subtree contains no `And` and no `Not`."""

    @property
    def is_nullable(self) -> bool:
        return self.min_length == 0


_N_ARY_TYPES = Sequence, Alternatives, And
_UNARY_TYPES = Repeat, Not
_PARENT_TYPES = *_N_ARY_TYPES, *_UNARY_TYPES, Regex
_NON_REGULAR_LEAF_PROPERTIES = NodeProperties(1, UNBOUNDED, 1, is_regular=False)


def get_children(node: Node) -> tuple[Node, ...]:
    if isinstance(node, _N_ARY_TYPES):
        return node.items
    if isinstance(node, _UNARY_TYPES):
        return (node.item,)
    return (node.tree,) if isinstance(node, Regex) else ()


def walk_nodes(
    *roots: Node, should_descend: Callable[[Node], object] = get_children
) -> Iterator[Node]:
    """Yield each node under `roots` once, in preorder. Rule references are not followed."""
    visited_ids = set()
    stack = list(reversed(roots))
    while stack:
        if id(node := stack.pop()) not in visited_ids:
            visited_ids.add(id(node))
            yield node
            if should_descend(node):
                stack += reversed(get_children(node))


def walk_spec(spec: GrammarSpec) -> Iterator[Node]:
    return walk_nodes(spec.start, *spec.rules.values())


def analyze_node(node: Node) -> NodeProperties:
    """Return the properties of `node`. A parent node caches them in its `__dict__`."""
    if isinstance(node, _PARENT_TYPES):
        cache: dict[str, NodeProperties] = vars(node)
        return cache.get("properties") or cache.setdefault("properties", _compute_properties(node))
    if isinstance(node, Literal):
        return _get_leaf_properties(len(node.text), len(node.text) or 1)
    return (
        _get_leaf_properties(1, len(node.ranges))
        if isinstance(node, Chars)
        else _NON_REGULAR_LEAF_PROPERTIES
    )


@lru_cache(maxsize=256)
def _get_leaf_properties(length: int, size: int) -> NodeProperties:
    return NodeProperties(length, length, size)


def check_size(node: Node, *, max_depth: int, max_size: int) -> Node:
    """Return `node`, or raise BudgetExceeded if it exceeds `max_depth` or `max_size`."""
    if analyze_node(node).depth > max_depth or analyze_node(node).size > max_size:
        raise BudgetExceeded
    return node


def _compute_properties(node: Node) -> NodeProperties:
    if not (child_properties := list(map(analyze_node, get_children(node)))):
        return NodeProperties(UNBOUNDED if isinstance(node, Alternatives) else 0, 0, 1)
    min_lengths, max_lengths, sizes, depths, regular_flags, boolean_free_flags = zip(
        *child_properties, strict=True
    )
    match node:
        case Sequence():
            min_length, max_length = sum(min_lengths), sum(max_lengths)
        case Repeat(_, min_count, max_count):
            min_length = min_lengths[0] * min_count
            max_length = max_lengths[0] * (UNBOUNDED if max_count is None else max_count)
        case And():
            min_length, max_length = max(min_lengths), min(max_lengths)
        case Not():
            min_length, max_length = int(not min_lengths[0]), UNBOUNDED
        case _:
            min_length, max_length = min(min_lengths), max(max_lengths)
    return NodeProperties(
        min(min_length, UNBOUNDED),
        min(max_length, UNBOUNDED),
        min(sum(sizes) + 1, UNBOUNDED),
        max(depths) + 1,
        all(regular_flags),
        all(boolean_free_flags) and not isinstance(node, And | Not),
    )
