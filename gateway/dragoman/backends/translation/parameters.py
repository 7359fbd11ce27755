"""The translation step for sampling parameters and other fields that need only a mapping."""

from dataclasses import replace
from operator import attrgetter

from dragoman.backends.translation.context import TranslationContext
from dragoman.backends.translation.target import Target
from dragoman.contract.errors import InvalidRequest, UnsupportedParameter
from dragoman.contract.generation import Generation
from dragoman.contract.grammar_spec import (
    Alternatives,
    FreeText,
    GrammarSpec,
    Ref,
    Regex,
    Repeat,
    Sequence,
)
from dragoman.contract.prompt import TextPrompt
from dragoman.contract.sampling import SamplingParams, canonicalize_stage_order

FALLBACK_PENALTY_WINDOW = 1 << 17
"""The largest penalty window for a model whose context length is unknown."""

_SAMPLING_FIELDS = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "seed", "watermark"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
    *("bias", "allowed_token_ids", "bad_words"),
)
_GENERATION_FIELDS = (
    *("min_tokens", "stop_token_ids", "eos", "skip_special_tokens", "on_length"),
    *("logprobs", "prompt_logprobs", "priority", "prefill_chunk"),
)
_FIELDS = (*_SAMPLING_FIELDS, *_GENERATION_FIELDS)
_get_values = attrgetter(*(f"sampling.{name}" for name in _SAMPLING_FIELDS), *_GENERATION_FIELDS)
_NEUTRAL_VALUES = _get_values(Generation(prompt=TextPrompt(())))


def write_parameters(context: TranslationContext) -> None:
    """Write each parameter that is not neutral to the body."""
    job, generation = context.job, context.generation
    endpoint, target = context.endpoint, context.target
    for name, value, neutral in zip(_FIELDS, _get_values(generation), _NEUTRAL_VALUES, strict=True):
        if value != neutral:
            context.set_parameter(name, value)
    _write_sampler_settings(context, generation.sampling)
    if generation.report_tokens and generation.logprobs is None:
        if endpoint.logprobs_have_token_ids:
            endpoint.parameters["logprobs"].write_value(0, context.body)
            context.generation = replace(generation, logprobs=0)
        else:
            context.add_note("report_tokens", f"returns no tokens on {target.name}")
    # A salt that the gateway derived from the API key is sent only where it is supported.
    if generation.cache_salt and (
        "cache_salt" in endpoint.parameters or "cache_salt" in job.wire_names
    ):
        context.set_parameter("cache_salt", generation.cache_salt)
    if target.profile.supports_reasoning is not False:
        if generation.reasoning_effort is not None:
            context.set_parameter("reasoning_effort", generation.reasoning_effort)
        if generation.max_thinking_tokens is not None:
            context.set_parameter("max_thinking_tokens", generation.max_thinking_tokens)
    elif generation.reasoning_effort not in (None, "none"):
        context.add_note("reasoning_effort", "has no effect: the model does not reason")
    if job.strict and "strict" in endpoint.parameters:
        context.set_parameter("strict", True)
    if not generation.declared_keys_only and "declared_keys_only" in endpoint.parameters:
        context.set_parameter("declared_keys_only", False)
    if job.instance_id in target.worker_ids:
        context.set_parameter("worker", job.instance_id, "instance_id")


def reject_llamacpp_samplers(sampling: SamplingParams, target: Target) -> None:
    """Raise UnsupportedParameter if a sampler that only llama.cpp has is enabled."""
    for name in sampling.native:
        if name != "samplers":
            raise UnsupportedParameter(f"is not supported on {target.name}", field=name)


def can_end_before_min_tokens(generation: Generation) -> bool:
    """Return whether the output may reach a state in which no token but EOS is allowed."""
    if not generation.min_tokens:
        return False
    if generation.callable_tools and not generation.parallel_tool_calls:
        return True
    return generation.grammar is not None and not _is_always_extensible(generation.grammar)


def _is_always_extensible(spec: GrammarSpec) -> bool:
    """Return whether every alternative of `spec` ends with an unbounded repetition."""
    pending_nodes, visited_rules = [spec.start], set()
    while pending_nodes:
        match pending_nodes.pop():
            case Repeat(max=None) | FreeText():
                pass
            case Sequence(items=(*_, node)) | Regex(tree=node, exact=True):
                pending_nodes.append(node)
            case Alternatives(items):
                pending_nodes += items
            case Ref(rule):
                if rule not in visited_rules:
                    visited_rules.add(rule)
                    pending_nodes.append(spec.rules[rule])
            case _:
                return False
    return True


def _write_sampler_settings(context: TranslationContext, sampling: SamplingParams) -> None:
    """Write the penalty scope, the sampler order and llama.cpp's samplers, and check `bias`."""
    endpoint, target = context.endpoint, context.target
    if "penalties" in sampling.order:
        _write_penalty_scope(context, sampling)
    if "order" in endpoint.parameters:
        stages = ["typ_p" if stage == "typical_p" else stage for stage in sampling.order]
        if "temperature" not in stages:
            stages.append("temperature")
        context.set_parameter("order", stages)
    elif len(sampling.order) > 1:
        backend_order = canonicalize_stage_order(
            stage for stage in endpoint.sampler_order if stage in sampling.order
        )
        if backend_order != sampling.order:
            context.add_note("order", f"is {', '.join(backend_order)} on {target.name}")
    if "native" in endpoint.parameters:
        context.body |= sampling.native
    else:
        reject_llamacpp_samplers(sampling, target)
    for bias in sampling.bias:  # llama.cpp silently ignores an id outside its vocabulary.
        vocabulary_size = target.card.vocabulary_size
        if vocabulary_size and isinstance(bias.token, int) and bias.token >= vocabulary_size:
            message = f"must hold ids below {vocabulary_size}, got {bias.token}"
            raise InvalidRequest(message, field="bias")


def _write_penalty_scope(context: TranslationContext, sampling: SamplingParams) -> None:
    endpoint, target = context.endpoint, context.target
    if "penalty_window" in endpoint.parameters:
        # The backend preallocates the window, so an unlimited one is sent as the context length.
        max_window = target.card.context_tokens or FALLBACK_PENALTY_WINDOW
        window = min(sampling.penalty_window or max_window, max_window)
        context.set_parameter("penalty_window", window)
    elif sampling.penalty_window:
        context.add_note("penalty_window", f"is the entire context on {target.name}")
    if sampling.count_scope != endpoint.count_scope:
        verb = "counts" if endpoint.count_scope == "all" else "does not count"
        for field in ("frequency_penalty", "presence_penalty"):
            if getattr(sampling, field):
                context.add_note(field, f"{verb} the prompt on {target.name}")
