"""The server under test: discovery, retries and response parsing."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Self

import httpx

from dragoman.backends.adapters.base import PARSE_ERRORS, UpstreamRequest
from dragoman.backends.http.framing import BODY_DECODERS
from dragoman.backends.profiles.prober import ProbeResult, ServedModel
from dragoman.backends.profiles.registry import probe_backend
from dragoman.conformance.case import SetupError
from dragoman.conformance.http_client import HttpClient
from dragoman.conformance.request import CaseRequest
from dragoman.conformance.results import CaseResult, Verdict
from dragoman.contract.errors import (
    BackendFailure,
    ConstraintViolated,
    ContextLengthExceeded,
    DragomanError,
    InvalidRequest,
)
from dragoman.contract.events import Delta, FinishEvent, StartEvent
from dragoman.dialects.response_state import ChoiceState

RETRY_DELAYS_SECONDS = (0.5, 2, 8)
"""The delay before each retry of a request that the server rejected as overloaded."""

_RETRYABLE_STATUSES = (429, 503, 529)
_UNCONSTRAINED_REQUEST = CaseRequest(("Hello",), {"max_tokens": 8, "temperature": 0, "seed": 0})


class RequestFailed(Exception):
    """Ends a case early with `result`, because a request was rejected, failed or inconclusive."""

    def __init__(self, result: CaseResult) -> None:
        self.result = result


@dataclass(frozen=True, slots=True)
class CaseResponse:
    """The finished choices of a response, and a command that reproduces its request."""

    choices: list[ChoiceState]
    curl_command: str

    @property
    def first_choice(self) -> ChoiceState:
        return self.choices[0]


@dataclass(frozen=True, slots=True)
class TargetServer:
    """A probed server and the model to test on it."""

    client: HttpClient
    model: ServedModel
    profile_name: str
    version: str
    is_streaming: bool

    @classmethod
    async def from_probe(cls, client: HttpClient, is_streaming: bool) -> Self:
        """Probe the server and select its model, or raise SetupError.

        An unconstrained request must succeed. Otherwise a server that rejects every request would
        pass, since a rejection is not a failure by default.
        """
        try:
            probe_result = await probe_backend(client, client.config)
            model = _select_model(probe_result, client.config.model)
            server = cls(
                client, model, probe_result.profile_name, probe_result.version, is_streaming
            )
            await server.send_request(_UNCONSTRAINED_REQUEST)
        except DragomanError as error:
            raise SetupError(f"{client.build_url('')} {client.redact_error(error)}") from None
        except RequestFailed as failure:
            message = f"failed a request without a constraint: it {failure.result.detail}"
            raise SetupError(f"{client.build_url('')} {message}") from None
        return server

    def __str__(self) -> str:
        product = f"{self.profile_name} {self.version}".strip()
        return f"{product} with {self.model.card.name} at {self.client.build_url('')}"

    async def send_request(self, request: CaseRequest) -> CaseResponse:
        """Raise RequestFailed, with the verdict REJECTED or ERRORED, unless there is an output."""
        curl_command = None
        try:
            upstream_request = await asyncio.to_thread(
                request.build_upstream_request, self.model, self.is_streaming
            )
            curl_command = self.client.build_curl_command(upstream_request)
            response, data = await self._send_with_retries(upstream_request)
            return CaseResponse(
                _parse_choices(request, upstream_request, response, data), curl_command
            )
        except DragomanError as error:
            is_rejection = isinstance(error, InvalidRequest | ConstraintViolated)
            is_overflow = isinstance(error, ContextLengthExceeded)
            verdict = Verdict.REJECTED if is_rejection and not is_overflow else Verdict.ERRORED
            result = CaseResult(verdict, self.client.redact_error(error), curl_command=curl_command)
            raise RequestFailed(result) from None

    async def _send_with_retries(
        self, upstream_request: UpstreamRequest
    ) -> tuple[httpx.Response, bytes]:
        for delay_seconds in RETRY_DELAYS_SECONDS:
            response, data = await self.client.send_request(
                upstream_request.path, upstream_request.body
            )
            if response.status_code not in _RETRYABLE_STATUSES:
                return response, data
            await asyncio.sleep(delay_seconds)
        return await self.client.send_request(upstream_request.path, upstream_request.body)


def _parse_choices(
    request: CaseRequest, upstream_request: UpstreamRequest, response: httpx.Response, data: bytes
) -> list[ChoiceState]:
    parser, decoder = upstream_request.create_parser(), BODY_DECODERS[upstream_request.framing]()
    choices = defaultdict[int, ChoiceState](
        partial(ChoiceState, request.build_generation(), StartEvent())
    )
    try:
        if response.status_code != 200:
            raise parser.parse_error_response(response.status_code, data)
        parser.parse_headers(response.headers)
        frames = decoder.feed(data) + decoder.flush()
        for event in chain.from_iterable(map(parser.parse_frame, frames)):
            if isinstance(event, Delta):
                choices[event.choice_index].add_delta(event)
            elif isinstance(event, FinishEvent):
                choices[event.choice_index].finish_event = event
    except PARSE_ERRORS:
        raise BackendFailure("sent a malformed response") from None
    except BackendFailure as failure:
        # A Dragoman gateway sends this code when it withholds its backend's invalid output.
        is_withheld = f'"{ConstraintViolated.code}"'.encode() in data
        raise (ConstraintViolated(failure.message) if is_withheld else failure) from None
    if not (choices and all(hasattr(choice, "finish_event") for choice in choices.values())):
        raise BackendFailure("sent a response without a finish reason")
    return list(choices.values())


def _select_model(probe_result: ProbeResult, name: str | None) -> ServedModel:
    """Return the model `name`, or else the server's default if that is known."""
    models_by_name = {model.card.name: model for model in probe_result.models}
    # Among several models, only Dragoman's first is known to be the default.
    has_default = len(models_by_name) == 1 or probe_result.profile_name == "dragoman"
    if name in (None, "default") and models_by_name and has_default:
        return probe_result.models[0]
    if model := models_by_name.get(name or "") or models_by_name.get(f"{name}:latest"):
        return model
    message = f"has no model {name!r}" if name else "needs a --model"
    raise InvalidRequest(f"{message}; it lists {', '.join([*models_by_name][:10]) or 'none'}")
