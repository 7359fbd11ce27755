"""Requests from bug reports and recordings of client libraries, with a real model."""

import json

import pytest

from tests.harness import ROOT, parse_events
from tests.regression_cases import CASES, find_failure

CLIENT_REQUESTS = json.loads((ROOT / "tests/data/client-requests.json").read_text())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_regression_case_passes(gateway, case):
    assert find_failure(case, gateway.post(case["route"], json=case["body"])) is None


@pytest.mark.parametrize(
    "recording",
    CLIENT_REQUESTS,
    ids=lambda recording: f"{recording['client']}: {recording['action']}",
)
def test_recorded_client_request_succeeds(gateway, recording):
    response = gateway.request(recording["method"], recording["route"], json=recording["body"])
    assert response.status_code == 200, response.text
    if (recording["body"] or {}).get("stream"):
        assert not any("error" in event for event in parse_events(response))
