"""The ASGI wrapper around each handler: authentication, admission, errors and request metrics."""

import asyncio
import logging
from dataclasses import dataclass
from functools import cache
from time import perf_counter

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from dragoman.contract.errors import DragomanError, Overloaded, Unavailable
from dragoman.dialects.base import Dialect
from dragoman.sandbox.scheduler import TASK_OWNER, TaskOwner
from dragoman.security.logging_config import REQUEST_ID
from dragoman.server.field_names import sanitize_field_path
from dragoman.server.metrics import REQUESTS
from dragoman.server.rate_limit import RateLimited
from dragoman.server.request_context import RequestContext
from dragoman.server.state import AppState, Handler

log = logging.getLogger(__name__)

CLIENT_CLOSED_REQUEST = 499
"""nginx's status for a client that disconnected. It appears only in logs and metrics."""
_get_request_histogram = cache(REQUESTS.labels)


@dataclass(frozen=True, slots=True)
class RouteEndpoint:
    """The ASGI application of one route."""

    state: AppState
    route: str
    """The route's label in logs and metrics."""
    dialect: Dialect
    handler: Handler
    is_public: bool = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = RequestContext(self.route, self.dialect, scope, receive, send)
        REQUEST_ID.set(context.id)
        try:
            try:
                self.state.authenticator.check_host(context.headers)
                if self.is_public:
                    await self.handler(self.state, context)
                else:
                    await self._admit_and_handle(context)
            except asyncio.CancelledError:
                raise context.interruption or Unavailable("the gateway is shutting down") from None
        except DragomanError as error:
            builder = context.builder
            await _send_error(context, builder.map_error_field(error) if builder else error)
        except ClientDisconnect:
            context.status = CLIENT_CLOSED_REQUEST
        except Exception:
            log.exception("%s failed", self.route)
            message = f"the gateway failed; see request {context.id} in its log"
            await _send_error(context, DragomanError(message))
        finally:
            context.stop_watching()
            seconds = perf_counter() - context.start_time
            _get_request_histogram(self.route, context.status).observe(seconds)
            log.debug("%s %d in %.3f s", self.route, context.status, seconds)

    async def _admit_and_handle(self, context: RequestContext) -> None:
        state = self.state
        rate_limiter = state.authenticator.authenticate(context.headers)
        context.key = rate_limiter.key if rate_limiter else None
        # Model lists and metrics bypass the limits: they are cheap, and needed under overload.
        if context.scope["method"] != "POST":
            return await self.handler(state, context)
        if state.active_request_count >= (limit := state.settings.limits.max_concurrent_requests):
            raise Overloaded(f"the gateway has {limit} requests in progress")
        if rate_limiter:
            rate_limiter.acquire()
        TASK_OWNER.set(TaskOwner(context.key.name if context.key else None, object()))
        state.active_request_count += 1
        try:
            return await self.handler(state, context)
        finally:
            state.active_request_count -= 1
            state.total_body_bytes -= context.body_bytes
            if rate_limiter:
                rate_limiter.release()


async def _send_error(context: RequestContext, error: DragomanError) -> None:
    """Send `error` in the request's dialect, as the last chunk if a stream has started."""
    status, body = context.dialect.render_error(error)
    # The message is not logged, because it may quote a prompt or an output.
    key_label = f" for {context.key.name}" if context.key else ""
    cause = f"{error.code} at {sanitize_field_path(error.field)}" if error.field else error.code
    level = logging.WARNING if status >= 500 else logging.INFO
    log.log(level, "%s %d%s: %s", context.route, status, key_label, cause)
    if context.stream_renderer:
        context.status = status
        await context.end_response(context.stream_renderer.render_error(body))
        return
    if status in (429, 503):
        retry_seconds = error.retry_seconds if isinstance(error, RateLimited) else 1
        context.add_headers({"retry-after": str(retry_seconds)})
    elif status == 401:
        context.add_headers({"www-authenticate": "Bearer"})
    await context.send_json(body, status)
