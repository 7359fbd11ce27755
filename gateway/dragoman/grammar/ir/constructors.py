"""Smart constructors, which simplify each node as they build it.

They propagate `NOTHING` to the root, so it never occurs as a subtree of their results.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby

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
from dragoman.grammar.ir.analysis import analyze_node, get_children
from dragoman.grammar.ir.ranges import Range, Ranges, invert_ranges, merge_ranges

EMPTY: Node = Literal("")
"""Matches only the empty string (epsilon)."""
NOTHING: Node = Alternatives(())
"""Matches no string (the empty language)."""
ANY_CHAR = Chars(invert_ranges(()))
ANY_TEXT: Node = Repeat(ANY_CHAR)
NON_EMPTY_TEXT: Node = Repeat(ANY_CHAR, 1)

# A larger operand is shared instead of copied into its parent, which keeps construction linear.
_MAX_COPIED_ITEMS = 16
_MAX_COPIED_CHARACTERS = 64


def make_chars(ranges: Iterable[Range]) -> Node:
    match merged := merge_ranges(ranges):
        case ():
            return NOTHING
        case ((low, high),) if low == high:
            return Literal(chr(low))
    return Chars(merged)


def get_char_ranges(node: Node) -> Ranges:
    """Return the ranges of a `Chars` or a one-character `Literal`, and `()` for any other node."""
    if isinstance(node, Literal) and len(node.text) == 1:
        return ((ord(node.text), ord(node.text)),)
    return node.ranges if isinstance(node, Chars) else ()


def make_sequence(*items: Node) -> Node:
    """Concatenate `items`, merging adjacent literals and adjacent repeats of the same class."""
    merged: list[Node] = []
    for is_literal_group, group in groupby(_flatten_items(items, Sequence), _is_short_literal):
        if is_literal_group:
            text = "".join([item.text for item in group if isinstance(item, Literal)])
            merged += [Literal(text)] if text else []
            continue
        for item in group:
            if item is NOTHING:
                return NOTHING
            if merged and (repeat := _merge_repeats(merged[-1], item)):
                merged[-1] = repeat
            else:
                merged.append(item)
    return Sequence(tuple(merged)) if len(merged) > 1 else merged[0] if merged else EMPTY


def make_alternatives(*items: Node) -> Node:
    """Return the union of `items`, removing duplicates and merging character classes."""
    unique_items = {
        item.text if isinstance(item, Literal) else id(item): item
        for item in _flatten_items(items, Alternatives)
    }
    empty_branch = unique_items.pop("", None)
    branches = list(unique_items.values())
    if ANY_TEXT in branches and all(analyze_node(branch).is_regular for branch in branches):
        return ANY_TEXT
    if len(classes := list(filter(_is_short_class, branches))) > 1:
        merged_class = make_chars(span for branch in classes for span in get_char_ranges(branch))
        branches = [merged_class, *(branch for branch in branches if not _is_short_class(branch))]
    node = (
        Alternatives(tuple(branches)) if len(branches) > 1 else branches[0] if branches else NOTHING
    )
    return make_optional(node) if empty_branch else node


def make_repeat(item: Node, min_count: int = 0, max_count: int | None = None) -> Node:
    if max_count == 0 or item == EMPTY:
        return EMPTY
    if item is NOTHING:
        return NOTHING if min_count else EMPTY
    if analyze_node(item).is_nullable:
        min_count = 0
    if max_count == 1 and (min_count == 1 or analyze_node(item).is_nullable):
        return item
    # Nested repeats collapse only if no count is skipped: `(x{2})*` matches no odd count.
    if isinstance(item, Repeat) and item.min <= 1:
        max_product = None if max_count is None or item.max is None else max_count * item.max
        return Repeat(item.item, min_count * item.min, max_product)
    return Repeat(item, min_count, max_count)


def make_optional(item: Node) -> Node:
    return make_repeat(item, 0, 1)


def make_intersection(*items: Node) -> Node:
    operands = [item for item in _flatten_items(items, And) if item != ANY_TEXT]
    if NOTHING in operands:
        return NOTHING
    if EMPTY in operands and all(analyze_node(operand).is_regular for operand in operands):
        return EMPTY if all(analyze_node(operand).is_nullable for operand in operands) else NOTHING
    return And(tuple(operands)) if len(operands) > 1 else operands[0] if operands else ANY_TEXT


def make_complement(item: Node) -> Node:
    for node, complement in (NOTHING, ANY_TEXT), (EMPTY, NON_EMPTY_TEXT):
        if item in (node, complement):
            return complement if item == node else node
    return item.item if isinstance(item, Not) else Not(item)


def replace_children(node: Node, children: list[Node]) -> Node:
    """Rebuild `node` with `children`. A `Regex` is replaced by its only child."""
    match node:
        case Sequence():
            return make_sequence(*children)
        case Alternatives():
            return make_alternatives(*children)
        case Repeat(_, min_count, max_count):
            return make_repeat(children[0], min_count, max_count)
        case And():
            return make_intersection(*children)
        case Not():
            return make_complement(children[0])
    return children[0] if children else node


def make_rewriter(transform: Callable[[Node], Node]) -> Callable[[Node], Node]:
    """Return a memoized function that applies `transform` to each node of a tree, bottom-up.

    Each `Regex` is replaced by its tree.
    """
    # An entry keeps its input node alive, so that the node's id is not reused.
    cache: dict[int, tuple[Node, Node]] = {}

    def rewrite_node(node: Node) -> Node:
        if id(node) not in cache:
            children = list(map(rewrite_node, get_children(node)))
            cache[id(node)] = node, transform(replace_children(node, children))
        return cache[id(node)][1]

    return rewrite_node


def left_factor(node: Alternatives, max_depth: int = 8) -> Node:
    """Factor the literals of `node` into a trie, so that a parser tracks few of them at once."""
    texts_by_first_character: dict[str, list[str]] = defaultdict(list)
    branches: list[Node] = []
    for item in node.items:
        if isinstance(item, Literal):
            texts_by_first_character[item.text[:1]].append(item.text)
        else:
            branches.append(item)
    for texts in texts_by_first_character.values():
        prefix = find_common_prefix(texts)
        suffixes = Alternatives(tuple(Literal(text[len(prefix) :]) for text in texts))
        if max_depth > 1 and len(texts) > 1:
            suffix = left_factor(suffixes, max_depth - 1)
        else:
            suffix = make_alternatives(*suffixes.items)
        branches.append(make_sequence(Literal(prefix), suffix))
    return make_alternatives(*branches)


def find_common_prefix(texts: list[str]) -> str:
    # A prefix of both the lexicographically first and last texts is a prefix of all of them.
    first, last = min(texts, default=""), max(texts, default="")
    mismatches = (index for index, character in enumerate(first) if character != last[index])
    return first[: next(mismatches, None)]


def _flatten_items(
    items: Iterable[Node], node_type: type[Sequence | Alternatives | And]
) -> Iterator[Node]:
    for item in items:
        if isinstance(item, node_type) and len(item.items) <= _MAX_COPIED_ITEMS:
            yield from item.items
        else:
            yield item


def _is_short_literal(node: Node) -> bool:
    return isinstance(node, Literal) and len(node.text) <= _MAX_COPIED_CHARACTERS


def _is_short_class(node: Node) -> bool:
    return 0 < len(get_char_ranges(node)) <= _MAX_COPIED_ITEMS


def _merge_repeats(left: Node, right: Node) -> Repeat | None:
    """Merge `x{a,b} x{c,d}` into `x{a+c,b+d}` if `x` is a character class, else return None."""
    first, second = (
        node if isinstance(node, Repeat) else Repeat(node, 1, 1) for node in (left, right)
    )
    if not get_char_ranges(first.item) or first.item != second.item:
        return None
    max_count = None if first.max is None or second.max is None else first.max + second.max
    return Repeat(first.item, first.min + second.min, max_count)
