"""Removes credentials and network addresses from text that a backend wrote.

Each pattern starts only at the start of a token, or has bounded length, so the time is linear.
"""

import re
from base64 import b64encode, urlsafe_b64encode
from collections.abc import Callable
from ipaddress import IPv6Address

PLACEHOLDER = "..."
MAX_TEXT_CHARACTERS = 3200
MAX_MESSAGE_CHARACTERS = 400
MIN_QUOTATION_CHARACTERS = 24
_FRAGMENT_CHARACTERS = 8
_QUOTATION_SEARCH_BYTES = 256 << 10
"""At each end of a request body. A search of 16 MiB would block the event loop for 0.5 s."""

# Percent-encoding at any depth, and JSON and Python escapes, of printable ASCII.
_ESCAPE = re.compile(r"(?:%(?:25)*|\\{1,4}(?:u00|x))([2-7][0-9a-fA-F])|\\{1,4}(/)|\\{1,4}[nt]")
_TOKEN = re.compile(r"""[^\s"'`,;()<>\[\]{}]+""")

_TOP_LEVEL_DOMAINS = frozenset(
    """ai app arpa biz cloud cluster com consul corp dev edu example gov home int internal intra
    intranet invalid io lan local localdomain localhost mil net org private run svc tech test xyz
    """.split()  # noqa: SIM905
)
_FILE_EXTENSIONS = frozenset(
    "bin c cc cpp cu gguf go h jinja js json md pt py rs safetensors so ts txt".split()  # noqa: SIM905
)
_QUANTITY_NAME = re.compile(
    r"(?:tokens?|len|length|size|limit|max|min|maximum|minimum|seed|line|code|status|count|id)$"
)
_OBJECT_ID_PREFIXES = ("call_", "chatcmpl-", "msg_", "req_", "resp_", "toolu_")


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def _is_random_token(token: str) -> bool:
    """Return whether `token` has a long run in which letters and digits alternate."""
    return not token.startswith(_OBJECT_ID_PREFIXES) and any(
        len(re.findall(r"[0-9][A-Za-z]|[A-Za-z][0-9]", run)) >= 3
        for run in re.findall(r"[A-Za-z0-9]{16,}", token)
    )


def _is_ipv6_address(text: str) -> bool:
    try:
        IPv6Address(text.lstrip("[").partition("]")[0])
    except ValueError:
        return False
    return _has_digit(text)  # Not `::` in a grammar or a C++ name.


def _is_host_and_port(text: str) -> bool:
    host, _, digits = text.lower().rpartition(":")
    if "." in host and host.rpartition(".")[2] in _FILE_EXTENSIONS:
        return False
    port = int(digits)
    is_likely_port = port in (80, 443) or (port > 1024 and port % 1024 != 0)
    return bool(re.search(r"[.-]", host) or is_likely_port) and not _QUANTITY_NAME.search(host)


def _is_domain_name(name: str) -> bool:
    """Distinguish a host name from a field path, a file name and a model name."""
    *labels, last_label = name.split(".")
    if labels[0] == "body" or last_label in _FILE_EXTENSIONS or not last_label.isalpha():
        return False
    if last_label.lower() in _TOP_LEVEL_DOMAINS:
        return True
    if not last_label.islower() or last_label == "id":
        return False
    if len(last_label) == 2 and len(labels[-1]) > 1:  # A country code.
        return True
    # A private domain. Field paths have underscores, and model names have dots inside numbers.
    if "_" in name or not all(label[0].isalpha() for label in labels):
        return False
    return _has_digit(labels[0]) or (len(labels) > 1 and "-" in name)


def _compile_rule(
    pattern: str, is_sensitive: Callable[[str], object] = bool
) -> tuple[re.Pattern[str], Callable[[str], object]]:
    return re.compile(pattern, re.IGNORECASE | re.ASCII), is_sensitive


_ASSIGNMENT = r"""["']? ?[=:] ?["']?"""
_VALUE = r"""([^\s"'`,;&)}]++)"""
_RULES = (
    # The group of each pattern is replaced if the predicate accepts it.
    _compile_rule(r"""(?<![\w+])([\w+]++://[^\s"'`<>]++)"""),
    _compile_rule(
        rf"(?:\b(?:bearer|basic)[ +]|(?:token|key){_ASSIGNMENT}){_VALUE}",
        lambda value: len(value) >= 8 and _has_digit(value) and not value.isdigit(),
    ),
    _compile_rule(r"\b(?:bearer|basic)[ +]([\w+/=-]{16,})"),
    _compile_rule(
        rf"(?:api[_-]?key|secret|password|passwd|(?:access|auth)_token){_ASSIGNMENT}{_VALUE}"
    ),
    _compile_rule(r"""\b(?:key|token) (?:end|start|beginn?)(?:s|ing) (?:in|with) ["']?([\w-]+)"""),
    # Masked keys: `sk-ab****yz`, `sk-ab...yz` and `...wxyz`.
    _compile_rule(
        r"(?<![\w*•-])([\w-]*+(?:[*•]{3,}+[\w-]*+|(?:\.{3}|…)[\w-]++))",
        lambda value: value.strip("*•"),
    ),
    _compile_rule(
        r"(?<![\w-])((?:sk|pk|rk|hf|gsk|xai|nvapi|pplx|gh[opsu]|glpat|xox[abp])[_-][\w-]{4,}+)",
        lambda value: value.startswith("sk-") or _has_digit(value) or not value.islower(),
    ),
    _compile_rule(r"(?<![\w-])(eyJ[\w-]{8,}+(?:\.[\w-]++)*|(?-i:AKIA|ASIA|AIza)[\w-]{16,})"),
    _compile_rule(r"\b([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})\b"),
    _compile_rule(r"(?<![\w+/-])([\w+/-]{16,}+=*)", _is_random_token),
    _compile_rule(r"(\[[0-9a-f:.]{2,45}(?:%\w{1,16})?\](?::\d+)?)", _is_ipv6_address),
    _compile_rule(r"(?<!\w)([0-9a-f]{0,4}:[0-9a-f:.]{1,40}(?<![.:])(?:%\w+)?)", _is_ipv6_address),
    _compile_rule(r"(?<![a-z0-9])(?<!\d\.)(\d{1,3}(?:\.\d{1,3}){3}(?::\d+)?)(?!\.?\d)"),
    _compile_rule(r"(?<![\w.-])([a-z][\w.-]*+:\d{2,5})(?![\w-]|[.:]\d)", _is_host_and_port),
    _compile_rule(r"(?<![\w-])(?<![\w-]\.)([\w-]++(?:\.[\w-]++)++)", _is_domain_name),
    _compile_rule(rf"\bhost(?:name)?{_ASSIGNMENT}([a-z][\w.-]*)"),
    _compile_rule(
        r"\b(?:host|upstream|server|worker|replica|node|pod|lookup|resolve|enotfound"
        r"""|connect(?:ing|ion)? to) ["']?(?!v\d)([a-z][\w-]*+(?:\.[\w-]++)*+)""",
        lambda name: "." in name or _has_digit(name),
    ),
    _compile_rule(r"\b(localhost|ip(?:-\d{1,3}){4})\b"),
)


class Redactor:
    """Redacts one backend's API key and host, and anything shaped like a credential or a host."""

    def __init__(self, api_key: str | None, host: str) -> None:
        literals = "|".join(re.escape(literal) for literal in (api_key, host) if literal)
        self._literal_pattern = re.compile(rf"(?<![\w-])(?:{literals})(?::\d+)?(?![\w-])")
        self._key_fragments = _list_key_fragments(api_key or "")

    def redact_text(self, text: str, public_text: str = "") -> str:
        """Return `text` on one line, truncated and redacted.

        A part of `public_text`, such as a model name, is never redacted for its shape alone.
        """
        words = text[:MAX_TEXT_CHARACTERS].split()
        if len(text) > MAX_TEXT_CHARACTERS:
            words[-1:] = [PLACEHOLDER]  # No pattern would match a secret that is cut in two.
        text = " ".join(words)
        decoded = _decode_escapes(text)
        redacted = _TOKEN.sub(self._redact_key_token, decoded)
        for pattern, is_sensitive in _RULES:
            for match in reversed(list(pattern.finditer(redacted))):
                if is_sensitive(match[1]) and match[1] not in public_text:
                    redacted = redacted[: match.start(1)] + PLACEHOLDER + redacted[match.end(1) :]
        redacted = self._literal_pattern.sub(PLACEHOLDER, redacted)
        return text if redacted == decoded else redacted

    def _redact_key_token(self, match: re.Match[str]) -> str:
        has_fragment = any(fragment in match[0] for fragment in self._key_fragments)
        return PLACEHOLDER if has_fragment else match[0]


def truncate_message(message: str, request_body: bytes) -> str:
    """Return `message`, cut at the length limit or where it starts to quote `request_body`."""
    message = message[:MAX_MESSAGE_CHARACTERS]
    if len(request_body) > 2 * (size := _QUOTATION_SEARCH_BYTES):
        request_body = request_body[:size] + request_body[-size:]
    for start in range(0, len(message) - MIN_QUOTATION_CHARACTERS + 1, 4):
        if message[start : start + MIN_QUOTATION_CHARACTERS].encode() in request_body:
            return f"{message[:start].rpartition(' ')[0]} {PLACEHOLDER}"
    return message


def _decode_escapes(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1], 16)) if match[1] else match[2] or " ", text)


def _list_key_fragments(api_key: str) -> set[str]:
    """Return substrings that identify the key: its consecutive blocks, its end, and encodings.

    The blocks do not overlap. If every substring matched, a client whose text a backend echoes
    could extend a known prefix one character at a time, by observing what is redacted.
    """
    size, key = _FRAGMENT_CHARACTERS, _decode_escapes(api_key)
    if len(key) < size:
        return set()
    blocks = [key[start : start + size] for start in range(0, len(key) - size + 1, size)]
    # A block of lowercase letters may be a word, as in the placeholder `sk-no-key-required`.
    fragments = {block for block in (*blocks, key[-size:]) if not re.fullmatch("[a-z]+", block)}
    fragments |= {key[:12], key[-12:], api_key.encode()[:size].hex()}
    for offset in range(3):  # Base64 depends on the key's offset in the encoded text, modulo 3.
        groups = api_key.encode()[offset : offset + 6]
        fragments |= {encode(groups).decode() for encode in (b64encode, urlsafe_b64encode)}
    return fragments
