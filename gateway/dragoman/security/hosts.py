"""Classifies host names, for the check of the `Host` header that prevents DNS rebinding.

A web page can make its own host name resolve to 127.0.0.1, and then read a local server's responses
as same-origin. The page cannot change the `Host` header, which still has its own name.
"""

import re
from collections.abc import Set
from functools import lru_cache
from ipaddress import ip_address

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::[0-9]*)?")


def parse_host_name(authority: str) -> str:
    """Return the lowercase host of `host[:port]`, or an empty string if it is malformed."""
    match = _AUTHORITY.fullmatch(authority.strip().lower())
    return (match[1] or match[2]).removesuffix(".") if match else ""


def is_loopback_address(host: str) -> bool:
    """Return whether a server that listens on `host` is reachable only from its own machine."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_allowed_host(header: bytes | None, extra_names: Set[str] = frozenset()) -> bool:
    """Return whether the `Host` header is a loopback name or is in `extra_names`.

    A request without the header does not come from a browser, so it is allowed.
    """
    return (
        header is None
        or _is_loopback_header(header)
        or parse_host_name(header.decode("latin-1")) in extra_names
    )


@lru_cache(16)
def _is_loopback_header(header: bytes) -> bool:
    name = parse_host_name(header.decode("latin-1"))
    return is_loopback_address(name) or name.endswith(".localhost")  # Reserved by RFC 6761.
