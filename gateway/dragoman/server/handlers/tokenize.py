"""The handler of the routes that tokenize, detokenize or apply a chat template."""

import asyncio
from itertools import batched

from pydantic_core import to_json

from dragoman.dialects.base import TokenizeRoute
from dragoman.dialects.registry import DIALECTS
from dragoman.dialects.request_model import RequestModel
from dragoman.server.request_context import RequestContext
from dragoman.server.state import AppState

_SLICE_LENGTH = 4096


async def handle_tokenize[Request: RequestModel](
    route: TokenizeRoute[Request], state: AppState, context: RequestContext
) -> None:
    request = await state.parse_request(context, route.request_type)
    if route.detect_dialect and (dialect_name := route.detect_dialect(request)):
        context.dialect = DIALECTS[dialect_name]
    builder = await state.create_builder(context, request)
    [job] = await state.build_jobs(context, builder)
    card = state.get_model_card(context, job.model)
    start_event = await state.pool.tokenize_prompt(job)
    builder.add_notes(start_event.notes)
    context.add_notes_header(builder.notes)
    body = await asyncio.to_thread(
        lambda: _serialize_in_slices(route.render(request, start_event, card))
    )
    await context.send_response(body, "application/json")


def _serialize_in_slices(value: object) -> bytes:
    """Return `to_json(value)`, from calls that each hold the GIL only briefly."""
    if isinstance(value, dict):
        members = [to_json(key) + b":" + _serialize_in_slices(item) for key, item in value.items()]
        return b"{%b}" % b",".join(members)
    if isinstance(value, list):
        slices = [to_json(batch)[1:-1] for batch in batched(value, _SLICE_LENGTH, strict=False)]
        return b"[%b]" % b",".join(slices)
    return to_json(value)
