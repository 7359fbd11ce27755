"""The handlers that describe the models and the gateway."""

from dragoman import __version__
from dragoman.contract.model_card import MODEL_CARD_ADAPTER
from dragoman.dialects.base import GatewayInfo, ModelListRoute, ModelRoute, StaticRoute
from dragoman.dialects.registry import DIALECTS
from dragoman.sandbox.pool import WORKER_COUNT
from dragoman.server.request_context import RequestContext
from dragoman.server.state import AppState

_GATEWAY_INFO = GatewayInfo(version=__version__, constraint_worker_count=WORKER_COUNT)


async def handle_model(route: ModelRoute, state: AppState, context: RequestContext) -> None:
    if route.request_type:
        request = await state.parse_request(context, route.request_type)
        model = request.get_model_name() or context.query_model
    else:
        model = context.scope["path_params"].get("name", context.query_model)
    await context.send_json(route.render(state.get_model_card(context, model), _GATEWAY_INFO))


async def handle_model_list(
    route: ModelListRoute, state: AppState, context: RequestContext
) -> None:
    await context.send_json(route.render(state.list_model_cards(context)))


async def handle_static(route: StaticRoute, state: AppState, context: RequestContext) -> None:
    await context.send_json(route.body)


async def handle_gateway_info(state: AppState, context: RequestContext) -> None:
    """Identify this server as Dragoman.

    Backend detection needs this route, because Dragoman also answers every other server's probes.
    """
    models = [MODEL_CARD_ADAPTER.dump_python(card) for card in state.list_model_cards(context)]
    await context.send_json(
        {"name": "dragoman", "version": __version__, "dialects": list(DIALECTS), "models": models}
    )
