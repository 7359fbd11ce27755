"""Compiler front ends: each parses one constraint language into a GrammarSpec."""

import re

from dragoman.contract.grammar_spec import GrammarSpec
from dragoman.grammar.parsers.gbnf import parse_gbnf
from dragoman.grammar.parsers.lark import parse_lark

# An optional byte order mark, then a rule name and `::=`, each after any whitespace and comments.
_FIRST_RULE_IS_GBNF = re.compile(r"\ufeff?(?:\s++|#[^\r\n]*+)*+[^\s:]*+(?:\s++|#[^\r\n]*+)*+::=")


def parse_grammar(text: str) -> GrammarSpec:
    """Parse a GBNF or Lark grammar, detecting the language from `text`."""
    return parse_gbnf(text) if is_gbnf(text) else parse_lark(text)


def is_gbnf(text: str) -> bool:
    """Return whether `text` is GBNF rather than Lark.

    Only the first rule is examined, because a string in either language may contain `::=`.
    """
    return bool(_FIRST_RULE_IS_GBNF.match(text))
