"""The capabilities and parameter mappings of one generation endpoint of a backend, as data."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

from dragoman.backends.adapters.base import UpstreamRequest
from dragoman.contract.events import StartEvent
from dragoman.contract.generation import Generation
from dragoman.contract.prompt import Prompt
from dragoman.contract.sampling import SamplerStage
from dragoman.grammar.emitters.schema_subset import SchemaCapabilities

FlatBody = dict[str, Any]
"""A request body with dotted keys: `options.top_k` is the key `top_k` of the object `options`."""

PostJson = Callable[[str, object], Awaitable[Any]]
"""POSTs a body to a path of a backend, and returns the parsed JSON response."""
RemoteTokenizer = Callable[[PostJson, str, Prompt], Awaitable[StartEvent]]
"""Templates and tokenizes a prompt on a backend, for the model with the given name."""

StopSupport = Literal["reported", "unreported", "unreliable"]
"""How an endpoint handles stop strings.

- `reported`: it stops, and reports which string matched.
- `unreported`: it stops, and does not report which string matched.
- `unreliable`: it misses some matches, and leaves the matched string in the output.
"""
ToolSupport = Literal["none", "auto", "all"]
"""The values of `tool_choice` that an endpoint supports natively."""

OMIT = sentinel("OMIT")

CONSTRAINT_LANGUAGES = frozenset({"json", "any_object", "json_hint", "regex", "gbnf", "lark"})
"""The parameters that carry a constraint. `json_hint` is a schema that is shown, not enforced."""

DEFAULT_SAMPLER_ORDER: tuple[SamplerStage, ...] = (
    "penalties",
    "temperature",
    "min_p",
    "top_k",
    "top_p",
    "typical_p",
)


class UnsupportedValue(Exception):
    """A backend does not support a parameter's value. The message follows the parameter's name."""


@dataclass(frozen=True, slots=True)
class ParameterMapping:
    """How one parameter is written to a backend's request body."""

    path: str | None
    """The key in the FlatBody. None if the value itself is not sent."""
    neutral_value: object = OMIT
    """Sent if the parameter is neutral, to override the server's default."""
    encode: Callable[[Any], object] | None = None
    """Converts the value, or raises UnsupportedValue. A result of None is not sent."""
    extra_fields: Mapping[str, object] = field(default_factory=dict)
    """Sent together with a value."""
    note: str | None = None
    """How the backend's semantics differ from Dragoman's. It is reported to the client."""

    def write_value(self, value: object, body: FlatBody) -> None:
        encoded_value = self.encode(value) if self.encode else value
        body.update(self.extra_fields)
        if self.path and encoded_value is not None:
            body[self.path] = encoded_value


@dataclass(frozen=True, eq=False, kw_only=True)
class EndpointCapabilities:
    """What one generation endpoint supports, and how to build a request for it."""

    encode: Callable[[Generation, FlatBody, bool], UpstreamRequest]
    """An adapter's `encode_request(generation, flat_body, is_streaming)`, which adds the prompt."""
    parameters: Mapping[str, ParameterMapping]
    """Keyed by the parameter's canonical name, and for a constraint by its language."""
    fixed_fields: Mapping[str, object] = field(default_factory=dict)
    """Sent in every request."""
    schema_capabilities: SchemaCapabilities | None = None
    """The subset of JSON Schema that the endpoint enforces. None means all of it."""

    sampler_order: tuple[SamplerStage, ...] = DEFAULT_SAMPLER_ORDER
    count_scope: Literal["output", "all"] = "output"
    """The tokens that the frequency and presence penalties count, as in SamplingParams."""
    stop_support: StopSupport = "unreported"
    stream_usage_field: str | None = None
    """The key in the FlatBody that requests the cumulative usage in every chunk of a stream."""
    tool_support: ToolSupport = "none"
    prompt_support: Literal["text", "ids", "mixed"] = "text"
    """What a raw prompt may be: a string; also a list of token ids; also a mix of the two."""
    supports_images: bool = False
    supports_image_detail: bool = True
    supports_image_after_text: bool = True
    """If false, it renders all of a message's images before the message's text."""
    continues_assistant_message: bool = False
    """It always continues a final assistant message, instead of starting a new turn."""
    requires_streaming: bool = False
    """Its non-streaming responses are less accurate than its streams, so they are never used."""
    requires_max_tokens: bool = False
    logprobs_have_token_ids: bool = False

    @cached_property
    def constraint_languages(self) -> frozenset[str]:
        return CONSTRAINT_LANGUAGES.intersection(self.parameters)

    @cached_property
    def neutral_body(self) -> FlatBody:
        """The body of a request in which every parameter is neutral."""
        neutral_values = {
            mapping.path: mapping.neutral_value
            for mapping in self.parameters.values()
            if mapping.path
        }
        body = {path: value for path, value in neutral_values.items() if value is not OMIT}
        return body | dict(self.fixed_fields)

    def with_parameters(
        self, overrides: Mapping[str, ParameterMapping], *, without: Collection[str] = ()
    ) -> Self:
        """Return a copy with `overrides` added to `parameters` and the names `without` removed."""
        merged = {**self.parameters, **overrides}
        parameters = {name: mapping for name, mapping in merged.items() if name not in without}
        return replace(self, parameters=parameters)


def unflatten_body(flat_body: FlatBody) -> dict[str, Any]:
    """Convert dotted keys to nested objects."""
    body: dict[str, Any] = {}
    for path, value in flat_body.items():
        if "." not in path:
            body[path] = value
            continue
        *parent_keys, key = path.split(".")
        parent = body
        for parent_key in parent_keys:
            parent = parent.setdefault(parent_key, {})
        parent[key] = value
    return body
