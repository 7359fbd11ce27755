"""Test oracles for the language of a grammar.

`enumerate_language` and `LlamaCppRecognizer` are deliberately naive and share no code with the
compiler. `build_byte_matcher` runs the emitted Lark in llguidance itself.
"""

import re
from itertools import product

from llguidance import LLMatcher

from dragoman.contract.grammar_spec import (
    Alternatives,
    And,
    Chars,
    FreeText,
    Literal,
    Marker,
    Not,
    Ref,
    Regex,
    Repeat,
    Sequence,
)
from dragoman.grammar.emitters.lark import to_lark
from dragoman.grammar.runtime.matcher import BYTE_TOKENIZER, PARSER_LIMITS


def enumerate_texts(alphabet, max_length):
    return {
        "".join(characters)
        for length in range(max_length + 1)
        for characters in product(alphabet, repeat=length)
    }


def enumerate_language(spec, alphabet, max_length):
    """Return every match of `spec` up to `max_length`, by fixed-point iteration over its rules."""
    universe = enumerate_texts(alphabet, max_length)
    rule_languages = dict.fromkeys(spec.rules, frozenset())

    def concatenate_languages(prefixes, suffixes):
        suffixes_by_max_length = [
            [suffix for suffix in suffixes if len(suffix) <= length]
            for length in range(max_length + 1)
        ]
        return {
            prefix + suffix
            for prefix in prefixes
            for suffix in suffixes_by_max_length[max_length - len(prefix)]
        }

    def evaluate_node(node):
        match node:
            case Literal(text) | Marker(text):
                return {text} & universe
            case Chars(ranges):
                return {
                    character
                    for character in alphabet
                    if any(low <= ord(character) <= high for low, high in ranges)
                }
            case Sequence(items):
                language = {""}
                for item in items:
                    language = concatenate_languages(language, evaluate_node(item))
                return language
            case Alternatives(items):
                return set().union(*map(evaluate_node, items))
            case Repeat(item, min_count, max_count):
                item_language, power, language = evaluate_node(item), {""}, set()
                last_count = min_count + max_length if max_count is None else max_count
                for count in range(last_count + 1):
                    language |= power if count >= min_count else set()
                    power = concatenate_languages(power, item_language)
                return language
            case And(items):
                return universe.intersection(*map(evaluate_node, items))
            case Not(item):
                return universe - evaluate_node(item)
            case Regex(_, tree):
                return evaluate_node(tree)
            case Ref(name):
                return rule_languages[name]
            case FreeText(until):
                return {text for text in universe if not any(end in text for end in until)}

    while rule_languages != (
        updated := {name: evaluate_node(body) for name, body in spec.rules.items()}
    ):
        rule_languages = updated
    return evaluate_node(spec.start)


def build_byte_matcher(spec, *, exact=True):
    lark = to_lark(spec, exact=exact).text
    matcher = LLMatcher(BYTE_TOKENIZER, lark, log_level=0, limits=PARSER_LIMITS)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def is_accepted_by_llguidance(matcher, text):
    """Feed `text` byte by byte to a copy of `matcher`."""
    matcher, tokens = matcher.deep_copy(), list(text.encode())
    consumed_count = matcher.try_consume_tokens(tokens)
    assert not matcher.is_error(), matcher.get_error()
    return consumed_count == len(tokens) and matcher.is_accepting()


_GBNF_CHARACTER = r'\\x[0-9a-f]{2}|\\u[0-9a-f]{4}|\\U[0-9a-f]{8}|\\[nrt"\\]|[^\\\n\0]'
_GBNF_TOKEN = re.compile(
    rf'"(?:(?!")(?:{_GBNF_CHARACTER}))*"|\[(?:(?!\])(?:{_GBNF_CHARACTER}))+\]'
    r"|[a-z0-9-]+|\{\d+(?:,\d*)?\}|[.()|*+? ]"
)


class LlamaCppRecognizer:
    """Models llama.cpp's GBNF engine: strict syntax, repetitions as rules, and a set of stacks.

    A symbol is a rule name or a predicate on a code point. A stack is a pair of the remaining
    symbols and the parent stack, or None when it is empty.
    """

    def __init__(self, text):
        self.rules = {}
        for line in text.splitlines():
            name, body = line.split(" ::= ", 1)
            tokens = _GBNF_TOKEN.findall(body)
            assert "".join(tokens) == body
            self.rules[name] = self._parse_alternatives(iter(tokens))
        for name in self.rules:
            self._expand_stacks({((name,), None)})

    def is_accepted(self, text):
        stacks = self._expand_stacks({(("root",), None)})
        for code_point in map(ord, text):
            advanced = {
                (symbols[1:], parent)
                for symbols, parent in filter(None, stacks)
                if symbols[0](code_point)
            }
            stacks = self._expand_stacks(advanced)
        return None in stacks

    def _expand_stacks(self, stacks):
        """Expand rule names until each stack is empty or has a predicate on top."""
        expanded = set()
        pending = [(stack, ()) for stack in stacks]
        visited = set()
        while pending:
            stack, entered_rules = pending.pop()
            if stack is None or (stack[0] and callable(stack[0][0])):
                expanded.add(stack)
            elif not stack[0]:
                pending.append((stack[1], entered_rules[:-1]))
            else:
                (name, *rest), parent = stack
                assert name not in entered_rules, "left recursion"
                if stack not in visited:
                    visited.add(stack)
                    continuation = (tuple(rest), parent)
                    pending += [
                        ((tuple(branch), continuation), (*entered_rules, name))
                        for branch in self.rules[name]
                    ]
        return expanded

    def _add_rule(self, branches):
        self.rules[name := len(self.rules)] = branches
        return name

    def _parse_alternatives(self, tokens):
        branches, last_item, is_group = [[]], [], False
        for token in tokens:
            if token == ")":
                break
            if token == "|":
                branches.append([])
            elif token[0] in "*+?{":
                assert not is_group, "llama.cpp multiplies this count by the group's rule count"
                del branches[-1][len(branches[-1]) - len(last_item) :]
                branches[-1] += self._expand_repetition(last_item, token)
            elif token != " ":
                is_group = token == "("
                last_item = (
                    [self._add_rule(self._parse_alternatives(tokens))]
                    if is_group
                    else _parse_symbols(token)
                )
                branches[-1] += last_item
        return branches

    def _expand_repetition(self, item, quantifier):
        counts = {"*": "0,", "+": "1,", "?": "0,1"}.get(quantifier, quantifier[1:-1]).split(",")
        min_count, max_count = int(counts[0]), int(counts[-1] or -1)
        assert max(min_count, max_count) < 2000
        if max_count < 0:
            loop = self._add_rule([[]])
            self.rules[loop].append([*item, loop])
            return [*item * min_count, loop]
        tail = []
        for _ in range(max_count - min_count):
            tail = [self._add_rule([item + tail, []])]
        return item * min_count + tail


def _parse_symbols(token):
    if token[0] not in '"[':
        return [(lambda _: True) if token == "." else token]
    is_negated = token.startswith("[^")
    elements = re.findall(_GBNF_CHARACTER, token[1 + is_negated : -1])
    code_points = [
        ord(element.encode().decode("unicode_escape") if element[1:] else element)
        for element in elements
    ]
    if token[0] == '"':
        return [code_point.__eq__ for code_point in code_points]
    ranges = [
        (code_point, code_point)
        for code_point, element in zip(code_points, elements, strict=True)
        if element != "-"
    ]
    ranges += [
        (code_points[index - 1], code_points[index + 1])
        for index, element in enumerate(elements)
        if element == "-"
    ]
    return [lambda code_point: any(low <= code_point <= high for low, high in ranges) != is_negated]
