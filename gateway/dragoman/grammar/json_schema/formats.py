"""Regexes for the standard `format` values. They omit a few rare valid forms."""

from dataclasses import dataclass
from functools import cached_property

from dragoman.contract.grammar_spec import Node
from dragoman.grammar.ir import make_intersection
from dragoman.grammar.json_schema.subschema import Subschema
from dragoman.grammar.regex.compiler import parse_regex


@dataclass
class StringFormat:
    """A format, as the intersection of `patterns`."""

    name: str
    patterns: tuple[str, ...]
    is_sound: bool = True
    """False if the patterns also match invalid strings, so that a guard is required."""

    @cached_property
    def tree(self) -> Node:
        return make_intersection(*(parse_regex(pattern).tree for pattern in self.patterns))

    @cached_property
    def schema(self) -> Subschema:
        return Subschema({"format": self.name})


_HEX = "[0-9a-fA-F]"
_LEAP_YEAR = r"(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_MONTH_DAY = (
    r"(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
)
_DATE = rf"(?:(?:[1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])-(?:{_MONTH_DAY})|{_LEAP_YEAR}-02-29)"
_HOUR_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOUR_MINUTE}:[0-5]\d(?:\.\d{{1,12}})?(?:[Zz]|[+-]{_HOUR_MINUTE})"
_DIGITS = r"\d{1,12}"
_DURATION_TIME = (
    rf"T(?:{_DIGITS}H(?:{_DIGITS}M(?:{_DIGITS}S)?)?|{_DIGITS}M(?:{_DIGITS}S)?|{_DIGITS}S)"
)
_DURATION_DATE = (
    rf"(?:{_DIGITS}Y(?:{_DIGITS}M(?:{_DIGITS}D)?)?|{_DIGITS}M(?:{_DIGITS}D)?|{_DIGITS}D)"
)
_DURATION = rf"P(?:{_DURATION_DATE}(?:{_DURATION_TIME})?|{_DURATION_TIME}|{_DIGITS}W)"

_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_H16 = _HEX + "{1,4}"
_LS32 = f"(?:{_H16}:{_H16}|{_IPV4})"


def _build_ipv6_groups(max_count: int) -> str:
    return f"(?:(?:{_H16}:){{0,{max_count - 1}}}{_H16})?" if max_count else ""


_IPV6 = "|".join(
    [
        f"(?:{_H16}:){{6}}{_LS32}",
        *(f"{_build_ipv6_groups(count)}::(?:{_H16}:){{{5 - count}}}{_LS32}" for count in range(6)),
        f"{_build_ipv6_groups(6)}::{_H16}",
        f"{_build_ipv6_groups(7)}::",
    ]
)

_ALNUM = "[a-zA-Z0-9]"
_LDH = "[a-zA-Z0-9-]"  # Letter, digit or hyphen.
# Hyphens as the third and fourth characters are reserved for Punycode, which no regex can check.
_LABEL = (
    f"{_ALNUM}(?:{_LDH}{{0,2}}{_ALNUM}|{_LDH}(?:{_ALNUM}{_LDH}|-{_ALNUM}){_LDH}{{0,58}}{_ALNUM})?"
)
_HOST = rf"{_LABEL}(?:\.{_LABEL})*"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]"
_EMAIL = (rf"{_ATOM}+(?:\.{_ATOM}+)*@{_HOST}", "[^@]{1,64}@[^@]{1,189}")
_UCSCHAR = "\u00a0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\U00010000-\U0001fffd\U00020000-\U0002fffd"


def _build_uri_patterns(extra_unreserved: str) -> tuple[str, str]:
    """Return RFC 3986's URI and URI-reference. `extra_unreserved` extends them to IRIs."""

    def make_class(delimiters: str) -> str:
        return f"(?:[a-zA-Z0-9._~!$&'()*+,;={extra_unreserved}{delimiters}-]|%{_HEX}{{2}})"

    segment_char, path_char, query_char = make_class(":@"), make_class(":@/"), make_class(":@/?")
    authority = rf"(?:{make_class(':')}*@)?(?:\[(?:{_IPV6})\]|{make_class('')}*)(?::\d{{0,5}})?"
    rooted = f"//{authority}(?:/{path_char}*)?|/(?:{segment_char}{path_char}*)?"
    query_and_fragment = rf"(?:\?{query_char}*)?(?:#{query_char}*)?"
    absolute = f"[a-zA-Z][a-zA-Z0-9+.-]*:(?:{rooted}|{segment_char}{path_char}*)?"
    relative = f"(?:{rooted}|{make_class('@')}+(?:/{path_char}*)?)?"
    return absolute + query_and_fragment, f"(?:{absolute}|{relative}){query_and_fragment}"


_URI, _URI_REFERENCE = _build_uri_patterns("")
_IRI, _IRI_REFERENCE = _build_uri_patterns(_UCSCHAR)
_POINTER = "(?:/(?:[^~]|~[01])*)?"
_VARIABLE_PART = rf"(?:\w|%{_HEX}{{2}})+"
_VARIABLE = rf"{_VARIABLE_PART}(?:\.{_VARIABLE_PART})*(?::[1-9]\d{{0,3}}|\*)?"
_TEMPLATE = (
    rf"(?:[!#$&-;=?-\[\]_a-z~{_UCSCHAR}]|%{_HEX}{{2}}"
    rf"|\{{[+#./;?&]?{_VARIABLE}(?:,{_VARIABLE})*\}})*"
)
_IDN = rf"[a-zA-Z0-9{_UCSCHAR}][a-zA-Z0-9.{_UCSCHAR}-]{{0,252}}"

FORMATS = {
    string_format.name: string_format
    for string_format in (
        StringFormat("date", (_DATE,)),
        StringFormat("time", (_TIME,)),
        StringFormat("date-time", (f"{_DATE}[Tt]{_TIME}",)),
        StringFormat("duration", (_DURATION,)),
        StringFormat("uuid", ("-".join(f"{_HEX}{{{count}}}" for count in (8, 4, 4, 4, 12)),)),
        StringFormat("ipv4", (_IPV4,)),
        StringFormat("ipv6", (_IPV6,)),
        StringFormat("hostname", (_HOST, ".{1,253}")),
        StringFormat("email", _EMAIL),
        StringFormat("uri", (_URI,)),
        StringFormat("uri-reference", (_URI_REFERENCE,)),
        StringFormat("iri", (_IRI,)),
        StringFormat("iri-reference", (_IRI_REFERENCE,)),
        StringFormat("uri-template", (_TEMPLATE,)),
        StringFormat("json-pointer", (_POINTER,)),
        StringFormat("relative-json-pointer", (rf"(?:0|[1-9]\d{{0,11}})(?:#|{_POINTER})",)),
        StringFormat("idn-hostname", (_IDN,), is_sound=False),
        StringFormat("idn-email", (f"(?:{_ATOM}|[.{_UCSCHAR}]){{1,64}}@{_IDN}",), is_sound=False),
        StringFormat("regex", ("(?s).*",), is_sound=False),
    )
}
