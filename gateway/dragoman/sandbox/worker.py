"""The main loop of a worker process, and the framing of its messages.

A message is a pickle after its length. A task is `(function, arguments)`, and its outcome is
`(result, error)`.
"""

import fcntl
import multiprocessing
import os
import pickle
import resource
import signal
import socket
import struct
from collections.abc import Callable
from typing import Any

from dragoman.contract.errors import DragomanError
from dragoman.grammar.compiler import ConstraintCompiler
from dragoman.security.tracebacks import LoggableError, format_traceback

HEADER = struct.Struct("<Q")
_NICENESS = 3
"""Half the CPU share of the gateway or an engine. A lower one starves ordinary tasks under load."""


class WorkerError(LoggableError):
    """An unexpected exception in a task. It has the type and the stack, but no input values."""


def encode_message(message: object) -> bytes:
    payload = pickle.dumps(message)
    return HEADER.pack(len(payload)) + payload


def run_worker(connection: socket.socket, max_cpu_seconds: float) -> None:
    """Run tasks until the parent closes `connection`."""
    # The parent decides when to stop, so that requests can drain after a signal to the group.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.nice(_NICENESS)
    # A core dump or the message of a native panic would hold the client's input.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)

    compiler = ConstraintCompiler()
    connection.setblocking(True)
    with connection, connection.makefile("rb") as reader:
        reader.peek()  # The first task arrives after the parent's last write to its sentinel.
        _exit_with_parent()
        while header := reader.read(HEADER.size):
            function, arguments = pickle.loads(reader.read(*HEADER.unpack(header)))
            # SIGPROF has no handler, so it ends the process even inside native code.
            signal.setitimer(signal.ITIMER_PROF, max_cpu_seconds)
            outcome = _run_task(function, compiler, *arguments)
            signal.setitimer(signal.ITIMER_PROF, 0)
            connection.sendall(outcome)


def _exit_with_parent() -> None:
    """Request SIGIO when the parent dies. On Linux it ends the process even inside native code."""
    parent = multiprocessing.parent_process()
    assert parent
    fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)


def _run_task(function: Callable[..., Any], *arguments: Any) -> bytes:
    try:
        return encode_message((function(*arguments), None))
    except DragomanError as error:
        return encode_message((None, error))
    except Exception as error:
        return encode_message((None, WorkerError(format_traceback(error))))
