"""Base class of the GBNF and Lark parsers: the rule table and the checks on it."""

import re

from dragoman.contract.errors import InvalidConstraint
from dragoman.contract.grammar_spec import GrammarSpec, Marker, Node, Ref
from dragoman.grammar.ir import analyze_node
from dragoman.grammar.ir.transforms import find_references, sort_rules_postorder
from dragoman.grammar.regex.limits import validate_spec
from dragoman.grammar.regex.scanner import SURROGATE, Scanner

MAX_RULES = 10_000
MAX_ITEMS = 100_000
_MAX_RULE_DEPTH = 16

# `*`, `+`, `?`, `{n}`, `{n,}`, `{,m}` or `{n,m}`. The lookahead requires at least one number.
QUANTIFIER = re.compile(
    r"(?P<operator>[*+?])|\{[ \t]*+(?=,?[ \t]*[0-9])"
    r"(?P<min>[0-9]*+)[ \t]*+(?:(?P<separator>,)[ \t]*+(?P<max>[0-9]*+)[ \t]*+)?\}"
)
_SPECIAL_TOKEN = re.compile(r"<[^<>\s]{1,200}>")


def _normalize_source(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


class RuleParser(Scanner):
    """Collects rule definitions and references, with their offsets for error messages."""

    max_characters = 1_000_000
    max_nesting_depth = 64

    def __init__(self, text: str) -> None:
        super().__init__(_normalize_source(text))
        self.rules: dict[str, Node] = {}
        self._definition_offsets: dict[str, int] = {}
        self._reference_offsets: dict[str, int] = {}
        self._item_count = 0

    def define_rule(self, name: str, body: Node, offset: int) -> None:
        """Add a rule. Redefining `name` is an error unless the two bodies are equal."""
        if name in self._definition_offsets and self.rules[name] != body:
            previous_location = self.format_location(self._definition_offsets[name])
            self.raise_error(f"`{name}` is already defined, at {previous_location}", offset)
        self._definition_offsets[name] = offset
        if len(self._definition_offsets) > MAX_RULES:
            self.raise_error(f"a grammar may have at most {MAX_RULES} rules", offset)
        self.rules[name] = body

    def add_reference(self, name: str, offset: int) -> Ref:
        self._reference_offsets.setdefault(name, offset)
        return Ref(name)

    def count_items(self, item_count: int = 1) -> None:
        self._item_count += item_count
        if self._item_count > MAX_ITEMS:
            self.raise_error(f"a grammar may have at most {MAX_ITEMS} items in total")

    def limit_depth(self, node: Node) -> Node:
        """Move a deep `node` to a rule of its own: JSON parsers limit a stored spec's depth."""
        if analyze_node(node).depth <= _MAX_RULE_DEPTH:
            return node
        self.rules[name := f"({len(self.rules)})"] = node
        return Ref(name)

    def parse_special_token(self) -> Marker | None:
        """Parse a special token such as `<think>`, or return None if none is next."""
        if not (match := self.consume_match(_SPECIAL_TOKEN)):
            return None
        if match[0].startswith("<["):
            message = "token ids are model-specific and not supported: use the token's text"
            self.raise_error(message, match.start())
        return Marker(match[0])

    def reject_surrogates(self, text: str, offset: int) -> str:
        """Return `text` if it contains no surrogate code point."""
        if SURROGATE.search(text):
            self.raise_error("unpaired surrogate", offset)
        return text

    def check_references(self) -> None:
        for name, offset in self._reference_offsets.items():
            if name not in self.rules:
                self.raise_error(f"`{name}` is not defined", offset)

    def build_spec(self, start: Node) -> GrammarSpec:
        """Return the validated spec of the rules that are reachable from `start`."""
        self.check_references()
        reachable = set(
            sort_rules_postorder(
                find_references(start), lambda name: find_references(self.rules[name])
            )
        )
        rules = {name: body for name, body in self.rules.items() if name in reachable}
        spec = GrammarSpec(start, rules)
        validate_spec(spec, self._reject_unproductive_rule)
        # Inline the start rule if no rule references it.
        if isinstance(start, Ref) and start.rule not in self._reference_offsets:
            return GrammarSpec(spec.rules.pop(start.rule), spec.rules)
        return spec

    def _reject_unproductive_rule(self, name: str) -> None:
        if name in self._definition_offsets:
            message = f"`{name}` is unproductive: it matches no text"
            self.raise_error(message, self._definition_offsets[name])

    def get_start_rule(self, name: str) -> Ref:
        if name not in self.rules:
            raise InvalidConstraint(f"is not {self.expected_syntax}: missing start rule `{name}`")
        return Ref(name)
