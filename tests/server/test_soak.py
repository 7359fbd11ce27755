"""Soak test: mixed traffic on a real engine, which is killed after half of the requests.

`--soak N` sets the number of requests.
"""

import asyncio
import json
import os
import random
import re
import signal
from collections import Counter
from pathlib import Path

import httpx

from dragoman.sandbox.pool import SPARE_WORKER_SECONDS
from dragoman.server.settings import Settings
from tests.backends.factories import wait_until
from tests.e2e.client import CHAT, COMPLETIONS, RESPONSES, build_body
from tests.harness import SMALL_MODEL, find_engine_pid, parse_events, start_gateway_in_process
from tests.regression_cases import extract_text

ROUTES = [CHAT, COMPLETIONS, RESPONSES, "/", "/completion", "/api/chat"]
CLIENT_COUNT = 8
BACKEND_DOWN_ERROR = re.compile("closed the connection|cannot be reached|no backend")


async def send_random_request(gateway, rng):
    """Send one request, check the response against its constraint, and return the outcome."""
    route, is_streaming = rng.choice(ROUTES), rng.random() < 0.5
    word = f"w{rng.randrange(50)}"
    constraint, expected_pattern = rng.choice(
        [
            ({"guided_regex": rf"{word}-\d{{2}}"}, rf"{word}-\d\d"),
            ({"guided_choice": [word, "other"]}, f"{word}|other"),
            ({"guided_json": {"enum": [[word], 7]}}, re.escape(json.dumps([word])) + "|7"),
        ]
    )
    body = build_body(route, f"Say {word}.", 16, {"temperature": 0.9}, **constraint)
    match rng.choice(["valid"] * 4 + ["invalid", "disconnect"]):
        case "invalid":
            response = await gateway.post(route, json=body | {"guided_grammar": "root ::= ("})
            assert response.status_code in (400, 422)
            return "rejected"
        case "disconnect":
            long_body = build_body(CHAT, word, 4000, ignore_eos=True, stream=is_streaming)
            request_task = asyncio.create_task(gateway.post(CHAT, json=long_body))
            await asyncio.sleep(rng.random() / 5)
            request_task.cancel()
            await asyncio.wait([request_task])
            return "disconnected"
    response = await gateway.post(route, json=body | {"stream": is_streaming})
    if BACKEND_DOWN_ERROR.search(response.text):
        assert response.status_code in ((200, 502, 503) if is_streaming else (502, 503))
        return "failed"
    assert response.status_code == 200, response.text
    chunks = parse_events(response) if is_streaming else [response.json()]
    assert re.fullmatch(expected_pattern, "".join(extract_text(route, chunk) for chunk in chunks))
    return "served"


def count_open_sockets():
    targets = (os.path.realpath(descriptor) for descriptor in Path("/proc/self/fd").iterdir())
    return sum("socket:" in target for target in targets)


async def test_every_request_gets_a_response_and_no_resource_leaks(request):
    request_count = request.config.getoption("--soak")
    outcomes = Counter()
    settings = Settings.from_cli_options(model=SMALL_MODEL)
    async with start_gateway_in_process(settings) as probe_client:
        probe_client.headers["connection"] = "close"

        async def poll_until_match(route, pattern):
            async with asyncio.timeout(120):
                while not re.search(pattern, (await probe_client.get(route)).text):
                    await asyncio.sleep(0.1)

        async def run_client(gateway, request_indices):
            for index in request_indices:
                if index == request_count // 2:
                    os.kill(find_engine_pid(os.getpid()), signal.SIGKILL)
                outcomes[outcome := await send_random_request(gateway, random.Random(index))] += 1
                if outcome == "failed":
                    await poll_until_match("/health", '"ok"')

        await poll_until_match("/health", '"ok"')
        task_count, socket_count = len(asyncio.all_tasks()), count_open_sockets()
        async with httpx.AsyncClient(
            base_url=probe_client.base_url, timeout=120, trust_env=False
        ) as gateway:
            indices = iter(range(request_count))
            await asyncio.gather(*(run_client(gateway, indices) for _ in range(CLIENT_COUNT)))

        await poll_until_match("/metrics", r"dragoman_engine_held_pages\S* 0\.0")
        # Each constraint worker has a socket until the idle pool stops it.
        await wait_until(
            lambda: len(asyncio.all_tasks()) <= task_count and count_open_sockets() <= socket_count,
            2 * SPARE_WORKER_SECONDS,
        )
    print(outcomes)
    assert outcomes.keys() == {"served", "rejected", "disconnected", "failed"}
    # A client waits for /health after a failure, so the one crash fails about one request per
    # client. The factor allows a second, if /health has not yet reflected the crash.
    assert outcomes["failed"] <= 2 * CLIENT_COUNT
