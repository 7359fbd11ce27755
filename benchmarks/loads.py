"""Measure start-up time, chat throughput, inter-token latency under interference, and memory.

python -m benchmarks.loads [MODEL]
"""

import argparse
import asyncio
import random
import subprocess
import time
from itertools import cycle, islice, pairwise
from statistics import median, quantiles

from benchmarks.clients import (
    ChatClient,
    generate_essay_prompts,
    make_chat_request,
    make_schema_fields,
)
from benchmarks.gateway_process import DEFAULT_MODEL, run_gateway_process

LONG_PROMPT_TOKENS = 4000
SAMPLING = {"temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.3, "presence_penalty": 0.3}
CHAT_WORKLOADS = [  # (label, concurrency, request fields)
    ("1 client", 1, {}),
    ("16 clients", 16, {}),
    ("16 clients, top-p and penalties", 16, SAMPLING),
    ("16 clients, 5 logprobs", 16, {"logprobs": True, "top_logprobs": 5}),
    ("64 clients", 64, {}),
]


def make_long_prompt_request():
    """Return a request with a random prompt, which misses the prefix cache. A word is one token."""
    words = random.choices(
        ["red", "sea", "old", "map", "sun", "road", "tree"], k=LONG_PROMPT_TOKENS
    )
    return make_chat_request(" ".join(words), max_tokens=1)


def make_large_schema_request():
    """Return a request with a salted schema, which misses the grammar caches."""
    salt = random.randrange(10**9)
    enum_schema = {"enum": [f"value {index} of {salt}" for index in range(50)]}
    properties = {f"field_{index}": enum_schema for index in range(400)}
    schema = {"type": "object", "properties": properties}
    return make_chat_request("Fill it in.", max_tokens=8, **make_schema_fields(schema))


async def measure_interference(client, request):
    """Return a stream's inter-token latencies in ms while `request` runs, and its seconds."""
    stream_request = make_chat_request(
        next(generate_essay_prompts()), max_tokens=2000, ignore_eos=True, stream=True, **SAMPLING
    )
    async with client.post_chat(stream_request) as response:
        await response.content.readany()
        arrival_times = [time.perf_counter()]
        task = asyncio.create_task(client.send_all([request], 1))
        while not task.done() and await response.content.readany():
            arrival_times.append(time.perf_counter())
    [body], seconds = await task
    assert body, "the server rejected a request"
    return [1000 * (later - earlier) for earlier, later in pairwise(arrival_times)], seconds


async def measure_workloads(url):
    """Yield a label and a formatted result for each workload."""
    prompts = cycle(generate_essay_prompts())
    async with ChatClient.connect(url) as client:
        await client.send_all([make_chat_request("Hello", max_tokens=4)], 1)  # Warm-up.
        for label, concurrency, fields in CHAT_WORKLOADS:
            requests = [
                make_chat_request(prompt, max_tokens=64, **fields)
                for prompt in islice(prompts, concurrency)
            ]
            rate = await client.measure_tokens_per_second(requests, concurrency)
            yield f"Chat, {label}", f"{rate:.0f} tokens/s"
        for label, request in [
            (f"a prompt of {LONG_PROMPT_TOKENS:,} tokens", make_long_prompt_request()),
            ("a new schema of 20,000 enum values", make_large_schema_request()),
        ]:
            latencies, seconds = await measure_interference(client, request)
            p99 = quantiles(latencies, n=100, method="inclusive")[-1]
            summary = f"inter-token latency: median {median(latencies):.0f} ms, p99 {p99:.0f} ms"
            yield f"During one stream, {label}", f"{seconds:.1f} s; {summary}"


def get_resident_mb(pid):
    """Return the total resident memory of a process and its children."""
    sizes_kb = subprocess.check_output(["ps", "-o", "rss=", "--pid", str(pid), "--ppid", str(pid)])
    return sum(map(int, sizes_kb.split())) / 1000


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    start_time = time.perf_counter()
    with run_gateway_process("--model", parser.parse_args().model) as gateway:
        start_up_seconds = time.perf_counter() - start_time
        print(f"| Workload | Result |\n|---|---|\n| Start-up | {start_up_seconds:.1f} s |")
        async for label, result in measure_workloads(gateway.url):
            print(f"| {label} | {result} |", flush=True)
        print(f"| Resident memory at the end | {get_resident_mb(gateway.process.pid):.0f} MB |")


if __name__ == "__main__":
    asyncio.run(main())
