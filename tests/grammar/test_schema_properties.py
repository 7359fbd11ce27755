"""Property tests of the schema compiler. The oracle is jsonschema-rs on the original schema."""

import json
from decimal import Decimal
from fractions import Fraction
from random import Random

import jsonschema_rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.random_walks import DeadEnd, generate_random_text
from dragoman.contract.errors import InvalidConstraint
from dragoman.grammar.json_schema.compiler import get_guard_pointers
from dragoman.grammar.json_schema.formats import FORMATS
from dragoman.grammar.runtime.verifier import Verifier
from tests.grammar.schemas import (
    compile_json_schema,
    filter_accepted,
    generate_random_schema,
    generate_random_value,
    is_accepted_verbatim,
    match_prefix,
)


def build_oracle(schema):
    return jsonschema_rs.JsonTextValidator(schema, validate_formats=True).is_valid


@pytest.mark.parametrize("seeds", [range(start, start + 80) for start in (0, 80, 160)], ids=str)
def test_exactly_the_valid_values_are_accepted(seeds):
    for random in map(Random, seeds):
        schema = generate_random_schema(random)
        values = [generate_random_value(random) for _ in range(30)]
        is_valid = build_oracle(schema)
        valid = [text for text in map(json.dumps, values) if is_valid(text)]
        try:
            assert list(map(json.dumps, filter_accepted(schema, *values))) == valid, schema
        except InvalidConstraint as error:
            assert "cannot be satisfied" in str(error), schema  # noqa: PT017
            assert not valid, schema
            continue
        verifier = Verifier(compile_json_schema(schema))
        verified = [text for text in map(json.dumps, values) if not verifier.find_violation(text)]
        assert verified == valid, schema


def test_random_walk_completes_to_valid_instance_unless_schema_has_guards():
    completed_count = 0
    for random in map(Random, range(1000, 1150)):
        try:
            spec = compile_json_schema(schema := generate_random_schema(random))
        except InvalidConstraint:
            continue
        matcher = match_prefix(spec, "")
        try:
            text = generate_random_text(matcher, random, 12)
            suffix = matcher.compute_completion_tokens()
        except DeadEnd:
            suffix = None
        if suffix is None:
            assert get_guard_pointers(spec), schema
            continue
        assert all(map(matcher.consume_token, suffix)), schema
        assert matcher.is_accepting, schema
        assert build_oracle(schema)(text + bytes(suffix)), schema
        completed_count += 1
    assert completed_count > 110


BOUNDS = st.decimals(-2000, 2000, places=3).map(Decimal.normalize) | st.integers(-(10**22), 10**22)


@given(st.lists(BOUNDS, min_size=2, max_size=2).map(sorted), st.data())
@settings(max_examples=120)
def test_numeric_range_is_exact_to_the_last_digit(bounds, data):
    low, high = map(Decimal, bounds)
    step = data.draw(st.sampled_from([None, 1, 7, 1024, 0.01, 0.25]))
    excludes_low, excludes_high = data.draw(st.booleans()), data.draw(st.booleans())
    schema = {
        "type": "number",
        "exclusiveMinimum" if excludes_low else "minimum": int(low)
        if low == int(low)
        else float(low),
        "exclusiveMaximum" if excludes_high else "maximum": int(high)
        if high == int(high)
        else float(high),
    } | ({"multipleOf": step} if step else {})

    def is_valid(number):
        is_in_range = (low < number if excludes_low else low <= number) and (
            number < high if excludes_high else number <= high
        )
        return is_in_range and not (step and Fraction(number) % Fraction(str(step)))

    offsets = [
        Decimal(text) * sign for text in ("0", "0.001", "0.25", "1", "7") for sign in (1, -1)
    ]
    numbers = [base + offset for base in (low, high, (low + high) // 2, 0) for offset in offsets]
    try:
        spec = compile_json_schema(schema)
    except InvalidConstraint:
        assert not any(map(is_valid, numbers))
        return
    initial_matcher = match_prefix(spec, "")
    for number in numbers:
        text = f"{number.normalize() + 0:f}"
        text = text.rstrip("0").rstrip(".") if "." in text else text
        matcher = initial_matcher.copy()
        is_accepted = all(map(matcher.consume_token, text.encode())) and matcher.is_accepting
        assert is_accepted == is_valid(number)
    text = generate_random_text(initial_matcher, Random(0), 40)
    assert is_valid(Decimal((text + bytes(initial_matcher.compute_completion_tokens())).decode()))


@pytest.mark.parametrize("name", [name for name in FORMATS if FORMATS[name].is_sound])
def test_generated_strings_satisfy_their_format(name):
    schema = {"type": "string", "format": name}
    initial_matcher, is_valid = match_prefix(compile_json_schema(schema), ""), build_oracle(schema)
    for seed in range(15):
        matcher = initial_matcher.copy()
        text = generate_random_text(matcher, Random(seed), 4 * seed)
        assert is_valid(text + bytes(matcher.compute_completion_tokens())), text


@given(st.text(max_size=12))
def test_any_text_can_be_a_key_a_constant_and_a_string(text):
    schema = {"properties": {text: {"const": text}}, "additionalProperties": {"type": "string"}}
    assert is_accepted_verbatim(
        compile_json_schema(schema), json.dumps({text: text, text + "x": text}, ensure_ascii=False)
    )
