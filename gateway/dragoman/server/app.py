"""Builds the ASGI application from the route table."""

from functools import partial

from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from dragoman.contract.errors import InvalidRequest, NotFound
from dragoman.dialects.base import Dialect
from dragoman.dialects.registry import DEFAULT_DIALECT, DIALECTS
from dragoman.server.endpoint import RouteEndpoint
from dragoman.server.openapi import build_openapi_document
from dragoman.server.request_context import RequestContext
from dragoman.server.routes import ROUTES, RouteSpec
from dragoman.server.state import AppState


class MethodNotAllowed(InvalidRequest):
    """The path exists, but not with the request's HTTP method."""

    status = 405
    code = "method_not_allowed"


def create_app(state: AppState) -> ASGIApp:
    def build_route(spec: RouteSpec) -> Route:
        endpoint = RouteEndpoint(state, spec.path, spec.dialect, spec.handler, spec.is_public)
        return Route(spec.path, endpoint, methods=[spec.method])

    def build_wrong_method_route(spec: RouteSpec) -> Route:
        handler = partial(_handle_wrong_method, spec.method)
        endpoint = RouteEndpoint(state, spec.path, spec.dialect, handler, is_public=True)
        return Route(spec.path, endpoint)

    def build_not_found_endpoint(dialect: Dialect) -> RouteEndpoint:
        return RouteEndpoint(state, "other", dialect, _handle_not_found, is_public=True)

    openapi_spec = RouteSpec(
        "/openapi.json", DEFAULT_DIALECT, _handle_openapi, "Describe the API.", is_public=True
    )
    specs = [*ROUTES, openapi_spec]
    routes = [*map(build_route, specs), *map(build_wrong_method_route, specs)]
    routes += [
        Route(dialect.path_prefix + "/{other:path}", build_not_found_endpoint(dialect))
        for dialect in DIALECTS.values()
        if dialect.path_prefix
    ]
    default = build_not_found_endpoint(DEFAULT_DIALECT)
    router = Router(routes, redirect_slashes=False, default=default)
    post_endpoints = {route.path: route.app for route in routes if route.methods == {"POST"}}

    async def dispatch_request(scope: Scope, receive: Receive, send: Send) -> None:
        """Look up POST paths in a dict. The router's regexes would be 5% of a request's cost."""
        app = post_endpoints.get(scope["path"], router) if scope["method"] == "POST" else router
        await app(scope, receive, send)

    if origins := state.settings.origins:
        return CORSMiddleware(
            dispatch_request,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=[
                "x-request-id",
                "x-dragoman-notes",
                "x-dragoman-finish-reason",
                "retry-after",
            ],
        )
    return dispatch_request


async def _handle_openapi(state: AppState, context: RequestContext) -> None:
    await context.send_json(build_openapi_document())


async def _handle_wrong_method(method: str, state: AppState, context: RequestContext) -> None:
    context.add_headers({"allow": method})
    raise MethodNotAllowed(f"{context.route} takes {method}, got {context.scope['method']}")


async def _handle_not_found(state: AppState, context: RequestContext) -> None:
    message = "is not served: Dragoman only generates text. /openapi.json lists its routes"
    raise NotFound(f"{context.scope['path'][:100]} {message}")
