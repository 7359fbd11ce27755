"""Recursive-descent parser for Lark grammars, including llguidance's extensions.

A grammar is interpreted as scannerless: it denotes its context-free language, with no
maximal-munch lexer.

As in Lark, a token here is one use of a terminal, string or regex in a rule, not a model's token.
"""

import json
import re
from typing import Any

from pydantic_core import from_json

from dragoman.contract.errors import InvalidConstraint
from dragoman.contract.grammar_spec import (
    Alternatives,
    Chars,
    GrammarSpec,
    Literal,
    Node,
    Opaque,
    Ref,
    Repeat,
    Sequence,
)
from dragoman.grammar.ir import (
    ANY_CHAR,
    EMPTY,
    analyze_node,
    make_alternatives,
    make_chars,
    make_complement,
    make_intersection,
    make_optional,
    make_repeat,
    make_sequence,
)
from dragoman.grammar.ir.budget import Budget
from dragoman.grammar.ir.transforms import IGNORE_RULE
from dragoman.grammar.json_schema.compiler import compile_schema
from dragoman.grammar.parsers.lark_common import COMMON_TERMINALS
from dragoman.grammar.parsers.lark_ignore import IgnoreExpander, make_rule_inliner
from dragoman.grammar.parsers.rule_parser import QUANTIFIER, RuleParser
from dragoman.grammar.regex.character_classes import CharacterClassUsage
from dragoman.grammar.regex.parser import RegexParser

MAX_JSON_BLOCKS = 128

_COMMENT = r"(?:#|//).*+"
# Trivia is whitespace and comments. Inline trivia stops at an unescaped line break.
_INLINE_TRIVIA = re.compile(rf"(?:[ \t]++|\\[ \t]*+\n|{_COMMENT})*+")
_TRIVIA = re.compile(rf"(?:\s++|{_COMMENT})*+")
_ALTERNATION = re.compile(rf"{_TRIVIA.pattern}\|")
_IDENTIFIER = r"[a-zA-Z_](?:\w|-(?!>))*+"
_RULE_NAME = re.compile(_IDENTIFIER, re.ASCII)
# Lark's `?` and `!` prefixes and `.N` priority do not change the language, and are ignored.
_RULE_HEAD = re.compile(rf"[?!]{{0,2}}({_IDENTIFIER})(?:\.[+-]?[0-9]+)?", re.ASCII)
_ALIAS = re.compile(rf"->[ \t]*({_IDENTIFIER})", re.ASCII)
# `~ n` or `~ n..m`. The empty `operator` group gives it the same groups as QUANTIFIER.
_TILDE_QUANTIFIER = re.compile(
    r"(?P<operator>)~[ \t]*+(?P<min>[0-9]++)(?:[ \t]*+(?P<separator>\.\.)[ \t]*+(?P<max>[0-9]+))?"
)
_REGEX_LITERAL = re.compile(r"/((?:[^/\\]|\\.)++)/([imsux]*)", re.DOTALL)
_UNESCAPED_TEXT = re.compile(r'[^"\\\n]+')
_IGNORE_CASE_FLAG = re.compile(r"i(?!\w)")
_RANGE_OPERATOR = re.compile(r'[ \t]*+\.\.[ \t]*+"')
_IMPORT = re.compile(r"[ \t]*+common(?:\.(\w+)|[ \t]*+\(([\w\s,]+)\))")
_ATTRIBUTE = re.compile(r"[ \t]*+(\w+)[ \t]*(=?)")
_DIRECTIVE = re.compile(r"%\w+")
_ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", '"': '"', "\\": "\\", "/": "/"}
_SUPPORTED_OPTIONS = {"allow_initial_skip", "ignore_once", "no_forcing"}


def parse_lark(text: str) -> GrammarSpec:
    return _LarkParser(text).parse()


class _LarkParser(RuleParser):
    expected_syntax = "valid Lark"

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._may_have_ignore = IGNORE_RULE in text
        self._tokens_by_placeholder: dict[str, Node] = {}
        self._ignored: list[Node] = []
        self._options: dict[str, Any] = {}
        self._is_in_terminal = False
        self._has_lazy_quantifier = False
        self._json_block_count = 0
        self._budget = Budget()
        self._class_usage = CharacterClassUsage()

    def parse(self) -> GrammarSpec:
        while self.consume_match(_TRIVIA) and self.offset < len(self.text):
            if directive := self.consume_match(_DIRECTIVE):
                self._parse_directive(directive)
            else:
                self._parse_definition()
            self.consume_match(_INLINE_TRIVIA)
            if self.offset < len(self.text) and not self.consume_text("\n"):
                self.raise_expected("the end of the line")
        start = self.get_start_rule("start")
        return self.build_spec(self._expand_ignore(start) if self._may_have_ignore else start)

    def _register_token(self, token: Node) -> Node:
        """Return a placeholder Ref for `token`, because an `%ignore` directive may follow it."""
        if not self._may_have_ignore:
            return token
        name = f"%{len(self._tokens_by_placeholder)}"
        self._tokens_by_placeholder[name] = self.limit_depth(token)
        return Ref(name)

    def _expand_ignore(self, start: Node) -> Node:
        """Replace each placeholder with its token and the ignored text. Return the new start."""
        self.check_references()
        expander = IgnoreExpander(
            make_alternatives(*self._ignored), [*self._tokens_by_placeholder.values()], self.rules
        )
        ignored_text = Ref(IGNORE_RULE) if self._ignored else EMPTY
        expansions = {
            name: make_sequence(
                make_alternatives(token, self.limit_depth(expander.prepend_comment(token))),
                ignored_text,
            )
            for name, token in self._tokens_by_placeholder.items()
        }
        expand_placeholders = make_rule_inliner(expansions)
        self.rules = {name: expand_placeholders(body) for name, body in self.rules.items()}
        max_count = 1 if self._options.get("ignore_once") else None
        self.rules[IGNORE_RULE] = expander.build_ignored_text(max_count)
        final_comment = self.limit_depth(make_optional(expander.line_comment))
        return make_sequence(ignored_text, start, final_comment)

    def _parse_directive(self, directive: re.Match[str]) -> None:
        match directive[0]:
            case "%ignore":
                self._ignored.append(self._parse_terminal())
            case "%import":
                self._parse_import()
            case "%llguidance":
                self._options |= self._parse_json_object(directive.start())
                for option in self._options.keys() - _SUPPORTED_OPTIONS:
                    self.raise_error(f"the option {option!r} is not supported", directive.start())
            case name:
                self.raise_error(f"{name} is not supported", directive.start())

    def _parse_import(self) -> None:
        if not (match := self.consume_match(_IMPORT)):
            self.raise_expected("`common.NAME` or `common (NAME, ...)`")
        alias = match[1] and self.consume_match(_INLINE_TRIVIA) and self.consume_match(_ALIAS)
        for name in map(str.strip, (match[1] or match[2]).split(",")):
            if name not in COMMON_TERMINALS:
                self.raise_error(f"`common` has no terminal `{name}`", match.start())
            body = self._compile_regex(COMMON_TERMINALS[name], "", match.start())
            self.define_rule(alias[1] if alias else name, body, match.start())

    def _parse_definition(self) -> None:
        head = self.consume_match(_RULE_HEAD) or self.raise_expected("a rule, as in `name: ...`")
        suffix = self._parse_attributes() if self.consume_text("[") else None
        self._reject_parameters()
        if self.consume_match(_INLINE_TRIVIA) and not self.consume_text(":"):
            self.raise_expected(":")
        if _is_terminal_name(head[1]):
            body = self._parse_terminal()
        elif suffix:
            token = _make_prefix_free(make_sequence(self._parse_terminal(), suffix))
            body = self._register_token(token)
        else:
            body = self._parse_alternatives()
        self.define_rule(head[1], body, head.start())

    def _reject_parameters(self) -> None:
        if self.text.startswith(("{", "::"), self.offset):
            self.raise_error("rules with parameters are not supported")

    def _parse_attributes(self) -> Node | None:
        """Return the suffix of a rule that ends at its first match, or None for any other rule.

        The suffix is EMPTY if the rule has only the `lazy` attribute.
        """
        suffix = None
        while not self.consume_text("]"):
            match = self.consume_match(_ATTRIBUTE) or self.raise_expected("an attribute")
            if match[1] not in ("lazy", "suffix", "capture", "stop_capture"):
                message = f"`{match[1]}` is not supported: use `lazy`, `suffix` or a quantifier"
                self.raise_error(message, match.start(1))
            value = self._parse_terminal() if match[2] else EMPTY
            if match[1] == "suffix" or (match[1] == "lazy" and not suffix):
                suffix = value
            self.consume_text(",")
        return suffix

    def _parse_terminal(self) -> Node:
        self._is_in_terminal, self._has_lazy_quantifier = True, False
        body = self._parse_alternatives()
        self._is_in_terminal = False
        return _apply_lazy_semantics(body) if self._has_lazy_quantifier else body

    def _parse_alternatives(self) -> Node:
        branches = [self._parse_branch()]
        while self.consume_match(_ALTERNATION):
            self.count_items()
            branches.append(self._parse_branch())
        return make_alternatives(*branches)

    def _parse_branch(self) -> Node:
        conjuncts = [make_sequence(*self.parse_items(self._parse_item))]
        while self._is_in_terminal and self.consume_text("&"):
            self.count_items()
            conjuncts.append(make_sequence(*self.parse_items(self._parse_item)))
        if self.consume_match(_ALIAS):
            self.consume_match(_INLINE_TRIVIA)
        return make_intersection(*conjuncts) if len(conjuncts) > 1 else conjuncts[0]

    def _parse_item(self) -> Node | None:
        self.consume_match(_TRIVIA if self.nesting_depth else _INLINE_TRIVIA)
        next_character = self.text[self.offset : self.offset + 1]
        # At the end of the text `next_character` is "", which is also in the string.
        if next_character in "|&)],\n" or self.text.startswith("->", self.offset):
            return None
        self.count_items()
        is_negated = (
            self._is_in_terminal and self.consume_text("~") and self.consume_match(_INLINE_TRIVIA)
        )
        item = make_complement(self._parse_atom()) if is_negated else self._parse_atom()
        self.consume_match(_INLINE_TRIVIA)
        if quantifier := self.consume_match(QUANTIFIER) or self.consume_match(_TILDE_QUANTIFIER):
            item = self.apply_quantifier(item, quantifier)
        self._reject_parameters()
        return self.limit_depth(item)

    def _parse_atom(self) -> Node:
        start = self.offset
        if self.consume_text("("):
            return self.parse_nested(self._parse_alternatives, ")", start)
        if self.consume_text("["):
            return make_optional(self.parse_nested(self._parse_alternatives, "]", start))
        if not (name := self.consume_match(_RULE_NAME)):
            leaf = self._parse_leaf(start)
        elif _is_terminal_name(name[0]):
            leaf = self.add_reference(name[0], start)
        elif self._is_in_terminal:
            self.raise_error(f"a terminal cannot use the rule `{name[0]}`", start)
        else:
            return self.add_reference(name[0], start)
        return leaf if self._is_in_terminal else self._register_token(leaf)

    def _parse_leaf(self, start: int) -> Node:
        if self.consume_text('"'):
            return self._parse_string_or_range(start)
        if match := self.consume_match(_REGEX_LITERAL):
            if not self._is_in_terminal:  # In a rule, each regex is a token of its own.
                self._has_lazy_quantifier = False
            tree = self._compile_regex(match[1], match[2], start)
            is_lazy_token = self._has_lazy_quantifier and not self._is_in_terminal
            return _apply_lazy_semantics(tree) if is_lazy_token else tree
        if self.consume_text("%regex"):
            return Opaque(f"%regex {json.dumps(self._parse_json_object(start))}")
        if self.consume_text("%json"):
            schema = self._parse_json_object(start)
            try:
                return compile_schema(schema)
            except InvalidConstraint as error:
                self.raise_error(f"this schema {error.message}", start)
        if directive := self.consume_match(_DIRECTIVE):
            self.raise_error(f"{directive[0]} is not supported here", start)
        return self.parse_special_token() or self.raise_expected(
            "a string, a regex, a name or a group"
        )

    def _parse_string_or_range(self, start: int) -> Node:
        text = self._parse_string(start)
        if self.consume_match(_IGNORE_CASE_FLAG):
            return self._compile_regex(re.escape(text), "i", start)
        if not self.consume_match(_RANGE_OPERATOR):
            return Literal(self.reject_surrogates(text, start))
        upper_bound = self._parse_string(self.offset - 1)
        if len(text) != 1 or len(upper_bound) != 1 or text > upper_bound:
            self.raise_error("range bounds must be single characters in ascending order", start)
        return make_chars([(ord(text), ord(upper_bound))])

    def _parse_string(self, start: int) -> str:
        segments = []
        while not self.consume_text('"'):
            if match := self.consume_match(_UNESCAPED_TEXT):
                segments.append(match[0])
            elif not self.consume_text("\\"):
                self.raise_error("this string is never closed", start)
            elif decoded := self.parse_hex_escape():
                segments.append(decoded)
            else:
                letter = self.consume_character("string", start)
                segments.append(_ESCAPES.get(letter, "\\" + letter))
        return "".join(segments)

    def _compile_regex(self, pattern: str, flags: str, start: int) -> Node:
        try:
            parser = RegexParser(pattern, flags=flags, usage=self._class_usage)
            tree = parser.parse_tree()
            regex = parser.build_regex(tree, self._budget)
        except InvalidConstraint as error:
            self.raise_error(f"this pattern {error.message}", start)
        if not regex.exact:
            self.raise_error(
                "this pattern needs backtracking, which grammars do not support", start
            )
        if parser.has_boundary_lookaround(tree):
            self.raise_error("this pattern has lookaround that extends outside its terminal", start)
        self.count_items(len(parser.fragments))
        self._has_lazy_quantifier |= parser.has_lazy_quantifier
        return regex.tree

    def _parse_json_object(self, start: int) -> dict[str, Any]:
        self._json_block_count += 1
        if self._json_block_count > MAX_JSON_BLOCKS:
            self.raise_error(f"a grammar may have at most {MAX_JSON_BLOCKS} JSON blocks", start)
        if self.consume_match(_TRIVIA) and not self.text.startswith("{", self.offset):
            self.raise_expected("a JSON object")
        try:
            _, end = json.JSONDecoder().raw_decode(self.text, self.offset)
            document: dict[str, Any] = from_json(self.text[self.offset : end], allow_inf_nan=False)
        except (ValueError, RecursionError) as error:
            self.raise_error(f"this is not valid JSON: {error}")
        self.offset = end
        return document


def _is_terminal_name(name: str) -> bool:
    return name.lstrip("_")[:1].isupper()


def _make_prefix_free(node: Node) -> Node:
    """Restrict `node` to the matches that have no other match as a proper prefix."""
    return make_intersection(make_complement(make_sequence(node, make_repeat(ANY_CHAR, 1))), node)


def _apply_lazy_semantics(node: Node) -> Node:
    """End a terminal with a lazy quantifier at its first closing delimiter, as in `/".*?"/`."""
    if isinstance(node, Alternatives):
        return make_alternatives(*map(_apply_lazy_semantics, node.items))
    lacks_delimiter = isinstance(node, Repeat) or (
        isinstance(node, Sequence) and not isinstance(node.items[-1], Literal | Chars)
    )
    return node if lacks_delimiter or not analyze_node(node).is_regular else _make_prefix_free(node)
