"""Compiles a regex to a Regex node, with a backtracking matcher for inexact nodes."""

from functools import lru_cache

import regex

from dragoman.contract.errors import InvalidConstraint
from dragoman.contract.grammar_spec import GrammarSpec, Regex
from dragoman.grammar.ir import NOTHING
from dragoman.grammar.ir.budget import Budget
from dragoman.grammar.regex.limits import check_shortest_match_lengths
from dragoman.grammar.regex.parser import RegexParser
from dragoman.grammar.regex.printer import print_regex

_MATCH_TIMEOUT_SECONDS = 1.0


def parse_regex(pattern: str, *, search: bool = False, budget: Budget | None = None) -> Regex:
    """Return a node for the texts that `pattern` matches in full.

    With `search`, the pattern has ECMA-262 semantics and may match anywhere in the text, and an
    empty language is not an error. Several patterns may share one `budget`.
    """
    node = RegexParser(pattern, ecma=search).parse(budget or Budget(), search=search)
    if search:
        return node
    if node.tree is NOTHING:
        raise InvalidConstraint("matches no text")
    check_shortest_match_lengths(GrammarSpec(node))
    if not node.exact:
        _compile_backtracking_pattern(pattern)  # Raises now if the `regex` module rejects it.
    return node


def matches_by_backtracking(node: Regex, text: str) -> bool:
    """Return whether the pattern matches all of `text`. Exact even if `node.tree` is not."""
    try:
        pattern = _compile_backtracking_pattern(node.pattern)
        return bool(pattern.fullmatch(text, timeout=_MATCH_TIMEOUT_SECONDS))
    except TimeoutError as error:
        raise InvalidConstraint(
            f"exceeded the match timeout of {_MATCH_TIMEOUT_SECONDS:g} s"
        ) from error


@lru_cache(maxsize=32)
def _compile_backtracking_pattern(pattern: str) -> regex.Pattern[str]:
    parser = RegexParser(pattern)
    parser.parse_tree()
    fragments = (
        fragment if isinstance(fragment, str) else f"(?:{print_regex(fragment) or '(?!)'})"
        for fragment in parser.fragments
    )
    try:
        return regex.compile("".join(fragments), cache_pattern=False)
    except regex.error as error:
        raise InvalidConstraint(f"is not a valid regex: {error}") from error
