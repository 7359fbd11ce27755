"""Field policies: annotations that say what a request field does to the RequestBuilder.

    max_new_tokens: Annotated[PositiveInt | None, MapsTo("max_tokens")] = None

A policy's `apply_value` runs only if the field's value is not null.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from dragoman.contract.errors import UnsupportedParameter
from dragoman.contract.events import Note
from dragoman.dialects.request_builder import RequestBuilder
from dragoman.dialects.validation_errors import format_value


@dataclass(frozen=True)
class MapsTo:
    """The field sets the attribute `target` of the request's RequestSettings to `convert(value)`.

    `convert` may raise a ValueError whose message continues a sentence that starts with the
    field's name, such as "must be positive".
    """

    target: str
    convert: Callable[[Any], Any] = lambda value: value

    def apply_value(self, builder: RequestBuilder, value: Any, wire_name: str) -> None:
        builder.set_value(self.target, self.convert(value), wire_name)


class AppendsTo(MapsTo):
    """The field extends `target`, a tuple or a dict that several fields contribute to."""

    def apply_value(self, builder: RequestBuilder, value: Any, wire_name: str) -> None:
        builder.merge_value(self.target, self.convert(value), wire_name)


class MapsToIfTruthy(MapsTo):
    """The field sets `target` only if its value is truthy, or is the empty schema `{}`."""

    def apply_value(self, builder: RequestBuilder, value: Any, wire_name: str) -> None:
        if value or value == {}:
            super().apply_value(builder, value, wire_name)


@dataclass(frozen=True)
class Rejected:
    """No backend supports the field.

    Only `neutral_value` is accepted or, if that is None, any falsy value.
    """

    reason: str
    neutral_value: Any = None

    def apply_value(self, builder: RequestBuilder, value: Any, wire_name: str) -> None:
        if value != self.neutral_value and (value or self.neutral_value is not None):
            message = f"is not supported: {self.reason}; got {format_value(value)}"
            raise UnsupportedParameter(message, field=wire_name)


@dataclass(frozen=True)
class IgnoredWithNote:
    """The field is not supported, but the response is still usable without it."""

    message: str
    neutral_value: Any = None

    def apply_value(self, builder: RequestBuilder, value: Any, wire_name: str) -> None:
        if value and value != self.neutral_value:
            builder.notes.append(Note(wire_name, self.message))


@dataclass(frozen=True)
class IgnoredSilently:
    """The field does not affect the output."""

    def apply_value(self, builder: RequestBuilder, value: Any, wire_name: str) -> None:
        pass


@dataclass(frozen=True)
class ReadByRoute:
    """The field is not a setting: the route's own code reads it from the request model."""

    def apply_value(self, builder: RequestBuilder, value: Any, wire_name: str) -> None:
        pass


FieldPolicy = MapsTo | Rejected | IgnoredWithNote | IgnoredSilently | ReadByRoute
Ignored = Annotated[Any, IgnoredSilently()]
