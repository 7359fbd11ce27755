"""Emits a GrammarSpec in llguidance's Lark dialect."""

import json
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from itertools import count

from dragoman.contract.grammar_spec import (
    Alternatives,
    GrammarSpec,
    JsonSchemaNode,
    Literal,
    Marker,
    Node,
    Not,
    Opaque,
    Ref,
    Repeat,
    Sequence,
)
from dragoman.grammar.emitters.lexing.partition import partition_grammar
from dragoman.grammar.emitters.lexing.split import MAX_SMALL_SIZE, LexemePartition
from dragoman.grammar.ir import get_children, walk_nodes
from dragoman.grammar.ir.fidelity import EmitResult, compute_fidelity
from dragoman.grammar.json_schema.compiler import schema_to_lark
from dragoman.grammar.regex.lark_terminal import print_terminal_with_references
from dragoman.grammar.regex.printer import print_quantifier

_MAX_DIRECT_TERMINAL_USES = 10_000


def to_lark(
    spec: GrammarSpec, special_tokens: Mapping[str, int] = {}, *, exact: bool = False
) -> EmitResult:
    """Return `spec` as Lark.

    A Marker whose text is a key of `special_tokens` becomes that token id. Everything else is
    matched as text, even if it equals the text of a special token.

    To keep mask computation fast, the result may require a space between two words where `spec`
    makes the space optional. `exact` disables that, for validating text byte by byte.
    """
    partition = partition_grammar(spec, special_tokens, exact=exact)
    lines = _LarkPrinter(partition, special_tokens).print_lines()
    nodes = walk_nodes(partition.start, *partition.rules.values(), should_descend=_can_force_text)
    # llguidance would tokenize such forced text as the special token, and then reject that token.
    if _can_force_special_token(special_tokens, nodes):
        lines.insert(0, '%llguidance {"no_forcing": true}')
    fidelity = "narrower" if partition.is_narrower else compute_fidelity(spec)
    return EmitResult("\n".join(lines) + "\n", fidelity)


class _LarkPrinter:
    """Gives compound nodes their own rules, because llguidance limits parenthesis nesting."""

    def __init__(self, partition: LexemePartition, special_tokens: Mapping[str, int]) -> None:
        self._partition = partition
        self._special_tokens = special_tokens
        self._rule_names = {id(partition.start): "start"}
        self._pending = deque([partition.start])
        self._terminals_by_node_id: dict[int, str] = {}
        self._terminal_use_counter = count()
        self._nodes_by_terminal: dict[str, Node] = {}
        self._terminal_names_by_body: dict[str, str] = {}

    def print_lines(self) -> list[str]:
        lines = []
        while self._pending:
            name = self._get_rule_name(node := self._pending.popleft())
            if isinstance(node, JsonSchemaNode):
                lines.append(schema_to_lark(node, name))
            else:
                lines.append(f"{name}: {self._print_body(node)}")
        return lines + [f"{name}: {body}" for body, name in self._terminal_names_by_body.items()]

    def _print_body(self, node: Node) -> str:
        if self._partition.is_lexeme(node):
            return self._get_terminal(node)
        match node := self._partition.expansions.get(id(node), node):
            case Sequence(items):
                return " ".join(self._print_operand(item, Repeat) for item in items)
            case Alternatives(items):
                return " | ".join(self._print_operand(item, Sequence) for item in items)
            case Repeat(item, min_count, max_count):
                return self._print_symbol(item) + print_quantifier(min_count, max_count)
            case Opaque(lark):
                return lark
        return self._print_symbol(node)

    def _print_operand(self, node: Node, inline_type: type[Repeat | Sequence]) -> str:
        """Print a small node of `inline_type` inline, since it binds tighter than its parent."""
        expansion = self._partition.expansions.get(id(node), node)
        is_inline = (
            isinstance(expansion, inline_type) and len(get_children(expansion)) <= MAX_SMALL_SIZE
        )
        return self._print_body(node) if is_inline else self._print_symbol(node)

    def _print_symbol(self, node: Node) -> str:
        if isinstance(node, Marker):
            return f"<[{self._special_tokens[node.text]}]>"
        if isinstance(node, Ref):
            return self._get_rule_name(self._partition.rules[node.rule])
        if not self._partition.is_lexeme(node):
            return self._get_rule_name(node)
        # llguidance allows about 65,000 symbols and allocates one for each use of a terminal, so
        # beyond _MAX_DIRECT_TERMINAL_USES all uses of a terminal share one wrapper rule.
        terminal = self._get_terminal(node)
        if next(self._terminal_use_counter) > _MAX_DIRECT_TERMINAL_USES:
            return self._get_rule_name(self._nodes_by_terminal.setdefault(terminal, node))
        return terminal

    def _get_rule_name(self, node: Node) -> str:
        """Return the name of the rule for `node`, and queue that rule on first use."""
        if id(node) not in self._rule_names:
            self._rule_names[id(node)] = f"r{len(self._rule_names)}"
            self._pending.append(node)
        return self._rule_names[id(node)]

    def _get_terminal(self, node: Node) -> str:
        """Return a short Literal as a quoted string, and any other lexeme as a terminal name."""
        if id(node) not in self._terminals_by_node_id:
            terminal = print_terminal_with_references(node, self._get_terminal)
            if not (isinstance(node, Literal) and len(terminal) <= 40):
                names = self._terminal_names_by_body
                terminal = names.setdefault(terminal, f"T{len(names)}")
            self._terminals_by_node_id[id(node)] = terminal
        return self._terminals_by_node_id[id(node)]


def _can_force_text(node: Node) -> bool:
    return not isinstance(node, Not)


def _can_force_special_token(special_tokens: Collection[str], nodes: Iterable[Node]) -> bool:
    """Return whether the fixed texts of `nodes`, concatenated, can contain a special token."""
    texts = set()
    for node in nodes if special_tokens else ():
        if isinstance(node, Literal):
            texts.add(node.text)
        elif isinstance(node, JsonSchemaNode):
            texts.add(json.dumps(node.schema, ensure_ascii=False, default=str).replace("\\", ""))
        elif isinstance(node, Opaque):
            texts.add(node.lark)
    delimited_texts = "\0" + "\0".join(texts) + "\0"
    characters = set(delimited_texts)
    return any(
        characters.issuperset(token) and _can_form_token(delimited_texts, token)
        for token in special_tokens
    )


def _can_form_token(delimited_texts: str, token: str) -> bool:
    """Return whether `token` occurs in some concatenation of the NUL-delimited texts.

    It may start inside one text, span any number of complete texts and end inside another.
    """
    offsets = [end for end in range(1, len(token)) if token[:end] + "\0" in delimited_texts]
    for offset in offsets:
        if "\0" + token[offset:] in delimited_texts:
            return True
        ends = (end for end in range(offset + 1, len(token)) if end not in offsets)
        offsets += [end for end in ends if f"\0{token[offset:end]}\0" in delimited_texts]
    return token in delimited_texts
