"""The HTTP client, against servers that write raw bytes."""

import asyncio
import ssl
import subprocess
from contextlib import AsyncExitStack, suppress
from math import inf

import pytest

from dragoman.backends.adapters.base import ResponseParser
from dragoman.backends.http import connection
from dragoman.backends.http.client import ConnectError, HttpClient, read_body
from dragoman.contract.errors import BackendFailure
from tests.backends.factories import wait_until

STATUS_LINE = b"HTTP/1.1 200 OK\r\n"
HELLO_RESPONSE = STATUS_LINE + b"Content-Length: 5\r\n\r\nhello"
UNTERMINATED_CHUNKED_RESPONSE = (
    STATUS_LINE + b"Transfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n"
)
CLOSE = None


class RawServer:
    """Sends the next of `responses` for each request on a connection. Each is a list of writes."""

    def __init__(self, *responses):
        self.responses, self.requests = responses, []
        self.connection_count = self.written_bytes = 0

    async def handle_connection(self, reader, writer):
        self.connection_count += 1
        with suppress(OSError, asyncio.IncompleteReadError):
            for response in self.responses:
                self.requests.append(await reader.readuntil(b"\r\n\r\n"))
                for data in response:
                    if data is CLOSE:
                        return writer.close()
                    writer.write(data)
                    await writer.drain()
                    self.written_bytes += len(data)
                    await asyncio.sleep(0.001)
            await reader.read()
        return writer.close()


@pytest.fixture
async def create_client():
    async with AsyncExitStack() as stack:

        async def start(server, url_template="http://127.0.0.1:{}", tls_context=None):
            listener = await asyncio.start_server(
                server.handle_connection, "127.0.0.1", 0, ssl=tls_context
            )
            stack.callback(listener.close)
            client = HttpClient(
                url_template.format(listener.sockets[0].getsockname()[1]),
                "key",
                5,
                ResponseParser.parse_error_response,
            )
            stack.callback(client.close)
            return client

        yield start


@pytest.mark.parametrize(
    "response",
    [
        [HELLO_RESPONSE],
        [bytes([byte]) for byte in UNTERMINATED_CHUNKED_RESPONSE + b"0\r\n\r\n"],
        [b"HTTP/1.0 200 OK\r\n\r\nhel", b"lo", CLOSE],
        [b"HTTP/1.1 103 Early Hints\r\n\r\n", HELLO_RESPONSE],
        [HELLO_RESPONSE + HELLO_RESPONSE],
    ],
)
async def test_body_is_read_in_every_framing(create_client, response):
    client = await create_client(RawServer(response, response))
    assert [await client.fetch_body("/"), await client.fetch_body("/")] == [b"hello", b"hello"]


@pytest.mark.parametrize(
    ("response", "message_pattern"),
    [
        ([CLOSE], "without a response"),
        ([HELLO_RESPONSE[:-1], CLOSE], "before the response was complete"),
        ([UNTERMINATED_CHUNKED_RESPONSE, CLOSE], "before the response was complete"),
        ([STATUS_LINE, CLOSE], "before the response was complete"),
        ([b"SSH-2.0-OpenSSH\r\n"], "not HTTP"),
        ([UNTERMINATED_CHUNKED_RESPONSE, b"zz\r\n"], "not HTTP"),
        ([STATUS_LINE, *[b"X-Padding: %b\r\n" % (b"x" * 9000)] * 9], "not HTTP"),
    ],
)
async def test_incomplete_or_malformed_response_raises(create_client, response, message_pattern):
    with pytest.raises(BackendFailure, match=message_pattern):
        await (await create_client(RawServer(response))).fetch_body("/")


async def test_connection_is_reused_and_replaced_after_server_closes_it(create_client):
    client = await create_client(server := RawServer([HELLO_RESPONSE], [HELLO_RESPONSE], [CLOSE]))
    assert [await client.fetch_body("/") for _ in range(3)] == [b"hello"] * 3
    assert server.connection_count == 2


async def test_connection_is_reused_when_only_last_chunk_is_unread(create_client):
    client = await create_client(
        server := RawServer([UNTERMINATED_CHUNKED_RESPONSE, b"0\r\n\r\n"], [HELLO_RESPONSE])
    )
    (await client.send_request("/")).release()
    await wait_until(lambda: server.written_bytes > len(UNTERMINATED_CHUNKED_RESPONSE))
    await asyncio.sleep(0.05)
    assert (await client.fetch_body("/"), server.connection_count) == (b"hello", 1)


async def test_slow_reader_applies_backpressure(create_client):
    size, block = 64 << 20, b"x" * (1 << 20)
    client = await create_client(
        server := RawServer([STATUS_LINE + b"Content-Length: %d\r\n\r\n" % size, *[block] * 64])
    )
    response = await client.send_request("/")
    await asyncio.sleep(0.2)
    assert server.written_bytes < size / 2
    read_size = len(await response.read(inf))
    assert read_size <= 4 * connection.MAX_BUFFER_BYTES
    assert read_size + len(await read_body(response, size)) == size
    response.release()


async def test_request_has_path_prefix_and_drops_header_with_line_break(create_client):
    client = await create_client(
        server := RawServer([HELLO_RESPONSE]), "http://127.0.0.1:{}/team/v1/"
    )
    (await client.send_request("/v1/models", None, {"a": "1", "b": "2\r\nc: 3"})).release()
    request_line, *lines = server.requests[0].split(b"\r\n")
    assert (request_line, lines[-4:]) == (
        b"GET /team/v1/models HTTP/1.1",
        [b"Authorization: Bearer key", b"a: 1", b"", b""],
    )


async def test_https_requires_trusted_certificate(create_client, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls_context.load_cert_chain(certificate, key)
    client = await create_client(RawServer([HELLO_RESPONSE]), "https://127.0.0.1:{}", tls_context)
    with pytest.raises(ConnectError, match="not trusted"):
        await client.fetch_body("/")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    client = await create_client(RawServer([HELLO_RESPONSE]), "https://127.0.0.1:{}", tls_context)
    assert await client.fetch_body("/") == b"hello"


@pytest.mark.parametrize(
    ("base_path", "path"),
    [
        ("/team", "/team/v1/models"),
        ("/v1beta/openai/", "/v1beta/openai/models"),
        ("/v1/openai", "/v1/openai/models"),
        ("/api/v4", "/api/v4/models"),
        ("/api/v4/v1", "/api/v4/v1/models"),
    ],
)
async def test_base_path_version_replaces_v1(create_client, base_path, path):
    client = await create_client(
        server := RawServer([HELLO_RESPONSE]), "http://127.0.0.1:{}" + base_path
    )
    await client.fetch_body("/v1/models")
    assert server.requests[0].split()[1].decode() == path


async def test_close_ends_a_connection_that_is_still_draining(create_client):
    client = await create_client(RawServer([UNTERMINATED_CHUNKED_RESPONSE]))
    draining = await client.send_request("/")
    draining.release(drain=True)
    client.close()
    assert draining._transport.is_closing()
