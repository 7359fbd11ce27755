"""Prints a lowered schema in llguidance's Lark syntax.

Its lexemes have no maximal-munch conflicts, so the analysis in `emitters.lark` is skipped.
"""

from functools import lru_cache

from dragoman.contract.grammar_spec import (
    Alternatives,
    And,
    Chars,
    GrammarSpec,
    Literal,
    Node,
    Not,
    Ref,
    Regex,
    Repeat,
    Sequence,
)
from dragoman.grammar.json_schema.values import quote_string
from dragoman.grammar.regex.lark_terminal import print_terminal
from dragoman.grammar.regex.printer import print_quantifier

_MAX_PARENTHESIS_DEPTH = 12
_print_character_class = lru_cache(maxsize=256)(print_terminal)


def print_lark_rules(spec: GrammarSpec, start_name: str) -> str:
    """Print `spec` as the rule `start_name`, which also prefixes every other name."""
    terminals_by_text: dict[str, str] = {}
    terminals_by_id: dict[int, str] = {}

    def define_terminal(node: Node) -> str:
        if id(node) not in terminals_by_id:
            text = (
                (node.pattern or print_expression(node.tree, 0))
                if type(node) is Regex
                else print_expression(node, 0)
            )
            terminals_by_id[id(node)] = terminals_by_text.setdefault(
                text, f"{start_name.upper()}_{len(terminals_by_text)}"
            )
        return terminals_by_id[id(node)]

    def print_atom(node: Node, depth: int) -> str:
        if type(node) is Literal:
            return quote_string(node.text)
        if type(node) is Regex:
            return define_terminal(node)
        if type(node) is Ref:
            return f"{start_name}_{node.rule}"
        if type(node) is Chars:
            return _print_character_class(node)
        if depth > _MAX_PARENTHESIS_DEPTH:  # Only the inside of a terminal nests this deeply.
            return define_terminal(node)
        return f"({print_expression(node, depth + 1)})"

    def print_expression(node: Node, depth: int) -> str:
        if type(node) is Sequence:
            unparenthesized = Sequence, Repeat
            items = [
                (print_expression if type(item) in unparenthesized else print_atom)(item, depth)
                for item in node.items
            ]
            return " ".join(items)
        if type(node) is Repeat:
            return print_atom(node.item, depth) + print_quantifier(node.min, node.max)
        if type(node) is Alternatives:
            items = [print_expression(item, depth) for item in node.items]
            return " | ".join(items) or r"/[^\s\S]/"
        if type(node) is And:
            items = [
                (print_expression if type(item) is Not else print_atom)(item, depth)
                for item in node.items
            ]
            return " & ".join(items)
        return "~" + print_atom(node.item, depth) if type(node) is Not else print_atom(node, depth)

    lines = [f"{start_name}: {print_expression(spec.start, 0)}"]
    lines += [
        f"{start_name}_{rule}: {print_expression(body, 0)}" for rule, body in spec.rules.items()
    ]
    lines += [f"{terminal}: {text}" for text, terminal in terminals_by_text.items()]
    return "\n".join(lines).replace("\x7f", r"\u007f")
