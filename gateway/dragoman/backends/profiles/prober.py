"""The types and the request cache that detection and discovery use.

Detection identifies a server's profile. Discovery then reads its version, models and limits. Both
send only requests without side effects.
"""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Protocol

from pydantic_core import to_json

from dragoman.backends.http.connection import ServerDisconnected
from dragoman.backends.profiles.profile import Profile
from dragoman.contract.errors import BackendTimeout, DragomanError, Overloaded, Unavailable
from dragoman.contract.model_card import MODEL_CARD_ADAPTER, ModelCard

MAX_MODELS = 1000


class JsonClient(Protocol):
    """The HTTP client of the server that is probed."""

    async def fetch_json(self, path: str, body: bytes | None = None) -> Any:
        """Return the JSON response to a GET, or to a POST of `body`, or raise a DragomanError."""


class ProbeSettings(Protocol):
    """The part of a BackendConfig that a probe reads.

    If `profile` is set, detection is skipped. If `tools` is set, the test for tool support is.
    """

    @property
    def profile(self) -> str | None: ...

    @property
    def tools(self) -> bool | None: ...


@dataclass(frozen=True, slots=True)
class ServedModel:
    """One model of a server, with the profile adjusted for that model."""

    card: ModelCard
    profile: Profile


@dataclass(frozen=True, slots=True)
class ProbeResult:
    """What detection and discovery found on one server."""

    profile_name: str
    version: str
    """Empty if unknown."""
    models: list[ServedModel]
    worker_ids: frozenset[int] = frozenset()
    """The instance ids of the workers behind a Dynamo frontend. A request can select one."""

    def __str__(self) -> str:
        names = ", ".join(model.card.name for model in self.models[:5])
        return f"{f'{self.profile_name} {self.version}'.strip()} with {names or 'no model'}"


class Prober:
    """Sends the requests of one probe. It caches GET responses, which detectors share."""

    def __init__(self, client: JsonClient, settings: ProbeSettings) -> None:
        self.settings = settings
        self.last_error: DragomanError | None = None
        """The most recent error response, for which an empty object was returned."""
        self._client = client
        self._cache: dict[str, dict[str, Any]] = {}

    async def get_json(self, path: str, *, use_cache: bool = True) -> dict[str, Any]:
        """Return the JSON object at `path`, or `{}` after a non-transient error such as 404."""
        if not (use_cache and path in self._cache):
            self._cache[path] = await self._fetch_object(path, None)
        return self._cache[path]

    async def post_json(self, path: str, body: object) -> dict[str, Any]:
        """Return the JSON object of the response, or `{}` after a non-transient error."""
        return await self._fetch_object(path, to_json(body))

    async def list_models(self) -> list[dict[str, Any]]:
        """Return the entries of `/v1/models`. Raise KeyError if the response has no `data`."""
        return list((await self.get_json("/v1/models"))["data"][:MAX_MODELS])

    async def list_model_owners(self) -> set[str]:
        """Return the `owned_by` values of `/v1/models`, in which many servers name themselves."""
        models = (await self.get_json("/v1/models")).get("data")
        return {str(model.get("owned_by")) for model in models or ()}

    async def _fetch_object(self, path: str, body: bytes | None) -> dict[str, Any]:
        try:
            payload = await self._client.fetch_json(path, body)
        except Unavailable, Overloaded, BackendTimeout, ServerDisconnected:
            raise  # The server is loading or busy, which does not show that it lacks the route.
        except DragomanError as error:
            payload, self.last_error = None, error
        return payload if isinstance(payload, dict) else {}


@dataclass(frozen=True, slots=True)
class ProfileSpec:
    """An entry of the profile registry."""

    name: str
    """The value of `profile` in the configuration."""
    profile: Profile
    detect: Callable[[Prober], Awaitable[bool]]
    """Returns whether the server has this profile, given that no earlier entry matched."""
    discover: Callable[[Prober, ProfileSpec], Awaitable[ProbeResult]]


async def discover_listed_models(prober: Prober, spec: ProfileSpec) -> ProbeResult:
    """Discover the models of `/v1/models`, each with the unchanged profile."""
    cards = (
        build_model_card(model["id"], context_tokens=model.get("max_model_len"))
        for model in await prober.list_models()
    )
    return ProbeResult(spec.name, "", [ServedModel(card, spec.profile) for card in cards])


def build_model_card(name: str, **fields: object) -> ModelCard:
    """Validate values that a server reported. The keys of `fields` are ModelCard's JSON names."""
    return MODEL_CARD_ADAPTER.validate_python({"name": name, **fields})


def parse_version(version: object) -> tuple[int, ...]:
    """Return at most the first two numbers in `version`: (0, 11) for `v0.11.2`, () for none."""
    return tuple(int(number) for number in re.findall(r"\d{1,9}", str(version))[:2])
