"""Prints a table of the regression cases' results on a server, directly and via the gateway.

    python -m tests.backends.field_report SERVER...

A server is a URL, or `llama.cpp` or `ollama` to start that server.
"""

import asyncio
import sys
from collections import Counter

import httpx

from dragoman.server.settings import Settings
from tests.backends import real_backends
from tests.harness import start_gateway_in_process
from tests.regression_cases import CASES, find_failure

CONCURRENCY = 8
CORRECT, TRUNCATED, ERROR, NO_ROUTE, WRONG = CATEGORIES = (
    "Correct",
    "Truncated (`length`)",
    "Error",
    "No such route",
    "Wrong 200",
)


def classify_response(case, response):
    """Return the category. Any 4xx matches an expected error, since servers' messages differ."""
    if response.status_code == 404:
        return NO_ROUTE
    if response.status_code != 200:
        return CORRECT if response.is_client_error and case["expect"]["status"] != 200 else ERROR
    if case["expect"]["status"] != 200:
        return WRONG
    if not find_failure(case, response):
        return CORRECT
    length_markers = ('"finish_reason":"length"', '"stop_type":"limit"')
    is_truncated = any(marker in response.text for marker in length_markers)
    return TRUNCATED if is_truncated and "x-request-id" in response.headers else WRONG


async def send_cases(gateway):
    """Return the category and the response body of each case, by name."""
    semaphore = asyncio.Semaphore(CONCURRENCY)

    async def send_case(case):
        async with semaphore:
            response = await gateway.post(case["route"], json=case["body"], timeout=600)
        return case["name"], (classify_response(case, response), response.text)

    return dict(await asyncio.gather(*map(send_case, CASES)))


async def run_through_gateway(server):
    with real_backends.start_server(server) as (url, _):
        async with start_gateway_in_process(Settings.from_cli_options([url])) as gateway:
            return await send_cases(gateway)


def run_directly(server):
    """Send the cases sequentially, and restart the server after each case that crashes it."""
    results = {}
    while remaining_cases := CASES[len(results) :]:
        with real_backends.start_server(server) as (url, _):
            model = httpx.get(f"{url}/v1/models", trust_env=False).json()["data"][0]["id"]
            for case in remaining_cases:
                body = case["body"] | ({"model": model} if "model" in case["body"] else {})
                try:
                    response = httpx.post(
                        url + case["route"], json=body, timeout=600, trust_env=False
                    )
                except httpx.TransportError:
                    print(f"{server} crashed on {case['name']}", file=sys.stderr)
                    results[case["name"]] = ERROR, ""
                    break
                results[case["name"]] = classify_response(case, response), response.text
    return results


def print_row(name, results):
    counts = Counter(category for category, _ in results.values())
    print(
        f"| {name} | {' | '.join(str(counts[category]) for category in CATEGORIES)} |", flush=True
    )


if __name__ == "__main__":
    print(f"| {len(CASES)} cases | {' | '.join(CATEGORIES)} |\n|{'---|' * (len(CATEGORIES) + 1)}")
    for server in sys.argv[1:]:
        print_row(f"{server}, directly", run_directly(server))
        print_row(
            f"{server}, through Dragoman", results := asyncio.run(run_through_gateway(server))
        )
        for name, (category, text) in results.items():
            if category != CORRECT:
                print(f"{category}: {name}: {text[:400]}", file=sys.stderr)
