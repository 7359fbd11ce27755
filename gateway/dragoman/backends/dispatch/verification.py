"""Verifies each choice against its constraint and its tools, whichever backend generated it."""

from collections import defaultdict
from functools import partial

from dragoman.backends.dispatch.tool_calls import InvalidToolCall, ToolCallVerifier
from dragoman.backends.metrics import VERIFICATION_FAILURES
from dragoman.backends.translation.target import Target
from dragoman.contract.errors import ConstraintViolated, InvalidConstraint
from dragoman.contract.events import Delta, Event, FinishEvent, StartEvent
from dragoman.contract.generation import Generation
from dragoman.contract.grammar_spec import GrammarSpec


class OutputVerifier:
    """Filters the events of one attempt, so that no unverified output looks complete."""

    def __init__(self, generation: Generation, backend_name: str, target: Target) -> None:
        self._generation, self._backend_name, self._target = generation, backend_name, target
        self._is_constrained = bool(generation.grammar or generation.tools)
        self._text_chunks: defaultdict[int, list[str]] = defaultdict(list)
        self._call_verifiers: dict[int, ToolCallVerifier] = {}
        """By choice index, for the choices that have a tool call."""
        self._client_specs: dict[str, GrammarSpec] = {}
        self.violations: dict[int, ConstraintViolated] = {}
        """The error of each invalid choice, by choice index."""

    def needs_verification(self, events: list[Event]) -> bool:
        """Return False if `verify_events` may be skipped, as for most unconstrained output."""
        if self._is_constrained:
            return True
        for event in events:  # noqa: SIM110  A generator expression is slower, and this runs per token.
            if type(event) is Delta and event.tool_call:
                return True
        return False

    async def verify_events(self, events: list[Event]) -> list[Event]:
        """Return the events that the client may now get. Invalid choices go to `violations`."""
        verified: list[Event] = []
        for event in events:
            if isinstance(event, StartEvent):
                verified.append(event)
                continue
            if (index := event.choice_index) in self.violations:
                continue
            try:
                if isinstance(event, FinishEvent):
                    verified += await self._finish_choice(event)
                    continue
                self._text_chunks[index].append(event.text)
                if event.tool_call or index in self._call_verifiers:
                    verified += await self._get_call_verifier(index).add_delta(event)
                else:
                    verified.append(event)
            except InvalidToolCall as error:
                self._record_violation(index, "tools", error)
            except _InvalidAnswer as error:
                self._record_violation(index, "grammar", error)
        return verified

    def raise_if_invalid(self) -> None:
        for error in self.violations.values():
            raise error

    def _get_call_verifier(self, choice_index: int) -> ToolCallVerifier:
        if choice_index not in self._call_verifiers:
            self._call_verifiers[choice_index] = ToolCallVerifier(
                self._generation,
                partial(self._find_violation, "tools"),
                self._client_specs,
                allows_waiver=not self._target.profile.uses_native_protocol,
            )
        return self._call_verifiers[choice_index]

    def _record_violation(self, choice_index: int, field: str, error: Exception) -> None:
        message = f"was violated by {self._backend_name}: {str(error)[:500]}"
        self.violations[choice_index] = ConstraintViolated(message, field=field)
        VERIFICATION_FAILURES.labels(self._backend_name).inc()

    async def _finish_choice(self, finish: FinishEvent) -> list[Event]:
        """Verify a finished choice, and return its buffered deltas and `finish`.

        If a stop string or stop token left the output incomplete, the reason becomes `length`.
        """
        try:
            return await self._verify_choice(finish)
        except InvalidToolCall, _InvalidAnswer:
            if finish.finish_reason != "stop":
                raise
        finish.finish_reason, finish.stop_reason = "length", None
        return await self._verify_choice(finish)

    async def _verify_choice(self, finish: FinishEvent) -> list[Event]:
        """A truncated output must be a prefix of a valid one. A refusal's text is not verified."""
        is_truncated = finish.finish_reason in ("length", "content_filter")
        text = "".join(self._text_chunks[finish.choice_index])
        calls = self._call_verifiers.get(finish.choice_index)
        if finish.finish_reason != "content_filter":
            if not calls and self._generation.tool_choice == "required":
                # A server returns a truncated call as text. No tool call format starts with a
                # letter or a digit, so any other truncated text may be the start of a call.
                if not is_truncated or text.lstrip()[:1].isalnum():
                    raise InvalidToolCall("a call was required and none was made")
            elif (
                (grammar := self._generation.grammar)
                and (not calls or text.strip())
                and (
                    violation := await self._find_violation("grammar", grammar, text, is_truncated)
                )
            ):
                raise _InvalidAnswer(violation)
        return [*await calls.finish(is_truncated=is_truncated), finish] if calls else [finish]

    async def _find_violation(
        self, field: str, spec: GrammarSpec, text: str, is_truncated: bool
    ) -> str | None:
        constraints = self._target.constraints
        try:
            return await constraints.find_violation(spec, text, is_truncated=is_truncated)
        except InvalidConstraint as error:  # The client's constraint is at fault, not the backend.
            raise type(error)(f"{error.message} on the output", field=field) from error


class _InvalidAnswer(Exception):
    """The message says why a choice's text violates the grammar."""
