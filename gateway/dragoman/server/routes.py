"""The route table: each dialect's routes and Dragoman's own. The app and OpenAPI both use it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import assert_never

from dragoman.dialects.base import (
    Dialect,
    DialectRoute,
    GenerationRoute,
    HealthRoute,
    ModelListRoute,
    ModelRoute,
    StaticRoute,
    TokenizeRoute,
)
from dragoman.dialects.registry import DEFAULT_DIALECT, DIALECTS
from dragoman.dialects.request_model import RequestModel
from dragoman.server import playground
from dragoman.server.handlers.check import CheckRequest, handle_check
from dragoman.server.handlers.generate import handle_explain, handle_generate
from dragoman.server.handlers.health import handle_liveness, handle_metrics, handle_readiness
from dragoman.server.handlers.models import (
    handle_gateway_info,
    handle_model,
    handle_model_list,
    handle_static,
)
from dragoman.server.handlers.tokenize import handle_tokenize
from dragoman.server.state import Handler


@dataclass(frozen=True, slots=True)
class RouteSpec:
    """One method and path, bound to its handler."""

    path: str
    dialect: Dialect
    """Formats the route's errors."""
    handler: Handler
    summary: str
    """For the OpenAPI description."""
    request_type: type[RequestModel] | None = None
    """The route is a POST if this is set, and a GET otherwise."""
    is_public: bool = False
    """The route needs no API key, because it reveals nothing about models or clients."""

    @property
    def method(self) -> str:
        return "POST" if self.request_type else "GET"


def _bind_route(dialect: Dialect, path: str, route: DialectRoute) -> Iterator[RouteSpec]:
    """Bind a dialect's route to the handler for its kind."""
    bind = partial(RouteSpec, path, dialect, summary=route.summary)
    match route:
        case GenerationRoute():
            yield bind(partial(handle_generate, route), request_type=route.request_type)
            yield RouteSpec(
                f"/dragoman/explain{path}",
                dialect,
                partial(handle_explain, route),
                "Return the canonical and the backend request for the first prompt, as a dry run.",
                route.request_type,
            )
        case TokenizeRoute():
            yield bind(partial(handle_tokenize, route), request_type=route.request_type)
        case ModelRoute():
            yield bind(partial(handle_model, route), request_type=route.request_type)
        case ModelListRoute():
            yield bind(partial(handle_model_list, route))
        case StaticRoute():
            yield bind(partial(handle_static, route))
        case HealthRoute():
            yield bind(handle_readiness, is_public=True)
        case _:
            assert_never(route)


_CHECK_SUMMARY = "Report whether the engine could generate each text under a constraint."
_LIVENESS_SUMMARY = "Return 200 while the process is running."
_PLAYGROUND_SUMMARY = "Serve the playground. The page asks for an API key if one is needed."

ROUTES = [
    *(
        spec
        for dialect in DIALECTS.values()
        for path, route in dialect.routes.items()
        for spec in _bind_route(dialect, path, route)
    ),
    RouteSpec("/dragoman/check", DEFAULT_DIALECT, handle_check, _CHECK_SUMMARY, CheckRequest),
    RouteSpec(
        "/dragoman/info",
        DEFAULT_DIALECT,
        handle_gateway_info,
        "Return the gateway's version, dialects and model cards.",
    ),
    RouteSpec(
        "/metrics",
        DEFAULT_DIALECT,
        handle_metrics,
        "Return the Prometheus metrics of the gateway and its engines.",
    ),
    *(
        RouteSpec(
            path, DEFAULT_DIALECT, playground.serve_playground, _PLAYGROUND_SUMMARY, is_public=True
        )
        for path in ("/playground", "/playground/{name:path}")
    ),
    *(  # Ollama's clients send GET / to detect a server.
        RouteSpec(path, DEFAULT_DIALECT, handle_liveness, _LIVENESS_SUMMARY, is_public=True)
        for path in ("/live", "/")
    ),
]
