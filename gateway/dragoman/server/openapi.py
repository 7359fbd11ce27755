"""Generates the OpenAPI description from the route table and the request models."""

from functools import cache

from pydantic.json_schema import models_json_schema

from dragoman import __version__
from dragoman.dialects.base import JsonObject
from dragoman.server.routes import ROUTES, RouteSpec

_RESPONSES = {
    "200": {
        "description": "The response, in the route's dialect. "
        "`x-dragoman-notes` lists the fields that were not applied as requested."
    },
    "default": {"description": "An error, in the route's dialect."},
}


@cache
def build_openapi_document() -> JsonObject:
    request_types = dict.fromkeys(route.request_type for route in ROUTES if route.request_type)
    references, definitions = models_json_schema(
        [(request_type, "validation") for request_type in request_types],
        ref_template="#/components/schemas/{model}",
    )
    paths: dict[str, JsonObject] = {}
    for route in ROUTES:
        operation = _build_operation(route)
        if route.request_type:
            content = {"application/json": {"schema": references[route.request_type, "validation"]}}
            operation["requestBody"] = {"required": True, "content": content}
        paths.setdefault(route.path.replace(":path", ""), {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Dragoman", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _build_operation(route: RouteSpec) -> JsonObject:
    operation: JsonObject = {
        "summary": route.summary,
        "tags": [route.dialect.name],
        "responses": _RESPONSES,
        "security": [] if route.is_public else [{"key": []}, {}],
    }
    if "{name" in route.path:
        parameter = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
        operation["parameters"] = [parameter]
    return operation
