"""Prints a regular language as a `pattern`, in the regex dialect of a backend's grammar engine."""

from typing import NamedTuple

from dragoman.contract.grammar_spec import (
    Alternatives,
    And,
    Chars,
    Literal,
    Node,
    Regex,
    Repeat,
    Sequence,
)
from dragoman.grammar.emitters.schema_subset.capabilities import SchemaCapabilities
from dragoman.grammar.ir import (
    ANY_CHAR,
    NOTHING,
    analyze_node,
    get_char_ranges,
    make_chars,
    make_repeat,
    make_rewriter,
    walk_nodes,
)
from dragoman.grammar.ir.dfa import eliminate_boolean_operators
from dragoman.grammar.ir.ranges import (
    Ranges,
    intersect_ranges,
    invert_ranges,
    make_character_ranges,
    subtract_ranges,
)
from dragoman.grammar.json_schema.strings import ESCAPED_CHARACTERS, escape_language
from dragoman.grammar.regex.printer import print_quantifier, print_regex

MAX_TREE_SIZE = 4_000


class PrintedPattern(NamedTuple):
    """An anchored regex, and whether it omits some strings of the original language."""

    text: str
    is_under_approximation: bool = False


def print_pattern(language: Node, capabilities: SchemaCapabilities) -> PrintedPattern | None:
    """Return None if `language` cannot be expressed within the engine's syntax and size limits."""
    tree = eliminate_boolean_operators(make_rewriter(_merge_length_bound)(language))
    if tree is None or tree is NOTHING or analyze_node(tree).size > MAX_TREE_SIZE:
        return None
    repeat_counts = (
        max(node.min, node.max or 0) for node in walk_nodes(tree) if isinstance(node, Repeat)
    )
    if max(repeat_counts, default=0) > capabilities.max_repeat_count:
        return None
    if capabilities.pattern_dialect == "gbnf":
        return PrintedPattern(f"^{_print_for_gbnf(escape_language(tree))}$")
    omits_escapes = capabilities.pattern_dialect == "unescaped" and any(
        map(_needs_escapes, walk_nodes(tree))
    )
    text = print_regex(make_rewriter(_remove_escaped_characters)(tree) if omits_escapes else tree)
    return None if text is None else PrintedPattern(f"^{text}$", omits_escapes)


def _merge_length_bound(node: Node) -> Node:
    """Rewrite `[class]{a,b} & .{c,d}` as one repetition, which avoids building a large DFA."""
    match node:
        case And((Repeat(item, min_count, max_count), Repeat(other_item, min_length, max_length))):
            if get_char_ranges(item) and other_item == ANY_CHAR:
                limits = [limit for limit in (max_count, max_length) if limit is not None]
                return make_repeat(item, max(min_count, min_length), min(limits, default=None))
    return node


def _needs_escapes(node: Node) -> bool:
    ranges = (
        make_character_ranges(node.text) if isinstance(node, Literal) else get_char_ranges(node)
    )
    return bool(intersect_ranges(ranges, ESCAPED_CHARACTERS))


def _remove_escaped_characters(node: Node) -> Node:
    if not _needs_escapes(node):
        return node
    return (
        make_chars(subtract_ranges(node.ranges, ESCAPED_CHARACTERS))
        if isinstance(node, Chars)
        else NOTHING
    )


def _print_for_gbnf(node: Node) -> str:
    """Print a regex for llama.cpp's converter.

    It copies character classes verbatim, but splits literals into bytes, and some versions do not
    support `(?:`. So only ASCII letters and digits are printed outside a class.
    """
    match node:
        case Literal(text):
            return "".join(
                character
                if character.isascii() and character.isalnum()
                else _print_character_class(make_character_ranges(character))
                for character in text
            )
        case Chars(ranges):
            return _print_character_class(ranges)
        case Sequence(items):
            return "".join(map(_print_for_gbnf, items))
        case Alternatives(items):
            return f"({'|'.join(map(_print_for_gbnf, items))})"
        case Regex(_, tree):
            return _print_for_gbnf(tree)
        case Repeat(item, min_count, max_count):
            is_atom = isinstance(item, Alternatives | Chars)
            atom = _print_for_gbnf(item) if is_atom else f"({_print_for_gbnf(item)})"
            return atom + print_quantifier(min_count, max_count)
    raise TypeError(f"cannot print a {node.kind} node as a regex")


def _print_character_class(ranges: Ranges) -> str:
    is_negated = invert_ranges(ranges)[-1][1] < 0x80
    spans = invert_ranges(ranges) if is_negated else ranges
    body = "".join("-".join(map(_print_class_character, dict.fromkeys(span))) for span in spans)
    return f"[{'^' * is_negated}{body}]"


def _print_class_character(code_point: int) -> str:
    if code_point > 0x7F or (chr(code_point).isprintable() and chr(code_point) not in '[]^-\\"'):
        return chr(code_point)
    return f"\\x{code_point:02x}"
