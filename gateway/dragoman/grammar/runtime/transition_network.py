"""A grammar as a recursive transition network (RTN), whose states are built on first use."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

from dragoman.contract.grammar_spec import (
    Alternatives,
    GrammarSpec,
    JsonSchemaNode,
    Literal,
    Node,
    Opaque,
    Ref,
    Repeat,
    Sequence,
)
from dragoman.grammar.ir import analyze_node
from dragoman.grammar.ir.budget import BudgetExceeded
from dragoman.grammar.ir.transforms import find_references, sort_rules_postorder
from dragoman.grammar.regex.lexer import Lexeme, build_lexeme

CHARACTER_COST = 1 << 12
"""The path cost of a character. A rule costs 1, so that a minimum-cost path has no cycle."""
INFINITE_COST = 1 << 60

SemanticPredicate = Callable[[bytes], bool] | None
"""The guard on the text that a rule matched. None is the uniqueness guard: the text's JSON value
must differ from the earlier keys or items of the same object or array."""


class TransitionNetwork:
    """Creates and interns the slots and lexemes of one grammar.

    `predicates` is keyed by rule name. `subnetworks` and `lexemes` are keyed by the `id` of the
    node that they replace.
    """

    def __init__(
        self,
        spec: GrammarSpec,
        predicates: Mapping[str, SemanticPredicate] = {},
        subnetworks: Mapping[int, TransitionNetwork] = {},
        lexemes: Mapping[int, Lexeme] = {},
    ) -> None:
        self.spec = spec
        self.predicates = predicates
        self.subnetworks = subnetworks
        self._slots: dict[tuple[object, GrammarSlot | None], GrammarSlot] = {}
        self._lexemes: dict[object, Lexeme] = dict(lexemes.items())
        self.start_slot = self.get_slot(spec.start, None)

    def get_slot(self, node: Node, next_slot: GrammarSlot | None) -> GrammarSlot:
        # Unrolling creates new Repeat nodes, so those are keyed by their content.
        key = (id(node.item), node.min, node.max) if isinstance(node, Repeat) else id(node)
        return self._slots.get((key, next_slot)) or self._slots.setdefault(
            (key, next_slot), GrammarSlot(self, node, next_slot)
        )

    def get_lexeme(self, node: Node) -> Lexeme:
        key = node.text if isinstance(node, Literal) else id(node)
        return self._lexemes.get(key) or self._lexemes.setdefault(key, build_lexeme(node))

    def estimate_cost(self, node: Node, rule_costs: Mapping[str, int] | None = None) -> int:
        """Return a lower bound on the cost of the shortest string that `node` matches."""
        rule_costs = self._rule_costs if rule_costs is None else rule_costs
        if isinstance(node, Ref):
            return rule_costs.get(node.rule, INFINITE_COST)
        if (properties := analyze_node(node)).is_regular:
            return min(properties.min_length * CHARACTER_COST, INFINITE_COST)
        match node:
            case Sequence(items):
                return sum(self.estimate_cost(item, rule_costs) for item in items)
            case Alternatives(items):
                return min(self.estimate_cost(item, rule_costs) for item in items)
            case Repeat(item, min_count):
                return min_count and min_count * self.estimate_cost(item, rule_costs)
        subnetwork = self.subnetworks.get(id(node))
        return subnetwork.start_slot.cost if subnetwork else INFINITE_COST

    @cached_property
    def _rule_costs(self) -> dict[str, int]:
        """The minimum cost of each rule, computed by fixed-point iteration."""
        rules = self.spec.rules
        postorder = sort_rules_postorder(
            find_references(self.spec.start), lambda name: find_references(rules[name])
        )
        costs: dict[str, int] = {}
        has_converged = False
        while not has_converged:
            has_converged = True
            for name in postorder:
                cost = self.estimate_cost(rules[name], costs) + 1
                if cost < costs.get(name, INFINITE_COST):
                    costs[name], has_converged = cost, False
        return costs


class GrammarSlot:
    """A position in a rule: the node to match next, and the slot after it (None at the end).

    A slot matches its `lexeme` if it has one, otherwise calls its `callee` if it has one, and
    otherwise has epsilon transitions to its `branches`.
    """

    def __init__(
        self, network: TransitionNetwork, node: Node, next_slot: GrammarSlot | None
    ) -> None:
        self._network = network
        self._node = node
        self.next_slot = next_slot
        self.is_guarded = isinstance(node, Ref) and node.rule in network.predicates
        self.predicate = network.predicates.get(node.rule) if isinstance(node, Ref) else None
        self._cost: int | None = None
        # The completion search caches here the text of the minimum-cost path to the end of the
        # rule, or else that this path passes through a guard.
        self.cached_completion: bytes | None = None
        self.completion_is_guarded = False

    @cached_property
    def lexeme(self) -> Lexeme | None:
        node = self._node
        is_literal_set = isinstance(node, Alternatives) and all(
            isinstance(item, Literal) for item in node.items
        )
        if is_literal_set or (
            analyze_node(node).is_regular and not isinstance(node, Sequence | Alternatives)
        ):
            return self._network.get_lexeme(node)
        return None

    @cached_property
    def callee(self) -> GrammarSlot | None:
        """The first slot of the called rule. An unguarded tail call is a branch instead."""
        node, network = self._node, self._network
        if isinstance(node, JsonSchemaNode | Opaque):
            if id(node) not in network.subnetworks:
                raise BudgetExceeded  # Only llguidance can match this node.
            return network.subnetworks[id(node)].start_slot
        if isinstance(node, Ref) and (self.next_slot or self.is_guarded):
            return network.get_slot(network.spec.rules[node.rule], None)
        return None

    @cached_property
    def branches(self) -> list[GrammarSlot | None]:
        return list(self._iter_branches())

    @property
    def cost(self) -> int:
        """A lower bound on the cost from this slot to the end of its rule."""
        uncached_slots, slot = [], self
        while slot._cost is None:
            uncached_slots.append(slot)
            if slot.next_slot is None:
                break
            slot = slot.next_slot
        total = slot._cost or 0
        for slot in reversed(uncached_slots):
            slot._cost = total = total + self._network.estimate_cost(slot._node)
        return total

    def _iter_branches(self) -> Iterator[GrammarSlot | None]:
        network, next_slot = self._network, self.next_slot
        match self._node:
            case Ref(name):
                yield network.get_slot(network.spec.rules[name], None)
            case Alternatives(items):
                yield from (network.get_slot(item, next_slot) for item in items)
            case Sequence(items):
                for item in reversed(items):
                    next_slot = network.get_slot(item, next_slot)
                yield next_slot
            case Repeat(item, min_count, max_count):
                if not min_count:
                    yield next_slot
                if max_count != 0:
                    tail = Repeat(item, max(min_count - 1, 0), max_count and max_count - 1)
                    yield network.get_slot(item, network.get_slot(tail, next_slot))


def get_slot_cost(slot: GrammarSlot | None) -> int:
    return slot.cost if slot else 0
