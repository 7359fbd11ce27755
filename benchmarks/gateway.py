"""Compare requests per second and CPU time per streamed chunk with other gateways. Needs wrk.

python -m benchmarks.gateway --smg VENV/bin --litellm VENV/bin
"""

import argparse
import asyncio
import json
import os
import re
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import NamedTemporaryFile

import aiohttp
import uvloop

from benchmarks.gateway_harness import (
    CHAT_ROUTE,
    LOAD_CORE,
    make_chat_body,
    start_dragoman,
    start_litellm,
    start_mock_backend,
    start_smg,
)

CONNECTION_COUNT = 32
STREAM_COUNT = 100
CHUNK_COUNT = 300


def measure_non_streaming(gateway, seconds):
    """Return requests per second, and the gateway's CPU microseconds per request."""
    with NamedTemporaryFile("w", suffix=".lua") as script:
        script.write('wrk.method = "POST"\nwrk.headers["Content-Type"] = "application/json"\n')
        script.write(f"wrk.body = [==[{json.dumps(make_chat_body())}]==]\n")
        script.flush()
        options = [f"-c{CONNECTION_COUNT}", "-t1", f"-d{seconds}s", "--timeout", "30s"]
        command = ["wrk", *options, "-s", script.name, gateway.url + CHAT_ROUTE]
        start_cpu_seconds = gateway.get_cpu_seconds()
        report = subprocess.check_output(command, text=True)
    assert not re.search("Non-2xx|Socket errors", report), report
    request_count = int(re.search(r"(\d+) requests in", report)[1])
    cpu_seconds = gateway.get_cpu_seconds() - start_cpu_seconds
    return request_count / seconds, cpu_seconds / request_count * 1e6


def measure_streaming(gateway, stream_count, chunk_count):
    """Run `stream_count` concurrent streams. Return the gateway's CPU microseconds per chunk."""

    async def read_stream(session):
        body = make_chat_body(stream=True, max_tokens=chunk_count)
        async with session.post(gateway.url + CHAT_ROUTE, json=body) as response:
            content = await response.read()
        assert content.rstrip().endswith(b"[DONE]"), content[-300:]
        assert content.count(b"word") == chunk_count - 3

    async def read_all_streams():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(read_stream(session) for _ in range(stream_count)))

    start_cpu_seconds = gateway.get_cpu_seconds()
    uvloop.run(read_all_streams())
    return (gateway.get_cpu_seconds() - start_cpu_seconds) / (stream_count * chunk_count) * 1e6


def compare_gateways(gateways, seconds, round_count):
    """Print median results. Rounds are interleaved, so that host noise affects all gateways."""
    idle_mb = {name: gateway.get_resident_mb() for name, gateway in gateways.items()}
    samples = {name: [] for name in gateways}
    for _ in range(round_count):
        for name, gateway in gateways.items():
            rate, request_cpu = measure_non_streaming(gateway, seconds)
            stream_count = STREAM_COUNT if rate > 500 else STREAM_COUNT // 20
            chunk_cpu = measure_streaming(gateway, stream_count, CHUNK_COUNT)
            samples[name].append((rate, request_cpu, chunk_cpu))
    print("| Gateway | Requests/s | CPU per request | CPU per streamed chunk | Resident, idle |")
    print("|---|---|---|---|---|")
    for name, gateway_samples in samples.items():
        rate, request_cpu, chunk_cpu = map(median, zip(*gateway_samples, strict=True))
        print(
            f"| {name} | {rate:,.0f} | {request_cpu:,.0f} µs | {chunk_cpu:,.1f} µs "
            f"| {idle_mb[name]:.0f} MB |"
        )


def run_soak_test(gateway, seconds):
    """Print resident memory while alternating non-streaming load and 1,000 concurrent streams."""
    start_time = time.monotonic()
    while (elapsed := time.monotonic() - start_time) < seconds:
        measure_non_streaming(gateway, 20)
        measure_streaming(gateway, 1000, CHUNK_COUNT)
        print(f"{elapsed:4.0f} s: {gateway.get_resident_mb():.0f} MB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smg", type=Path, help="the directory of the `smg` command")
    parser.add_argument("--litellm", type=Path, help="the directory of the `litellm` command")
    parser.add_argument("--seconds", type=int, default=4, help="the duration of each wrk run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workers", type=int, help="also measure this many workers, on all cores")
    parser.add_argument("--soak", type=int, metavar="SECONDS", help="only track Dragoman's memory")
    options = parser.parse_args()
    with ExitStack() as stack:
        backend = stack.enter_context(start_mock_backend())
        launchers = {"Dragoman": start_dragoman(backend)}
        if worker_count := options.workers:
            launchers[f"Dragoman, {worker_count} workers"] = start_dragoman(backend, worker_count)
        if options.smg:
            launchers["SMG"] = start_smg(backend, options.smg)
        if options.litellm:
            launchers["LiteLLM"] = start_litellm(backend, options.litellm)
        gateways = {name: stack.enter_context(launcher) for name, launcher in launchers.items()}
        os.sched_setaffinity(0, {LOAD_CORE})
        if options.soak:
            run_soak_test(gateways["Dragoman"], options.soak)
        else:
            compare_gateways(gateways, options.seconds, options.rounds)


if __name__ == "__main__":
    main()
