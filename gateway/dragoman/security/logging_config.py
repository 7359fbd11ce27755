"""The logging of a server process: text or JSON records that contain no input values.

Dragoman's own log calls pass no input values. Everything else that Python writes to standard error
can have them: tracebacks, warnings, and the records of libraries. Those are sanitized here.
"""

import json
import logging
import re
import sys
import threading
import time
import warnings
from contextvars import ContextVar
from typing import Any

from dragoman.security.tracebacks import describe_exception, format_traceback

log = logging.getLogger(__name__)

REQUEST_ID: ContextVar[str] = ContextVar("request_id", default="")

_LEADING_TEXT = re.compile(r"(?:[\w .,%-]|\(s\))*")


class _SanitizedRecord(logging.LogRecord):
    """A record without input values. As the record factory, it covers libraries' own handlers."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if self.exc_info and (error := self.exc_info[1]) is not None:
            self.exc_info, self.exc_text = None, format_traceback(error)
        package = (self.name or "").partition(".")[0]
        if package not in ("dragoman", "dragoman_engine"):
            self.msg, self.args = self._sanitize_message(package), ()

    def _sanitize_message(self, package: str) -> str:
        if isinstance(self.msg, BaseException):
            return describe_exception(self.msg)
        if package not in ("asyncio", "uvicorn"):
            return f"{self.name} logged a message at {self.pathname}:{self.lineno}"
        # These two write constant text, and then values as `%` arguments or as reprs.
        match = _LEADING_TEXT.match(str(self.msg))
        assert match
        values = iter(self.args or ())

        def format_argument(_: re.Match[str]) -> str:
            return str(value) if isinstance(value := next(values, None), int | float) else "..."

        return re.sub(r"%[\d.]*[a-z]", format_argument, match[0])


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        message, request_id = record.getMessage().strip(), REQUEST_ID.get()
        trace = record.exc_text or ""
        if self._as_json:
            line = {"time": record.created, "level": record.levelname.lower(), "message": message}
            line |= {"request_id": request_id} if request_id else {}
            return json.dumps(line | {"trace": trace} if trace else line)
        # Escape control characters, so that a backend's text cannot forge a line.
        text = message if message.isprintable() else repr(message)[1:-1]
        clock = time.strftime("%H:%M:%S", time.localtime(record.created))
        line_parts = (clock, f"{record.levelname:<7}", request_id and f"[{request_id}]", text)
        return " ".join(filter(None, line_parts)) + (trace and f"\n{trace}")


def configure_logging(level: str = "info", as_json: bool = False) -> None:
    """Send this process's log records, warnings and uncaught exceptions to standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json))
    logging.setLogRecordFactory(_SanitizedRecord)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("dragoman").setLevel(level.upper())
    warnings.showwarning = _log_warning
    sys.excepthook = lambda _, error, __: _log_uncaught_exception(error)
    sys.unraisablehook = lambda event: _log_uncaught_exception(event.exc_value)
    threading.excepthook = lambda event: _log_uncaught_exception(event.exc_value)


def _log_warning(
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    file: object = None,
    line: str | None = None,
) -> None:
    log.warning("%s at %s:%d", category.__name__, filename, lineno)


def _log_uncaught_exception(error: BaseException | None) -> None:
    log.error("uncaught exception", exc_info=error)
