"""Search for a request that delays other requests or inflates the gateway's memory.

    python -m benchmarks.isolation --seed 1 --count 120
    python -m benchmarks.isolation --model HuggingFaceTB/SmolLM2-135M-Instruct

Each generated request runs alone, beside three observers: one polls `/live`, one sends a cached
constraint, and one reads a stream. The report has the worst figures of each kind of request.
"""

import argparse
import asyncio
import json
import random
import sys
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from itertools import cycle, islice
from time import perf_counter

import aiohttp
import psutil

from benchmarks.gateway_harness import CHAT_ROUTE, start_mock_backend
from benchmarks.gateway_process import run_gateway_process
from benchmarks.heavy_requests import GENERATORS, make_chat

POLL_SECONDS = 0.01
MAX_RESIDENT_BYTES = 4 << 30
"""The search stops, and kills the gateway, above this total."""
COLUMNS = ("`/live`, ms", "Cached constraint, ms", "Token gap, ms", "Gateway, MB", "Engine, MB")
LIVE, CACHED, GAP, GATEWAY_MEMORY, ENGINE_MEMORY = COLUMNS


class Observers:
    """Records the maximum of each column since `maxima` was last cleared."""

    def __init__(self, session, process, has_engine):
        self.session, self.process, self.has_engine = session, process, has_engine
        self.maxima = defaultdict(float)

    def record_value(self, column, value):
        self.maxima[column] = max(self.maxima[column], value)

    async def poll_route(self, column, method, route, body=None):
        while True:
            start_time = perf_counter()
            async with self.session.request(method, route, json=body) as response:
                await response.read()
                response.raise_for_status()
            self.record_value(column, 1e3 * (perf_counter() - start_time))
            await asyncio.sleep(POLL_SECONDS)

    async def read_streams(self):
        messages = [{"role": "user", "content": "Count."}]
        body = {"messages": messages, "max_tokens": 500, "stream": True, "ignore_eos": True}
        while True:
            async with self.session.post(CHAT_ROUTE, json=body) as response:
                await response.content.readany()
                previous_time = perf_counter()
                async for _ in response.content.iter_any():
                    self.record_value(GAP, 1e3 * (perf_counter() - previous_time))
                    previous_time = perf_counter()

    async def poll_memory(self):
        while True:
            sizes = await asyncio.to_thread(self.measure_memory)
            for column, size in sizes.items():
                self.record_value(column, size / 1e6)
            if sizes.total() > MAX_RESIDENT_BYTES:
                self.process.kill()
                sys.exit(f"the gateway exceeded {MAX_RESIDENT_BYTES} bytes")
            await asyncio.sleep(5 * POLL_SECONDS)

    def measure_memory(self):
        """Sum resident sizes, which counts the pages that processes share once for each."""
        sizes = Counter({GATEWAY_MEMORY: self.process.memory_info().rss})
        with suppress(psutil.Error):  # A worker may exit at any time.
            for child in self.process.children():
                column = ENGINE_MEMORY if "--supervised" in child.cmdline() else GATEWAY_MEMORY
                for process in (child, *child.children(recursive=True)):
                    sizes[column] += process.memory_info().rss
        return sizes

    def start_tasks(self, group):
        route, body = make_chat("yes", guided_choice=["yes", "no"])
        # With an engine, the latency of a generation would mostly be the model's.
        cached = ("/dragoman/explain" + route, body) if self.has_engine else (route, body)
        coroutines = (
            self.poll_route(LIVE, "GET", "/live"),
            self.poll_route(CACHED, "POST", *cached),
            self.read_streams(),
            self.poll_memory(),
        )
        return [group.create_task(coroutine) for coroutine in coroutines]


async def send_request(session, route, data, timeout_seconds):
    """Return the status. A request that is still running at the timeout is abandoned."""
    try:
        async with asyncio.timeout(timeout_seconds), session.post(route, data=data) as response:
            async for _ in response.content.iter_any():
                pass
            return str(response.status)
    except TimeoutError:
        return "abandoned"


async def run_search(gateway, options):
    kinds = islice(cycle(options.kinds or GENERATORS), options.count)
    # Generated in advance, because encoding a large body would delay the observers.
    cases = []
    for index, kind in enumerate(kinds):
        route, body = GENERATORS[kind](random.Random(f"{options.seed}:{index}"))
        cases.append((kind, route, json.dumps(body).encode()))
    worst, statuses = defaultdict(Counter), defaultdict(Counter)
    async with aiohttp.ClientSession(gateway.url) as session, asyncio.TaskGroup() as group:
        observers = Observers(session, psutil.Process(gateway.process.pid), bool(options.model))
        print(f"Idle: {observers.measure_memory()[GATEWAY_MEMORY] / 1e6:.0f} MB", flush=True)
        tasks = observers.start_tasks(group)
        await asyncio.sleep(3)
        observers.maxima.clear()
        await asyncio.sleep(3)
        worst["no request"] = Counter(observers.maxima)
        for index, (kind, route, data) in enumerate(cases):
            observers.maxima.clear()
            status = await send_request(session, route, data, options.timeout)
            await asyncio.sleep(0.2)
            statuses[kind][status] += 1
            worst[kind] |= Counter(observers.maxima)
            figures = (f"{observers.maxima[column]:.0f}" for column in COLUMNS)
            print(index, kind, route, len(data), status, *figures, file=sys.stderr, flush=True)
        for task in tasks:
            task.cancel()
    print("| Request | Statuses |", " | ".join(COLUMNS), "|\n" + "|---" * (len(COLUMNS) + 2) + "|")
    for kind, maxima in worst.items():
        counts = ", ".join(f"{count} {status}" for status, count in sorted(statuses[kind].items()))
        print("|", " | ".join([kind, counts, *(f"{maxima[name]:.0f}" for name in COLUMNS)]), "|")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("kinds", nargs="*", choices=GENERATORS, metavar="KIND", help="default: all")
    parser.add_argument("--model", help="serve this model instead of the mock backend")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=65, help="the number of requests")
    parser.add_argument("--timeout", type=float, default=4, help="seconds for each request")
    options = parser.parse_args()
    with ExitStack() as stack:
        if options.model:
            arguments = "--model", options.model
        else:
            arguments = "--backend", stack.enter_context(start_mock_backend()).url
        asyncio.run(run_search(stack.enter_context(run_gateway_process(*arguments)), options))


if __name__ == "__main__":
    main()
