"""Membership tests of a text against a GrammarSpec.

`Verifier` validates the output of any backend, so it accepts JSON with any whitespace and key
order. `find_matcher_violations` tests whether Dragoman's own engine could generate a text.
"""

from collections.abc import Iterable
from functools import cache

from dragoman.contract.errors import ResourceLimitExceeded
from dragoman.contract.grammar_spec import GrammarSpec, JsonSchemaNode, Opaque
from dragoman.grammar.ir import walk_spec
from dragoman.grammar.ir.budget import BudgetExceeded
from dragoman.grammar.ir.transforms import simplify_grammar
from dragoman.grammar.json_schema.compiler import get_resolved_schema, lower_schema
from dragoman.grammar.json_schema.values import parse_json
from dragoman.grammar.parsers import parse_grammar
from dragoman.grammar.runtime.guards import build_guarded_network, build_network
from dragoman.grammar.runtime.json_validator import JsonValidator
from dragoman.grammar.runtime.matcher import BYTE_TOKENIZER, Matcher
from dragoman.grammar.runtime.recognizer import RecognizerState
from dragoman.grammar.runtime.transition_network import TransitionNetwork

_ERROR_CONTEXT_BYTES = 40
_INCOMPLETE_TEXT_MESSAGE = "the text ends too early"
_JSON_GBNF = r"""
root   ::= "{" ws (member ("," ws member)*)? "}" | "[" ws (root ws ("," ws root ws)*)? "]" | scalar
member ::= string ws ":" ws root ws
scalar ::= string | number | "true" | "false" | "null"
number ::= "-"? ("0" | [1-9] [0-9]*) ("." [0-9]+)? ([eE] [-+]? [0-9]+)?
string ::= "\"" ([^"\\\x00-\x1f] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))* "\""
ws     ::= [ \t\n\r]*
"""


class Verifier:
    """Validates complete or truncated output against one GrammarSpec.

    A spec that is one JSON Schema uses the schema validator. A grammar with embedded schemas uses
    the recognizer, which runs the validator on each embedded value. Any other spec, or one with
    `Opaque` nodes, uses a byte-level Matcher.
    """

    def __init__(self, spec: GrammarSpec) -> None:
        self._json_validator: JsonValidator | None = None
        self._initial_state: RecognizerState | Matcher
        node_types = {type(node) for node in walk_spec(spec)}
        if isinstance(spec.start, JsonSchemaNode):
            self._json_validator = _build_json_validator(spec.start)
            self._initial_state = _get_json_initial_state()
        elif JsonSchemaNode in node_types and Opaque not in node_types:
            network = build_network(spec, _build_validating_network)
            self._initial_state = RecognizerState.from_network(network)
        else:
            self._initial_state = Matcher.from_spec(spec, BYTE_TOKENIZER, {})

    def find_violation(self, text: str) -> str | None:
        """Return why the complete output `text` violates the spec, or None if it is valid."""
        if self._json_validator:
            return self._json_validator.find_violation(text)
        return self._find_grammar_violation(text, allow_prefix=False)

    def find_prefix_violation(self, text: str) -> str | None:
        """Return why the truncated output `text` is not a valid prefix, or None if it is one.

        If the spec is one JSON Schema, only the JSON syntax is checked.
        """
        text = text.rstrip("\ufffd")  # Truncation may have split a UTF-8 sequence.
        if self._json_validator:
            text = text.strip(" \t\n\r")
        return self._find_grammar_violation(text, allow_prefix=True)

    def _find_grammar_violation(self, text: str, *, allow_prefix: bool) -> str | None:
        data = text.encode(errors="replace")
        if isinstance(self._initial_state, Matcher):
            return _match_bytes(self._initial_state.copy(), data, allow_prefix=allow_prefix)
        try:
            state = self._initial_state.consume_text(data)
        except BudgetExceeded:
            raise ResourceLimitExceeded("exceeds the recognizer's limit on ambiguity") from None
        if not state.is_viable:
            return _format_rejected_text(data, state.offset - 1)
        return None if allow_prefix or state.is_accepting else _INCOMPLETE_TEXT_MESSAGE


def find_matcher_violations(spec: GrammarSpec, texts: Iterable[str]) -> list[str | None]:
    """Return, for each text, why the Matcher rejects it, or None if the Matcher accepts it.

    If `spec` is one JSON Schema, each text is first serialized in the engine's canonical form.
    """
    initial_matcher = Matcher.from_spec(spec, BYTE_TOKENIZER, {})
    lowering = lower_schema(spec.start) if isinstance(spec.start, JsonSchemaNode) else None

    def find_violation(text: str) -> str | None:
        try:
            data = (lowering.serialize_value(parse_json(text)) if lowering else text).encode()
        except ValueError as error:
            return f"the text is not {'JSON' if lowering else 'Unicode'}: {error}"
        return _match_bytes(initial_matcher.copy(), data, allow_prefix=False)

    return list(map(find_violation, texts))


def _match_bytes(matcher: Matcher, data: bytes, *, allow_prefix: bool) -> str | None:
    """Feed `data` to a byte-level `matcher`, and return the violation, if any."""
    for offset, byte in enumerate(data):
        if not matcher.consume_token(byte):
            return _format_rejected_text(data, offset)
    return None if allow_prefix or matcher.is_accepting else _INCOMPLETE_TEXT_MESSAGE


def _format_rejected_text(data: bytes, offset: int) -> str:
    before = data[max(offset - _ERROR_CONTEXT_BYTES, 0) : offset].decode(errors="ignore")
    after = data[offset : offset + _ERROR_CONTEXT_BYTES].decode(errors="ignore")
    return f"{after!r} is not allowed " + (f"after {before!r}" if before else "at the start")


def _build_json_validator(node: JsonSchemaNode) -> JsonValidator:
    schema = get_resolved_schema(node)
    return JsonValidator(schema.get_validator(schema.root), schema.max_error_report_depth)


def _build_validating_network(node: JsonSchemaNode) -> TransitionNetwork:
    """Return a network that parses any JSON value and then validates it against `node`."""
    validator = _build_json_validator(node)
    return build_guarded_network(
        _get_json_grammar(), lambda text: validator.find_violation(text.decode()) is None
    )


@cache
def _get_json_grammar() -> GrammarSpec:
    grammar = simplify_grammar(parse_grammar(_JSON_GBNF))
    return GrammarSpec(grammar.start, grammar.rules)


@cache
def _get_json_initial_state() -> RecognizerState:
    return RecognizerState.from_network(TransitionNetwork(_get_json_grammar()))
