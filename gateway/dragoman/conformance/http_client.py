"""The HTTP client for one server under test, built on httpx."""

import asyncio
import json
import re
import shlex
from dataclasses import dataclass
from typing import Any

import httpx
from pydantic_core import from_json

from dragoman.backends.adapters.base import ResponseParser, UpstreamRequest
from dragoman.backends.config import BackendConfig
from dragoman.backends.http.client import split_base_path
from dragoman.backends.http.redaction import Redactor
from dragoman.contract.errors import BackendFailure, DragomanError, Unavailable

MAX_RESPONSE_BYTES = 16 << 20
CONNECT_TIMEOUT_SECONDS = 10


def create_httpx_client() -> httpx.AsyncClient:
    """Disable keep-alive, so that a stale connection cannot cause an `errored` verdict."""
    return httpx.AsyncClient(
        timeout=httpx.Timeout(None, connect=CONNECT_TIMEOUT_SECONDS),
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
    )


@dataclass(frozen=True, slots=True)
class HttpClient:
    """Sends requests to one server. The API key appears only in the Authorization header."""

    httpx_client: httpx.AsyncClient
    config: BackendConfig
    timeout_seconds: float

    def build_url(self, path: str) -> str:
        base_url, implied_prefix = split_base_path(str(self.config.url))
        return base_url + path.removeprefix(implied_prefix)

    async def send_request(self, path: str, body: bytes | None) -> tuple[httpx.Response, bytes]:
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if api_key := self.config.api_key:
            headers["Authorization"] = f"Bearer {api_key}"
        method, data = "GET" if body is None else "POST", bytearray()
        try:
            async with (
                asyncio.timeout(self.timeout_seconds),
                self.httpx_client.stream(
                    method, self.build_url(path), content=body, headers=headers
                ) as response,
            ):
                async for chunk in response.aiter_raw():
                    data += chunk
                    if len(data) > MAX_RESPONSE_BYTES:
                        raise BackendFailure(f"sent more than {MAX_RESPONSE_BYTES >> 20} MiB")
        except TimeoutError:
            message = f"sent no complete response within {self.timeout_seconds:g} s"
            raise Unavailable(message) from None
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise Unavailable(f"cannot be reached: {str(error) or 'timed out'}") from None
        except httpx.TransportError as error:
            cause = str(error) or type(error).__name__
            raise BackendFailure(f"closed the connection early: {cause}") from None
        if response.status_code in (401, 403):
            # Unavailable aborts a probe. A 403 must not: proxies return it for unknown routes.
            error_type = Unavailable if response.status_code == 401 else BackendFailure
            raise error_type(
                "rejected the API key" if api_key else "needs an API key: see --key-env"
            )
        return response, bytes(data)

    async def fetch_json(self, path: str, body: bytes | None = None) -> Any:
        """Implement the prober's JsonClient protocol."""
        response, data = await self.send_request(path, body)
        if response.status_code != 200:
            raise ResponseParser.parse_error_response(response.status_code, data)
        try:
            return from_json(data)
        except ValueError:
            raise BackendFailure("sent a response that is not JSON") from None

    def redact_error(self, error: DragomanError) -> str:
        """Remove the key, credentials and host names, since reports are published by CI."""
        assert self.config.url
        return Redactor(self.config.api_key, self.config.url.host or "").redact_text(str(error))

    def build_curl_command(self, request: UpstreamRequest) -> str:
        """Return a command in printable ASCII, which survives terminals, HTML and shells."""
        body = re.sub(r"[^ -~]", lambda match: json.dumps(match[0])[1:-1], request.body.decode())
        url = self.build_url(request.path)
        arguments = ["curl", shlex.quote(url), "-H 'Content-Type: application/json'"]
        if self.config.key_env:
            arguments.append(f'-H "Authorization: Bearer ${self.config.key_env}"')
        return " ".join([*arguments, "-d", shlex.quote(body)])
