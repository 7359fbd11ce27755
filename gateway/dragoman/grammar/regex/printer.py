"""Prints a regular grammar as one regex, in the syntax common to Rust, Python and ECMAScript."""

import re

from dragoman.contract.grammar_spec import (
    Alternatives,
    Chars,
    GrammarSpec,
    Literal,
    Node,
    Regex,
    Repeat,
    Sequence,
)
from dragoman.grammar.ir import ANY_CHAR, NOTHING, analyze_node, get_char_ranges
from dragoman.grammar.ir.dfa import BooleanOperatorEliminator, Dfa, eliminate_boolean_operators
from dragoman.grammar.ir.fidelity import EmitResult, compute_fidelity
from dragoman.grammar.ir.ranges import MAX_CODE_POINT, Ranges, invert_ranges
from dragoman.grammar.ir.transforms import simplify_grammar

MAX_SIZE = 1_100_000

_CONTROL_CHARACTERS = r"\x00-\x1f\x7f-\x9f"
_NEEDS_ESCAPE = re.compile(rf"[\\.+*?()|\[\]{{}}^${_CONTROL_CHARACTERS}]")
_NEEDS_ESCAPE_IN_CLASS = re.compile(rf"[\\\[\]^\-{_CONTROL_CHARACTERS}]")
_ESCAPES = {"\n": r"\n", "\r": r"\r", "\t": r"\t"}


def to_regex(spec: GrammarSpec) -> EmitResult | None:
    """Return a regex for the full output, or None if `spec` is not regular, empty or too large."""
    grammar = simplify_grammar(spec)
    if not analyze_node(grammar.start).is_regular or grammar.start is NOTHING:
        return None
    eliminator = BooleanOperatorEliminator(Dfa.to_expression)
    if analyze_node(tree := eliminator(grammar.start)).size > MAX_SIZE:
        return None
    fidelity = compute_fidelity(spec, widened=not eliminator.is_exact)
    return EmitResult(print_boolean_free_tree(tree), fidelity)


def print_regex(tree: Node) -> str | None:
    """Print a regular `tree` exactly. Return None if it matches nothing or is too large."""
    expanded = eliminate_boolean_operators(tree)
    return None if expanded is None or expanded is NOTHING else print_boolean_free_tree(expanded)


def print_boolean_free_tree(node: Node) -> str:
    """Print a regular tree that contains no And or Not node."""
    match node:
        case Literal(text):
            return _NEEDS_ESCAPE.sub(_escape_match, text)
        case Chars(ranges):
            return r"(?:[^\n]|\n)" if node == ANY_CHAR else _print_class(ranges)
        case Sequence(items):
            return "".join(map(print_boolean_free_tree, items))
        case Alternatives(items):
            return f"(?:{'|'.join(map(print_boolean_free_tree, items))})" if items else r"[^\s\S]"
        case Repeat(item, min_count, max_count):
            is_atom = isinstance(item, Alternatives) or get_char_ranges(item)
            operand = print_boolean_free_tree(item)
            quantifier = print_quantifier(min_count, max_count)
            return (operand if is_atom else f"(?:{operand})") + quantifier
        case Regex(_, tree):
            return print_boolean_free_tree(tree)
    raise TypeError(f"expected a boolean-free regular tree, got a `{node.kind}` node")


def print_quantifier(min_count: int, max_count: int | None) -> str:
    if operator := {(0, None): "*", (1, None): "+", (0, 1): "?"}.get((min_count, max_count)):
        return operator
    return f"{{{min_count}}}" if min_count == max_count else f"{{{min_count},{max_count or ''}}}"


def _print_class(ranges: Ranges) -> str:
    is_negated = ranges[-1][1] == MAX_CODE_POINT
    members = (
        "-".join(
            _NEEDS_ESCAPE_IN_CLASS.sub(_escape_match, chr(code_point))
            for code_point in dict.fromkeys(endpoints)
        )
        for endpoints in (invert_ranges(ranges) if is_negated else ranges)
    )
    return f"[{'^' * is_negated}{''.join(members)}]"


def _escape_match(match: re.Match[str]) -> str:
    character = match[0]
    if character.isprintable():
        return "\\" + character
    return _ESCAPES.get(character) or f"\\x{ord(character):02x}"
