"""The OpenAI dialect's route table, error format and model list."""

from dragoman.contract.errors import DragomanError
from dragoman.contract.model_card import ModelCard
from dragoman.dialects.base import Dialect, GenerationRoute, JsonObject, ModelListRoute, ModelRoute
from dragoman.dialects.openai.chat import ChatRenderer, ChatRequest
from dragoman.dialects.openai.completions import CompletionRenderer, CompletionRequest
from dragoman.dialects.openai.responses import ResponsesRenderer, ResponsesRequest

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def _render_error(error: DragomanError) -> tuple[int, JsonObject]:
    default_type = "invalid_request_error" if error.status < 500 else "server_error"
    error_type = _ERROR_TYPES.get(error.status, default_type)
    body = {"message": str(error), "type": error_type, "param": error.field, "code": error.code}
    return error.status, {"error": body}


def _render_model(card: ModelCard) -> JsonObject:
    entry = {"id": card.name, "object": "model", "created": 0, "owned_by": "dragoman"}
    return entry | {"max_model_len": card.context_tokens}


def _render_model_list(cards: list[ModelCard]) -> JsonObject:
    return {"object": "list", "data": [_render_model(card) for card in cards]}


OPENAI = Dialect(
    "openai",
    {
        "/v1/chat/completions": GenerationRoute(ChatRequest, ChatRenderer),
        "/v1/completions": GenerationRoute(CompletionRequest, CompletionRenderer),
        "/v1/responses": GenerationRoute(ResponsesRequest, ResponsesRenderer),
        "/v1/models": ModelListRoute(_render_model_list, "List the models."),
        "/v1/models/{name:path}": ModelRoute(
            lambda card, gateway: _render_model(card), "Describe one model."
        ),
    },
    _render_error,
    rejects_oversized_max_tokens=True,
)
