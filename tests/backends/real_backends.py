"""Real llama.cpp and Ollama servers from conda-forge, serving SmolLM2.

`python -m tests.backends.real_backends [PYTEST ARGUMENTS]` installs them into `.peers/` with
micromamba, and runs the tests marked `real_backends` against each server in `PEERS`.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import httpx

INSTALL_DIRECTORY = Path(__file__).parents[2] / ".peers"
WEIGHTS_PATH = INSTALL_DIRECTORY / "smollm2-q8.gguf"
PACKAGES = {
    "llama/bin/llama-server": "llama.cpp=9222=cpu*",
    "ollama/bin/ollama": "ollama=0.24.0=cpu*",
}
CONTEXT_TOKENS = 1024
SERVERS = os.environ.get("PEERS", "llama.cpp ollama").split()


def install_backends():
    for program, package in PACKAGES.items():
        if not (INSTALL_DIRECTORY / program).exists():
            prefix = (INSTALL_DIRECTORY / program).parents[1]
            command = ["micromamba", "create", "--quiet", "--yes", "--prefix", prefix]
            subprocess.run([*command, "--channel", "conda-forge", package], check=True)
    if not WEIGHTS_PATH.exists():
        from tests.backends.smollm_to_gguf import convert_checkpoint

        with tempfile.TemporaryDirectory(dir=INSTALL_DIRECTORY) as temporary_directory:
            bf16_path, q8_path = (
                Path(temporary_directory, "bf16.gguf"),
                Path(temporary_directory, "q8.gguf"),
            )
            convert_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct", str(bf16_path))
            quantize_command = [
                INSTALL_DIRECTORY / "llama/bin/llama-quantize",
                bf16_path,
                q8_path,
                "Q8_0",
            ]
            subprocess.run(quantize_command, check=True, capture_output=True)
            q8_path.rename(WEIGHTS_PATH)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def _run_server_process(command, url, health_path, environment=None, process_group=None):
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            command, env=environment, stdout=log, stderr=log, process_group=process_group
        )
        try:
            deadline = time.monotonic() + 120
            while process.poll() is None and time.monotonic() < deadline:
                with suppress(httpx.TransportError):
                    if httpx.get(url + health_path, trust_env=False).is_success:
                        break
                time.sleep(0.1)
            else:
                log.seek(0)
                raise RuntimeError(f"{command[0]} did not start:\n{log.read()[-2000:]}")
            yield process
        finally:
            process.terminate()
            process.wait()
            with suppress(ProcessLookupError):
                if process_group is not None:  # A crash of Ollama orphans its runner process.
                    os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def start_llama_cpp(*flags):
    """Yield the URL and the process of a new llama.cpp server."""
    url = f"http://127.0.0.1:{(port := find_free_port())}"
    command = [INSTALL_DIRECTORY / "llama/bin/llama-server", "--model", WEIGHTS_PATH, "--offline"]
    command += ["--alias", "smol", "--host", "127.0.0.1", "--port", str(port), "--threads", "1"]
    command += ["--parallel", "4", "--ctx-size", str(4 * CONTEXT_TOKENS), *flags]
    with _run_server_process(command, url, "/health") as process:
        yield url, process


@contextmanager
def start_ollama():
    """Yield the URL and the process of a new Ollama server."""
    url = f"http://127.0.0.1:{find_free_port()}"
    with tempfile.TemporaryDirectory(dir=INSTALL_DIRECTORY) as home_directory:
        environment = os.environ | {
            "HOME": home_directory,
            "OLLAMA_HOST": url,
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_CONTEXT_LENGTH": str(CONTEXT_TOKENS),
        }
        program, modelfile = (
            INSTALL_DIRECTORY / "ollama/bin/ollama",
            Path(home_directory, "Modelfile"),
        )
        modelfile.write_text(f"FROM {WEIGHTS_PATH}\nPARAMETER num_thread 1\n")
        with _run_server_process(
            [program, "serve"], url, "/api/version", environment, process_group=0
        ) as process:
            create_command = [program, "create", "smol", "--file", modelfile]
            subprocess.run(create_command, env=environment, check=True, capture_output=True)
            yield url, process


def start_server(server):
    """Start `llama.cpp` or `ollama`. A URL denotes a running server, whose process is None."""
    if "://" in server:
        return nullcontext((server, None))
    install_backends()
    return {"llama.cpp": start_llama_cpp, "ollama": start_ollama}[server]()


def _run_tests(server):
    test_path = Path(__file__).with_name("test_real_backends.py")
    command = [sys.executable, "-m", "pytest", "-m", "real_backends", test_path]
    environment = os.environ | {"PEERS": server}
    result = subprocess.run(
        [*command, *sys.argv[1:]], env=environment, capture_output=True, text=True
    )
    print(f"{server}:\n{result.stdout}{result.stderr}", flush=True)
    return result.returncode


if __name__ == "__main__":
    install_backends()
    with ThreadPoolExecutor() as executor:  # Each server uses one core.
        sys.exit(max(executor.map(_run_tests, SERVERS)))
