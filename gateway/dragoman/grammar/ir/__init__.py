"""The intermediate representation (IR): constructors, analyses and transforms of grammar nodes."""

from dragoman.grammar.ir.analysis import analyze_node, get_children, walk_nodes, walk_spec
from dragoman.grammar.ir.constructors import (
    ANY_CHAR,
    ANY_TEXT,
    EMPTY,
    NOTHING,
    get_char_ranges,
    left_factor,
    make_alternatives,
    make_chars,
    make_complement,
    make_intersection,
    make_optional,
    make_repeat,
    make_rewriter,
    make_sequence,
)
from dragoman.grammar.ir.transforms import prefix_rule_names

__all__ = [
    "ANY_CHAR",
    "ANY_TEXT",
    "EMPTY",
    "NOTHING",
    "analyze_node",
    "get_char_ranges",
    "get_children",
    "left_factor",
    "make_alternatives",
    "make_chars",
    "make_complement",
    "make_intersection",
    "make_optional",
    "make_repeat",
    "make_rewriter",
    "make_sequence",
    "prefix_rule_names",
    "walk_nodes",
    "walk_spec",
]
