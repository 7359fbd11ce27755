"""Lowering: translates the DNF of a schema into the rules of a context-free grammar.

A "tail" is a node for one or more comma-separated elements (items or properties) and the closing
bracket. Where order or counts matter, each automaton state becomes a right-linear rule for a tail.
"""

import threading
from collections.abc import Callable, Iterable
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

from dragoman.contract.grammar_spec import (
    Alternatives,
    GrammarSpec,
    JsonLayout,
    Literal,
    Node,
    Ref,
    Repeat,
    Sequence,
)
from dragoman.grammar.ir import ANY_TEXT, NOTHING
from dragoman.grammar.ir.budget import Budget
from dragoman.grammar.json_schema.contains_automaton import ContainsAutomaton, CounterState
from dragoman.grammar.json_schema.declared_keys import ObjectCloser
from dragoman.grammar.json_schema.formats import FORMATS
from dragoman.grammar.json_schema.layout import Punctuation, make_lexeme, make_preprinted_lexeme
from dragoman.grammar.json_schema.normal_form import (
    UNLIMITED,
    ArraySchema,
    Disjunct,
    EnumSchema,
    Guard,
    NumberSchema,
    ObjectSchema,
    StringSchema,
)
from dragoman.grammar.json_schema.numbers import MultipleOfLexeme, SteppedRange, build_number_lexeme
from dragoman.grammar.json_schema.property_automaton import PropertyState
from dragoman.grammar.json_schema.satisfiability import SchemaSolver
from dragoman.grammar.json_schema.serializer import CanonicalSerializer
from dragoman.grammar.json_schema.strings import exclude_strings, quote_language
from dragoman.grammar.json_schema.subschema import Conjunction, Subschema, get_pointer
from dragoman.grammar.json_schema.values import quote_string

MAX_SYMBOLS = 150_000
"""A limit on an estimate. llguidance's symbol ids have 16 bits, after it has merged symbols."""

_ANY_STRING = make_lexeme(quote_language(ANY_TEXT))


class UniquenessGuard(NamedTuple):
    """Marks a rule whose matches must be distinct within one array or object."""

    guard: Guard | None
    """None for a property name, unless a duplicate name could make the object invalid."""


class LoweredSchema:
    """The grammar for a schema, and the guards for the constraints that it cannot express.

    Every leaf is a Literal or a Regex, and is one lexeme. No lexeme can extend into the next one.
    The constructor raises BudgetExceeded above `MAX_SYMBOLS`.
    """

    def __init__(
        self, solver: SchemaSolver, layout: JsonLayout, *, declared_keys_only: bool = False
    ) -> None:
        self.solver = solver
        self._closer = ObjectCloser(solver)
        self._closes_objects = declared_keys_only
        """Applies to the members of the disjunct that is being lowered."""
        self._serializer = CanonicalSerializer(solver, layout)
        self.guards_by_rule: dict[str, tuple[Guard, ...] | UniquenessGuard] = {}
        self.multiple_of_lexemes: dict[int, MultipleOfLexeme] = {}
        """By `id` of a number lexeme: a stricter lexeme for guards, which enforces `multipleOf`."""
        self.guarded_strings: dict[int, StringSchema] = {}
        """By `id` of a string lexeme whose patterns may have backreferences: its constraints."""
        self._budget = Budget(MAX_SYMBOLS)
        self._punctuation = Punctuation(layout)
        self._rules: dict[str, Node] = {}
        self._value_nodes: dict[tuple[Conjunction, bool], Node] = {}
        self._string_lexemes: dict[object, Node] = {}
        self._worklist: list[tuple[str, list[Disjunct], bool]] = []
        self.start = self._lower_value(solver.root)
        for rule_name, dnf, closes_objects in self._worklist:
            alternatives = []
            for disjunct in dnf:
                self._closes_objects = closes_objects and self._closer.may_close_members(disjunct)
                alternatives.append(self._lower_disjunct(disjunct))
            self._rules[rule_name] = _join_alternatives(alternatives)
        self.symbol_count = MAX_SYMBOLS - self._budget.remaining_steps
        self._lock = threading.Lock()

    def serialize_value(self, value: Any) -> str:
        with self._lock:  # Serializing can normalize new conjunctions, which mutates the solver.
            return "".join(self._serializer.iter_lexemes(value, self.solver.root))

    @cached_property
    def spec(self) -> GrammarSpec:
        """The grammar of the valid instances in canonical form; a superset if there are guards."""
        return GrammarSpec(self.start, self._rules)

    @cached_property
    def guards(self) -> list[Guard]:
        guard_groups = (
            (group.guard,) if isinstance(group, UniquenessGuard) else group
            for group in self.guards_by_rule.values()
        )
        return [guard for group in guard_groups for guard in group if guard]

    def _add_rule(self, body: Node, guards: tuple[Guard, ...] | UniquenessGuard = ()) -> Ref:
        self._budget.spend_steps(4)
        self._rules[name := f"r{len(self._rules)}"] = body
        if guards:
            self.guards_by_rule[name] = guards
        return Ref(name)

    def _lower_value(self, conjunction: Conjunction) -> Node:
        """Return a lexeme or a rule reference. The rule's body is lowered from the worklist."""
        if (key := (conjunction, self._closes_objects)) not in self._value_nodes:
            dnf = self.solver.get_satisfiable_dnf(conjunction)
            if len(dnf) == 1 and isinstance(dnf[0], StringSchema | NumberSchema):
                self._value_nodes[key] = self._lower_disjunct(dnf[0])
            else:
                if self._closes_objects:
                    dnf = self._closer.close_objects(conjunction, dnf)
                self._value_nodes[key] = reference = self._add_rule(NOTHING)
                self._worklist.append((reference.rule, dnf, self._closes_objects))
        return self._value_nodes[key]

    def _lower_disjunct(self, disjunct: Disjunct) -> Node:
        match disjunct:
            case EnumSchema():
                node = self._lower_enum(disjunct.values.values())
            case StringSchema():
                node = self._lower_string(disjunct)
                if disjunct.guards and disjunct.patterns:
                    self.guarded_strings[id(node)] = disjunct
            case NumberSchema():
                node = build_number_lexeme(disjunct)
                numbers = SteppedRange.from_disjunct(disjunct)
                if numbers.step > 1 and not disjunct.excludes_integers:
                    self.multiple_of_lexemes[id(node)] = MultipleOfLexeme(numbers)
            case ArraySchema():
                node = self._lower_array(disjunct)
            case ObjectSchema():
                node = self._lower_object(disjunct)
        return self._add_rule(node, disjunct.guards) if disjunct.guards else node

    def _lower_enum(self, values: Iterable[Any]) -> Node:
        scalars, containers = [], []
        for value in values:
            if isinstance(value, dict | list):
                texts = self._serializer.iter_lexemes(value)
                containers.append(
                    Sequence(tuple(self._punctuation.get_node(text) for text in texts))
                )
            else:
                scalars.append(Literal(*self._serializer.iter_lexemes(value)))
        if len(scalars) > 1:
            return _join_alternatives([make_lexeme(Alternatives(tuple(scalars))), *containers])
        return _join_alternatives([*scalars, *containers])

    def _lower_string(self, disjunct: StringSchema) -> Node:
        if (
            len(disjunct.formats) == 1
            and self.solver.build_string_language(disjunct) is FORMATS[disjunct.formats[0]].tree
        ):
            return _get_format_lexeme(disjunct.formats[0])
        if (key := disjunct.cache_key) not in self._string_lexemes:
            self._string_lexemes[key] = _make_string_lexeme(
                self.solver.build_string_language(disjunct)
            )
        return self._string_lexemes[key]

    def _lower_array(self, disjunct: ArraySchema) -> Node:
        punctuation, max_items = self._punctuation, self.solver.compute_max_items(disjunct)
        if disjunct.contains:
            automaton = ContainsAutomaton(disjunct, max_items, self.solver.is_satisfiable)
            tail = self._lower_contains_automaton(
                automaton, partial(self._lower_item, disjunct), punctuation.close_array
            )
            may_be_empty = automaton.is_accepting(automaton.start)
        else:
            tail, may_be_empty = self._lower_items(disjunct, max_items), not disjunct.min_size
        non_empty = [Sequence((punctuation.open_array, tail))] if tail else []
        return _join_alternatives([*[punctuation.empty_array] * may_be_empty, *non_empty])

    def _lower_item(self, disjunct: ArraySchema, alternatives: Iterable[Conjunction]) -> Node:
        node = _join_alternatives(map(self._lower_value, alternatives))
        if disjunct.unique_items_guard:
            return self._add_rule(node, UniquenessGuard(disjunct.unique_items_guard))
        return node

    def _lower_items(self, disjunct: ArraySchema, max_items: int) -> Node | None:
        """Return the tail from the first item on, or None if the array must be empty."""
        punctuation, prefix_length = self._punctuation, min(len(disjunct.prefix_items), max_items)
        tail = None
        if max_items > prefix_length:
            max_additional = max_items - prefix_length if max_items < UNLIMITED else UNLIMITED
            counts = range(disjunct.min_size - prefix_length, max_additional + 1)
            tail = self._make_repeated_tail(
                self._lower_item(disjunct, [disjunct.additional_items]),
                counts,
                punctuation.close_array,
            )
        for index in reversed(range(prefix_length)):
            continuation = self._make_continuation(
                tail, punctuation.close_array if index + 1 >= disjunct.min_size else None
            )
            tail = self._add_rule(
                Sequence((self._lower_item(disjunct, [disjunct.prefix_items[index]]), continuation))
            )
        return tail

    def _lower_contains_automaton(
        self,
        automaton: ContainsAutomaton,
        lower_element: Callable[[list[Conjunction]], Node],
        close: Node,
    ) -> Node | None:
        """Return the tail for the start state. A self-loop becomes a repetition."""
        tails: dict[CounterState, Node | None] = {}
        for state, transitions in automaton.transitions.items():
            alternatives = []
            for target, labels in transitions.items():
                end = close if automaton.is_accepting(target) else None
                continuation = (
                    end if target == state else self._make_continuation(tails[target], end)
                )
                if continuation:
                    alternatives.append(Sequence((lower_element(labels), continuation)))
            if state in transitions:
                loop = Repeat(
                    Sequence((lower_element(transitions[state]), self._punctuation.comma))
                )
                alternatives = [Sequence((loop, _join_alternatives(alternatives)))]
            tails[state] = (
                self._add_rule(_join_alternatives(alternatives)) if alternatives else None
            )
        return tails[automaton.start]

    def _lower_object(self, disjunct: ObjectSchema) -> Node:
        if disjunct.has_interdependent_properties:
            return self._lower_object_with_automaton(disjunct)
        if not disjunct.required:
            return self._lower_object_without_required(disjunct)
        # An optional property has a trailing comma before the first required property, and a
        # leading comma after it.
        punctuation, is_after_required = self._punctuation, False
        nodes = [punctuation.open_object]
        for key, value_schemas in disjunct.properties.items():
            if key in disjunct.required:
                nodes += [punctuation.comma] * is_after_required
                nodes += self._lower_property(key, value_schemas)
                is_after_required = True
            elif self.solver.is_satisfiable(value_schemas):
                property_nodes = self._lower_property(key, value_schemas)
                with_comma = (
                    (punctuation.comma, *property_nodes)
                    if is_after_required
                    else (*property_nodes, punctuation.comma)
                )
                nodes.append(Repeat(Sequence(with_comma), 0, 1))
        if self.solver.property_names.get_name_classes(disjunct):
            nodes.append(
                Repeat(Sequence((punctuation.comma, self._lower_additional_property(disjunct))))
            )
        return Sequence((*nodes, punctuation.close_object))

    def _lower_object_without_required(self, disjunct: ObjectSchema) -> Node:
        punctuation, tail = self._punctuation, None
        if self.solver.property_names.get_name_classes(disjunct):
            tail = self._make_repeated_tail(
                self._lower_additional_property(disjunct),
                range(UNLIMITED + 1),
                punctuation.close_object,
            )
        for key, value_schemas in reversed(disjunct.properties.items()):
            if self.solver.is_satisfiable(value_schemas):
                if_skipped = tail and self._add_rule(tail)
                if_included = Sequence(
                    (
                        *self._lower_property(key, value_schemas),
                        self._make_continuation(if_skipped, punctuation.close_object),
                    )
                )
                tail = Alternatives((if_included, if_skipped)) if if_skipped else if_included
        non_empty = [Sequence((punctuation.open_object, tail))] if tail else []
        return _join_alternatives([punctuation.empty_object, *non_empty])

    def _lower_property(self, key: str, value_schemas: Conjunction) -> list[Node]:
        self._budget.spend_steps(3)
        return [
            Literal(quote_string(key)),
            self._punctuation.colon,
            self._lower_value(value_schemas),
        ]

    def _lower_object_with_automaton(self, disjunct: ObjectSchema) -> Node:
        punctuation = self._punctuation
        automaton = self.solver.property_names.build_property_automaton(disjunct)
        tails: dict[PropertyState | None, Node | None] = {None: None}
        closable_states = set()  # From these states, all remaining properties may be skipped.
        for state, counts in automaton.final_states.items():
            tails[state] = None
            if disjunct.witnesses:
                tails[state] = self._lower_contains_automaton(
                    self.solver.property_names.build_witness_automaton(disjunct, counts),
                    partial(self._lower_additional_property, disjunct),
                    punctuation.close_object,
                )
            elif counts.stop > 1:
                repeated = self._make_repeated_tail(
                    self._lower_additional_property(disjunct), counts, punctuation.close_object
                )
                tails[state] = self._add_rule(repeated) if automaton.transitions else repeated
            if 0 in counts:
                closable_states.add(state)
        for state, (if_included, if_skipped) in automaton.transitions.items():
            alternatives: list[Node] = []
            if if_included:
                continuation = self._make_continuation(
                    tails[if_included],
                    punctuation.close_object if if_included in closable_states else None,
                )
                key = automaton.keys[state.next_index]
                alternatives.append(
                    Sequence((*self._lower_property(key, disjunct.properties[key]), continuation))
                )
            if skipped_tail := tails[if_skipped]:
                alternatives.append(skipped_tail)
            tails[state] = (
                self._add_rule(_join_alternatives(alternatives))
                if if_included
                else tails[if_skipped]
            )
            if if_skipped in closable_states:
                closable_states.add(state)
        tail = tails.get(automaton.start)
        non_empty = [Sequence((punctuation.open_object, tail))] if tail else []
        return _join_alternatives(
            [*[punctuation.empty_object] * (automaton.start in closable_states), *non_empty]
        )

    def _lower_additional_property(
        self, disjunct: ObjectSchema, witness_sets: Iterable[Conjunction] = ((),)
    ) -> Node:
        """Return one additional property that satisfies all witnesses of any of `witness_sets`."""
        alternatives = []
        for witness_ids in witness_sets:
            name_classes = self.solver.property_names.get_name_classes(disjunct, witness_ids)
            for language, value_schemas in name_classes:
                guard = disjunct.witnesses[0].guard if disjunct.witnesses else None
                if disjunct.min_size > len(disjunct.required) + 1:
                    pointer = get_pointer(disjunct.applied_subschemas)
                    guard = Guard("minProperties", Subschema({}, pointer))
                name_lexeme = exclude_strings(_make_string_lexeme(language), disjunct.properties)
                key = self._add_rule(name_lexeme, UniquenessGuard(guard))
                alternatives.append(
                    Sequence((key, self._punctuation.colon, self._lower_value(value_schemas)))
                )
        return _join_alternatives(alternatives)

    def _make_repeated_tail(self, element: Node, counts: range, close: Node) -> Node:
        """Return a tail that repeats `element` a number of times in `counts`, at least once."""
        min_repeats = max(counts.start - 1, 0)
        max_repeats = counts[-1] - 1 if counts[-1] < UNLIMITED else None
        repeats = (
            [Repeat(Sequence((self._punctuation.comma, element)), min_repeats, max_repeats)]
            if max_repeats != 0
            else []
        )
        return Sequence((element, *repeats, close))

    def _make_continuation(self, tail: Node | None, close: Node | None) -> Node:
        """Return what follows an element: `close`, or a comma and `tail`. Either may be absent."""
        continued = [Sequence((self._punctuation.comma, tail))] if tail else []
        return _join_alternatives([*([close] if close else []), *continued])


def _make_string_lexeme(language: Node) -> Node:
    return _ANY_STRING if language is ANY_TEXT else make_lexeme(quote_language(language))


@cache
def _get_format_lexeme(format_name: str) -> Node:
    return make_preprinted_lexeme(quote_language(FORMATS[format_name].tree))


def _join_alternatives(nodes: Iterable[Node]) -> Node:
    """Like `make_alternatives`, but without the simplification that would merge lexemes."""
    alternatives = tuple(nodes)
    return alternatives[0] if len(alternatives) == 1 else Alternatives(alternatives)
