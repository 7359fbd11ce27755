"""Compiles the structural tags of vLLM and SGLang: free text with constrained, tagged spans."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import assert_never

from pydantic import ValidationError

from dragoman.contract.errors import InvalidConstraint
from dragoman.contract.grammar_spec import (
    FreeText,
    GrammarSpec,
    JsonLayout,
    Literal,
    Marker,
    Node,
    Ref,
)
from dragoman.grammar.ir import (
    make_alternatives,
    make_optional,
    make_repeat,
    make_sequence,
    prefix_rule_names,
)
from dragoman.grammar.ir.budget import Budget
from dragoman.grammar.json_schema.compiler import compile_schema
from dragoman.grammar.parsers import parse_grammar
from dragoman.grammar.parsers.grammar_spec import format_first_error
from dragoman.grammar.parsers.structural_tag_models import (
    AnyTextFormat,
    ConstStringFormat,
    Format,
    GrammarFormat,
    GroupFormat,
    JsonSchemaFormat,
    QuantifierFormat,
    RegexFormat,
    RepeatFormat,
    StructuralTag,
    TagFormat,
    TagsWithSeparatorFormat,
    TriggeredTagsFormat,
)
from dragoman.grammar.regex.compiler import parse_regex
from dragoman.grammar.regex.limits import MAX_SCHEMAS, check_limit, validate_spec

MAX_CHARACTERS = 2_000_000
MAX_TRIGGERS = 256

_MAX_FORMATS_BY_TYPE = {"json_schema": MAX_SCHEMAS, "regex": 64, "grammar": 16}
_DEFAULT_MAX_FORMATS = 2_000
_QUANTIFIER_BOUNDS = {"optional": (0, 1), "star": (0, None), "plus": (1, None)}
_SPECIAL_TOKEN = re.compile(r"(<[^<>\s]{1,200}>|\[/?[A-Z_]{1,200}\])")


def parse_structural_tag(text: str, layout: JsonLayout, *, closed: bool = False) -> GrammarSpec:
    """Compile the JSON `text`. `layout` and `closed` apply to each `json_schema` format in it."""
    check_limit("characters", len(text), MAX_CHARACTERS)
    try:
        document = StructuralTag.model_validate_json(text.removeprefix("\ufeff"))
    except ValidationError as error:
        raise InvalidConstraint(f"is not a structural tag: {format_first_error(error)}") from error
    compiler = _FormatCompiler(layout, closed)
    start = compiler.compile_format(_get_root_format(document), ())
    return validate_spec(GrammarSpec(start, compiler.rules))


def _get_root_format(document: StructuralTag) -> Format:
    """Return `document.format`, or the equivalent of the legacy `structures` and `triggers`."""
    if document.format and not (document.structures or document.triggers):
        return document.format
    if document.format or not (document.structures and document.triggers):
        raise InvalidConstraint("must have either `format`, or `structures` and `triggers`")
    tags = [
        TagFormat(
            begin=structure.begin,
            content=JsonSchemaFormat(
                type="json_schema",
                json_schema=True if structure.schema_ is None else structure.schema_,
            ),
            end=structure.end,
        )
        for structure in document.structures
    ]
    return TriggeredTagsFormat(type="triggered_tags", tags=tags, triggers=document.triggers)


class _FormatCompiler:
    def __init__(self, layout: JsonLayout, closed: bool) -> None:
        self.rules: dict[str, Node] = {}
        self._layout = layout
        self._closed = closed
        self._budget = Budget()
        self._format_counts = Counter[str]()

    def compile_format(self, element: Format, end_strings: tuple[str, ...]) -> Node:
        """Compile `element`. Its free text excludes `end_strings`, which end the enclosing tag."""
        self._format_counts[element.type] += 1
        limit = _MAX_FORMATS_BY_TYPE.get(element.type, _DEFAULT_MAX_FORMATS)
        check_limit(f"formats of type `{element.type}`", self._format_counts[element.type], limit)
        match element:
            case ConstStringFormat():
                return _compile_string(element.value)
            case JsonSchemaFormat(json_schema=schema):
                with _prefix_errors("a schema"):
                    return self._add_rule(compile_schema(schema, self._layout, closed=self._closed))
            case RegexFormat():
                with _prefix_errors("a regex"):
                    if not (regex := parse_regex(element.pattern, budget=self._budget)).exact:
                        raise InvalidConstraint("needs backtracking, which tags do not support")
                return self._add_rule(regex)
            case GrammarFormat():
                with _prefix_errors("a grammar"):
                    spec = parse_grammar(element.grammar)
                    start, rules = prefix_rule_names(spec, f"part{len(self.rules)}")
                self.rules |= rules
                return self._add_rule(start)
            case AnyTextFormat():
                return FreeText((*end_strings, *element.excludes))
            case GroupFormat(elements=children):
                make_group = make_sequence if element.type == "sequence" else make_alternatives
                return make_group(*(self.compile_format(child, end_strings) for child in children))
            case QuantifierFormat():
                content = self.compile_format(element.content, end_strings)
                return make_repeat(content, *_QUANTIFIER_BOUNDS[element.type])
            case RepeatFormat(min=min_count, max=max_count):
                if 0 <= max_count < min_count:
                    raise InvalidConstraint(
                        f"has a `repeat` whose `min` {min_count} exceeds its `max` {max_count}"
                    )
                content = self.compile_format(element.content, end_strings)
                return make_repeat(content, min_count, None if max_count < 0 else max_count)
            case TagFormat():
                return make_sequence(
                    _compile_string(element.begin), self._compile_tag_tail(element)
                )
            case TriggeredTagsFormat():
                return self._compile_triggered_tags(element, end_strings)
            case TagsWithSeparatorFormat():
                branches = (self.compile_format(tag, end_strings) for tag in element.tags)
                any_tag = self._add_rule(make_alternatives(*branches))
                more_tags = make_repeat(make_sequence(_compile_string(element.separator), any_tag))
                tags = any_tag if element.stop_after_first else make_sequence(any_tag, more_tags)
                return tags if element.at_least_one else make_optional(tags)
        assert_never(element)

    def _compile_tag_tail(self, tag: TagFormat) -> Node:
        """Compile what follows `tag.begin`: the content and an end string."""
        end_strings = [tag.end] if isinstance(tag.end, str) else tag.end
        content = self.compile_format(tag.content, tuple(filter(None, end_strings)))
        end = make_alternatives(*map(_compile_string, end_strings))
        return self._add_rule(make_sequence(content, end))

    def _compile_triggered_tags(
        self, element: TriggeredTagsFormat, end_strings: tuple[str, ...]
    ) -> Node:
        """Left-factor the tags by trigger, so free text and its trigger can form one lexeme."""
        check_limit("triggers", len(triggers := dict.fromkeys(element.triggers)), MAX_TRIGGERS)
        tails_by_trigger: dict[str, list[Node]] = defaultdict(list)
        for tag in element.tags:
            if len(matching := list(filter(tag.begin.startswith, triggers))) != 1:
                raise InvalidConstraint(
                    f"has a tag, {tag.begin!r}, that begins with {len(matching)} triggers"
                    " instead of exactly one"
                )
            begin = _compile_string(tag.begin.removeprefix(matching[0]))
            tails_by_trigger[matching[0]].append(make_sequence(begin, self._compile_tag_tail(tag)))
        free_text = FreeText((*triggers, *end_strings, *element.excludes))
        tags = [
            make_sequence(_compile_string(trigger), self._add_rule(make_alternatives(*tails)))
            for trigger, tails in tails_by_trigger.items()
        ]
        text_then_tag = make_alternatives(*(make_sequence(free_text, tag) for tag in tags))
        if element.stop_after_first:
            if element.at_least_one:
                return make_alternatives(*tags)
            return make_alternatives(text_then_tag, free_text)
        first_tag = [make_alternatives(*tags)] if element.at_least_one else []
        return make_sequence(*first_tag, make_repeat(text_then_tag), free_text)

    def _add_rule(self, node: Node) -> Ref:
        self.rules[name := f"part{len(self.rules)}"] = node
        return Ref(name)


def _compile_string(text: str) -> Node:
    """Make a Marker of each possible special token, such as `<tool_call>` or `[TOOL_CALLS]`."""
    # The pattern has one capturing group, so `split` returns its matches at the odd indices.
    segments = enumerate(_SPECIAL_TOKEN.split(text))
    return make_sequence(
        *(Marker(segment) if index % 2 else Literal(segment) for index, segment in segments)
    )


@contextmanager
def _prefix_errors(subject: str) -> Iterator[None]:
    """Attribute an InvalidConstraint that is raised in the block to `subject`."""
    try:
        yield
    except InvalidConstraint as error:
        raise InvalidConstraint(f"has {subject} that {error.message}") from error
