"""The handlers of every dialect's generation routes, and of their dry runs."""

from contextlib import aclosing
from functools import cache
from time import perf_counter

from dragoman.contract.errors import ContextLengthExceeded
from dragoman.contract.events import Delta, FinishEvent, StartEvent
from dragoman.contract.generation import GENERATION_ADAPTER
from dragoman.contract.job import Job
from dragoman.contract.model_card import ModelCard
from dragoman.dialects.base import Dialect, GenerationRoute, JsonObject
from dragoman.dialects.response_state import ResponseState
from dragoman.sandbox.offload import offload_if_large
from dragoman.server.metrics import FIRST_TOKEN, TOKENS
from dragoman.server.request_context import RequestContext
from dragoman.server.state import AppState

_CANDIDATE_BYTES = 64
_get_token_counter = cache(TOKENS.labels)


async def handle_generate(route: GenerationRoute, state: AppState, context: RequestContext) -> None:
    """Parse the request, run its Jobs on the backends, and render their events."""
    request = await state.parse_request(context, route.request_type)
    builder = await state.create_builder(context, request)
    del request  # A large parsed body must not stay in memory for the whole generation.
    settings = builder.settings
    if settings.is_load_only:
        card = state.get_model_card(context, settings.model or context.query_model)
        renderer = route.renderer_type(settings, ResponseState(context.id, card.name))
        return await context.send_json(renderer.render_response())
    jobs = await state.build_jobs(context, builder)
    card = state.get_model_card(context, jobs[0].model)
    _check_max_tokens(jobs[0], card, context.dialect)
    response = ResponseState(context.id, card.name)
    renderer = route.renderer_type(settings, response)

    async with aclosing(state.pool.generate_batch(jobs)) as events:
        for job in jobs:
            start_event = await anext(events)
            assert isinstance(start_event, StartEvent)
            response.start_choices(job.generation, start_event)
            builder.add_notes(start_event.notes)
        context.add_notes_header(builder.notes)

        if is_streaming := settings.stream:
            FIRST_TOKEN.labels(response.model).observe(perf_counter() - context.start_time)
            await context.start_stream(renderer)
            await context.send_chunk(renderer.render_prologue())
        async for event in events:
            if isinstance(event, Delta):
                response.add_delta(event)
                if is_streaming:
                    await context.send_chunk(renderer.render_delta(event))
            elif isinstance(event, FinishEvent):
                response.finish_choice(event)
                if is_streaming:
                    await context.send_chunk(renderer.render_finish(event))

    usage, size_bytes = response.usage, _estimate_token_detail_bytes(response)
    _get_token_counter(response.model, "prompt").inc(usage.prompt_tokens)
    _get_token_counter(response.model, "completion").inc(usage.completion_tokens)
    if is_streaming:
        return await context.end_response(
            await offload_if_large(size_bytes, renderer.render_epilogue)
        )
    context.add_headers(renderer.render_headers())
    return await context.send_rendered(size_bytes, renderer.render_response)


async def handle_explain(route: GenerationRoute, state: AppState, context: RequestContext) -> None:
    """Route and translate the Job of the first prompt, and return the result without sending it."""
    request = await state.parse_request(context, route.request_type)
    builder = await state.create_builder(context, request)
    job, *_ = await state.build_jobs(context, builder)
    card = state.get_model_card(context, job.model)
    _check_max_tokens(job, card, context.dialect)
    dry_run = await state.pool.explain_job(job)
    builder.add_notes(dry_run.notes)
    context.add_notes_header(builder.notes)

    def render_dry_run() -> JsonObject:
        generation = GENERATION_ADAPTER.dump_python(job.generation, mode="json")
        return {
            "model": card.name,
            "generation": generation,
            "grammar": generation["grammar"],
            "backend": dry_run.backend_name,
            "request": {"path": dry_run.path, "body": dry_run.body},
            "notes": list(dict.fromkeys(map(str, builder.notes))),
        }

    await context.send_rendered(job.size_bytes, render_dry_run)


def _estimate_token_detail_bytes(response: ResponseState) -> int:
    """Return the JSON size of the per-token objects, which dominate the time to render."""
    size_bytes = 0
    for choice in response.choices:
        for tokens in (choice.start_event.tokens, choice.tokens):
            if tokens:
                size_bytes += _CANDIDATE_BYTES * len(tokens) * (1 + len(tokens[-1].top_logprobs))
    return size_bytes


def _check_max_tokens(job: Job, card: ModelCard, dialect: Dialect) -> None:
    max_tokens, limit = job.generation.max_tokens, card.context_tokens
    if dialect.rejects_oversized_max_tokens and max_tokens and limit and max_tokens >= limit:
        message = f"must be less than the model's context of {limit} tokens, got {max_tokens}"
        raise ContextLengthExceeded(message, field="max_tokens")
