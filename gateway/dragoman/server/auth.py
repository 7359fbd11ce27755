"""Authentication by API key, and the checks of a browser's origin and host."""

from collections.abc import Mapping
from contextlib import nullcontext
from hashlib import sha256
from hmac import compare_digest
from ipaddress import ip_address

from dragoman.contract.errors import Forbidden, Unauthorized
from dragoman.security.hosts import is_allowed_host, is_loopback_address, parse_host_name
from dragoman.server.process_lock import ProcessLock
from dragoman.server.rate_limit import RateLimiter
from dragoman.server.settings import KEY_VARIABLE, Settings


class Authenticator:
    """Checks a request's host, origin and API key."""

    def __init__(
        self, settings: Settings, worker_count: int = 1, listen_host: str = "127.0.0.1"
    ) -> None:
        lock = ProcessLock() if worker_count > 1 else nullcontext()
        self.rate_limiters = [RateLimiter(key, worker_count, lock) for key in settings.all_keys]
        self._origins = frozenset(settings.origins)
        hosts = [url.partition("://")[2] for url in self._origins] + (settings.allowed_hosts or [])
        self._allowed_hosts = set(map(parse_host_name, hosts)) - {""}
        self._accepts_ip_hosts = not is_loopback_address(listen_host)
        self._accepts_any_host = bool(
            self.rate_limiters
            or "*" in self._origins
            or (self._accepts_ip_hosts and settings.allowed_hosts is None)
        )

    def check_host(self, headers: Mapping[bytes, bytes]) -> None:
        """Reject a `Host` that may come from DNS rebinding, if only loopback protects the port."""
        if not (
            self._accepts_any_host
            or is_allowed_host(headers.get(b"host"), self._allowed_hosts)
            or (self._accepts_ip_hosts and _is_ip_address(headers[b"host"]))
        ):
            host = headers[b"host"][:100].decode("latin-1")
            raise Forbidden(
                f"the `Host` header must be a loopback name while the gateway has no API key, got "
                f"{host!r}: add `http://{host}` to `origins` in its config, or set {KEY_VARIABLE}"
            )

    def authenticate(self, headers: Mapping[bytes, bytes]) -> RateLimiter | None:
        """Return the rate limiter of the client's key, or None if the gateway has no keys."""
        if origin := headers.get(b"origin"):
            self._check_origin(origin.decode("latin-1"), headers.get(b"host", b""))
        if not self.rate_limiters:
            return None
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        secret = bearer if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")
        digest = sha256(secret.strip()).digest()
        if matches := [
            limiter for limiter in self.rate_limiters if compare_digest(limiter.digest, digest)
        ]:
            return matches[0]
        raise Unauthorized("send a valid API key, as `Authorization: Bearer KEY`")

    def _check_origin(self, origin: str, host: bytes) -> None:
        if origin in self._origins or "*" in self._origins:
            return
        # By DNS rebinding any site can be same-origin, so a host name is trusted only with a key.
        is_same_origin = origin.partition("://")[2] == host.decode("latin-1")
        if is_same_origin and (self.rate_limiters or is_allowed_host(host) or _is_ip_address(host)):
            return
        raise Forbidden(
            "pages of this origin may not call the gateway: see `origins` in its config"
        )


def _is_ip_address(host: bytes) -> bool:
    try:
        ip_address(parse_host_name(host.decode("latin-1")))
    except ValueError:
        return False
    return True
