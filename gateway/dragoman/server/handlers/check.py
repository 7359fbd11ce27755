"""The handler of `/dragoman/check`, which matches texts against a constraint."""

from typing import Annotated

from pydantic import Field

from dragoman.contract.errors import InvalidConstraint, InvalidRequest, RequestTooLarge
from dragoman.dialects.constraint_fields import ConstraintFields, ResponseFormatField
from dragoman.dialects.field_policies import ReadByRoute
from dragoman.dialects.request_model import RequestModel
from dragoman.server.request_context import RequestContext
from dragoman.server.state import AppState

MAX_TEXTS = 1024
MAX_TEXT_CHARACTERS = 1 << 20


class CheckRequest(RequestModel, ConstraintFields):
    """The body of `/dragoman/check`: one constraint, and the texts to match against it."""

    rejects_unknown_fields = True

    grammar: ResponseFormatField = None
    texts: Annotated[list[str], Field(max_length=MAX_TEXTS, fail_fast=True), ReadByRoute()]


async def handle_check(state: AppState, context: RequestContext) -> None:
    request = await state.parse_request(context, CheckRequest)
    builder = await state.create_builder(context, request)
    if not builder.constraints:
        raise InvalidRequest(
            "send one of `guided_json`, `guided_regex`, `guided_choice` and `guided_grammar`"
        )
    if (character_count := sum(map(len, request.texts))) > MAX_TEXT_CHARACTERS:
        limit = f"at most {MAX_TEXT_CHARACTERS} characters in total"
        raise RequestTooLarge(f"may have {limit}, got {character_count}", field="texts")
    compiled = await state.compile_constraints(context, builder)
    [(wire_name, spec)] = builder.unpack_specs(compiled).items()
    builder.add_notes()
    context.add_notes_header(builder.notes)
    try:
        violations = await state.pool.constraints.find_matcher_violations(spec, request.texts)
    except InvalidConstraint as error:
        raise error.with_field(wire_name) from error
    results = [{"accepted": violation is None, "reason": violation} for violation in violations]
    await context.send_json({"results": results})
