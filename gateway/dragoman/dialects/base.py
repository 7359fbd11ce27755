"""The interface between a dialect and the server: renderers, route kinds and Dialect."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic_core import to_json

from dragoman.contract.errors import DragomanError
from dragoman.contract.events import Candidate, Delta, FinishEvent, StartEvent, Token
from dragoman.contract.model_card import ModelCard
from dragoman.dialects.request_model import RequestModel
from dragoman.dialects.request_settings import RequestSettings
from dragoman.dialects.response_state import ResponseState

JsonObject = dict[str, Any]


def encode_sse(data: JsonObject) -> bytes:
    """Encode `data` as one server-sent event."""
    return b"data: " + to_json(data) + b"\n\n"


def render_forced_flag(candidate: Candidate) -> JsonObject:
    """Return `forced`, the only key that Dragoman adds to a dialect's token objects."""
    return {"forced": True} if isinstance(candidate, Token) and candidate.forced else {}


def render_logprobs(
    token: Token, render_candidate: Callable[[Candidate], JsonObject]
) -> JsonObject:
    """Render `token` with nested `top_logprobs`, the layout of OpenAI, llama.cpp and Ollama."""
    return (
        render_candidate(token)
        | render_forced_flag(token)
        | {"top_logprobs": list(map(render_candidate, token.top_logprobs))}
    )


class Renderer[Settings: RequestSettings = RequestSettings](ABC):
    """Renders the response to one request.

    A non-streaming response consists of `render_headers` and `render_response`. A stream consists
    of `render_prologue`, then `render_delta` or `render_finish` per event, then `render_epilogue`.
    The server adds each event to `response` before it passes the event to the renderer.
    """

    stream_content_type: ClassVar[str] = "text/event-stream"

    def __init__(self, settings: Settings, response: ResponseState) -> None:
        self.settings = settings
        self.response = response

    @abstractmethod
    def render_response(self) -> JsonObject | list[JsonObject]: ...

    def render_headers(self) -> Mapping[str, str]:
        return {}

    def render_prologue(self) -> bytes:
        return b""

    @abstractmethod
    def render_delta(self, delta: Delta) -> bytes: ...

    @abstractmethod
    def render_finish(self, finish_event: FinishEvent) -> bytes: ...

    def render_epilogue(self) -> bytes:
        return b""

    def render_error(self, body: JsonObject) -> bytes:
        """Return the last chunk of a failed stream, which replaces the finish and the epilogue."""
        return encode_sse(body)


@dataclass(frozen=True)
class GatewayInfo:
    """The gateway's own properties that a model description may report."""

    version: str
    constraint_worker_count: int


@dataclass(frozen=True)
class GenerationRoute:
    """A POST route that generates text. The server also adds a dry run under /dragoman/explain."""

    request_type: type[RequestModel]
    renderer_type: type[Renderer[Any]]
    summary: str = "Generate a response, streaming or non-streaming."


@dataclass(frozen=True)
class TokenizeRoute[Request: RequestModel]:
    """A POST route that renders the text and tokens of a prompt, without generating."""

    request_type: type[Request]
    render: Callable[[Request, StartEvent, ModelCard], JsonObject | list[JsonObject]]
    summary: str
    detect_dialect: Callable[[Request], str | None] | None = None
    """For a path that several dialects share, returns the name of the one that formats errors."""


@dataclass(frozen=True)
class ModelRoute:
    """Describes the model in the body, in the path parameter `name`, or in `?model=`."""

    render: Callable[[ModelCard, GatewayInfo], JsonObject]
    summary: str
    request_type: type[RequestModel] | None = None
    """The route is a POST if this is set, and a GET otherwise."""


@dataclass(frozen=True)
class ModelListRoute:
    """A GET route that lists the models that the client may use."""

    render: Callable[[list[ModelCard]], JsonObject]
    summary: str


@dataclass(frozen=True)
class StaticRoute:
    """A GET route with a constant body."""

    body: JsonObject
    summary: str


@dataclass(frozen=True)
class HealthRoute:
    """A readiness probe: a GET route that needs no API key."""

    summary: str = "Return 200 if at least one model can be served."


DialectRoute = (
    GenerationRoute | TokenizeRoute[Any] | ModelRoute | ModelListRoute | StaticRoute | HealthRoute
)


@dataclass(frozen=True)
class Dialect:
    """One inbound API. The server derives its routes and their OpenAPI description from this."""

    name: str
    routes: Mapping[str, DialectRoute]
    """By path, in Starlette's syntax."""
    render_error: Callable[[DragomanError], tuple[int, JsonObject]]
    """Returns the HTTP status and the body."""
    rejects_oversized_max_tokens: bool = False
    """Whether `max_tokens` >= the context length is an error. If not, it acts as no limit."""
    path_prefix: str | None = None
    """Unknown paths under this prefix get their 404 in this dialect's error format."""

    @property
    def generation_routes(self) -> dict[str, GenerationRoute]:
        return {
            path: route for path, route in self.routes.items() if isinstance(route, GenerationRoute)
        }
