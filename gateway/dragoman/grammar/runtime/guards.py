"""Guards: the conditions of a spec that token masks cannot enforce.

Examples are unique keys, `uniqueItems` and regex backreferences. Each guard is a semantic predicate
on a rule of a transition network, which the recognizer evaluates when the rule ends.
"""

import pickle
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from dragoman.contract.errors import InvalidConstraint
from dragoman.contract.grammar_spec import (
    GrammarSpec,
    JsonSchemaNode,
    Marker,
    Node,
    Opaque,
    Ref,
    Regex,
)
from dragoman.grammar.ir import EMPTY, get_children, walk_nodes, walk_spec
from dragoman.grammar.ir.constructors import replace_children
from dragoman.grammar.ir.supervisor import allow_blocking, run_in_worker
from dragoman.grammar.ir.transforms import simplify_grammar
from dragoman.grammar.json_schema.compiler import lower_schema
from dragoman.grammar.json_schema.layout import MAX_WHITESPACE
from dragoman.grammar.json_schema.lowering import UniquenessGuard
from dragoman.grammar.json_schema.string_lexeme import StringLexemeSource, collect_string_sources
from dragoman.grammar.regex.backreference_lexeme import BackreferenceLexeme, build_automata
from dragoman.grammar.regex.compiler import matches_by_backtracking
from dragoman.grammar.regex.lexer import Lexeme
from dragoman.grammar.runtime.recognizer import RecognizerState
from dragoman.grammar.runtime.schema_predicates import SchemaPredicates
from dragoman.grammar.runtime.transition_network import SemanticPredicate, TransitionNetwork

_NON_BRACKET_PATTERN = re.compile(rb'"(?:[^"\\]|\\.)*+"|[^][{}"]+')
_BRACKETS_TO_BRACES = bytes.maketrans(b"[]", b"{}")
_COLON_PATTERN = re.compile(rb"\s*:")
_MAX_INLINE_PICKLE_BYTES = 256 << 10
"""Unpickling and analyzing a grammar of this size takes some tens of milliseconds."""
_BYTES_PER_PICKLE_BYTE = 16


class _SchemaGrammar(NamedTuple):
    """The part of a LoweredSchema that the recognizer needs. It can be pickled."""

    spec: GrammarSpec
    predicates: dict[str, SemanticPredicate]
    lexemes: Sequence[tuple[Node, Lexeme]]
    """The stricter lexemes for `multipleOf`, each with the node that it replaces."""
    string_sources: list[tuple[Node, StringLexemeSource]]
    validator_bytes: int

    def build_network(self) -> TransitionNetwork:
        lexemes = {id(node): lexeme for node, lexeme in self.lexemes}
        for node, source in self.string_sources:
            allow_blocking()
            if lexeme := source.build_lexeme():
                lexemes[id(node)] = lexeme
        return TransitionNetwork(self.spec, self.predicates, lexemes=lexemes)


class Guards:
    """The guards of one spec, shared by all sequences that use it. Not thread-safe.

    A copy or a pickle has no caches, and needs no schema compiler. Its grammar stays pickled until
    the recognizer runs, which it never does for most outputs.
    """

    def __init__(self, spec: GrammarSpec) -> None:
        schemas: list[tuple[Node, _SchemaGrammar]] = []
        self._source: tuple[GrammarSpec, list[tuple[Node, _SchemaGrammar]]] | bytes = spec, schemas
        self.markers: set[str] = set()
        """The text of each `Marker` in the spec."""
        self.checks_every_token = False
        """Whether a guard may reject any token."""
        self.checks_duplicate_keys = False
        """Whether a guard may reject a token that completes a duplicate object key."""
        has_opaque_node = False
        for node in walk_spec(spec):
            if isinstance(node, JsonSchemaNode):
                lowered_schema = lower_schema(node)
                schemas.append((node, _get_schema_grammar(node)))
                self.checks_every_token |= bool(lowered_schema.guards)
                self.checks_duplicate_keys |= bool(lowered_schema.guards_by_rule)
            elif isinstance(node, Marker):
                self.markers.add(node.text)
            self.checks_every_token |= _is_inexact_regex(node)
            has_opaque_node |= isinstance(node, Opaque)
        # The recognizer cannot parse an Opaque node, which is an llguidance extension.
        if has_opaque_node and self.checks_every_token:
            raise InvalidConstraint(
                "cannot combine llguidance extensions with a schema or regex that needs guards"
            )
        self.checks_duplicate_keys &= not has_opaque_node
        self._validator_bytes = sum(grammar.validator_bytes for _, grammar in schemas)

    def __getstate__(self) -> dict[str, object]:
        source = self._source if isinstance(self._source, bytes) else pickle.dumps(self._source)
        state = {name: value for name, value in vars(self).items() if name != "initial_state"}
        return state | {"_source": source}

    @property
    def size_bytes(self) -> int:
        """An upper estimate of the memory of an unpickled instance, without its automata."""
        assert isinstance(self._source, bytes)
        return _BYTES_PER_PICKLE_BYTE * len(self._source) + self._validator_bytes

    @cached_property
    def initial_state(self) -> RecognizerState:
        source = self._source
        if isinstance(source, bytes) and len(source) > _MAX_INLINE_PICKLE_BYTES:
            allow_blocking()
        spec, schemas = pickle.loads(source) if isinstance(source, bytes) else source
        grammars = {id(node): grammar for node, grammar in schemas}
        network = build_network(spec, lambda node: grammars[id(node)].build_network())
        return RecognizerState.from_network(network)


def build_network(
    spec: GrammarSpec, build_schema_network: Callable[[JsonSchemaNode], TransitionNetwork]
) -> TransitionNetwork:
    """Build the network of `spec`, with a subnetwork for each JSON Schema and inexact regex."""
    if isinstance(spec.start, JsonSchemaNode):
        return build_schema_network(spec.start)
    subnetworks: dict[int, TransitionNetwork] = {}

    def extract_inexact_regexes(node: Node) -> Node:
        """Replace each by a placeholder: simplification would keep only its approximate tree."""
        if isinstance(node, Regex) and not node.exact:
            subnetworks[id(placeholder := Opaque(""))] = _build_regex_network(node)
            return placeholder
        if any(map(_is_inexact_regex, walk_nodes(node))):
            return replace_children(node, list(map(extract_inexact_regexes, get_children(node))))
        return node

    rules = {name: extract_inexact_regexes(body) for name, body in spec.rules.items()}
    outer_spec = GrammarSpec(extract_inexact_regexes(spec.start), rules)
    grammar = simplify_grammar(outer_spec)
    subnetworks |= {
        id(node): build_schema_network(node)
        for node in walk_spec(outer_spec)
        if isinstance(node, JsonSchemaNode)
    }
    return TransitionNetwork(GrammarSpec(grammar.start, grammar.rules), subnetworks=subnetworks)


def build_guarded_network(spec: GrammarSpec, predicate: SemanticPredicate) -> TransitionNetwork:
    """Build a network that matches `spec` and applies `predicate` to the entire match."""
    return TransitionNetwork(GrammarSpec(Ref(""), spec.rules | {"": spec.start}), {"": predicate})


def may_contain_duplicate_key(text: bytearray, start: int) -> bool:
    """Return whether a quote at or after `start` may close a key that its object already has.

    This is a prefilter for the recognizer: it searches backward for the key and parses no JSON.
    """
    key_end = start
    while key_end := text.find(b'"', key_end) + 1:
        key_start = text.rfind(b'"', 0, key_end - 1)
        while key_start > 0 and text[key_start - 1] == ord("\\"):
            key_start = text.rfind(b'"', 0, key_start)
        preceding = text[max(key_start - MAX_WHITESPACE - 2, 0) : max(key_start, 0)]
        if preceding.rstrip().endswith(b",") and _has_sibling_key(
            text, text[key_start:key_end], key_start
        ):
            return True
    return False


def _has_sibling_key(text: bytearray, key: bytearray, end: int) -> bool:
    """Return whether the object that is open at offset `end` already has `key`.

    Visit the earlier occurrences of `key`, latest first, and cancel the matching brackets between
    each and `end`. If none remain, the occurrence is in the same object. If an opening bracket
    remains, it precedes the object, and so do all earlier ones.
    """
    unmatched, offset = b"", end
    while (offset := text.rfind(key, 0, offset)) >= 0:
        if _COLON_PATTERN.match(text, offset + len(key)):
            brackets = _NON_BRACKET_PATTERN.sub(b"", text[offset:end])
            unmatched = brackets.translate(_BRACKETS_TO_BRACES) + unmatched
            while b"{}" in unmatched:
                unmatched = unmatched.replace(b"{}", b"")
            if not unmatched or b"{" in unmatched:
                return not unmatched
            end = offset
    return False


def _build_regex_network(node: Regex) -> TransitionNetwork:
    """Build the network of an inexact regex, whose backreferences are checked on every prefix."""
    allow_blocking()
    automata = build_automata([node], search=False)
    lexemes = {id(node): BackreferenceLexeme(node.tree, automata)} if automata else {}
    spec = GrammarSpec(Ref(""), {"": node if automata else node.tree})
    return TransitionNetwork(spec, {"": partial(_matches_regex, node)}, lexemes=lexemes)


def _get_schema_grammar(node: JsonSchemaNode) -> _SchemaGrammar:
    """Return the grammar of a schema in the engine's canonical layout, memoized on `node`."""
    memo: dict[str, _SchemaGrammar] = vars(node)
    if grammar := memo.get("guarded_grammar"):
        return grammar
    lowered_schema = lower_schema(node)
    predicates: dict[str, SemanticPredicate] = dict.fromkeys(lowered_schema.guards_by_rule)
    schemas = {
        rule: tuple(guard.schema for guard in guards)
        for rule, guards in lowered_schema.guards_by_rule.items()
        if not isinstance(guards, UniquenessGuard)
    }
    validator_bytes = 0
    if schemas:
        validator = SchemaPredicates(lowered_schema.solver.resolved_schema, schemas)
        predicates |= {rule: partial(validator.is_valid, rule) for rule in schemas}
        validator_bytes = validator.size_bytes
    spec = lowered_schema.spec
    lexemes = _replace_ids_with_nodes(lowered_schema.multiple_of_lexemes, spec)
    string_sources = _replace_ids_with_nodes(collect_string_sources(lowered_schema), spec)
    grammar = _SchemaGrammar(spec, predicates, lexemes, string_sources, validator_bytes)
    return memo.setdefault("guarded_grammar", grammar)


def _replace_ids_with_nodes[Value](
    values: Mapping[int, Value], spec: GrammarSpec
) -> list[tuple[Node, Value]]:
    """Pair each value with the node whose `id` is its key, because a pickle changes ids."""
    nodes = walk_spec(spec) if values else ()
    return [(node, values[id(node)]) for node in nodes if id(node) in values]


def _matches_regex(node: Regex, text: bytes) -> bool:
    # The tree is not used, and would be pickled for every call.
    return run_in_worker(matches_by_backtracking, replace(node, tree=EMPTY), text.decode())


def _is_inexact_regex(node: Node) -> bool:
    return isinstance(node, Regex) and not node.exact
