"""Measure valid documents per second, field accuracy and chat speed of OpenAI-compatible servers.

python -m benchmarks.extraction TASKS.jsonl Dragoman=http://127.0.0.1:8080 vLLM=URL --chart OUT.svg

A task is a line with `messages`, `schema` and `answer`. Restart each server before a run, so that
its caches are empty. No task is sent twice: one client gets every fourth, and 16 get the rest.
"""

import argparse
import asyncio
import json
from itertools import islice
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import jsonschema_rs

from benchmarks.chart import render_bar_chart
from benchmarks.clients import (
    ChatClient,
    generate_essay_prompts,
    make_chat_request,
    make_schema_fields,
)

MAX_TOKENS = 256
CHAT_MAX_TOKENS = 96
WARM_UP_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
}


class Score(NamedTuple):
    """The result of one server at one concurrency."""

    valid_count: int
    task_count: int
    output_token_count: int
    seconds: float
    accuracy: float
    """The mean fraction of an answer's leaf values that the output has. Invalid output scores 0."""
    chat_tokens_per_second: float

    @property
    def documents_per_second(self):
        return self.valid_count / self.seconds


def iter_leaves(value, path=()):
    """Yield (path, JSON text) for each scalar or empty container. 1 and 1.0 have the same text."""
    if value and isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from iter_leaves(item, (*path, key))
    else:
        yield path, json.dumps(float(value) if type(value) is int else value)


def compute_accuracy(body, task):
    """Return the fraction of correct leaves, or None unless the output is complete and valid."""
    if not body or body["choices"][0]["finish_reason"] != "stop":
        return None
    try:
        document = json.loads(body["choices"][0]["message"]["content"])
    except ValueError:
        return None
    if not jsonschema_rs.validator_for(task["schema"], offline=True).is_valid(document):
        return None
    expected = set(iter_leaves(task["answer"]))
    return len(expected & set(iter_leaves(document))) / len(expected)


async def measure_score(client, tasks, chat_requests, concurrency):
    requests = [
        {"messages": task["messages"], "max_tokens": MAX_TOKENS}
        | make_schema_fields(task["schema"])
        for task in tasks
    ]
    bodies, seconds = await client.send_all(requests, concurrency)
    accuracies = [*map(compute_accuracy, bodies, tasks, strict=True)]
    return Score(
        valid_count=len(tasks) - accuracies.count(None),
        task_count=len(tasks),
        output_token_count=sum(body["usage"]["completion_tokens"] for body in bodies if body),
        seconds=seconds,
        accuracy=mean(accuracy or 0 for accuracy in accuracies),
        chat_tokens_per_second=await client.measure_tokens_per_second(chat_requests, concurrency),
    )


async def measure_server(url, tasks):
    """Return a Score for each concurrency."""
    chat_requests = (
        make_chat_request(prompt, max_tokens=CHAT_MAX_TOKENS) for prompt in generate_essay_prompts()
    )
    concurrent_tasks = [task for index, task in enumerate(tasks) if index % 4]
    warm_up = make_chat_request(
        "I live in Oslo.", max_tokens=24, **make_schema_fields(WARM_UP_SCHEMA)
    )
    async with ChatClient.connect(url) as client:
        await client.send_all([warm_up] * 2, 2)
        return {
            1: await measure_score(client, tasks[::4], [*islice(chat_requests, 2)], 1),
            16: await measure_score(client, concurrent_tasks, [*islice(chat_requests, 16)], 16),
        }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("tasks", type=Path)
    parser.add_argument("servers", nargs="+", metavar="[NAME=]URL")
    parser.add_argument("--chart", type=Path, help="path of an SVG chart to write")
    options = parser.parse_args()
    lines = options.tasks.read_text("utf-8-sig").split("\n")
    tasks = [json.loads(line) for line in lines if line.strip()]

    print(
        "| Server | Clients | Valid documents/s | First server's speedup | Valid | Accuracy "
        "| Output tokens | Chat tokens/s |\n" + "|---" * 8 + "|"
    )
    scores_by_server = {}
    for server in options.servers:
        name, _, url = server.rpartition("=")
        name = name or url
        scores_by_server[name] = asyncio.run(measure_server(url, tasks))
        for concurrency, score in scores_by_server[name].items():
            rate = score.documents_per_second
            first_rate = next(iter(scores_by_server.values()))[concurrency].documents_per_second
            speedup = f"{first_rate / rate:.2f}x" if score.valid_count else ""
            print(
                f"| {name} | {concurrency} | {rate:.2f} | {speedup} "
                f"| {score.valid_count} of {score.task_count} | {score.accuracy:.2f} "
                f"| {score.output_token_count} | {score.chat_tokens_per_second:.0f} |",
                flush=True,
            )
    if options.chart:
        panels = {
            f"Valid documents per second, {title}": {
                name: scores[concurrency].documents_per_second
                for name, scores in scores_by_server.items()
            }
            for concurrency, title in [(1, "1 client"), (16, "16 clients")]
        }
        options.chart.write_text(render_bar_chart(panels))


if __name__ == "__main__":
    main()
