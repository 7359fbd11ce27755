"""The handlers for monitoring: readiness, liveness and Prometheus metrics."""

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from dragoman.contract.errors import Forbidden, Unavailable
from dragoman.server import metrics
from dragoman.server.request_context import RequestContext
from dragoman.server.state import AppState


async def handle_readiness(state: AppState, context: RequestContext) -> None:
    if not state.pool.is_ready:
        raise Unavailable("no backend is up")
    await context.send_json({"status": "ok"})


async def handle_liveness(state: AppState, context: RequestContext) -> None:
    await context.send_json({"status": "live"})


async def handle_metrics(state: AppState, context: RequestContext) -> None:
    if context.key and context.key.models is not None:
        raise Forbidden("the metrics cover all models, and this key is restricted to some of them")
    exposition = metrics.render_exposition(await state.pool.fetch_engine_metrics())
    await context.send_response(exposition, CONTENT_TYPE_PLAIN_0_0_4)
