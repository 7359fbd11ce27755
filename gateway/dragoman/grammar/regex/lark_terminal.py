"""Prints a regular tree as the body of a terminal in llguidance's Lark dialect."""

import json
from collections.abc import Callable

from dragoman.contract.errors import InvalidConstraint
from dragoman.contract.grammar_spec import (
    Alternatives,
    And,
    Chars,
    Literal,
    Node,
    Not,
    Regex,
    Repeat,
    Sequence,
)
from dragoman.grammar.ir import ANY_CHAR, ANY_TEXT, analyze_node, walk_nodes
from dragoman.grammar.ir.analysis import UNBOUNDED
from dragoman.grammar.regex.printer import print_boolean_free_tree, print_quantifier

MAX_LONG_CONJUNCTS = 16

_MAX_SHORT_CONJUNCT_LENGTH = 4
_ANY_TEXT_REGEX = "/(?s:.*)/"


def print_terminal(tree: Node) -> str:
    """Print `tree` as one self-contained expression.

    Only subtrees with And or Not are parenthesized: llguidance allows about 30 nesting levels.
    """
    return _print_body(tree, lambda subtree: f"({print_terminal(subtree)})", UNBOUNDED)


def print_terminal_with_references(tree: Node, get_terminal_name: Callable[[Node], str]) -> str:
    """Print `tree`, referring to each large subtree by the name from `get_terminal_name`.

    A shared subtree is therefore printed once, and no parentheses nest.
    """
    return _print_body(tree, get_terminal_name, 64)


def _print_body(node: Node, print_subtree: Callable[[Node], str], max_inline_size: int) -> str:
    def print_inline(node: Node) -> str | None:
        """Print `node` as one string or regex literal, or return None if it cannot be one."""
        if isinstance(node, Literal):
            return json.dumps(node.text, ensure_ascii=False).replace("\x7f", r"\u007f")
        if node == ANY_TEXT:
            return _ANY_TEXT_REGEX
        if isinstance(node, Chars) or (
            _is_boolean_free(node) and analyze_node(node).size <= max_inline_size
        ):
            any_char_pattern = print_boolean_free_tree(ANY_CHAR)
            pattern = print_boolean_free_tree(node).replace(any_char_pattern, "(?s:.)")
            return "/" + pattern.replace("/", r"\/") + "/"
        return None

    def print_operand(node: Node) -> str:
        return print_inline(node) or print_subtree(node)

    if text := print_inline(node):
        return text
    match node:
        case Sequence(items):
            return " ".join(map(print_operand, items))
        case Alternatives(items):
            return " | ".join(map(print_operand, items))
        case And(items):
            _check_conjunct_limit(node)
            return " & ".join(map(print_operand, items))
        case Not(item):
            # Without the intersection, `~` also matches special tokens and invalid UTF-8.
            return f"{_ANY_TEXT_REGEX} & ~{print_operand(item)}"
        case Repeat(item, min_count, max_count):
            return print_operand(item) + print_quantifier(min_count, max_count)
        case Regex(_, tree):
            return print_operand(tree)
    raise TypeError(f"{node.kind} nodes are not regular")


def _check_conjunct_limit(node: And) -> None:
    """Reject an intersection with more than MAX_LONG_CONJUNCTS long operands.

    llguidance expands the product of such operands without applying its own resource limits.
    """
    conjuncts = (
        item
        for subtree in walk_nodes(node, should_descend=lambda child: not _is_boolean_free(child))
        for item in (subtree.items if isinstance(subtree, And) else ())
        if _is_boolean_free(item)
    )
    count = sum(_compute_lookahead_length(item) > _MAX_SHORT_CONJUNCT_LENGTH for item in conjuncts)
    if count > MAX_LONG_CONJUNCTS:
        raise InvalidConstraint(f"may overlap at most {MAX_LONG_CONJUNCTS} lookaheads, got {count}")


def _compute_lookahead_length(node: Node) -> int:
    """Return the maximum match length of `node`, not counting a trailing ANY_TEXT."""
    if isinstance(node, Sequence) and node.items[-1:] == (ANY_TEXT,):
        return sum(analyze_node(item).max_length for item in node.items[:-1])
    return analyze_node(node).max_length


def _is_boolean_free(node: Node) -> bool:
    return analyze_node(node).is_boolean_free
