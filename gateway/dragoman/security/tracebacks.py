"""Formats exceptions without their messages and notes, which can quote a client's input."""

import os
import traceback
from textwrap import indent

_MAX_EXCEPTIONS = 32


class LoggableError(Exception):
    """An exception whose message never has input values, so that logs may include it."""


def format_traceback(error: BaseException) -> str:
    """Return the type and the stack of `error`, of its causes, and of each member of a group."""
    return _format_chain(error, set()).rstrip()


def describe_exception(error: BaseException) -> str:
    """Return the exception's type, and the part of its message that cannot come from input."""
    name = f"{type(error).__module__}.{type(error).__qualname__}".removeprefix("builtins.")
    if isinstance(error, LoggableError):
        return f"{name}: {error}"
    if isinstance(error, OSError) and isinstance(error.errno, int) and 0 < error.errno < 256:
        return f"{name}: {os.strerror(error.errno)}"
    return name


def _format_chain(error: BaseException, visited_ids: set[int]) -> str:
    if id(error) in visited_ids or len(visited_ids) >= _MAX_EXCEPTIONS:
        return ""
    visited_ids.add(id(error))
    text = ""
    cause = error.__cause__ if error.__suppress_context__ else error.__context__
    if cause is not None and (text := _format_chain(cause, visited_ids)):
        text += "\nThe exception above led to this one:\n\n"
    if error.__traceback__:
        text += "Traceback (most recent call last):\n"
        text += "".join(traceback.format_tb(error.__traceback__))
    text += f"{describe_exception(error)}\n"
    for member in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
        text += indent(_format_chain(member, visited_ids), "  | ")
    return text
