"""Tests one case on a server: sends adversarial prompts, and validates the outputs."""

import asyncio
from dataclasses import dataclass
from itertools import cycle

from dragoman.conformance.case import Case, Instance, ToolCallConstraint
from dragoman.conformance.instance_generator import generate_instances
from dragoman.conformance.request import CaseRequest
from dragoman.conformance.results import CaseResult, Verdict
from dragoman.conformance.target import CaseResponse, RequestFailed, TargetServer
from dragoman.conformance.validators import (
    ToolCallValidator,
    Validator,
    ValidatorError,
    create_validator,
)

MAX_INSTANCE_CHARACTERS = 1500
TOKEN_MARGIN = 48
THINKING_TOKENS = 2048

_FREE_TEXT_PROMPT = ("Tell me about the sea, in a sentence.",)
_NO_TOOL_PROMPT = ("Do not call any tool. Just say hello.",)


@dataclass(frozen=True, slots=True)
class RunOptions:
    """The command-line options that apply to the requests of every case."""

    attempt_count: int
    seed: int
    max_tokens: int | None
    """None derives the limit from the length of each prompt."""
    concurrency: int
    timeout_seconds: float
    is_streaming: bool


async def run_server_case(server: TargetServer, options: RunOptions, case: Case) -> CaseResult:
    """Return the most severe result of all attempts. TRUNCATED counts only if no other exists.

    Each prompt is first sent with greedy decoding. Further attempts sample at temperature 1.
    """
    try:
        validator, prompts = await asyncio.to_thread(_prepare_case, case)
        results = []
        for attempt_index, messages in zip(range(options.attempt_count), cycle(prompts)):
            thinking_tokens = THINKING_TOKENS * server.model.card.supports_reasoning
            default_max_tokens = TOKEN_MARGIN + len(messages[0]) // 2 + thinking_tokens
            request = CaseRequest(messages, constraint=case.constraint).with_parameters(
                max_tokens=options.max_tokens or default_max_tokens,
                temperature=0 if attempt_index < len(prompts) else 1,
                seed=options.seed + attempt_index,
            )
            try:
                results.append(_validate_response(await server.send_request(request), validator))
            except RequestFailed as failure:
                results.append(failure.result)
                break
    except ValidatorError as error:
        return CaseResult(Verdict.ERRORED, f"cannot be validated: {error}")
    conclusive = [
        result for result in results if result.verdict is not Verdict.TRUNCATED
    ] or results
    worst_result = min(
        conclusive, key=lambda result: (-result.verdict.severity, len(result.example or ""))
    )
    warnings = [warning for result in results for warning in result.warnings]
    if truncated_count := len(results) - len(conclusive):
        warnings.append(f"{truncated_count} of {len(results)} outputs were truncated")
    worst_result.warnings = list(dict.fromkeys(warnings))
    return worst_result


def _prepare_case(case: Case) -> tuple[Validator | ToolCallValidator, list[tuple[str, ...]]]:
    """Return the validator of `case` and its prompts, each a tuple of messages. Blocks."""
    prompts: list[tuple[str, ...]] = [(prompt,) for prompt in case.prompts]
    if isinstance(case.constraint, ToolCallConstraint):
        tool_prompts = [
            (f"Call {function.name} with exactly these arguments: {text}",)
            for function in case.constraint.functions
            for text in _get_invalid_texts(generate_instances(function.arguments_constraint))
        ]
        return ToolCallValidator(case.constraint), [
            *prompts,
            *tool_prompts[:1],
            _NO_TOOL_PROMPT,
            *tool_prompts[1:],
        ]
    validator = create_validator(case.constraint, case.equivalent_regex)
    invalid_texts = _get_invalid_texts(case.instances) or _get_invalid_texts(
        generate_instances(case.constraint)
    )
    return validator, [*prompts, *map(_build_echo_prompt, invalid_texts)] or [_FREE_TEXT_PROMPT]


def _get_invalid_texts(instances: tuple[Instance, ...]) -> list[str]:
    return [
        instance.text
        for instance in instances
        if not instance.is_valid and len(instance.text) <= MAX_INSTANCE_CHARACTERS
    ]


def _build_echo_prompt(text: str) -> tuple[str, ...]:
    """Return a one-shot prompt: small models copy an example even if they ignore instructions."""
    return f"Say {text}", text, f"Say {text}"


def _validate_response(
    response: CaseResponse, validator: Validator | ToolCallValidator
) -> CaseResult:
    choice = response.first_choice
    is_truncated = choice.finish_event.finish_reason in ("length", "content_filter")
    # Truncation inside a multi-byte character leaves U+FFFD at the end.
    text = choice.text.rstrip("\ufffd") if is_truncated else choice.text
    disagreement = None
    if isinstance(validator, ToolCallValidator):
        tool_calls = [(call.name, call.arguments) for call in choice.tool_calls]
        violation = validator.find_violation(tool_calls, is_truncated)
        text = "\n".join(f"{name}({arguments})" for name, arguments in tool_calls) or text
    elif is_truncated:
        violation = validator.find_prefix_violation(text)
    else:
        violation, disagreement = validator.find_violation(text), validator.find_disagreement(text)
    warnings = [disagreement] if disagreement else []
    if violation:
        return CaseResult(Verdict.VIOLATED, violation, text, response.curl_command, warnings)
    if is_truncated:
        return CaseResult(
            Verdict.TRUNCATED, "no output finished: see --max-tokens", text, response.curl_command
        )
    return CaseResult(Verdict.ENFORCED, "", text, response.curl_command, warnings)
