"""Start gateways pinned to one core, and the mock backend pinned to another. Linux only."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from benchmarks.gateway_process import DRAGOMAN_COMMAND
from benchmarks.mock_backend import MODEL

GATEWAY_CORE, LOAD_CORE = sorted(os.sched_getaffinity(0))[:2]
CHAT_ROUTE = "/v1/chat/completions"

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "description": "The person's full name"},
        "age": {"type": "integer", "minimum": 0},
        "city": {"type": "string"},
    },
    "required": ["name", "age", "city"],
    "additionalProperties": False,
}
SENTENCE = "Ada is 36, and has lived in London for most of her life. "


def make_chat_body(schema=SCHEMA, sentence_count=9, **overrides):
    """Return a schema-constrained chat request. With the defaults it is about 1 kB."""
    return {
        "model": MODEL,
        "messages": [
            {"role": "system", "content": "Extract the person, and answer with JSON."},
            {"role": "user", "content": SENTENCE * sentence_count},
        ],
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "person", "strict": True, "schema": schema},
        },
        "temperature": 0.7,
        "max_tokens": 16,
    } | overrides


@dataclass
class ServerProcess:
    """A running server. Its resource usage includes that of its descendants."""

    port: int
    pid: int

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def get_cpu_seconds(self):
        # After the command name, fields 11 and 12 of /proc/PID/stat are utime and stime.
        stats = (stat.rpartition(")")[2].split() for stat in self._read_proc_files("stat"))
        return sum(int(fields[11]) + int(fields[12]) for fields in stats) / os.sysconf("SC_CLK_TCK")

    def get_resident_mb(self):
        page_count = sum(int(statm.split()[1]) for statm in self._read_proc_files("statm"))
        return page_count * os.sysconf("SC_PAGE_SIZE") / 1e6

    def _read_proc_files(self, name):
        """Return the content of /proc/PID/`name` for the server and each of its descendants."""
        pids = [self.pid]
        for pid in pids:
            for children in Path(f"/proc/{pid}/task").glob("*/children"):
                pids += map(int, children.read_text().split())
        return [Path(f"/proc/{pid}/{name}").read_text() for pid in pids]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def start_pinned_server(command, cores, env=None):
    """Run `command` on `cores`, with `{port}` substituted, and wait until it serves a chat."""
    port = find_free_port()
    arguments = ["taskset", "-c", cores, *(str(word).format(port=port) for word in command)]
    with subprocess.Popen(
        arguments,
        env=os.environ | (env or {}),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as process:
        try:
            server = ServerProcess(port, process.pid)
            while not _is_ready(server):
                if process.poll() is not None:
                    sys.exit(f"{' '.join(arguments)} exited with status {process.returncode}")
                time.sleep(0.2)
            yield server
        finally:
            process.terminate()


def _is_ready(server):
    with suppress(httpx.TransportError):
        url = server.url + CHAT_ROUTE
        return httpx.post(url, json=make_chat_body(), trust_env=False).is_success
    return False


def start_mock_backend():
    command = [sys.executable, "-m", "benchmarks.mock_backend", "{port}"]
    return start_pinned_server(command, f"{LOAD_CORE}")


def start_dragoman(backend, worker_count=1):
    options = ["--backend", backend.url, "--port", "{port}", "--workers", worker_count]
    cores = [GATEWAY_CORE] if worker_count == 1 else os.sched_getaffinity(0)
    return start_pinned_server([*DRAGOMAN_COMMAND, "serve", *options], ",".join(map(str, cores)))


def start_smg(backend, bin_directory):
    options = ["--worker-urls", backend.url, "--host", "127.0.0.1", "--port", "{port}"]
    options += ["--prometheus-host", "127.0.0.1", "--prometheus-port", find_free_port()]
    command = [bin_directory / "smg", "launch", *options, "--log-level", "warn"]
    return start_pinned_server(command, f"{GATEWAY_CORE}")


def start_litellm(backend, bin_directory):
    options = ["--model", f"openai/{MODEL}", "--alias", MODEL, "--api_base", f"{backend.url}/v1"]
    options += ["--host", "127.0.0.1", "--port", "{port}", "--telemetry", "False"]
    env = {
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "OPENAI_API_KEY": "none",
        # The other gateways also run without authentication.
        "LITELLM_DANGEROUSLY_PERMIT_WEAK_OR_UNSET_MASTER_KEY": "true",
    }
    return start_pinned_server([bin_directory / "litellm", *options], f"{GATEWAY_CORE}", env)
