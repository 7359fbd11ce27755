"""A closed-loop load generator for any OpenAI-compatible server, for the engine's benchmarks."""

import asyncio
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp


@dataclass(frozen=True)
class ChatClient:
    """Sends chat completion requests to the first model that a server lists."""

    session: aiohttp.ClientSession
    model: str

    @classmethod
    @asynccontextmanager
    async def connect(cls, url):
        base_url = url.rstrip("/").removesuffix("/v1") + "/v1/"
        # No limit on the number of connections, and no timeout.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        timeout = aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(base_url, connector=connector, timeout=timeout) as session:
            async with session.get("models", raise_for_status=True) as response:
                models = await response.json()
            yield cls(session, models["data"][0]["id"])

    def post_chat(self, fields):
        """Send one request, which is greedy unless `fields` sets a temperature."""
        body = {"model": self.model, "temperature": 0} | fields
        return self.session.post("chat/completions", json=body)

    async def send_all(self, requests, concurrency):
        """Return each response's body (None for an error status), and the total seconds."""
        bodies, pending = [None] * len(requests), enumerate(requests)

        async def run_worker():
            for index, fields in pending:
                async with self.post_chat(fields) as response:
                    bodies[index] = await response.json() if response.ok else None

        start_time = time.perf_counter()
        await asyncio.gather(*(run_worker() for _ in range(concurrency)))
        return bodies, time.perf_counter() - start_time

    async def measure_tokens_per_second(self, requests, concurrency):
        bodies, seconds = await self.send_all(requests, concurrency)
        assert all(bodies), "the server rejected a request"
        return sum(body["usage"]["completion_tokens"] for body in bodies) / seconds


def make_chat_request(text, **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


def make_schema_fields(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    }


def generate_essay_prompts():
    """Yield prompts that start differently, and give prompt-lookup speculation nothing to copy."""
    subjects = "Tides Volcanoes Bridges Vaccines Glaciers Bees Banks Comets Maps Violins Deserts "
    subjects += "Lighthouses Elections Rivers Batteries Libraries Whales Railways Clocks Forests"
    topics = "their history", "how they work", "why they matter", "their future", "myths of them"
    for topic in topics:
        for subject in subjects.split():
            yield f"{subject}: write a long essay on {topic}."
