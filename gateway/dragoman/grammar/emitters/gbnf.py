"""Emits a GrammarSpec as GBNF, using only constructs that llama.cpp accepts and enforces.

And and Not nodes become right-linear rules through a DFA. Left recursion is then eliminated.
"""

import re
from collections import deque

from dragoman.contract.grammar_spec import (
    Alternatives,
    Chars,
    GrammarSpec,
    JsonSchemaNode,
    Literal,
    Node,
    Opaque,
    Ref,
    Repeat,
    Sequence,
)
from dragoman.grammar.ir import (
    ANY_CHAR,
    NOTHING,
    analyze_node,
    get_char_ranges,
    left_factor,
    make_repeat,
    walk_spec,
)
from dragoman.grammar.ir.budget import Budget, BudgetExceeded
from dragoman.grammar.ir.dfa import BooleanOperatorEliminator, Dfa
from dragoman.grammar.ir.fidelity import EmitResult, compute_fidelity
from dragoman.grammar.ir.left_recursion import eliminate_left_recursion
from dragoman.grammar.ir.ranges import Ranges, invert_ranges
from dragoman.grammar.ir.transforms import simplify_grammar
from dragoman.grammar.regex.printer import print_quantifier

# llama.cpp rejects or ignores a repetition count of 2000 or more. It also multiplies a group's
# count by the number of rules generated inside the group, so the operand of every emitted
# quantifier is a single rule name, string or class.
_MAX_REPEAT_COUNT = 1000
_MAX_INLINE_SIZE = 40
_NEEDS_ESCAPE = re.compile(r'["\\\x00-\x1f\x7f-\x9f\u2028\u2029]')
_ESCAPES = {'"': r"\"", "\\": r"\\", "\n": r"\n", "\r": r"\r", "\t": r"\t"}


def to_gbnf(spec: GrammarSpec) -> EmitResult | None:
    """Return `spec` as GBNF, or None if that is not possible.

    The result is None if `spec` contains a JsonSchemaNode or Opaque node, if it matches no text,
    or if left-recursion elimination exceeds its budget.
    """
    if any(isinstance(node, JsonSchemaNode | Opaque) for node in walk_spec(spec)):
        return None
    grammar = simplify_grammar(spec)
    dfa_rules: dict[str, Node] = {}

    def convert_dfa(dfa: Dfa, _: Budget) -> Node:
        start, rules = dfa.to_rules(f"({len(dfa_rules)}):", left_recursive=False)
        dfa_rules.update(rules)
        return start

    eliminator = BooleanOperatorEliminator(convert_dfa)
    start = eliminator(grammar.start)
    rules = {name: eliminator(body) for name, body in grammar.rules.items()}
    if start is NOTHING:
        return None
    try:
        text = _GbnfPrinter(*eliminate_left_recursion(start, rules | dfa_rules)).print_grammar()
    except BudgetExceeded:
        return None
    return EmitResult(text, compute_fidelity(spec, widened=not eliminator.is_exact))


class _GbnfPrinter:
    def __init__(self, start: Node, rules: dict[str, Node]) -> None:
        self._rules = rules
        self._rule_names: dict[int, tuple[str, Node]] = {id(start): ("root", start)}
        self._pending = deque([start])

    def print_grammar(self) -> str:
        lines = []
        while self._pending:
            node = self._pending.popleft()
            if isinstance(body := node, Alternatives) and len(body.items) > _MAX_INLINE_SIZE:
                body = self._factor_into_trie(body)
            lines.append(f"{self._get_rule_name(node)} ::= {self._print_expression(body)}\n")
        return "".join(lines)

    def _factor_into_trie(self, node: Alternatives) -> Node:
        """Left-factor literals: llama.cpp tests every token against one stack per alternative."""
        initials = [item.text[:1] for item in node.items if isinstance(item, Literal)]
        return left_factor(node) if len(set(initials)) < len(initials) else node

    def _get_rule_name(self, node: Node) -> str:
        """Return the name of the rule for `node`, and queue that rule on first use."""
        if id(node) not in self._rule_names:
            self._rule_names[id(node)] = f"r{len(self._rule_names)}", node
            self._pending.append(node)
        return self._rule_names[id(node)][0]

    def _print_expression(self, node: Node) -> str:
        match node:
            case Literal(text):
                return f'"{_NEEDS_ESCAPE.sub(lambda match: _escape_character(match[0]), text)}"'
            case Chars(ranges):
                return "." if node == ANY_CHAR else _print_class(ranges)
            case Ref(name):
                return self._get_rule_name(self._rules[name])
            case Sequence(items):
                return " ".join(map(self._print_operand, items))
            case Alternatives(items):
                return " | ".join(map(self._print_operand, items)) or r"[^\x00-\U0010ffff]"
            case Repeat(item, min_count, max_count):
                if max(min_count, max_count or 0) > _MAX_REPEAT_COUNT:
                    return self._get_rule_name(_split_large_repeat(item, min_count, max_count))
                is_atom = isinstance(item, Ref) or (get_char_ranges(item) and _is_small(item))
                operand = self._print_operand(item) if is_atom else self._get_rule_name(item)
                return operand + print_quantifier(min_count, max_count)
        raise TypeError(f"GBNF has no {node.kind} nodes")

    def _print_operand(self, node: Node) -> str:
        if not _is_small(node):
            return self._get_rule_name(node)
        text = self._print_expression(node)
        return f"({text})" if isinstance(node, Alternatives) else text


def _is_small(node: Node) -> bool:
    return analyze_node(node).size <= _MAX_INLINE_SIZE


def _split_large_repeat(item: Node, min_count: int, max_count: int | None) -> Node:
    """Rewrite a repetition unambiguously as blocks of _MAX_REPEAT_COUNT items and a remainder."""
    block = Repeat(item, _MAX_REPEAT_COUNT, _MAX_REPEAT_COUNT)
    block_count, remainder = divmod(min_count or max_count or 0, _MAX_REPEAT_COUNT)
    all_blocks = make_repeat(block, block_count, block_count)
    if min_count:
        optional_items = make_repeat(item, 0, None if max_count is None else max_count - min_count)
        return Sequence((all_blocks, make_repeat(item, remainder, remainder), optional_items))
    fewer_blocks = Sequence(
        (make_repeat(block, 0, block_count - 1), make_repeat(item, 0, _MAX_REPEAT_COUNT - 1))
    )
    return Alternatives((fewer_blocks, Sequence((all_blocks, make_repeat(item, 0, remainder)))))


def _print_class(ranges: Ranges) -> str:
    """Print a class, negated only if every excluded character is ASCII.

    llama.cpp mismatches a partial UTF-8 character against any other negated class.
    """
    is_negated = invert_ranges(ranges)[-1][1] < 0x80
    members = (
        "-".join(_escape_character(chr(code_point)) for code_point in dict.fromkeys(endpoints))
        for endpoints in (invert_ranges(ranges) if is_negated else ranges)
    )
    return f"[{'^' * is_negated}{''.join(members)}]"


def _escape_character(character: str) -> str:
    if character in _ESCAPES:
        return _ESCAPES[character]
    if character.isprintable() and character not in "[]^-":
        return character
    code_point = ord(character)
    if code_point < 0x100:
        return f"\\x{code_point:02x}"
    return f"\\u{code_point:04x}" if code_point < 0x10000 else f"\\U{code_point:08x}"
