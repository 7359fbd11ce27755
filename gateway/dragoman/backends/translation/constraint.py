"""The translation step for the constraint, and for tools that a backend does not support."""

from dataclasses import replace

from dragoman.backends.translation.constraint_encoding import encode_constraint
from dragoman.backends.translation.context import TranslationContext
from dragoman.contract.errors import InvalidConstraint, UnsupportedParameter
from dragoman.contract.generation import Generation
from dragoman.contract.prompt import ChatPrompt
from dragoman.sandbox.offload import offload_if_large
from dragoman.text.output_format import OutputFormat
from dragoman.text.tool_formats import inject_tool_prompt


async def write_constraint(context: TranslationContext) -> None:
    generation = await offload_if_large(context.job.size_bytes, _translate_tools, context)
    name = context.target.name
    field = "tools" if generation.tools else "grammar" if generation.grammar else None
    if not field:
        return
    try:
        encoded = await encode_constraint(generation, context.endpoint, context.target.constraints)
    except InvalidConstraint as error:
        raise error.with_field(field) from error
    if not encoded:
        raise UnsupportedParameter(f"cannot be enforced by {name}", field=field)
    if encoded.language:
        context.set_parameter(encoded.language, encoded.value, field)
    if context.job.grammar_backend:
        context.set_parameter("grammar_backend", context.job.grammar_backend)
    if encoded.unenforced:
        context.translation.is_under_enforced = True
        features = ", ".join(encoded.unenforced)
        context.add_note(field, f"is checked afterwards: {name} does not enforce {features}")
    elif encoded.is_under_approximation:
        context.add_note(field, f"is narrowed to what {name} can enforce")
    if (encoded.is_wrapped or encoded.is_quoted) and generation.logprobs is not None:
        context.add_note("logprobs", f"include the JSON that {name} wraps the output in")
    postprocess = context.postprocess
    postprocess.is_wrapped, postprocess.is_quoted = encoded.is_wrapped, encoded.is_quoted
    if encoded.tool_call_format:
        postprocess.output_format = OutputFormat(tool_call_format=encoded.tool_call_format)


def _translate_tools(context: TranslationContext) -> Generation:
    """Leave the tools to the backend's native support, or inject them into the prompt.

    Return a Generation with the grammar and the tools that the constraint must enforce.
    """
    generation, tool_support = context.generation, context.endpoint.tool_support
    tools, is_call_required = generation.callable_tools, generation.tool_choice == "required"
    is_native = tool_support == "all" or (
        tool_support == "auto" and not (tools and (generation.grammar or is_call_required))
    )
    if tools and is_native:
        grammar = None if is_call_required else generation.grammar
        return replace(generation, tools=(), grammar=grammar)
    if generation.tools:
        context.generation = replace(generation, tools=(), tool_choice="auto", tool_name=None)
    if isinstance(chat := generation.prompt, ChatPrompt) and not is_native:
        if tools or any(message.tool_calls or message.role == "tool" for message in chat.messages):
            context.generation = replace(context.generation, prompt=inject_tool_prompt(chat, tools))
        if tools:
            context.add_note("tools", f"are written into the prompt for {context.target.name}")
    return generation if tools else context.generation
