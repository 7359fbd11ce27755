"""The errors of a request, each with an HTTP status and a code. Dialects render them."""

from typing import ClassVar, Self


class DragomanError(Exception):
    """An error whose message is safe to send to the client.

    `message` completes a sentence that starts with `field`. Below the dialects, `field` is an
    attribute name of Generation, SamplingParams or Job, which the server maps back to the name
    that the client sent.
    """

    status: ClassVar[int] = 500
    code: ClassVar[str] = "internal_error"

    def __init__(self, message: str, *, field: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.field = field

    def with_field(self, field: str | None) -> Self:
        """Return a copy that has another `field`. Several requests may share one error."""
        return type(self)(self.message, field=field)

    def __str__(self) -> str:
        return f"`{self.field}` {self.message}" if self.field else self.message


class InvalidRequest(DragomanError):
    """The request is malformed, or a value is out of range."""

    status = 400
    code = "invalid_request"


class InvalidConstraint(InvalidRequest):
    """A schema, regex or grammar that is malformed, over a limit or unsatisfiable."""

    code = "invalid_constraint"


class ResourceLimitExceeded(InvalidConstraint):
    """Compiling or evaluating a constraint needs more time, memory or stack than is allowed."""

    code = "resource_limit_exceeded"


class UnsupportedParameter(InvalidRequest):
    """A well-formed request that no backend of the model supports."""

    code = "unsupported"


class ContextLengthExceeded(InvalidRequest):
    """The prompt or the token limit does not fit the model's context."""

    code = "context_length_exceeded"


class Unauthorized(DragomanError):
    """The API key is missing or unknown."""

    status = 401
    code = "invalid_api_key"


class Forbidden(DragomanError):
    """The API key or the browser origin may not use this resource."""

    status = 403
    code = "forbidden"


class NotFound(DragomanError):
    """No route or resource has this path."""

    status = 404
    code = "not_found"


class UnknownModel(NotFound):
    """No served model has this name or alias."""

    code = "model_not_found"


class RequestTooLarge(DragomanError):
    """The request exceeds a size limit."""

    status = 413
    code = "request_too_large"


class Overloaded(DragomanError):
    """A rate, concurrency or queue limit is reached. The client may retry later."""

    status = 429
    code = "overloaded"


class Unavailable(DragomanError):
    """No backend of the model is up."""

    status = 503
    code = "unavailable"


class BackendFailure(DragomanError):
    """A backend returned an error or a malformed response, or dropped the connection."""

    status = 502
    code = "backend_failure"


class BackendTimeout(BackendFailure):
    """A backend exceeded one of the configured timeouts."""

    status = 504
    code = "backend_timeout"


class ConstraintViolated(BackendFailure):
    """A backend's output does not match the request's constraint."""

    code = "constraint_violated"


def get_error_class(code: str) -> type[DragomanError]:
    """Return the error class that has `code`, or BackendFailure if none does."""
    error_classes = [DragomanError]
    for error_class in error_classes:
        if error_class.code == code:
            return error_class
        error_classes += error_class.__subclasses__()
    return BackendFailure
