"""Grammar-level transforms: renaming, inlining, and removal of useless rules."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from dragoman.contract.errors import InvalidConstraint
from dragoman.contract.grammar_spec import (
    Alternatives,
    And,
    FreeText,
    GrammarSpec,
    Literal,
    Marker,
    Node,
    Not,
    Ref,
    Repeat,
    Sequence,
)
from dragoman.grammar.ir.analysis import analyze_node, get_children, walk_nodes
from dragoman.grammar.ir.budget import Budget
from dragoman.grammar.ir.constructors import (
    ANY_TEXT,
    EMPTY,
    NOTHING,
    make_alternatives,
    make_complement,
    make_optional,
    make_repeat,
    make_rewriter,
    make_sequence,
    replace_children,
)
from dragoman.grammar.ir.dfa import is_empty

IGNORE_RULE = "%ignore"
"""The name of the rule for the text that a Lark grammar ignores between its terminals."""

_MAX_INLINE_DEPTH = 72
_MAX_INLINE_SIZE = 100_000


def prefix_rule_names(spec: GrammarSpec, prefix: str) -> tuple[Node, dict[str, Node]]:
    """Return the start node and rules of `spec`, renamed for embedding in another spec."""

    def prefix_references(node: Node) -> Node:
        if isinstance(node, Ref):
            return Ref(f"{prefix}.{node.rule}")
        return (
            node
            if analyze_node(node).is_regular
            else replace_children(node, list(map(prefix_references, get_children(node))))
        )

    rules = {f"{prefix}.{name}": prefix_references(body) for name, body in spec.rules.items()}
    return prefix_references(spec.start), rules


def substitute_nodes(spec: GrammarSpec, replacements: Mapping[int, GrammarSpec]) -> GrammarSpec:
    """Replace leaves of `spec` by other specs. `replacements` is keyed by the `id` of a leaf."""
    start_nodes: dict[int, Node] = {}
    rules: dict[str, Node] = {}
    for index, (leaf_id, replacement) in enumerate(replacements.items()):
        start_nodes[leaf_id], prefixed_rules = prefix_rule_names(replacement, f"inner {index}")
        rules |= prefixed_rules
    rewrite_node = make_rewriter(lambda node: start_nodes.get(id(node), node))
    rules |= {name: rewrite_node(body) for name, body in spec.rules.items()}
    return GrammarSpec(rewrite_node(spec.start), rules)


def find_references(node: Node) -> list[str]:
    """Return the names of the rules that `node` references. A parent node caches the result."""
    if isinstance(node, Ref) or not get_children(node):
        return [node.rule] if isinstance(node, Ref) else []
    cache: dict[str, list[str]] = vars(node)
    if "references" not in cache:
        subtrees = walk_nodes(
            node,
            should_descend=lambda child: get_children(child) and not analyze_node(child).is_regular,
        )
        cache["references"] = [subtree.rule for subtree in subtrees if isinstance(subtree, Ref)]
    return cache["references"]


def sort_rules_postorder(
    roots: Iterable[str], get_dependencies: Callable[[str], Iterable[str]]
) -> list[str]:
    """Return the rules reachable from `roots`, each after its dependencies except in a cycle."""
    postorder = []
    visited = set()
    stack = [("", iter(roots))]  # A sentinel that depends on `roots`. The result omits it.
    while stack:
        name = next((name for name in stack[-1][1] if name not in visited), None)
        if name is None:
            postorder.append(stack.pop()[0])
        else:
            visited.add(name)
            stack.append((name, iter(get_dependencies(name))))
    return postorder[:-1]


def find_productive_rules(
    rules: Mapping[str, Node], is_allowed_leaf: Callable[[Node], bool]
) -> set[str]:
    """Return the rules that have a derivation in which every leaf satisfies `is_allowed_leaf`.

    This is the linear-time worklist algorithm. Each rule name and node id has a count of the
    operands that must still become productive.
    """
    missing_counts: dict[int | str, int] = dict.fromkeys(rules, 1)
    dependents: dict[int | str, list[int | str]] = defaultdict(list)
    for name, body in rules.items():
        dependents[id(body)].append(name)
    for node in walk_nodes(*rules.values()):
        match node:
            case Sequence(items):
                missing_counts[id(node)] = len(items)
            case Repeat(_, min_count):
                missing_counts[id(node)] = min(min_count, 1)
            case Alternatives() | Ref():
                missing_counts[id(node)] = 1
            case _:
                missing_counts[id(node)] = int(not is_allowed_leaf(node))
                continue
        for operand in [node.rule] if isinstance(node, Ref) else list(map(id, get_children(node))):
            dependents[operand].append(id(node))
    productive = [key for key, count in missing_counts.items() if count == 0]
    for key in productive:
        for dependent in dependents[key]:
            missing_counts[dependent] -= 1
            if missing_counts[dependent] == 0:
                productive.append(dependent)
    return {key for key in productive if isinstance(key, str)}


def split_edge_recursion(node: Node, rule: str, *, left_edge: bool) -> tuple[Node, Node]:
    """Factor out the references to `rule` at the left or right edge of `node`.

    Return `(affix, remainder)` such that `node` equals `rule affix | remainder` for the left edge,
    or `affix rule | remainder` for the right edge.
    """
    if analyze_node(node).is_regular:
        return NOTHING, node
    affix, remainder = NOTHING, node
    match node:
        case Ref(name) if name == rule:
            return EMPTY, NOTHING
        case Alternatives(items):
            affixes, remainders = zip(
                *(split_edge_recursion(item, rule, left_edge=left_edge) for item in items),
                strict=True,
            )
            affix, remainder = make_alternatives(*affixes), make_alternatives(*remainders)
        case Repeat(item, 0, 1):
            affix, remainder = split_edge_recursion(item, rule, left_edge=left_edge)
            remainder = make_optional(remainder)
        case Sequence(items) if left_edge:
            affix, remainder = (
                make_sequence(head, *items[1:])
                for head in split_edge_recursion(items[0], rule, left_edge=left_edge)
            )
        case Sequence(items):
            affix, remainder = (
                make_sequence(*items[:-1], tail)
                for tail in split_edge_recursion(items[-1], rule, left_edge=left_edge)
            )
    return affix, node if affix is NOTHING else remainder


@dataclass(frozen=True, slots=True)
class SimplifiedGrammar:
    """The input of the emitters: no `Regex`, no `FreeText`, and no useless or inlinable rule."""

    start: Node
    rules: dict[str, Node]
    unproductive_rules: list[str]
    """The rules that were removed because they match no string, dependencies first."""
    inlined_rules: dict[str, Node]
    """The node that replaced each inlined rule, which is `NOTHING` for an unproductive one."""


def simplify_grammar(
    spec: GrammarSpec, special_tokens: Collection[str] = (), preserved_rules: Collection[str] = ()
) -> SimplifiedGrammar:
    """Desugar `spec`, inline its regular rules, and remove unproductive and unreachable rules.

    A `Marker` that is not in `special_tokens` becomes a `Literal`. The rules in `preserved_rules`
    are not inlined.
    """
    inlined_rules: dict[str, Node] = {}
    emptiness_budget = Budget(50_000)

    def simplify_node(node: Node) -> Node:
        match node:
            case Ref(name):
                return inlined_rules.get(name, node)
            case Marker(text) if text not in special_tokens:
                return Literal(text)
            case FreeText(until):
                return make_complement(
                    make_sequence(ANY_TEXT, make_alternatives(*map(Literal, until)), ANY_TEXT)
                )
            case And() | Not() if not analyze_node(node).is_regular:
                raise InvalidConstraint("uses & or ~ on a part that is recursive or too large")
            case And() | Not() if is_empty(node, emptiness_budget):
                return NOTHING
        return node

    def get_dependencies(name: str) -> list[str]:
        if name not in spec.rules:
            raise InvalidConstraint(f"uses the rule `{name}`, which is not defined")
        return find_references(spec.rules[name])

    simplify_tree = make_rewriter(simplify_node)
    rules = {}
    for name in sort_rules_postorder(find_references(spec.start), get_dependencies):
        rules[name] = body = _convert_edge_recursion(simplify_tree(spec.rules[name]), name)
        properties = analyze_node(body)
        if (
            properties.is_regular
            and name not in preserved_rules
            and properties.depth <= _MAX_INLINE_DEPTH
            and properties.size <= _MAX_INLINE_SIZE
        ):
            inlined_rules[name] = body
    start = simplify_tree(spec.start)
    productive_rules = find_productive_rules(rules, lambda _: True) if rules else set()
    if unproductive_rules := [name for name in rules if name not in productive_rules]:
        inlined_rules |= dict.fromkeys(unproductive_rules, NOTHING)
        simplify_tree = make_rewriter(simplify_node)  # The previous rewriter's cache is stale.
        start = simplify_tree(start)
        rules = {name: simplify_tree(body) for name, body in rules.items()}
    reachable_rules = sort_rules_postorder(
        find_references(start), lambda name: find_references(rules[name])
    )
    rules = {name: rules[name] for name in reversed(reachable_rules)}
    return SimplifiedGrammar(start, rules, unproductive_rules, inlined_rules)


def _convert_edge_recursion(body: Node, name: str) -> Node:
    """Convert direct left and right recursion to repetition, which needs no parser stack."""
    if name not in find_references(body):
        return body
    suffix, body = split_edge_recursion(body, name, left_edge=True)
    prefix, body = split_edge_recursion(body, name, left_edge=False)
    return make_sequence(make_repeat(prefix), body, make_repeat(suffix))
