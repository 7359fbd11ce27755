"""`dragoman engine` as a subprocess, and the engine's HTTP routes."""

import os
import signal
import socket
import subprocess
import sys
import time
from codecs import BOM_UTF8
from contextlib import contextmanager, suppress

import httpx
import pytest
from typer.testing import CliRunner

from dragoman.cli import app
from dragoman.contract.errors import Unauthorized
from dragoman.contract.generation import GENERATION_ADAPTER
from tests.engine.harness import EngineClient, make_generation

COMMAND = [sys.executable, "-m", "dragoman", "engine"]
ENVIRONMENT_WITHOUT_KEY = {
    name: value for name, value in os.environ.items() if name != "DRAGOMAN_ENGINE_KEY"
}


@contextmanager
def start_process(*arguments, **options):
    with subprocess.Popen([*COMMAND, *map(str, arguments)], **options) as child:
        try:
            yield child
        finally:
            child.kill()


def test_engine_requires_its_key_and_drains_on_sigterm(engine_model_directory):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    flags = "--port", port, "--threads", 1, "--dtype", "float32", "--cache-tokens", 512
    environment = ENVIRONMENT_WITHOUT_KEY | {"DRAGOMAN_ENGINE_KEY": "secret"}
    engine = EngineClient(f"http://127.0.0.1:{port}")
    with (
        start_process(
            "--model", engine_model_directory, *flags, "--no-drafts", env=environment
        ) as child,
        engine.http,
    ):
        while child.poll() is None:
            with suppress(httpx.ConnectError):
                assert engine.http.get("/health").status_code == 200
                break
            time.sleep(0.05)

        with pytest.raises(Unauthorized):
            engine.generate()
        assert engine.http.get("/metrics", headers={"authorization": "Bearer x"}).status_code == 401
        engine.http.headers.update({"authorization": "Bearer secret", "host": "engine:8081"})
        model_card = engine.http.get("/dragoman/engine").json()
        assert (model_card["context_tokens"], model_card["dtype"]) == (512, "float32")
        engine.generate(allowed_token_ids=(300,))
        assert engine.get_metrics()["drafted_tokens"] == 0

        with engine.stream_events(max_tokens=300, eos="ban") as events:
            next(events)
            child.send_signal(signal.SIGTERM)
            assert list(events)[-1].usage.completion_tokens == 300
        assert child.wait(30) in (0, -signal.SIGTERM)


def test_supervised_engine_exits_when_stdin_closes(engine_model_directory):
    with start_process(
        "--model", engine_model_directory, "--supervised", stdin=subprocess.PIPE
    ) as child:
        child.stdin.close()
        assert child.wait(30) == 0


def test_non_loopback_host_requires_a_key(tmp_path):
    command = [*COMMAND, "--model", tmp_path, "--host", "0.0.0.0"]
    result = subprocess.run(
        command, env=ENVIRONMENT_WITHOUT_KEY, capture_output=True, text=True, timeout=30
    )
    assert result.returncode == 1
    assert "DRAGOMAN_ENGINE_KEY" in result.stderr


def test_unsupported_architecture_is_rejected_from_config_alone(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    result = CliRunner().invoke(app, ["engine", "--model", str(tmp_path)])
    assert (result.exit_code, "gpt2" in result.stderr) == (1, True)


def test_missing_pytorch_error_names_the_extra(tmp_path):
    program = "import sys; sys.modules['torch'] = None; from dragoman.cli import app; app()"
    command = [sys.executable, "-c", program, "engine", "--model", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert result.returncode == 1
    assert "[engine]" in result.stderr


def test_prompt_route_tokenizes_overlong_prompt_without_forward_pass(small_cache_engine):
    with small_cache_engine.track_metrics() as increase:
        # The body also checks that a leading byte order mark is accepted.
        body = BOM_UTF8 + GENERATION_ADAPTER.dump_json(make_generation(" word" * 300))
        start_event = small_cache_engine.http.post("/prompt", content=body).json()
    assert [token["text"] for token in start_event["tokens"]] == [" word"] * 300
    assert increase["steps"] == 0


@pytest.mark.parametrize(
    ("body", "field"),
    [
        (b"{", "body"),
        (b"{}", "prompt"),
        (b'{"prompt": {"kind": "text", "parts": ["a"]}, "sampling": {"top_p": 2}}', "top_p"),
        (b'{"prompt": {"kind": "text", "parts": ["a"]}, "max_token": 1}', "max_token"),
    ],
)
def test_invalid_body_error_names_the_field(tiny_engine, body, field):
    response = tiny_engine.http.post("/generate", content=body)
    assert (response.status_code, response.json()["field"]) == (400, field)


def test_browser_requests_and_unknown_routes_are_rejected(tiny_engine):
    browser_headers = {"origin": "http://127.0.0.1:1"}
    assert tiny_engine.http.post("/generate", headers=browser_headers).status_code == 403
    assert tiny_engine.http.get("/v1/models").status_code == 404


def test_keyless_engine_rejects_a_foreign_host(tiny_engine):
    for path in "/health", "/metrics", "/dragoman/engine":
        response = tiny_engine.http.get(path, headers={"host": "other.example"})
        assert (response.status_code, "DRAGOMAN_ENGINE_KEY" in response.text) == (403, True)
        assert tiny_engine.http.get(path, headers={"host": "localhost:1"}).status_code == 200


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_read_config_starts_no_openmp_threads(engine_model_directory):
    """The main thread calls it, and an OpenMP pool there would slow the engine thread's pool."""
    program = f"""
import os, pathlib
from dragoman_engine.models.config import read_config
before = os.listdir("/proc/self/task")
read_config(pathlib.Path({str(engine_model_directory)!r}))
print(len(os.listdir("/proc/self/task")) - len(before))
"""
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment).strip() == b"0"
