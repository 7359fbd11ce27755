"""Left-recursion elimination by Paull's algorithm, after epsilon elimination.

A top-down parser of the resulting grammar always consumes a character before it recurses.

A left corner of a node is a rule that the node can reference before it consumes a character.
"""

from dragoman.contract.grammar_spec import Alternatives, Node, Ref, Repeat, Sequence
from dragoman.grammar.ir.analysis import UNBOUNDED, analyze_node, check_size, get_children
from dragoman.grammar.ir.budget import Budget
from dragoman.grammar.ir.constructors import (
    EMPTY,
    NOTHING,
    make_alternatives,
    make_optional,
    make_repeat,
    make_rewriter,
    make_sequence,
)
from dragoman.grammar.ir.transforms import (
    find_productive_rules,
    sort_rules_postorder,
    split_edge_recursion,
)

_MAX_DEPTH = 150
_MAX_TOTAL_SIZE = 1_000_000
"""The limit on the total size of the rule bodies that Paull's algorithm builds."""


def eliminate_left_recursion(start: Node, rules: dict[str, Node]) -> tuple[Node, dict[str, Node]]:
    """Return an equivalent grammar with no left recursion and no repeat of a nullable item.

    The nodes must contain no `And` or `Not`. Raises BudgetExceeded.
    """
    nullable_rules = find_productive_rules(rules, lambda leaf: leaf == EMPTY)
    remove_epsilon = _EpsilonRemover()

    def hoist_epsilon(node: Node) -> Node:
        """Move the empty match from a rule or a repeated item to the node that uses it."""
        match node:
            case Ref(name) if name in nullable_rules:
                return make_optional(node)
            case Repeat(item, _, max_count) if analyze_node(item).is_nullable:
                return make_repeat(remove_epsilon(item), 0, max_count)
        return node

    # After this step no rule is nullable, so `is_nullable` is exact for nodes with references too.
    rewrite_node = make_rewriter(hoist_epsilon)
    rules = {name: rewrite_node(body) for name, body in rules.items()}
    rules |= {name: remove_epsilon(rules[name]) for name in nullable_rules}

    # Paull's algorithm, applied only to the rules whose left corners lead into a cycle.
    budget = Budget(_MAX_TOTAL_SIZE)
    acyclic_rules: set[str] = set()
    cyclic_rule_order: dict[str, int] = {}
    for name in sort_rules_postorder(rules, lambda name: _find_left_corners(rules[name])):
        if not acyclic_rules.issuperset(_find_left_corners(rules[name])):
            body = remove_epsilon(rules[name])
            while earlier_corners := [
                corner for corner in _find_left_corners(body) if corner in cyclic_rule_order
            ]:
                corner = min(earlier_corners, key=cyclic_rule_order.__getitem__)
                suffix, remainder = split_edge_recursion(body, corner, left_edge=True)
                body = _charge_size(
                    make_alternatives(make_sequence(rules[corner], suffix), remainder), budget
                )
            suffix, remainder = split_edge_recursion(body, name, left_edge=True)
            rules[name] = _charge_size(
                make_sequence(remainder, make_repeat(remove_epsilon(suffix))), budget
            )
        if acyclic_rules.issuperset(_find_left_corners(rules[name])):
            acyclic_rules.add(name)
        else:
            cyclic_rule_order[name] = len(cyclic_rule_order)
    return rewrite_node(start), rules


class _EpsilonRemover:
    """Removes the empty string from the language of a node.

    In the result each left corner is the first item of its sequence, as `split_edge_recursion`
    requires.
    """

    def __init__(self) -> None:
        self._cache: dict[int, tuple[Node, Node]] = {}

    def __call__(self, node: Node) -> Node:
        if analyze_node(node).is_regular and not analyze_node(node).is_nullable:
            return node
        if id(node) not in self._cache:
            # Sizes saturate at UNBOUNDED, so the size limit must be below it to have any effect.
            result = check_size(
                self._rebuild_node(node), max_depth=_MAX_DEPTH, max_size=UNBOUNDED // 2
            )
            self._cache[id(node)] = node, result
        return self._cache[id(node)][1]

    def _rebuild_node(self, node: Node) -> Node:
        match node:
            case Alternatives(items):
                return make_alternatives(*map(self, items))
            case Repeat(item, min_count, max_count):
                tail = make_repeat(
                    item, max(min_count - 1, 0), None if max_count is None else max_count - 1
                )
                head = self(item)
                return head if tail == EMPTY else Sequence((head, tail))
            case Sequence(items):
                # Splitting in halves avoids quadratic size on many optional items.
                middle = len(items) // 2
                left, right = make_sequence(*items[:middle]), make_sequence(*items[middle:])
                empty_left_branch = self(right) if analyze_node(left).is_nullable else NOTHING
                return make_alternatives(make_sequence(self(left), right), empty_left_branch)
        return NOTHING if node == EMPTY else node


def _find_left_corners(node: Node) -> list[str]:
    """Return the rules that `node` can reference before it consumes a character."""
    corners: dict[str, None] = {}
    stack = [node]
    visited_ids = set()
    while stack:
        if isinstance(node := stack.pop(), Ref):
            corners[node.rule] = None
        elif id(node) not in visited_ids and not analyze_node(node).is_regular:
            visited_ids.add(id(node))
            for child in get_children(node):
                stack.append(child)
                if isinstance(node, Sequence) and not analyze_node(child).is_nullable:
                    break
    return list(corners)


def _charge_size(node: Node, budget: Budget) -> Node:
    """Subtract the size of `node` from `budget`, and return `node` if it is within the limits."""
    budget.spend_steps(analyze_node(node).size)
    return check_size(node, max_depth=_MAX_DEPTH, max_size=budget.remaining_steps)
