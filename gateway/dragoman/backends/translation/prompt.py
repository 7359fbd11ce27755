"""The translation step for the prompt: templating, tokenizing, truncation and the BOS token."""

import asyncio
from dataclasses import replace
from itertools import pairwise

from dragoman.backends.adapters.base import get_single_text
from dragoman.backends.translation.context import TranslationContext
from dragoman.backends.translation.target import Target
from dragoman.contract.errors import UnsupportedParameter
from dragoman.contract.events import StartEvent, Token
from dragoman.contract.prompt import ChatPrompt, ImagePart, Prompt, TextPart, TextPrompt
from dragoman.text.output_format import REASONING_END, REASONING_START, OutputFormat
from dragoman.text.prompt_builder import get_fit_token_limit
from dragoman.text.tool_formats import TOOL_PROMPT_NOTE


def reject_images(prompt: Prompt, target: Target) -> None:
    if isinstance(prompt, ChatPrompt) and prompt.has_images:
        raise UnsupportedParameter(
            f"contains an image, and {target.name} accepts only text", field="prompt"
        )


async def write_prompt(context: TranslationContext) -> None:
    """Convert `context.generation.prompt` to a form that the endpoint accepts."""
    generation, target = context.generation, context.target
    if not context.endpoint.supports_images:
        reject_images(generation.prompt, target)
    token_limit = await _compute_token_limit(context) if generation.truncate else None
    if _needs_preprocessing(context) or (
        token_limit is not None and _should_truncate_locally(context)
    ):
        _use_tokenized_prompt(context, await _tokenize_and_truncate(context, token_limit))
    elif token_limit is not None:
        context.set_parameter("truncate", token_limit)

    if generation.report_prompt and generation.prompt_logprobs is None:
        text = get_single_text(generation.prompt)
        if target.can_tokenize or (text is None and isinstance(generation.prompt, TextPrompt)):
            context.translation.prompt = context.tokenized_prompt or await _tokenize_and_truncate(
                context, token_limit
            )
        else:
            context.translation.prompt = StartEvent(prompt=text)
            missing = "tokens" if text else "prompt"
            context.add_note("report_prompt", f"returns no {missing} on {target.name}")

    if isinstance(prompt := context.generation.prompt, ChatPrompt):
        _write_chat_options(context, prompt)
        _add_image_notes(context, prompt)
    elif (text := get_single_text(prompt)) is not None:
        _handle_bos_token(context, text, prompt.add_special_tokens)


def _needs_preprocessing(context: TranslationContext) -> bool:
    """Return whether the prompt must be templated or tokenized before the endpoint accepts it."""
    prompt, endpoint, target = context.generation.prompt, context.endpoint, context.target
    if isinstance(prompt, ChatPrompt):
        return endpoint is not target.profile.chat
    support = endpoint.prompt_support
    if (text := get_single_text(prompt)) is None:
        has_only_ids = all(isinstance(part, int) for part in prompt.parts)
        return not (support == "mixed" or (support == "ids" and has_only_ids))
    if prompt.add_special_tokens or "add_special_tokens" in endpoint.parameters:
        return False
    # The backend would add a BOS token to a string, so the prompt is sent as ids if possible.
    bos_tokens = target.profile.bos_tokens
    would_add_bos = bool(bos_tokens) and not text.startswith(bos_tokens)
    return would_add_bos and support != "text" and target.can_tokenize


async def _compute_token_limit(context: TranslationContext) -> int | None:
    """Return how many trailing tokens of the prompt to keep, or None to keep all of them."""
    generation, target = context.generation, context.target
    if generation.truncate != "fit":
        return generation.truncate
    if target.can_tokenize:
        tokenized = await _tokenize_tail(context, target.context_tokens)
        limit = get_fit_token_limit(generation, len(tokenized.tokens), target.context_tokens)
    else:  # The prompt's length is unknown, so it is assumed not to fit.
        limit = generation.get_prompt_token_limit(target.context_tokens)
    if limit is not None and not (target.can_tokenize and target.card.context_tokens):
        context.add_note("truncate", f"keeps {limit} tokens on {target.name}, though more may fit")
    return limit


def _should_truncate_locally(context: TranslationContext) -> bool:
    """Return whether the gateway truncates the prompt for an endpoint that cannot.

    A dialect's default does not justify a tokenization round trip or giving up the chat endpoint.
    """
    if "truncate" in context.endpoint.parameters or "truncate" not in context.job.wire_names:
        return False
    return context.target.can_tokenize and context.endpoint is not context.target.profile.chat


async def _tokenize_tail(context: TranslationContext, token_count: int | None) -> StartEvent:
    """Tokenize enough of the prompt's end to show whether it has over `token_count` tokens."""
    truncate = None if token_count is None else token_count + 1
    return await context.target.tokenize_prompt(replace(context.generation, truncate=truncate))


def _decode_tokens(tokens: tuple[Token, ...]) -> str:
    return b"".join([bytes(token.utf8_bytes) for token in tokens]).decode(errors="replace")


async def _tokenize_and_truncate(
    context: TranslationContext, token_limit: int | None
) -> StartEvent:
    tokenized = await _tokenize_tail(context, token_limit)
    context.tokenized_prompt = tokenized
    context.translation.notes += (note for note in tokenized.notes if note != TOOL_PROMPT_NOTE)
    tokenized.notes = ()
    if token_limit is not None and len(tokenized.tokens) > token_limit:
        tokenized.tokens = tokenized.tokens[-token_limit:]
        tokenized.prompt = await asyncio.to_thread(_decode_tokens, tokenized.tokens)
    context.postprocess.prompt_tokens = len(tokenized.tokens)
    return tokenized


def _use_tokenized_prompt(context: TranslationContext, tokenized: StartEvent) -> None:
    """Replace the prompt with its token ids, or with its text if the endpoint accepts no ids."""
    generation, postprocess, text = context.generation, context.postprocess, tokenized.prompt or ""
    is_text_only = context.endpoint.prompt_support == "text"
    token_ids = tuple(token.id for token in tokenized.tokens if token.id is not None)
    parts: tuple[str | int, ...] = (text,) if is_text_only else token_ids
    if isinstance(generation.prompt, ChatPrompt):
        ends_in_reasoning = text.rstrip().endswith(REASONING_START)
        if not (generation.grammar or postprocess.output_format.tool_call_format):
            postprocess.output_format = OutputFormat("started" if ends_in_reasoning else "optional")
        elif ends_in_reasoning:
            # The constraint applies from the first token, so the prompt must close the reasoning.
            parts = (f"{text}\n{REASONING_END}\n\n",)
        generation = replace(generation, reasoning_effort=None)
    elif is_text_only and get_single_text(generation.prompt) is None:
        context.add_note("prompt", f"is sent as text: {context.target.name} accepts no token ids")
    context.generation = replace(generation, prompt=TextPrompt(parts))


def _handle_bos_token(context: TranslationContext, text: str, add_special_tokens: bool) -> None:
    """Keep the backend from adding a BOS token that `text` already has or that is not requested."""
    bos_tokens = context.target.profile.bos_tokens
    leading_bos = next((bos for bos in bos_tokens if text.startswith(bos)), None)
    if leading_bos and "add_special_tokens" not in context.endpoint.parameters:
        prompt = TextPrompt((text.removeprefix(leading_bos),))
        context.generation = replace(context.generation, prompt=prompt)
    elif leading_bos or (bos_tokens and not add_special_tokens):
        context.set_parameter("add_special_tokens", False)


def _add_image_notes(context: TranslationContext, chat: ChatPrompt) -> None:
    """Add a note if the endpoint ignores the `detail` or the position of an image."""
    endpoint, name = context.endpoint, context.target.name
    if not (messages := [message for message in chat.messages if message.image_parts]):
        return
    if not endpoint.supports_image_detail and any(
        part.detail not in (None, "auto") for message in messages for part in message.image_parts
    ):
        context.add_note("prompt", f"has an image with `detail`, which has no effect on {name}")
    if not endpoint.supports_image_after_text and any(
        isinstance(part, TextPart) and isinstance(next_part, ImagePart)
        for message in messages
        for part, next_part in pairwise(message.content)
    ):
        context.add_note("prompt", f"has an image after text, and {name} moves it before the text")


def _write_chat_options(context: TranslationContext, chat: ChatPrompt) -> None:
    """Write the parameters that control the backend's chat template."""
    endpoint, mappings = context.endpoint, context.endpoint.parameters
    if chat.ending == "continue":
        context.set_parameter("continue_final_message", True)
    if chat.ending == "none" or (chat.ending == "continue" and "add_generation_prompt" in mappings):
        context.set_parameter("add_generation_prompt", False)
    if (
        chat.ending == "answer"
        and endpoint.continues_assistant_message
        and chat.messages[-1].role == "assistant"
    ):
        message = f"ends with an assistant message, which {context.target.name} may continue"
        context.add_note("prompt", message)
    if chat.template_options == {"enable_thinking": False} and "template_options" not in mappings:
        context.generation = replace(context.generation, reasoning_effort="none")
    elif chat.template_options:
        context.set_parameter("template_options", chat.template_options)
