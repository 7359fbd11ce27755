"""The HTTP client of one backend: connection pooling and authentication."""

import asyncio
import errno
import re
import ssl
from codecs import BOM_UTF8
from collections.abc import Callable, Mapping
from math import inf
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakSet

from pydantic_core import from_json

from dragoman import __version__
from dragoman.backends.http.connection import Connection, ServerDisconnected
from dragoman.contract.errors import BackendFailure, DragomanError, Overloaded, Unavailable

MAX_FETCH_BYTES = 64 << 20
MAX_ERROR_BODY_BYTES = 64 << 10

ErrorParser = Callable[[int, bytes], DragomanError]
"""Converts the status and body of an error response to an exception."""

_API_VERSION_SUFFIX = re.compile(r"(?<!/)/v\d\w*(/openai)?$")


class ConnectError(Unavailable):
    """No connection to the backend could be established."""


class HttpClient:
    """Sends requests to one base URL over a pool of keep-alive connections."""

    def __init__(
        self, url: str, api_key: str | None, connect_timeout: float, parse_error: ErrorParser
    ) -> None:
        address = urlsplit(url)
        self._ssl_context = ssl.create_default_context() if address.scheme == "https" else None
        self._host = str(address.hostname)
        self._port = address.port or (443 if self._ssl_context else 80)
        self._connect_timeout = connect_timeout
        self._parse_error = parse_error
        self._base_path, self._replaced_prefix = split_base_path(address.path)
        self._default_headers = _format_headers(
            {
                "Host": address.netloc,
                "User-Agent": f"dragoman/{__version__}",
                "Accept-Encoding": "identity",
                "Content-Type": "application/json",
                **({"Authorization": f"Bearer {api_key}"} if api_key else {}),
            }
        )
        self._idle_connections: dict[Connection, None] = {}
        self._connections = WeakSet[Connection]()
        """Also those that are in use, or that are discarding the rest of a response."""

    async def send_request(
        self,
        path: str,
        body: bytes | None = None,
        headers: Mapping[str, str] = {},
        deadline: float = inf,
    ) -> Connection:
        """Send a GET, or a POST of `body`. The returned connection must be released."""
        method, length_header = (
            ("GET", "") if body is None else ("POST", f"Content-Length: {len(body)}\r\n")
        )
        path = path.removeprefix(self._replaced_prefix)
        head = (
            f"{method} {self._base_path}{path} HTTP/1.1\r\n"
            f"{self._default_headers}{length_header}{_format_headers(headers)}\r\n"
        )
        message = head.encode() + (body or b"")
        is_reused = bool(self._idle_connections)
        while True:
            connection = self._idle_connections.popitem()[0] if is_reused else await self._connect()
            try:
                await connection.send_request(message, deadline)
            except BaseException as error:
                connection.close()
                # The server may close an idle connection while the request is in transit.
                if not (is_reused and isinstance(error, ServerDisconnected)):
                    raise
                is_reused = False
            else:
                return connection

    async def fetch_body(
        self, path: str, body: bytes | None = None, parse_error: ErrorParser | None = None
    ) -> bytes:
        """Return the body of a 200 response. `parse_error` overrides the client's error parser."""
        connection = await self.send_request(path, body)
        try:
            if connection.status != 200:
                error_body = await read_body(connection, MAX_ERROR_BODY_BYTES)
                raise (parse_error or self._parse_error)(connection.status, error_body)
            return await read_body(connection, MAX_FETCH_BYTES)
        finally:
            connection.release(drain=False)

    async def fetch_json(
        self, path: str, body: bytes | None = None, parse_error: ErrorParser | None = None
    ) -> Any:
        try:
            return from_json(
                (await self.fetch_body(path, body, parse_error)).removeprefix(BOM_UTF8)
            )
        except ValueError:
            raise BackendFailure("sent a response that is not JSON") from None

    def close(self) -> None:
        for connection in list(self._connections):
            connection.close()

    async def _connect(self) -> Connection:
        try:
            async with asyncio.timeout(self._connect_timeout):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: Connection(self._idle_connections),
                    self._host,
                    self._port,
                    ssl=self._ssl_context,
                )
        # These exceptions contain the address, so `from None` keeps them out of tracebacks too.
        except ssl.SSLCertVerificationError:
            raise ConnectError("has a certificate that is not trusted") from None
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise Overloaded("was not called: the gateway is out of file descriptors") from None
            raise ConnectError("cannot be reached") from None
        self._connections.add(connection)
        return connection


def split_base_path(base: str) -> tuple[str, str]:
    """Return the prefix to add to each request path, and the prefix to remove from it first.

    A base that ends in its own API version, such as `/v1beta/openai`, replaces `/v1`.
    """
    base = base.rstrip("/")
    if base.endswith("/v1"):
        return base.removesuffix("/v1"), ""
    return base, "/v1" if _API_VERSION_SUFFIX.search(base) else ""


async def read_body(connection: Connection, max_bytes: int, deadline: float = inf) -> bytes:
    """Return the response body, truncated to `max_bytes`."""
    body = bytearray()
    while len(body) < max_bytes and not connection.is_at_end:
        body += await connection.read(deadline)
    return bytes(body[:max_bytes])


def _format_headers(headers: Mapping[str, str]) -> str:
    """Serialize `headers`, omitting values with control characters (header injection)."""
    return "".join(
        [f"{name}: {value}\r\n" for name, value in headers.items() if value.isprintable()]
    )
