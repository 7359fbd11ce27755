"""The last translation step: writes the stop conditions and builds the upstream requests."""

from contextlib import suppress
from dataclasses import replace

from dragoman.backends.adapters.endpoint import UnsupportedValue
from dragoman.backends.translation.context import Translation, TranslationContext
from dragoman.contract.errors import UnsupportedParameter
from dragoman.contract.prompt import ChatPrompt, TextPrompt

MIN_DEFAULT_MAX_TOKENS = 16


def build_requests(context: TranslationContext) -> Translation:
    """Build one request for all choices if the endpoint allows it, and else one per choice."""
    _write_max_tokens(context)
    if context.generation.stop:
        _write_stop_strings(context)
    generation, endpoint, translation = context.generation, context.endpoint, context.translation
    if context.postprocess.is_needed:
        translation.postprocess = context.postprocess
    # A stream has no prompt logprobs.
    is_streaming = generation.prompt_logprobs is None and (
        context.job.is_streaming or endpoint.requires_streaming or _needs_stream_to_stop(context)
    )
    if is_streaming and context.postprocess.scans_stop_strings and endpoint.stream_usage_field:
        context.body[endpoint.stream_usage_field] = True

    choice_count, sampling, requests = generation.choices, generation.sampling, translation.requests
    if choice_count > 1:
        if "choices" in endpoint.parameters and not (sampling.is_greedy or translation.postprocess):
            context.set_parameter("choices", choice_count)
        else:
            generation = replace(generation, choices=1)
    requests.append(endpoint.encode(generation, context.body, is_streaming))
    for choice_index in range(generation.choices, choice_count):
        if sampling.seed is None:
            requests.append(requests[0])
        else:
            endpoint.parameters["seed"].write_value(sampling.seed + choice_index, context.body)
            requests.append(endpoint.encode(generation, context.body, is_streaming))
    return translation


def _write_max_tokens(context: TranslationContext) -> None:
    if (max_tokens := context.generation.max_tokens) is not None:
        # For a limit of 0, the postprocessor discards the one generated token.
        context.set_parameter("max_tokens", max_tokens or 1)
    elif context.endpoint.requires_max_tokens:
        prompt, target = context.generation.prompt, context.target
        if not isinstance(prompt, TextPrompt):
            raise UnsupportedParameter(f"is required by {target.name}", field="max_tokens")
        # Without a token count, the prompt's size in bytes is an upper bound.
        part_sizes = (1 if isinstance(part, int) else len(part.encode()) for part in prompt.parts)
        prompt_tokens = (context.postprocess.prompt_tokens or sum(part_sizes)) + 2
        max_tokens = max(target.context_tokens - prompt_tokens, MIN_DEFAULT_MAX_TOKENS)
        context.set_parameter("max_tokens", max_tokens)
        context.add_note("max_tokens", f"is {max_tokens}, because {target.name} requires a limit")


def _write_stop_strings(context: TranslationContext) -> None:
    """Send the stop strings to the backend if it can apply them, and else scan the output."""
    generation, endpoint, postprocess = context.generation, context.endpoint, context.postprocess
    is_limited_to_answer = context.target.profile.limits_stop_strings_to_answer
    may_reason = not is_limited_to_answer and _may_reason(context)
    postprocess.scans_stop_strings = True
    postprocess.awaits_usage = _can_await_usage(context)
    if (mapping := endpoint.parameters.get("stop")) and not (
        (may_reason and context.expects_reasoning)
        or (generation.callable_tools and not is_limited_to_answer)
        or postprocess.rewrites_text
        or ((generation.keep_stop or generation.grammar) and endpoint.stop_support == "unreported")
    ):
        with suppress(UnsupportedValue):
            mapping.write_value(generation.stop, context.body)
            postprocess.scans_stop_strings = endpoint.stop_support == "unreliable"
            context.translation.assumes_no_reasoning = may_reason
            return
    if may_reason and not generation.grammar:
        # A server without a reasoning parser returns the reasoning as part of the text.
        postprocess.output_format = replace(postprocess.output_format, reasoning_mode="optional")
    name = context.target.name
    if generation.min_tokens:
        context.add_note("min_tokens", f"is counted in the chunks of {name} for stop strings")
    if not postprocess.awaits_usage:
        message = f"is applied by the gateway: usage on {name} is estimated without a token limit"
        context.add_note("stop", message)


def _can_await_usage(context: TranslationContext) -> bool:
    """Return whether to read on after a stop string until the backend reports usage.

    Without a token limit, only an unconstrained chat is likely to end before the context is full.
    """
    job, generation = context.job, context.job.generation
    return bool(
        context.endpoint.stream_usage_field
        or job.strict
        or generation.max_tokens is not None
        or (isinstance(generation.prompt, ChatPrompt) and not generation.grammar)
    )


def _needs_stream_to_stop(context: TranslationContext) -> bool:
    """Return whether the gateway must cancel at a stop string, or find the token that ends it."""
    generation, postprocess = context.generation, context.postprocess
    return postprocess.scans_stop_strings and bool(
        context.endpoint.stream_usage_field
        or not postprocess.awaits_usage
        or generation.min_tokens
        or generation.logprobs is not None
    )


def _may_reason(context: TranslationContext) -> bool:
    """Return whether the output may start with reasoning. A raw prompt's is all answer."""
    is_chat = isinstance(context.generation.prompt, ChatPrompt)
    return is_chat and context.target.profile.supports_reasoning is not False
