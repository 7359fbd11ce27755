"""AppState: the objects that all requests of a worker share, and the steps that handlers share."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from pydantic_core import to_json

from dragoman.backends.dispatch.pool import BackendPool
from dragoman.contract.errors import (
    Forbidden,
    InvalidConstraint,
    Overloaded,
    RequestTooLarge,
    UnknownModel,
)
from dragoman.contract.generation import GENERATION_ADAPTER
from dragoman.contract.job import Job
from dragoman.contract.model_card import ModelCard
from dragoman.dialects.request_builder import RequestBuilder
from dragoman.dialects.request_model import RequestModel
from dragoman.grammar.compiler import CompiledConstraint
from dragoman.sandbox.offload import offload_if_large
from dragoman.server.auth import Authenticator
from dragoman.server.request_context import RequestContext
from dragoman.server.settings import Settings

MAX_FAN_OUT_FACTOR = 2
"""The limit on the total size of one request's backend requests, in units of `max_body_bytes`.

Each choice may need its own backend request, with a copy of the prompt. Without this limit, the
number of choices would multiply the memory that one request body can occupy.
"""


class AppState:
    """The state of one worker process."""

    def __init__(self, settings: Settings, pool: BackendPool, authenticator: Authenticator) -> None:
        self.settings, self.pool, self.authenticator = settings, pool, authenticator
        self.active_request_count = 0
        """The number of POST requests being handled."""
        self.total_body_bytes = 0
        """The total size of those requests' bodies.

        `parse_request` adds each chunk, and the endpoint subtracts the body when its handler ends.
        """

    def _reserve_body_bytes(self, byte_count: int) -> None:
        self.total_body_bytes += byte_count
        if self.total_body_bytes > (limit := self.settings.limits.max_total_body_bytes):
            raise Overloaded(f"the bodies of the requests in progress exceed {limit} bytes")

    async def parse_request[Request: RequestModel](
        self, context: RequestContext, request_type: type[Request]
    ) -> Request:
        body = await context.read_body(self.settings.limits, self._reserve_body_bytes)
        return await offload_if_large(len(body), request_type.parse, body)

    async def create_builder(
        self, context: RequestContext, request: RequestModel
    ) -> RequestBuilder:
        """Return the request's builder, with the settings that come from the URL and API key."""
        drop_fields = self.settings.drop_fields
        builder = await offload_if_large(context.body_bytes, request.create_builder, drop_fields)
        settings = builder.settings
        settings.model = settings.model or context.query_model
        if context.key:  # A shared prefix cache would be a timing side channel between keys.
            settings.cache_salt = f"{context.key.name}:{settings.cache_salt}"
        return builder

    async def compile_constraints(
        self, context: RequestContext, builder: RequestBuilder
    ) -> dict[str, CompiledConstraint]:
        """Compile the constraints one at a time, and return the results by wire name."""
        constraints = await offload_if_large(context.body_bytes, lambda: builder.constraints)
        compiled = {}
        for wire_name, constraint in constraints.items():
            try:
                compiled[wire_name] = await self.pool.constraints.compile_constraint(constraint)
            except InvalidConstraint as error:
                raise error.with_field(wire_name) from error
        return compiled

    async def build_jobs(self, context: RequestContext, builder: RequestBuilder) -> list[Job]:
        """Compile the request's constraints, and return one Job per prompt."""
        compiled = await self.compile_constraints(context, builder)
        size_bytes = context.body_bytes
        for constraint in compiled.values():  # A short regex can compile to megabytes.
            size_bytes += len(constraint.spec.serialized)
        jobs = await offload_if_large(
            context.body_bytes, builder.build_jobs, compiled, context.upstream_headers, size_bytes
        )
        # With the builder, the endpoint maps the field of a later error to the client's name.
        context.builder = builder
        if (choice_count := len(jobs) * jobs[0].generation.choices) > 1:
            limit = MAX_FAN_OUT_FACTOR * self.settings.limits.max_body_bytes
            if (size := _estimate_fan_out_bytes(jobs)) > limit:
                raise RequestTooLarge(
                    f"the backend requests for {choice_count} choices may total "
                    f"at most {limit} bytes, got {size}"
                )
        return jobs

    def get_model_card(self, context: RequestContext, model: str) -> ModelCard:
        """Return the card of `model`, if the request's API key may use that model."""
        if not context.key or context.key.models is None:
            return self.pool.get_model_card(model)
        with suppress(UnknownModel):  # Its message lists models that this key must not see.
            if (card := self.pool.get_model_card(model)).name in context.key.models:
                return card
        raise Forbidden(f"this key may not use the model {model[:100]!r}")

    def list_model_cards(self, context: RequestContext) -> list[ModelCard]:
        """Return the cards of the models that the request's API key may use."""
        allowed_names = context.key.models if context.key else None
        cards = self.pool.list_model_cards()
        return [card for card in cards if allowed_names is None or card.name in allowed_names]


def _estimate_fan_out_bytes(jobs: list[Job]) -> int:
    """Return the total size of one backend request per choice, each with prompt and settings."""
    generation = jobs[0].generation
    settings_bytes = len(GENERATION_ADAPTER.dump_json(generation, exclude={"prompt"}))
    prompt_bytes = len(to_json([job.generation.prompt for job in jobs]))
    return generation.choices * (prompt_bytes + len(jobs) * settings_bytes)


Handler = Callable[[AppState, RequestContext], Awaitable[None]]
"""Serves one route: sends the response through the context, or raises a DragomanError."""
