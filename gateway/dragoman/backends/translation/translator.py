"""Translates a job for one target. Each field is encoded, emulated, noted or rejected."""

from dragoman.backends.adapters import engine
from dragoman.backends.adapters.endpoint import EndpointCapabilities
from dragoman.backends.translation.constraint import write_constraint
from dragoman.backends.translation.context import Translation, TranslationContext
from dragoman.backends.translation.parameters import (
    can_end_before_min_tokens,
    reject_llamacpp_samplers,
    write_parameters,
)
from dragoman.backends.translation.prompt import reject_images, write_prompt
from dragoman.backends.translation.requests import build_requests
from dragoman.backends.translation.target import Target
from dragoman.contract.errors import UnsupportedParameter
from dragoman.contract.events import Note
from dragoman.contract.job import Job
from dragoman.contract.prompt import ChatPrompt, Prompt
from dragoman.sandbox.offload import offload_if_large


async def translate_job(
    job: Job, target: Target, *, expects_reasoning: bool = False
) -> Translation:
    """Translate `job` for the first endpoint that supports it, or raise the first one's error.

    `expects_reasoning` says that the model reasons although its profile does not report that.
    """
    if target.profile.uses_native_protocol:
        translation = await offload_if_large(job.size_bytes, _translate_for_engine, job, target)
    else:
        errors = []
        for endpoint in _select_endpoints(job.generation.prompt, target):
            try:
                context = TranslationContext(job, target, endpoint, expects_reasoning)
                await write_constraint(context)
                await write_prompt(context)
                translation = await offload_if_large(job.size_bytes, _encode_requests, context)
                break
            except UnsupportedParameter as error:
                errors.append(error)
        else:
            raise errors[0]
    if can_end_before_min_tokens(job.generation):
        message = "is not reached if the constraint or a tool call ends the output earlier"
        translation.notes.append(Note("min_tokens", message))
    if job.strict and translation.notes:
        raise translation.notes[0].to_error()
    return translation


def _encode_requests(context: TranslationContext) -> Translation:
    write_parameters(context)
    return build_requests(context)


def _translate_for_engine(job: Job, target: Target) -> Translation:
    reject_llamacpp_samplers(job.generation.sampling, target)
    reject_images(job.generation.prompt, target)
    notes = []
    if job.grammar_backend not in (None, "auto", "guidance", "llguidance"):
        notes.append(Note("grammar_backend", f"has no effect: {target.name} runs llguidance"))
    return Translation([engine.encode_request(job.generation)], notes)


def _select_endpoints(prompt: Prompt, target: Target) -> tuple[EndpointCapabilities, ...]:
    """Return the endpoints that can accept `prompt`, in order of preference.

    A text endpoint often supports more parameters, and accepts a chat once it is templated.
    """
    chat, text = target.profile.chat, target.profile.text
    if not (isinstance(prompt, ChatPrompt) and chat):
        if not text:
            message = f"needs a text completion endpoint, and {target.name} has none"
            raise UnsupportedParameter(message, field="prompt")
        return (text,)
    if not (text and target.can_tokenize):
        return (chat,)
    ends_with_assistant = prompt.messages[-1].role == "assistant"
    if chat.continues_assistant_message and target.tokenizer and ends_with_assistant:
        return text, chat
    return chat, text
