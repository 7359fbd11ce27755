"""Tasks for the tests of the worker pool. Workers import them by name."""

import asyncio
import ctypes
import os
import re
import time

from dragoman.contract.errors import InvalidConstraint
from dragoman.sandbox.pool import TaskLimits, WorkerPool


def get_pid(compiler):
    return os.getpid()


def echo_value(compiler, value):
    return value


def sleep_after_writing_pid(compiler, pid_path):
    pid_path.write_text(str(os.getpid()))
    time.sleep(60)


def run_sleeping_task_in_pool(pid_path):
    asyncio.run(WorkerPool(TaskLimits()).run_task(sleep_after_writing_pid, pid_path))


def backtrack_forever(compiler):
    re.fullmatch("(a+)+b", "a" * 100)


def allocate_forever(compiler):
    blocks = []
    while True:
        blocks.append(b"x" * (1 << 20))


def retain_memory(compiler, size_bytes):
    compiler.retained = b"x" * size_bytes
    return os.getpid()


def dereference_null(compiler):
    ctypes.string_at(0)


def reject_constraint(compiler):
    raise InvalidConstraint("is malformed", field="grammar")


def parse_integer(compiler, text):
    return int(text)
