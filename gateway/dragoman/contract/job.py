"""Job: a Generation with the routing information that only the gateway needs."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dragoman.contract.generation import Generation


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """The unit of work that the backend pool routes, translates and verifies."""

    generation: Generation
    model: str = "default"
    instance_id: int | None = None
    """Pins the job to the backend that has this id."""
    grammar_backend: str | None = None
    """The name of a grammar engine, for backends that have several."""
    strict: bool = False
    """Reject the request if it would otherwise be served with a note."""
    is_streaming: bool = False
    """Events are sent to the client as they arrive, so no retry is possible after the first."""
    wire_names: Mapping[str, str] = field(default_factory=dict)
    """The client's name for each field that it set. Other fields hold the dialect's defaults."""
    headers: Mapping[str, str] = field(default_factory=dict)
    """Forwarded to the backend: the request id and the trace context."""
    size_bytes: int = 0
    """The approximate size as JSON, which decides whether the job is encoded in a thread."""
