"""Per-key limits on concurrency and rate. The rate uses the generic cell rate algorithm (GCRA)."""

import math
import multiprocessing
from contextlib import AbstractContextManager
from hashlib import sha256
from time import monotonic

from dragoman.contract.errors import Overloaded
from dragoman.server.settings import ApiKeyConfig


class RateLimiter:
    """The limits of one API key. Its state is in shared memory, so they hold across workers."""

    def __init__(
        self, key: ApiKeyConfig, worker_count: int, lock: AbstractContextManager[None]
    ) -> None:
        self.key = key
        self._lock = lock
        self.digest = sha256(key.secret.encode()).digest()
        self._worker_index = 0
        self._is_limited = bool(key.requests_per_minute or key.concurrency)
        if self._is_limited:
            process_context = multiprocessing.get_context("spawn")
            self._active_counts = process_context.RawArray("i", worker_count)
            self._arrival_time = process_context.RawValue("d")

    def acquire(self) -> None:
        """Count one request, or raise Overloaded if the key is at one of its limits."""
        if not self._is_limited:
            return
        concurrency, rate = self.key.concurrency, self.key.requests_per_minute
        with self._lock:
            if concurrency and sum(self._active_counts) >= concurrency:
                raise Overloaded(f"this key may have {concurrency} requests in progress")
            if rate:
                # Each request adds 1/rate of a minute to the backlog, which may reach one minute.
                now = monotonic()
                backlog_seconds = max(self._arrival_time.value - now, 0) + 60 / rate
                if (wait_seconds := backlog_seconds - 60) > 1e-6:
                    raise RateLimited(f"this key may make {rate} requests a minute", wait_seconds)
                self._arrival_time.value = now + backlog_seconds
            self._active_counts[self._worker_index] += 1

    def release(self) -> None:
        if self._is_limited:
            self._active_counts[self._worker_index] -= 1

    def bind_worker(self, worker_index: int) -> None:
        """Make this process's copy count its requests as those of worker `worker_index`."""
        self._worker_index = worker_index

    def clear_worker_count(self, worker_index: int) -> None:
        """Stop counting the requests that were in progress in a worker that has died."""
        if self._is_limited:
            self._active_counts[worker_index] = 0


class RateLimited(Overloaded):
    """The key has exceeded `requests_per_minute`, and may retry after `retry_seconds`."""

    def __init__(self, message: str, wait_seconds: float) -> None:
        super().__init__(message)
        self.retry_seconds = math.ceil(wait_seconds)
