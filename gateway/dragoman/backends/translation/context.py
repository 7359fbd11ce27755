"""The mutable state of one translation, and its result."""

from dataclasses import dataclass

from dragoman.backends.adapters.base import UpstreamRequest
from dragoman.backends.adapters.endpoint import EndpointCapabilities, UnsupportedValue
from dragoman.backends.translation.postprocess import PostprocessOptions
from dragoman.backends.translation.target import Target
from dragoman.contract.errors import UnsupportedParameter
from dragoman.contract.events import Note, StartEvent
from dragoman.contract.job import Job

_HINT_FIELDS = {"priority", "prefill_chunk", "grammar_backend"}
"""Fields that affect only performance."""
_DIALECT_DEFAULT_FIELDS = {
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "truncate",
    "add_special_tokens",
}
"""Fields that a dialect's defaults may set although the client did not."""


@dataclass(slots=True)
class Translation:
    """The upstream requests of a job on one target, and how to process their responses."""

    requests: list[UpstreamRequest]
    """One request for all choices, or one per choice."""
    notes: list[Note]
    postprocess: PostprocessOptions | None = None
    prompt: StartEvent | None = None
    """The prompt to report to the client, if the backend's response does not include it."""
    is_under_enforced: bool = False
    """The backend may generate output that violates the constraint."""
    assumes_no_reasoning: bool = False
    """The backend applies the stop strings, which is wrong if the output starts with reasoning."""


class TranslationContext:
    """The state that the steps of translating `job` for one endpoint of `target` share."""

    def __init__(
        self, job: Job, target: Target, endpoint: EndpointCapabilities, expects_reasoning: bool
    ) -> None:
        self.expects_reasoning = expects_reasoning or bool(target.profile.supports_reasoning)
        self.job, self.target, self.endpoint = job, target, endpoint
        self.generation = job.generation
        """The Generation for the backend. A step removes or rewrites the fields it emulates."""
        self.body = {"model": target.card.name, **endpoint.neutral_body}
        self.postprocess = PostprocessOptions(job.generation)
        self.translation = Translation([], [])
        self.tokenized_prompt: StartEvent | None = None
        """Set once a step has tokenized the prompt."""

    def add_note(self, field: str, message: str) -> None:
        self.translation.notes.append(Note(field, message))

    def set_parameter(self, name: str, value: object, field: str | None = None) -> None:
        """Write the parameter `name` to the body. Errors and notes name `field`, or else `name`.

        If the endpoint does not support the value, raise UnsupportedParameter. A performance hint
        or a dialect's default is omitted with a note instead.
        """
        field = field or name
        try:
            if not (mapping := self.endpoint.parameters.get(name)):
                raise UnsupportedValue("is not supported")
            mapping.write_value(value, self.body)
        except UnsupportedValue as error:
            message = f"{error} on {self.target.name}"
            is_default = field in _DIALECT_DEFAULT_FIELDS and field not in self.job.wire_names
            if not (field in _HINT_FIELDS or is_default):
                raise UnsupportedParameter(message, field=field) from None
            self.add_note(field, f"{message}, and is omitted")
        else:
            if mapping.note:
                self.add_note(field, f"{mapping.note} on {self.target.name}")
