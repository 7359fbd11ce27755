"""Fuzzes request bodies: each one must get a 200, or a 4xx in its dialect's error format."""

import json
from collections import defaultdict
from contextlib import suppress
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dragoman.contract.errors import DragomanError
from dragoman.dialects.field_policies import MapsTo
from dragoman.dialects.registry import DIALECTS
from tests.dialects.test_field_policies import get_error_message
from tests.e2e.client import build_body
from tests.e2e.test_tools import TOOLS
from tests.harness import parse_events

REQUEST_TYPES = {
    path: route.request_type
    for dialect in DIALECTS.values()
    for path, route in dialect.generation_routes.items()
    if path != "/completions"
}
KEYWORDS = [
    "type",
    "role",
    "content",
    "function",
    "name",
    "value",
    "schema",
    "text",
    "user",
    "tool",
]
KEYWORDS += [
    "json",
    "regex",
    "object",
    "properties",
    "required",
    "enum",
    "$ref",
    "#",
    "none",
    "5",
    "",
]
BOUNDARY_NUMBERS = [
    0,
    1,
    -1,
    2,
    20,
    128,
    0.5,
    1e-30,
    1e38,
    1e300,
    -1e300,
    2**31,
    2**63,
    2**64 - 1,
    10**30,
]
BOUNDARY_VALUES = [
    True,
    False,
    *BOUNDARY_NUMBERS,
    "",
    "a",
    "é+",
    "close",
    "required",
    "high",
    "5=1e39",
    {},
    {"5": -100},
]
BOUNDARY_VALUES += [[], [5], [2], [[5, 1e300]], ["a", "🦩"], ["temperature"], ["token_ids"], TOOLS]
BASE_BODIES = {route: build_body(route, "Hi", 2, {"temperature": 0.5}) for route in REQUEST_TYPES}
JSON_SCALARS = st.sampled_from([True, False, None, *BOUNDARY_NUMBERS, *KEYWORDS]) | st.text(
    max_size=6
)
JSON_VALUES = JSON_SCALARS | st.recursive(
    JSON_SCALARS,
    lambda children: (
        st.lists(children, max_size=3)
        | st.dictionaries(st.sampled_from(KEYWORDS), children, max_size=3)
    ),
    max_leaves=6,
)


def set_path(body, path, value):
    """Return a copy of `body` with `value` at the dotted `path`."""
    parent, _, rest = path.partition(".")
    child = body.get(parent)
    return body | {
        parent: set_path(child if isinstance(child, dict) else {}, rest, value) if rest else value
    }


def assert_success_or_client_error(gateway, route, fields):
    body = BASE_BODIES[route]
    for path, value in fields:
        body = set_path(body, path, value)
    response = gateway.post(route, json=body)
    if response.status_code != 200:
        assert get_error_message(route, response)
    elif response.headers["content-type"] != "application/json":
        assert not any(event.get("error") for event in parse_events(response))


@pytest.mark.parametrize("route", REQUEST_TYPES)
@given(data=st.data())
def test_any_value_in_any_field(tiny_gateway, route, data):
    field = st.tuples(
        st.sampled_from([path for path, _ in REQUEST_TYPES[route].iter_field_policies()]),
        JSON_VALUES,
    )
    assert_success_or_client_error(
        tiny_gateway, route, data.draw(st.lists(field, min_size=1, max_size=2))
    )


@cache
def build_valid_field_strategy(route):
    """Draw (path, boundary value) pairs that pass validation, which few random values do."""
    fields_by_target = defaultdict(list)
    for path, policy in REQUEST_TYPES[route].iter_field_policies():
        for value in BOUNDARY_VALUES if isinstance(policy, MapsTo) else ():
            with suppress(DragomanError):
                REQUEST_TYPES[route].parse(
                    json.dumps(set_path(BASE_BODIES[route], path, value)).encode()
                ).create_builder()
                fields_by_target[policy.target].append((path, value))
    return st.sampled_from(list(fields_by_target.values())).flatmap(st.sampled_from)


@pytest.mark.parametrize("route", REQUEST_TYPES)
@given(data=st.data())
def test_any_combination_of_valid_fields(tiny_gateway, route, data):
    fields = data.draw(st.lists(build_valid_field_strategy(route), min_size=2, max_size=5))
    assert_success_or_client_error(tiny_gateway, route, fields)
