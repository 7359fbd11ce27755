"""A lock between worker processes that the kernel releases when its holder dies."""

import fcntl
import os
import tempfile
import weakref
from multiprocessing.reduction import DupFd
from pathlib import Path
from typing import Any


class ProcessLock:
    """A POSIX record lock on an unnamed file. Pass it to a spawned process as an argument.

    It excludes other processes, but not other threads. `multiprocessing.Lock` is a semaphore, which
    stays acquired if its holder is killed.
    """

    def __init__(self) -> None:
        self._descriptor, path = tempfile.mkstemp()
        Path(path).unlink()
        weakref.finalize(self, os.close, self._descriptor)

    def __enter__(self) -> None:
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)

    def __exit__(self, *_: object) -> None:
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def __getstate__(self) -> Any:
        return DupFd(self._descriptor)

    def __setstate__(self, duplicate: Any) -> None:
        self._descriptor = duplicate.detach()
