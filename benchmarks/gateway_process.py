"""Run `dragoman serve` as a subprocess on a free port. The tests use it too."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
"""The model of the benchmarks that need real weights or a real tokenizer."""
DRAGOMAN_COMMAND = [sys.executable, "-m", "dragoman"]

_BANNER_PATTERN = re.compile(r"is serving .* at (\S+)\. Try")


@dataclass(frozen=True)
class GatewayProcess:
    """A gateway that is accepting requests. Its stderr goes to `log_path`."""

    url: str
    process: subprocess.Popen
    log_path: Path


@contextmanager
def run_gateway_process(*arguments, env=None, command=DRAGOMAN_COMMAND):
    """Yield a GatewayProcess once it has printed its URL, and terminate it on exit.

    `arguments` are options of `dragoman serve`. `env` is added to the current environment.
    """
    with TemporaryDirectory() as directory:
        log_path = Path(directory, "log")
        with (
            log_path.open("w") as log_file,
            subprocess.Popen(
                [*command, "serve", "--port", "0", *map(str, arguments)],
                stdout=subprocess.PIPE,
                stderr=log_file,
                text=True,
                env=os.environ | (env or {}),
                start_new_session=True,
            ) as process,
        ):
            try:
                banner = next(filter(None, map(_BANNER_PATTERN.search, process.stdout)), None)
                assert banner, log_path.read_text()
                yield GatewayProcess(banner[1], process, log_path)
            finally:
                process.terminate()
