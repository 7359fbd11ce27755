"""Property tests that compare each parser and emitter with a reference recognizer."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dragoman.contract.errors import InvalidConstraint
from dragoman.contract.grammar_spec import (
    GRAMMAR_SPEC_ADAPTER,
    Alternatives,
    And,
    Chars,
    FreeText,
    GrammarSpec,
    Literal,
    Not,
    Ref,
    Repeat,
    Sequence,
)
from dragoman.grammar.emitters.gbnf import to_gbnf
from dragoman.grammar.emitters.lark import to_lark
from dragoman.grammar.emitters.lexing import partition
from dragoman.grammar.parsers import parse_grammar
from dragoman.grammar.parsers.choice import parse_choice
from dragoman.grammar.regex.compiler import matches_by_backtracking, parse_regex
from dragoman.grammar.regex.printer import to_regex
from tests.grammar.reference_recognizers import (
    LlamaCppRecognizer,
    build_byte_matcher,
    enumerate_language,
    enumerate_texts,
    is_accepted_by_llguidance,
)

ALPHABET = "aéè"  # The last two share their first UTF-8 byte.
MAX_LENGTH = 4
ALL_TEXTS = enumerate_texts(ALPHABET, MAX_LENGTH)
RULE_NAMES = ("one", "two", "three")
REPEAT_BOUNDS = [(0, None), (1, None), (0, 1), (2, 2), (0, 2), (1, 3), (2, None)]
CHARACTER_CLASSES = [
    ((97, 97), (233, 233)),
    ((232, 233),),
    ((0, 96), (98, 0xD7FF), (0xE000, 0x10FFFF)),
]
REGEX_ATOMS = [
    *["a", "b", "A", " ", r"\n", ".", r"\w", r"\S", "[^a]"],
    *["^", r"\Z", r"\b", "(?m:^)", "(?m:$)"],
]
REGEX_QUANTIFIERS = ["*", "+", "?", "*?", "{2}", "{1,2}", "{2,3}"]
RANDOMS = st.randoms(use_true_random=True)


def call_random_builder(random, *builders):
    return random.choice(builders)()


def generate_word(random):
    return "".join(random.choices(ALPHABET, k=random.choice([1, 1, 2, 3])))


def generate_node(random, depth, *, rule_names=(), boolean_operators=False):
    def generate_child():
        return generate_node(
            random, depth - 1, rule_names=rule_names, boolean_operators=boolean_operators
        )

    def generate_regular_child():
        return generate_node(random, depth - 1, boolean_operators=True)

    leaf_builders = [
        lambda: Literal(generate_word(random) * (random.random() > 0.1)),
        lambda: Chars(random.choice(CHARACTER_CLASSES)),
        *[lambda: Ref(random.choice(rule_names))] * (2 * bool(rule_names)),
    ]
    compound_builders = [
        *[lambda: Sequence(tuple(generate_child() for _ in range(random.randint(2, 3))))] * 3,
        *[lambda: Alternatives((generate_child(), generate_child()))] * 3,
        *[lambda: Repeat(generate_child(), *random.choice(REPEAT_BOUNDS))] * 3,
    ]
    if boolean_operators:
        compound_builders += [
            lambda: And((generate_regular_child(), generate_regular_child())),
            lambda: Not(generate_regular_child()),
            lambda: FreeText((generate_word(random),)),
        ]
    return call_random_builder(random, *leaf_builders, *compound_builders * (depth > 0))


def generate_spec(random, *, boolean_operators):
    names = RULE_NAMES[: random.randint(1, 3)]

    def generate_body(depth, rule_names):
        return generate_node(
            random, depth, rule_names=rule_names, boolean_operators=boolean_operators
        )

    rules = {name: Alternatives((generate_body(1, ()), generate_body(2, names))) for name in names}
    return GrammarSpec(generate_body(2, names), rules)


def print_source(node, *, is_lark):
    """Print `node` as Lark or GBNF, independently of the emitters."""

    def print_group(child):
        return f"({print_source(child, is_lark=is_lark)})"

    match node:
        case Literal(text):
            return json.dumps(text)
        case Chars(ranges):
            members = "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in ranges)
            return f"/[{members}]/" if is_lark else f"[{members}]"
        case Sequence(items):
            return " ".join(map(print_group, items))
        case Alternatives(items):
            return "\n  | ".join(map(print_group, items))
        case Repeat(item, min_count, max_count):
            if is_lark and max_count is not None:
                return f"{print_group(item)} ~ {min_count}..{max_count}"
            return f"{print_group(item)}{{{min_count},{max_count or ''}}}"
    return node.rule


def generate_pattern(random, depth, *, backtracking=False):
    def generate_child():
        return generate_pattern(random, depth - 1, backtracking=backtracking)

    def generate_fixed_width():
        return "".join(random.choices(["a", "b", "[a ]", ".", r"\b", "^", "(?=a)"], k=depth))

    concatenation_builders = [
        lambda: generate_child() + generate_child(),
        lambda: generate_child() + generate_child() + generate_child(),
    ]
    compound_builders = [
        *concatenation_builders * 2,
        lambda: f"(?:{generate_child()}|{generate_child()})",
        *[lambda: f"(?:{generate_child()}){random.choice(REGEX_QUANTIFIERS)}"] * 2,
        lambda: f"(?{random.choice(['=', '!', 'i:', 's:'])}{generate_child()})",
        lambda: f"(?{random.choice('=!')}{generate_child()})",
        lambda: f"(?<{random.choice('=!')}{generate_fixed_width()})",
    ]
    if backtracking:
        compound_builders += [
            lambda: f"(?>{generate_child()})",
            lambda: rf"{random.choice('a.')}*+{generate_child()}",
        ]
    return call_random_builder(
        random, lambda: random.choice(REGEX_ATOMS), *compound_builders * (depth > 0)
    )


def assert_exact_lark_preserves_language(spec):
    expected = enumerate_language(spec, ALPHABET, MAX_LENGTH)
    try:
        assert to_lark(spec, exact=True).fidelity == "exact"
    except InvalidConstraint:
        assert not expected
        return
    matcher = build_byte_matcher(spec)
    assert {text for text in ALL_TEXTS if is_accepted_by_llguidance(matcher, text)} == expected


@settings(max_examples=100)
@given(RANDOMS)
def test_exact_lark_preserves_language(random):
    assert_exact_lark_preserves_language(generate_spec(random, boolean_operators=True))


@settings(max_examples=60)
@given(RANDOMS)
def test_default_lark_rejects_valid_text_only_at_adjacent_words(random):
    serialized = generate_spec(random, boolean_operators=True).serialized.decode()
    spec = GRAMMAR_SPEC_ADAPTER.validate_json(serialized.replace("è", " "))
    if expected := enumerate_language(spec, "aé ", MAX_LENGTH):
        matcher = build_byte_matcher(spec, exact=False)
        texts = enumerate_texts("aé ", MAX_LENGTH)
        actual = {text for text in texts if is_accepted_by_llguidance(matcher, text)}
        assert actual == expected or (actual < expected and to_lark(spec).fidelity == "narrower")
        assert all(re.search(r"\w\w", text) for text in expected - actual)


@settings(max_examples=30)
@given(RANDOMS)
def test_exact_lark_preserves_language_when_analysis_exceeds_budget(random):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(partition, "MAX_QUICK_ANALYSIS_STEPS", random.choice([0, 300]))
        assert_exact_lark_preserves_language(generate_spec(random, boolean_operators=True))


@settings(max_examples=80)
@given(RANDOMS)
def test_gbnf_preserves_language(random):
    spec = generate_spec(random, boolean_operators=True)
    expected = enumerate_language(spec, ALPHABET, 3)
    if result := to_gbnf(spec):
        recognizer = LlamaCppRecognizer(result.text)
        assert result.fidelity == "exact"
        assert set(filter(recognizer.is_accepted, enumerate_texts(ALPHABET, 3))) == expected
    else:
        assert not expected


@settings(max_examples=150)
@given(RANDOMS)
def test_emitted_regex_preserves_language_of_regular_spec(random):
    spec = GrammarSpec(generate_node(random, 3, boolean_operators=True))
    result = to_regex(spec)
    actual = {text for text in ALL_TEXTS if result and re.fullmatch(result.text, text)}
    expected = enumerate_language(spec, ALPHABET, MAX_LENGTH)
    assert actual > expected if result and result.fidelity == "wider" else actual == expected


@pytest.mark.parametrize("is_lark", [False, True], ids=["gbnf", "lark"])
@settings(max_examples=60)
@given(RANDOMS)
def test_printing_and_parsing_preserves_language(is_lark, random):
    spec = generate_spec(random, boolean_operators=False)
    rules = {"start" if is_lark else "root": spec.start} | spec.rules
    separator = ":" if is_lark else " ::="
    source = "\n".join(
        f"{name}{separator} {print_source(body, is_lark=is_lark)}" for name, body in rules.items()
    )
    actual = enumerate_language(parse_grammar(source), ALPHABET, MAX_LENGTH)
    assert actual == enumerate_language(spec, ALPHABET, MAX_LENGTH)


@pytest.mark.parametrize("search", [False, True], ids=["fullmatch", "search"])
@settings(max_examples=150)
@given(RANDOMS)
def test_regex_tree_agrees_with_python_re(search, random):
    pattern = generate_pattern(random, 3)
    oracle = getattr(re.compile(pattern), "search" if search else "fullmatch")
    expected = set(filter(oracle, enumerate_texts("abA \n", 3)))
    try:
        regex = parse_regex(pattern, search=search)
    except InvalidConstraint:
        assert not expected
        return
    actual = enumerate_language(GrammarSpec(regex), "abA \n", 3)
    assert actual == expected if regex.exact else actual >= expected


@settings(max_examples=80)
@given(RANDOMS)
def test_backtracking_pattern_has_superset_tree_and_exact_matcher(random):
    group = generate_pattern(random, 2, backtracking=True)
    pattern = rf"({group}){generate_pattern(random, 1)}\1?"
    texts = enumerate_texts("ab \n", 3)
    expected = {text for text in texts if re.fullmatch(pattern, text)}
    try:
        regex = parse_regex(pattern)
    except InvalidConstraint:
        assert not expected
        return
    assert enumerate_language(GrammarSpec(regex), "ab \n", 3) >= expected
    assert {text for text in texts if matches_by_backtracking(regex, text)} == expected


@settings(max_examples=60)
@given(st.lists(st.text(st.sampled_from('a\\"/.[]^-|\n\x7f\x01é🦔'), max_size=3), min_size=1))
def test_every_emitter_escapes_metacharacters_in_choices(options):
    spec = parse_choice(options)
    matcher = build_byte_matcher(spec)
    recognizer = LlamaCppRecognizer(to_gbnf(spec).text)
    pattern = to_regex(spec).text
    texts = {variant for option in options for variant in (option, option[:-1], option + "a", "b")}
    for text in texts:
        results = (
            is_accepted_by_llguidance(matcher, text),
            recognizer.is_accepted(text),
            bool(re.fullmatch(pattern, text)),
        )
        assert results == (text in options,) * 3
