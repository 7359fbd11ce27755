"""Tests of the playground that need no browser."""

import re

import pytest

from tests.harness import assert_success
from tests.stack.examples import EXAMPLES, parametrize_examples


def test_content_security_policy_allows_only_the_same_origin(gateway):
    response = gateway.get("/playground")
    assert response.headers["content-type"] == "text/html; charset=utf-8"
    policy = dict(
        directive.split(" ", 1)
        for directive in response.headers["content-security-policy"].split("; ")
    )
    assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
    assert set(policy.values()) == {"'none'", "'self'", "'script'"}
    links = re.findall(r'(?:src|href)="(.*?)"', response.text)
    assert {gateway.get(f"/{link}").status_code for link in links} == {200}


def test_trailing_slash_redirects_to_the_page(gateway):
    assert gateway.get("/playground/", follow_redirects=True).url.path == "/playground"


@pytest.mark.parametrize("name", ["__init__.py", "absent.js", "%2e%2e/routes.py"])
def test_only_static_files_are_served(gateway, name):
    assert gateway.get(f"/playground/{name}").status_code == 404


@parametrize_examples
def test_every_example_is_valid_and_requests_logprobs(gateway, name):
    example = EXAMPLES[name]
    dry_run = assert_success(
        gateway.post(f"/dragoman/explain{example['route']}", json=example["body"])
    )
    assert dry_run["generation"]["logprobs"]
