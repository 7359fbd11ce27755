"""The runtime state of one backend, with active health checks and passive outlier ejection."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any
from urllib.parse import urlsplit

from pydantic import HttpUrl
from pydantic_core import to_json

from dragoman.backends.adapters.base import ResponseParser
from dragoman.backends.adapters.engine import EngineResponseParser
from dragoman.backends.config import BackendConfig, Config
from dragoman.backends.discovery.supervisor import ENGINE_KEY_VARIABLE, Supervisor
from dragoman.backends.http.client import ConnectError, HttpClient
from dragoman.backends.http.redaction import Redactor, truncate_message
from dragoman.backends.metrics import BACKEND_UP
from dragoman.backends.profiles.prober import ProbeResult
from dragoman.backends.profiles.registry import PROFILES, probe_backend
from dragoman.contract.errors import (
    BackendFailure,
    BackendTimeout,
    DragomanError,
    InvalidRequest,
    Overloaded,
)

log = logging.getLogger(__name__)

PROBE_TIMEOUT_SECONDS = 20
METRICS_TIMEOUT_SECONDS = 2
RECOVERY_INTERVAL_SECONDS = 0.5
CHECKS_PER_PROBE = 12


class Backend:
    """One server: its HTTP client, models, load and health.

    `on_change` is called whenever `is_up` or `probe_result` may have changed.
    """

    def __init__(
        self,
        settings: BackendConfig,
        instance_id: int,
        config: Config,
        on_change: Callable[[], None],
    ) -> None:
        self.settings, self.name, self.instance_id = settings, str(settings.name), instance_id
        self.timeouts, self._routing = config.timeouts, config.routing
        self.max_response_bytes = config.limits.max_response_bytes
        self.supervisor = (
            None if settings.engine is None else Supervisor(self.name, settings.engine)
        )
        url = self.supervisor.url if self.supervisor else str(settings.url)
        api_key = self.supervisor.api_key if self.supervisor else settings.api_key
        self.client = HttpClient(
            url, api_key, self.timeouts.connect, ResponseParser.parse_error_response
        )
        self._redactor = Redactor(api_key, str(urlsplit(url).hostname))
        self.probe_result: ProbeResult | None = None
        self.is_up = False
        self.in_flight_count = 0
        self.consecutive_failures = 0
        """Counts generation requests. `monitor_health` counts failed health checks separately."""
        self.reasoning_models: set[str] = set()
        """The backend's names of the models whose responses have started with reasoning."""
        self.first_check_done = asyncio.Event()
        self._check_requested = asyncio.Event()
        self._down_reason = ""
        self._on_change = on_change
        BACKEND_UP.labels(self.name).set(0)

    @property
    def profile_name(self) -> str | None:
        return self.probe_result.profile_name if self.probe_result else None

    @property
    def _uses_native_protocol(self) -> bool:
        return self.profile_name is not None and PROFILES[self.profile_name].uses_native_protocol

    async def post_json(self, path: str, body: object) -> Any:
        """Send a short auxiliary request for a client, such as one that tokenizes a prompt."""
        request_body = body if isinstance(body, bytes) else to_json(body)
        parser = EngineResponseParser if self._uses_native_protocol else ResponseParser
        try:
            async with asyncio.timeout(self.timeouts.idle):
                return await self.client.fetch_json(path, request_body, parser.parse_error_response)
        except TimeoutError:
            timeout_error = BackendTimeout("did not respond in time")
            raise self._redact_error(timeout_error, request_body) from None
        except DragomanError as error:
            if isinstance(error, ConnectError):
                self.mark_unreachable()
            raise self._redact_error(error, request_body) from None

    async def fetch_engine_metrics(self) -> str | None:
        """Return an engine's Prometheus exposition text. None for other servers or on failure."""
        if not (self.is_up and self._uses_native_protocol):
            return None
        with suppress(TimeoutError, DragomanError):
            async with asyncio.timeout(METRICS_TIMEOUT_SECONDS):
                return (await self.client.fetch_body("/metrics")).decode(errors="replace")
        return None

    def get_worker_config(self) -> BackendConfig:
        """Return settings with which another process connects, instead of starting an engine."""
        if not self.supervisor:
            return self.settings
        overrides = {
            "engine": None,
            "url": HttpUrl(self.supervisor.url),
            "key_env": ENGINE_KEY_VARIABLE,
            "profile": "engine",
        }
        return self.settings.model_copy(update=overrides)

    def record_failure(self, error: DragomanError, request_body: bytes = b"") -> DragomanError:
        """Count a failed request towards ejection, and return the error to send to the client."""
        if isinstance(error, ConnectError):
            self.mark_unreachable()
        elif not isinstance(error, InvalidRequest | Overloaded):
            self.consecutive_failures += 1
            if self.consecutive_failures >= self._routing.max_consecutive_failures and self.is_up:
                self._mark_down(f"{self.consecutive_failures} consecutive requests failed")
        return self._redact_error(error, request_body)

    def mark_unreachable(self) -> None:
        """Eject the backend, and start the next health check immediately."""
        if self.is_up:
            self._mark_down("cannot be reached")
            self._check_requested.set()

    def redact_text(self, text: str) -> str:
        """Return text that this backend sent, without credentials and network addresses."""
        models = self.probe_result.models if self.probe_result else ()
        return self._redactor.redact_text(text, " ".join(model.card.name for model in models))

    def _redact_error(self, error: DragomanError, request_body: bytes) -> DragomanError:
        """Return `error` with the backend's name prepended, and sensitive text removed."""
        message = self.redact_text(error.message)
        if isinstance(error, InvalidRequest) and self._uses_native_protocol:
            return type(error)(message, field=error.field)  # The engine words it for the client.
        error_class = BackendFailure if type(error) is DragomanError else type(error)
        return error_class(f"{self.name} {truncate_message(message, request_body)}")

    async def monitor_health(self) -> None:
        """Run health checks until cancelled.

        A running server can load and unload models, so one check in `CHECKS_PER_PROBE` also probes
        the server again, as does every check while it is down.
        """
        failed_check_count = 0
        for check_index in count():
            should_probe = not self.is_up or check_index % CHECKS_PER_PROBE == 0
            error = await self._check_health(should_probe=should_probe)
            failed_check_count = failed_check_count + 1 if error else 0
            should_eject = (
                isinstance(error, ConnectError)
                or failed_check_count >= self._routing.max_consecutive_failures
            )
            if error and (should_eject or not self.is_up):
                self._mark_down(truncate_message(self.redact_text(error.message), b""))
            self.first_check_done.set()
            self._check_requested.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._compute_check_interval(failed_check_count)):
                    await self._check_requested.wait()

    async def _check_health(self, *, should_probe: bool) -> DragomanError | None:
        """Return the error of one health check, or None if it passed."""
        timeout = PROBE_TIMEOUT_SECONDS if should_probe else self.timeouts.connect
        try:
            async with asyncio.timeout(timeout):
                result = self.probe_result
                if should_probe or result is None:
                    result = await probe_backend(self.client, self.settings)
                    # Confirm a changed profile: one failed probe request has the same effect.
                    if self.profile_name not in (None, result.profile_name):
                        result = await probe_backend(self.client, self.settings)
                await self.client.fetch_body(PROFILES[result.profile_name].health_path)
        except TimeoutError:
            return BackendFailure("did not respond in time")
        except DragomanError as error:
            return error
        if should_probe:
            self.probe_result = result
            self._mark_up()
        return None

    def _compute_check_interval(self, failed_check_count: int) -> float:
        """Return the seconds until the next health check.

        A backend that is down is polled with linear backoff, and a supervised engine without any.
        """
        interval = self._routing.health_check_interval_seconds
        if self.is_up:
            return interval
        backoff_factor = 0.25 if self.supervisor else 1 + failed_check_count / 8
        return min(interval, RECOVERY_INTERVAL_SECONDS * backoff_factor)

    def _mark_up(self) -> None:
        if not self.is_up:
            self.consecutive_failures = 0
            log.info("%s is up: %s", self.name, self.probe_result)
            if self.supervisor:
                self.supervisor.has_served = True
        self._set_status(is_up=True, down_reason="")

    def _mark_down(self, reason: str) -> None:
        is_engine_starting = self.supervisor and not self.probe_result
        if reason != self._down_reason and not is_engine_starting:
            log.warning("%s is out of rotation: %s", self.name, reason)
        self._set_status(is_up=False, down_reason=reason)

    def _set_status(self, *, is_up: bool, down_reason: str) -> None:
        self.is_up, self._down_reason = is_up, down_reason
        BACKEND_UP.labels(self.name).set(is_up)
        self._on_change()
