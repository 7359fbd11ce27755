"""Detects misspelt keywords and formats, which the specification treats as annotations."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from dragoman.grammar.json_schema.formats import FORMATS
from dragoman.grammar.json_schema.keywords import KEYWORD_VALUE_CHECKS

MAX_COMPARED_KEYS = 1_000
"""The most distinct unknown keys of one schema that are compared with the keywords."""

_MAX_KEY_LENGTH = 32
_MIN_SIMILARITY = 0.8
_CLOSE_SIMILARITY = 0.9
_IGNORED_PREFIXES = ("x-", "X-", "_", "//")
"""Extensions, and the conventions for commenting out a keyword."""
_MAX_AMBIGUOUS_LENGTH = 5
_ANNOTATIONS = """
    $schema $id id $anchor $dynamicAnchor $recursiveAnchor $vocabulary $comment $defs definitions
    title description default examples deprecated readOnly writeOnly contentEncoding
    contentMediaType contentSchema example discriminator xml externalDocs comment note notes
    enumNames enumDescriptions enumTitles propertyOrder propertyOrdering defaultProperties
"""
"""Those of the specification, OpenAPI, Gemini and form generators."""
_VALUE_CHECKS = {keyword: is_valid for keyword, (is_valid, _) in KEYWORD_VALUE_CHECKS.items()} | {
    "nullable": lambda value: isinstance(value, bool)
}
_KNOWN_KEYS = frozenset({*_VALUE_CHECKS, *_ANNOTATIONS.split()})
_SEPARATORS = str.maketrans("", "", "$_- ")


def _fold_key(key: str) -> str:
    return key.translate(_SEPARATORS).lower()


_KNOWN_KEYS_BY_FOLDED = {_fold_key(key): key for key in _KNOWN_KEYS}
_FORMATS_BY_FOLDED = (
    {_fold_key(name): name for name in FORMATS}
    | {f"uuid{version}": "uuid" for version in range(1, 9)}  # From pydantic's `UUID4` and so on.
    | {"url": "uri", "guid": "uuid"}
)


def find_misspellings(sources: Mapping[str, dict[str, Any]]) -> Iterator[tuple[str, str, str]]:
    """Yield (pointer, key, likely keyword) for the schema objects `sources`, keyed by pointer."""
    compared_keys = set()
    for pointer, source in sources.items():
        for key in () if _KNOWN_KEYS.issuperset(source) else source:
            if (
                key in _KNOWN_KEYS
                or key.startswith(_IGNORED_PREFIXES)
                or len(key) > _MAX_KEY_LENGTH
            ):
                continue
            compared_keys.add(key)
            if len(compared_keys) > MAX_COMPARED_KEYS:
                return
            keyword, is_certain = _find_similar_key(key)
            is_valid_value = _VALUE_CHECKS.get(keyword)
            if (
                is_valid_value
                and keyword not in source
                and (is_certain or is_valid_value(source[key]))
            ):
                yield pointer, key, keyword


def find_misspelt_formats(sources: Mapping[str, dict[str, Any]]) -> Iterator[tuple[str, str, str]]:
    """Yield (pointer, unknown format, likely format) for the schema objects `sources`."""
    for pointer, source in sources.items():
        name = source.get("format")
        if not isinstance(name, str) or name in FORMATS or len(name) > _MAX_KEY_LENGTH:
            continue
        if format_name := _FORMATS_BY_FOLDED.get(_fold_key(name)):
            yield pointer, name, format_name


@lru_cache(maxsize=1024)
def _find_similar_key(key: str) -> tuple[str, bool]:
    """Return the known key that `key` resembles, or "", and whether the name alone is conclusive.

    Ordinary words resemble keywords too, as `multiple` does `multipleOf`.
    """
    folded = _fold_key(key)
    transpositions = (
        folded[:index] + folded[index + 1] + folded[index] + folded[index + 2 :]
        for index in range(len(folded) - 1)
    )
    close_matches = [
        candidate for candidate in (folded, *transpositions) if candidate in _KNOWN_KEYS_BY_FOLDED
    ] or get_close_matches(folded, _KNOWN_KEYS_BY_FOLDED, n=1, cutoff=_CLOSE_SIMILARITY)
    if close_matches:
        return _KNOWN_KEYS_BY_FOLDED[close_matches[0]], len(folded) > _MAX_AMBIGUOUS_LENGTH
    candidates = [
        candidate
        for candidate in _KNOWN_KEYS_BY_FOLDED
        if candidate[0] == folded[:1] and abs(len(candidate) - len(folded)) <= 2
    ]
    cutoff = 0.75 if len(folded) == 4 else _MIN_SIMILARITY  # One wrong letter in four.
    matches = get_close_matches(folded, candidates, n=1, cutoff=cutoff)
    return _KNOWN_KEYS_BY_FOLDED[matches[0]] if matches else "", False
