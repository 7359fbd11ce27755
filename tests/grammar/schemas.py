"""Helpers for the JSON Schema tests, and random schemas over a small domain of values."""

import json

from dragoman.grammar.compiler import Constraint, compile_constraint
from dragoman.grammar.runtime.matcher import BYTE_TOKENIZER, Matcher
from dragoman.grammar.runtime.verifier import find_matcher_violations


def compile_json_schema(schema, **options):
    return compile_constraint(Constraint("json", json.dumps(schema), **options))


def filter_accepted(schema, *values, **options):
    """Return the `values` that the Matcher accepts after canonical serialization."""
    violations = find_matcher_violations(
        compile_json_schema(schema, **options), map(json.dumps, values)
    )
    return [value for value, violation in zip(values, violations, strict=True) if violation is None]


def match_prefix(spec, text):
    """Return a Matcher that has consumed `text`, or None if it rejects a byte."""
    matcher = Matcher.from_spec(spec, BYTE_TOKENIZER, {})
    return matcher if all(map(matcher.consume_token, text.encode())) else None


def is_accepted_verbatim(spec, text):
    """Return whether the Matcher accepts `text` without canonical serialization."""
    return bool((matcher := match_prefix(spec, text)) and matcher.is_accepting)


KEYS = ["a", "b", "ab", "c"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
NUMBERS = [-2, -0.5, 0, 1, 1.5, 2, 3, 6, 10]
PATTERNS = ["^a", "b$", "^.$", "^(?!a)", "a.*b", r"^(.)\1"]
SCALARS = [None, True, False, *NUMBERS, "", "a", "b", "ab", "aa", "é\n", "2024-02-29"]


def generate_random_value(random, depth=2):
    match random.randrange(5 if depth else 2):
        case 0 | 1:
            return random.choice(SCALARS)
        case 2:
            return [generate_random_value(random, depth - 1) for _ in range(random.randrange(4))]
    keys = random.sample([*KEYS, "z"], random.randrange(4))
    return {key: generate_random_value(random, depth - 1) for key in keys}


def generate_random_schema(random, depth=3, is_nested=False):
    """Refer to the root only if `is_nested` in an array or object, which avoids in-place cycles."""

    def sample_items(items, max_count=2):
        return random.sample(items, random.randint(1, max_count))

    def generate_in_place_schema():
        return generate_random_schema(random, depth - 1, is_nested)

    def generate_nested_schema():
        return generate_random_schema(random, depth - 1, is_nested=True)

    def generate_branches():
        return [generate_in_place_schema() for _ in range(random.randint(1, 3))]

    if random.random() < 0.12:
        return random.choice([True, False, *[{"$ref": "#"}] * is_nested])
    bound_keywords = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    size_keywords = [
        prefix + suffix for prefix in ("min", "max") for suffix in ("Length", "Items", "Properties")
    ]
    leaf_generators = [
        *[lambda: {"type": sample_items(TYPES, 3)}] * 3,
        lambda: {"const": generate_random_value(random, 1)},
        lambda: {"enum": [generate_random_value(random, 1) for _ in range(4)]},
        lambda: {random.choice(bound_keywords): random.choice(NUMBERS)},
        lambda: {"multipleOf": random.choice([0.5, 1, 2, 3])},
        lambda: {random.choice(size_keywords): random.randrange(3)},
        lambda: {"pattern": random.choice(PATTERNS)},
        lambda: {"format": "date"},
        lambda: {"required": sample_items(KEYS)},
        lambda: {"uniqueItems": True},
        lambda: {"dependentRequired": {key: sample_items(KEYS) for key in sample_items(KEYS)}},
    ]
    applicator_generators = [
        # Without an explicit `type`, the compiler would infer `object`.
        *[
            lambda: {
                "properties": {key: generate_nested_schema() for key in sample_items(KEYS, 3)},
                "type": ["object", *sample_items(TYPES[:-1], 2)],
            }
        ]
        * 3,
        lambda: {
            "patternProperties": {
                pattern: generate_nested_schema() for pattern in sample_items(PATTERNS)
            }
        },
        lambda: {"additionalProperties": random.choice([False, generate_nested_schema()])},
        lambda: {
            "propertyNames": random.choice([{"enum": sample_items(KEYS)}, generate_nested_schema()])
        },
        lambda: {
            "dependentSchemas": {key: generate_in_place_schema() for key in sample_items(KEYS)}
        },
        lambda: {"prefixItems": [generate_nested_schema() for _ in range(random.randint(1, 2))]},
        lambda: {"items": generate_nested_schema()},
        lambda: {
            "contains": generate_nested_schema(),
            random.choice(["minContains", "maxContains"]): 2,
        },
        lambda: {"contains": generate_nested_schema()},
        lambda: {
            random.choice(["unevaluatedProperties", "unevaluatedItems"]): generate_nested_schema()
        },
        *[lambda: {random.choice(["allOf", "anyOf", "oneOf"]): generate_branches()}] * 4,
        *[lambda: {"not": generate_in_place_schema()}] * 2,
        lambda: {
            "if": generate_in_place_schema(),
            **{key: generate_in_place_schema() for key in sample_items(["then", "else"])},
        },
    ]
    schema = {}
    for generate_keywords in sample_items(leaf_generators + applicator_generators * bool(depth), 3):
        schema |= generate_keywords()
    return schema
