"""Metamorphic tests that a server applies each sampling and stop parameter.

Each check compares outputs that differ only if the parameter takes effect. Logits depend on the
other sequences in a batch, so the requests are sent sequentially.
"""

import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from dragoman.conformance.request import CaseRequest
from dragoman.conformance.results import CaseResult, Verdict
from dragoman.conformance.target import CaseResponse, RequestFailed, TargetServer
from dragoman.contract.sampling import LogitBias

MAX_SAMPLE_COUNT = 3
TEST_TOKEN_ID = 1000
"""An id that is in every vocabulary, and is unlikely to be the first token of a story."""

_FORCING_BIAS = (LogitBias(TEST_TOKEN_ID, 100),)
_STORY_REQUEST = CaseRequest(("Write a long story about a lighthouse keeper.",))
_GREEDY_REQUEST = _STORY_REQUEST.with_parameters(temperature=0, max_tokens=24)
_RANDOM_REQUEST = _STORY_REQUEST.with_parameters(temperature=2, max_tokens=10)
_SHORT_OUTPUT_REQUEST = CaseRequest(
    ("Say yes.", "Yes.", "Say no.", "No.", "Say yes."), {"temperature": 0, "max_tokens": 24}
)

type SamplingCheck = Callable[[SamplingChecker], Awaitable[CaseResult]]


class SamplingChecker:
    """Runs the checks on one server, and caches the reference outputs that they share."""

    def __init__(self, server: TargetServer, seed: int) -> None:
        self._server, self._seed = server, seed
        self._determinism_cache: dict[str, tuple[bool, CaseResponse]] = {}

    async def run_check(self, check: SamplingCheck) -> CaseResult:
        try:
            return await check(self)
        except RequestFailed as failure:
            return failure.result

    async def check_greedy(self) -> CaseResult:
        is_deterministic, response = await self._test_determinism(_GREEDY_REQUEST)
        return _make_result(is_deterministic, "outputs at temperature 0 differ", response)

    async def check_temperature(self) -> CaseResult:
        is_deterministic, response = await self._test_determinism(_RANDOM_REQUEST)
        message = "outputs at temperature 2 are identical for different seeds"
        return _make_result(not is_deterministic, message, response)

    async def check_seed(self) -> CaseResult:
        is_deterministic, response = await self._test_determinism(_RANDOM_REQUEST, vary_seed=False)
        await self._require_random_sampling()
        message = f"the same seed gave {MAX_SAMPLE_COUNT} different outputs"
        return _make_result(is_deterministic, message, response)

    async def check_single_candidate(self, **parameters: Any) -> CaseResult:
        """Check that `parameters`, which leave one candidate token, make sampling deterministic."""
        request = _RANDOM_REQUEST.with_parameters(**parameters)
        is_deterministic, response = await self._test_determinism(request)
        await self._require_random_sampling()
        message = "outputs differ, although the parameter should leave one candidate token"
        return _make_result(is_deterministic, message, response)

    async def check_output_changes(self, name: str, *values: object) -> CaseResult:
        """Check that at least one of `values` for parameter `name` changes the greedy output."""
        for value in values:
            response = await self._send_request(_GREEDY_REQUEST, **{name: value})
            if has_changed := response.first_choice.text != await self._get_greedy_text():
                break
        return _make_result(has_changed, "does not change the greedy output", response)

    async def check_bad_words(self) -> CaseResult:
        first_words = (await self._get_greedy_text()).split()[:4]
        return await self.check_output_changes("bad_words", tuple(first_words))

    async def check_stop_string(self, word_slice: slice) -> CaseResult:
        """Check a stop string that is `word_slice` of a word in the greedy output.

        The output may end with the stop string, as TGI's does.
        """
        full_text = await self._get_greedy_text()
        word = max(re.findall(r"\w+", full_text)[1:-2], key=len, default="")
        _require_precondition(len(word) >= 4, "the greedy output has no word to stop at")
        response = await self._send_request(_GREEDY_REQUEST, stop=(stop := word[word_slice],))
        prefix, _, suffix = response.first_choice.text.partition(stop)
        has_expected_prefix = prefix.strip() == full_text.partition(stop)[0].strip()
        is_comparable = bool(suffix or full_text.startswith(prefix))
        _require_precondition(is_comparable, "the output diverged from the greedy one", response)
        message = f"continues after {stop!r}" if suffix else f"ends before reaching {stop!r}"
        return _make_result(has_expected_prefix and not suffix, message, response)

    async def check_stop_token(self) -> CaseResult:
        request = _GREEDY_REQUEST.with_parameters(bias=_FORCING_BIAS)
        response = await self._send_request(request, stop_token_ids=(TEST_TOKEN_ID,))
        control = await self._send_request(request)
        _require_precondition(_hit_token_limit(control), "logit_bias cannot force a token", control)
        message = "continues after the stop token, which logit_bias forces"
        return _make_result(not _hit_token_limit(response), message, response)

    async def check_max_tokens(self) -> CaseResult:
        response = await self._send_request(_GREEDY_REQUEST, max_tokens=3)
        choice = response.first_choice
        # The word count gives a lower bound in case the server reports no usage.
        word_count = len(choice.text.split())
        token_count = max(choice.finish_event.usage.completion_tokens, word_count // 2)
        if token_count > 3:
            message = f"generated at least {token_count} tokens with max_tokens 3"
            return _make_result(False, message, response)
        message = "does not report the finish reason `length`"
        return _make_result(_hit_token_limit(response), message, response)

    async def check_eos_suppression(self, *alternatives: dict[str, Any]) -> CaseResult:
        """Check that the first of `alternatives` that the server has fields for suppresses EOS."""
        try:
            response = await self._send_request(_SHORT_OUTPUT_REQUEST, **alternatives[0])
        except RequestFailed as failure:
            was_sent = bool(failure.result.curl_command)
            if alternatives[1:] and not was_sent:
                return await self.check_eos_suppression(*alternatives[1:])
            raise
        control = await self._send_request(_SHORT_OUTPUT_REQUEST)
        message = "the output reaches max_tokens without the parameter"
        _require_precondition(not _hit_token_limit(control), message, control)
        return _make_result(_hit_token_limit(response), "ends before max_tokens", response)

    async def check_choice_count(self) -> CaseResult:
        response = await self._send_request(_RANDOM_REQUEST, choices=2)
        choice_count = len(response.choices)
        return _make_result(choice_count == 2, f"returned {choice_count} of 2 choices", response)

    async def check_logprobs(self) -> CaseResult:
        response = await self._send_request(_GREEDY_REQUEST, max_tokens=3, logprobs=3)
        tokens = response.first_choice.tokens
        logprobs = [candidate.logprob for candidate in tokens[0].top_logprobs] if tokens else []
        valid_logprobs = [logprob for logprob in logprobs if logprob is not None and logprob <= 0]
        message = "the first token does not have 3 valid top logprobs"
        return _make_result(len(logprobs) == len(valid_logprobs) == 3, message, response)

    async def _send_request(self, request: CaseRequest, **parameters: Any) -> CaseResponse:
        request = request.with_parameters(**{"seed": self._seed} | parameters)
        return await self._server.send_request(request)

    async def _test_determinism(
        self, request: CaseRequest, vary_seed: bool = True
    ) -> tuple[bool, CaseResponse]:
        """Return whether any two of MAX_SAMPLE_COUNT outputs are equal, and the last response.

        Two are enough because a prefix-cache hit or a tie between tokens can change one output.
        """
        if (key := f"{request} {vary_seed}") not in self._determinism_cache:
            texts: list[str] = []
            while len(texts) == len(set(texts)) < MAX_SAMPLE_COUNT:
                seed = self._seed + len(texts) if vary_seed else self._seed
                response = await self._send_request(request, seed=seed)
                texts.append(response.first_choice.text)
            self._determinism_cache[key] = len(set(texts)) < len(texts), response
        return self._determinism_cache[key]

    async def _get_greedy_text(self) -> str:
        is_deterministic, response = await self._test_determinism(_GREEDY_REQUEST)
        _require_precondition(is_deterministic, "greedy outputs differ", response)
        return response.first_choice.text

    async def _require_random_sampling(self) -> None:
        is_deterministic, response = await self._test_determinism(_RANDOM_REQUEST)
        _require_precondition(not is_deterministic, "outputs do not vary with the seed", response)


def _hit_token_limit(response: CaseResponse) -> bool:
    return response.first_choice.finish_event.finish_reason == "length"


def _require_precondition(is_met: bool, message: str, response: CaseResponse | None = None) -> None:
    """End the check with an inconclusive result unless `is_met`."""
    if not is_met:
        result = CaseResult(Verdict.TRUNCATED, f"inconclusive: {message}")
        if response:
            result.example, result.curl_command = response.first_choice.text, response.curl_command
        raise RequestFailed(result)


def _make_result(has_passed: bool, failure_message: str, response: CaseResponse) -> CaseResult:
    verdict, detail = (Verdict.ENFORCED, "") if has_passed else (Verdict.VIOLATED, failure_message)
    return CaseResult(verdict, detail, response.first_choice.text, response.curl_command)


def _make_change_check(name: str, *values: object) -> SamplingCheck:
    return lambda checker: checker.check_output_changes(name, *values)


def _make_eos_check(*alternatives: dict[str, Any]) -> SamplingCheck:
    return lambda checker: checker.check_eos_suppression(*alternatives)


SAMPLING_CHECKS: dict[str, SamplingCheck] = {
    "sampling/greedy": SamplingChecker.check_greedy,
    "sampling/temperature": SamplingChecker.check_temperature,
    "sampling/seed": SamplingChecker.check_seed,
    "sampling/top_k": partial(SamplingChecker.check_single_candidate, top_k=1),
    "sampling/top_p": partial(SamplingChecker.check_single_candidate, top_p=1e-5),
    "sampling/min_p": partial(SamplingChecker.check_single_candidate, min_p=0.999),
    "sampling/typical_p": partial(SamplingChecker.check_single_candidate, typical_p=1e-5),
    "sampling/repetition_penalty": _make_change_check("repetition_penalty", 2, 0.5),
    "sampling/frequency_penalty": _make_change_check("frequency_penalty", 2, -2),
    "sampling/presence_penalty": _make_change_check("presence_penalty", 2, -2),
    "sampling/logit_bias": _make_change_check("bias", _FORCING_BIAS),
    "sampling/allowed_token_ids": _make_change_check("allowed_token_ids", (TEST_TOKEN_ID,)),
    "sampling/bad_words": SamplingChecker.check_bad_words,
    "sampling/n": SamplingChecker.check_choice_count,
    "sampling/logprobs": SamplingChecker.check_logprobs,
    "stop/word": partial(SamplingChecker.check_stop_string, word_slice=slice(None)),
    "stop/inside-a-word": partial(SamplingChecker.check_stop_string, word_slice=slice(1, -1)),
    "stop/stop_token_ids": SamplingChecker.check_stop_token,
    "stop/max_tokens": SamplingChecker.check_max_tokens,
    "stop/min_tokens": _make_eos_check({"min_tokens": 24}),
    "stop/ignore_eos": _make_eos_check({"eos": "ignore"}, {"eos": "ban"}),
}
"""The checks by case name."""
