"""Tests the compose stack without Docker: its resolved config, and its commands run locally."""

import json
import os
import re
import runpy
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

import httpx
import pytest
from starlette.responses import Response

from tests.harness import ROOT, SMALL_MODEL, assert_success, make_user_messages

pytestmark = pytest.mark.stack

NVIDIA_FILES = ["--file", "docker-compose.yml", "--file", "docker-compose.nvidia.yml"]


@pytest.fixture(scope="module")
def resolve_compose():
    """A function that runs `docker compose config` with only the variables passed to it."""
    prefix = ROOT / ".peers/compose"
    if not (program := prefix / "bin/docker-compose").exists():
        create = ["micromamba", "create", "--quiet", "--yes", "--prefix", prefix]
        subprocess.run([*create, "--channel", "conda-forge", "docker-compose"], check=True)

    def run_config_command(*options, **variables):
        command = [program, "--env-file", os.devnull, *options, "config", "--format", "json"]
        result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
        if result.returncode or result.stderr:
            raise ValueError(result.stderr)
        return json.loads(result.stdout)

    return run_config_command


def get_instruction_arguments(service, name):
    """Return the arguments of the last `name` instruction in the service's Dockerfile."""
    text = (ROOT / service["build"]["dockerfile"]).read_text().replace("\\\n", "")
    return json.loads(re.findall(rf"^{name} .*?(\[.*\])$", text, re.MULTILINE)[-1])


def test_default_services_are_gateway_and_engine(resolve_compose):
    assert resolve_compose()["services"].keys() == {"gateway", "engine"}
    for profile in ("llama", "vllm"):
        services = resolve_compose("--profile", profile)["services"]
        assert services.keys() == {"gateway", "engine", profile}


@pytest.mark.parametrize("files", [[], NVIDIA_FILES], ids=["cpu", "nvidia"])
def test_only_the_gateway_is_published_and_no_service_runs_as_root(resolve_compose, files):
    services = resolve_compose(*files, "--profile", "*", MODEL=SMALL_MODEL)["services"]
    published = [
        (name, port) for name, service in services.items() for port in service.get("ports", [])
    ]
    assert [(name, port["host_ip"]) for name, port in published] == [("gateway", "127.0.0.1")]
    for name, service in services.items():
        assert service["user"] == "10001:10001"
        assert "healthcheck" in service or get_instruction_arguments(service, "HEALTHCHECK")
        if name != "gateway":
            [volume] = service["volumes"]
            assert volume["target"] == service["environment"]["HOME"]


def test_nvidia_override_requires_a_model_and_reserves_a_gpu(resolve_compose):
    with pytest.raises(ValueError, match="set MODEL"):
        resolve_compose(*NVIDIA_FILES)
    stack = resolve_compose(*NVIDIA_FILES, MODEL="Qwen/Qwen3-8B", GPU="1")
    engine = stack["services"]["engine"]
    assert engine["command"] == ["--model", "Qwen/Qwen3-8B", "--device", "cuda"]
    [device] = engine["deploy"]["resources"]["reservations"]["devices"]
    assert (device["device_ids"], device["capabilities"]) == (["1"], ["gpu"])
    assert '"Qwen/Qwen3-8B"' in stack["configs"]["gateway"]["content"]


async def test_vllm_middleware_requires_the_key_except_for_health(
    resolve_compose, tmp_path, monkeypatch
):
    stack = resolve_compose("--profile", "vllm", DRAGOMAN_API_KEY="secret")
    service = stack["services"]["vllm"]
    command, environment, [config] = service["command"], service["environment"], service["configs"]
    module_name, class_name = command[command.index("--middleware") + 1].split(".")
    assert config["target"] == f"{environment['PYTHONPATH']}/{module_name}.py"
    (path := tmp_path / "middleware.py").write_text(stack["configs"][config["source"]]["content"])
    monkeypatch.setenv("VLLM_API_KEY", environment["VLLM_API_KEY"])
    transport = httpx.ASGITransport(runpy.run_path(path)[class_name](Response()))
    async with httpx.AsyncClient(transport=transport, base_url="http://vllm") as client:
        assert (await client.get("/health")).status_code == 200
        for route in "/invocations", "/pause", "/tokenize", "/v1/completions":
            for key, expected_status in (None, 401), ("other", 401), ("secret", 200):
                headers = {"authorization": f"Bearer {key}"} if key else {}
                assert (await client.post(route, headers=headers)).status_code == expected_status


class LocalStack:
    """Runs services as local processes, changing only addresses, the config path and HOME."""

    def __init__(self, stack, directory):
        self.services, self.directory = stack["services"], directory
        with ExitStack() as sockets:
            listeners = [
                sockets.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)
            ]
            free_ports = [str(listener.getsockname()[1]) for listener in listeners]
        self.ports = dict(zip(("8080", "8081", "8000"), free_ports, strict=True))
        (directory / "dragoman.toml").write_text(
            self.rewrite_addresses(stack["configs"]["gateway"]["content"])
        )

    def rewrite_addresses(self, text):
        text = re.sub(r"//[a-z.]+:", "//127.0.0.1:", text)
        text = re.sub(r"\b80(80|81|00)\b", lambda port: self.ports[port[0]], text)
        return text.replace("/etc/", f"{self.directory}/")

    @contextmanager
    def start_service(self, name, bin_directory):
        """Yield a client once the service's health check passes. It must fail before the start."""
        service, log_path = self.services[name], self.directory / f"{name}.log"
        environment = {
            variable: value
            for variable, value in service["environment"].items()
            if value is not None and variable != "HOME"
        }
        process_options = {
            "cwd": self.directory,
            "env": os.environ | environment | {"PATH": str(bin_directory)},
        }
        command = [*get_instruction_arguments(service, "ENTRYPOINT"), *service["command"]]
        health_command = [
            self.rewrite_addresses(argument)
            for argument in get_instruction_arguments(service, "HEALTHCHECK")
        ]

        def is_healthy():
            result = subprocess.run(health_command, capture_output=True, **process_options)
            return result.returncode == 0

        assert not is_healthy()
        with (
            log_path.open("w") as file,
            subprocess.Popen(
                map(self.rewrite_addresses, command), stdout=file, stderr=file, **process_options
            ) as process,
        ):
            try:
                deadline = time.monotonic() + 180
                while not is_healthy():
                    assert process.poll() is None, log_path.read_text()
                    assert time.monotonic() < deadline, log_path.read_text()
                    time.sleep(0.5)
                url = f"http://127.0.0.1:{self.ports[command[command.index('--port') + 1]]}"
                with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                    yield client
            finally:
                process.terminate()


@pytest.mark.parametrize("key", [None, "secret-key"])
def test_service_commands_serve_a_model(
    resolve_compose, wheel_installation, git_installation, tmp_path, key
):
    local_stack = LocalStack(
        resolve_compose(MODEL=SMALL_MODEL, **({"DRAGOMAN_API_KEY": key} if key else {})), tmp_path
    )
    body = {"messages": make_user_messages("Is water wet?"), "guided_choice": ["yes", "no"]}
    with (
        local_stack.start_service("engine", git_installation) as engine,
        local_stack.start_service("gateway", wheel_installation) as gateway,
    ):
        assert engine.get("/dragoman/engine").status_code == 401
        assert gateway.get("/v1/models").status_code == (401 if key else 200)
        foreign_host_response = gateway.get("/v1/models", headers={"host": "other.example"})
        assert foreign_host_response.status_code == (401 if key else 403)
        gateway.headers.update({"authorization": f"Bearer {key}", "host": "gateway:8080"})

        assert [model["id"] for model in assert_success(gateway.get("/v1/models"))["data"]] == [
            SMALL_MODEL
        ]
        response = assert_success(gateway.post("/v1/chat/completions", json=body))
        assert response["choices"][0]["message"]["content"] in ("yes", "no")
        unavailable = gateway.post("/v1/chat/completions", json=body | {"model": "vllm"})
        assert (unavailable.status_code, "vllm" in unavailable.text) == (503, True)
