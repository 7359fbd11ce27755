"""Prompt-lookup decoding, extended to predict where a copied span ends and the next one starts.

Structured output often copies spans of the prompt and puts its own punctuation between them. In
any one prompt layout (`key: value` lines, XML, CSV, sentences), those spans tend to have the same
delimiters. The delimiters are learned from the output so far, so after one value has been copied,
the boundaries of the next can be proposed too.

For the prompt `name: Ada; city: Paris` and the output `{"name": "Ada", "`, the span `Ada` has the
opener `{": "` (the innermost open bracket and the last three bytes of punctuation), the closer
`", "`, and the prompt delimiters `: ` and `; `.

Matching is on normalized text, in which ASCII letters are lowercase and `_` is a space.
"""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

PROPOSAL_BYTES = 24
CONTEXT_BYTES = 32
"""The limit on the tracked suffix of the separator, open brackets, last word and copied span."""
NEXT_SPAN_SEARCH_BYTES = 64

_NORMALIZE = bytes.maketrans(b"ABCDEFGHIJKLMNOPQRSTUVWXYZ_", b"abcdefghijklmnopqrstuvwxyz ")
_WORD_BYTE, _NON_WORD_BYTE = rb"[a-z0-9\x80-\xff]", rb"[^a-z0-9\x80-\xff]"
_WORD = re.compile(_WORD_BYTE + b"+")
# A single space is too common to be a delimiter, so the delimiter includes the adjacent word.
_LEFT_DELIMITER = re.compile(rb"(?:%s%s+ |%s+)\Z" % (_NON_WORD_BYTE, _WORD_BYTE, _NON_WORD_BYTE))
_RIGHT_DELIMITER = re.compile(rb" %s+ |%s{1,2}" % (_WORD_BYTE, _NON_WORD_BYTE))
_NAME_OR_NUMBER = re.compile(rb"\b[A-Z0-9]")
_VALUE_END = re.compile(rb"\.?\n|[.;] ")
_MESSAGE_END = re.compile(rb"[.; ]*\n\n")
_KEY_END = re.compile(_NON_WORD_BYTE)
_NON_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_TO_CLOSING_BRACKET = bytes.maketrans(b"[{", b"]}")

Proposal = tuple[str, bytes]
"""The proposal's source, which is a feature of the acceptance model, and the proposed text."""


class DelimiterPattern(NamedTuple):
    """The text around a copied span, in the prompt and in the output."""

    left_delimiter: bytes
    """The text before the span in the prompt."""
    right_delimiter: bytes
    """The text after the span in the prompt."""
    closer: bytes
    """The text after the span in the output."""


class PromptLookup:
    """Aligns one sequence's output with its prompt, and proposes the next bytes.

    No attribute is mutated in place, so a shallow copy is independent of the original.
    """

    def __init__(self, prompt: bytes) -> None:
        self._prompt = prompt
        self._normalized_prompt = prompt.translate(_NORMALIZE)
        self._pattern_by_opener: dict[bytes, DelimiterPattern] = {}
        self._last_value_pattern: DelimiterPattern | None = None  # The default for a new opener.
        self._open_brackets = b""
        self._span_opener = b""
        self._span_suffix = b""  # The end of the current span. Empty if the output is not a copy.
        self._span_start = self._span_end = 0  # Offsets into the prompt.
        self._last_word = b""
        self._separator = b""  # The non-word bytes of the output since `_last_word`.

    def feed(self, text: bytes) -> None:
        """Append `text` to the output."""
        text, offset = text.translate(_NORMALIZE), 0
        for word in _WORD.finditer(text):
            self._feed_separator(text[offset : word.start()])
            self._feed_word(word[0])
            offset = word.end()
        self._feed_separator(text[offset:])

    def generate_proposals(self) -> Iterator[Proposal]:
        if not self._span_suffix:
            return
        if not self._normalized_prompt.startswith(self._separator, self._span_end):
            yield from self._propose_next_spans()
            return
        length, offset = self._span_end - self._span_start, self._span_end + len(self._separator)
        if length < 3:
            source = "short continuation"
        else:
            source = "continuation" if length < 10 else "long continuation"
        yield source, self._slice_prompt(offset)
        yield from self._propose_closers(offset)

    def _propose_next_spans(self) -> list[Proposal]:
        """Propose the start of the next span, after the output has diverged from the prompt."""
        opener, end = self._get_current_opener(), self._span_end
        role, proposals = _classify_opener(opener), []
        for source, pattern in (
            ("next span", self._pattern_by_opener.get(opener)),
            (f"next {role} span", self._last_value_pattern),
        ):
            if pattern:
                delimiter = pattern.left_delimiter
                offset = self._normalized_prompt.find(delimiter, end, end + NEXT_SPAN_SEARCH_BYTES)
                if offset >= 0:
                    proposals.append((source, self._slice_prompt(offset + len(delimiter))))
        if proposals:
            return proposals
        name_or_number = _NAME_OR_NUMBER.search(self._prompt, end, end + PROPOSAL_BYTES)
        word = name_or_number or _WORD.search(self._normalized_prompt, end)
        return [(f"fallback {role} span", self._slice_prompt(word.start()))] if word else []

    def _propose_closers(self, offset: int) -> Iterator[Proposal]:
        """If the span may end within 2 bytes of prompt `offset`, propose its rest and a closer."""
        role = _classify_opener(self._span_opener)
        opener_pattern = self._pattern_by_opener.get(self._span_opener)
        window = self._normalized_prompt[offset : offset + PROPOSAL_BYTES]
        if pattern := opener_pattern or (self._last_value_pattern if role != "key" else None):
            end = _join_paragraphs(window).find(_join_paragraphs(pattern.right_delimiter))
        else:
            delimiter = (_KEY_END if role == "key" else _VALUE_END).search(window)
            end = delimiter.start() if delimiter else -1
        if not 0 <= end <= 2:
            return
        remainder = self._prompt[offset : offset + end]
        if opener_pattern:
            yield "learned closer", remainder + opener_pattern.closer
        if role == "key":
            yield "default closer", remainder + b'":'
        elif role != "text":
            quote = b'"' if self._span_opener.endswith(b'"') else b""
            is_last = _MESSAGE_END.match(window, end)
            closer = self._open_brackets[-1:].translate(_TO_CLOSING_BRACKET) if is_last else b","
            yield "default closer", remainder + quote + closer

    def _slice_prompt(self, offset: int) -> bytes:
        return self._prompt[offset : offset + PROPOSAL_BYTES]

    def _get_current_opener(self) -> bytes:
        return self._open_brackets[-1:] + self._separator[-3:]

    def _feed_separator(self, text: bytes) -> None:
        self._separator = (self._separator + text)[-CONTEXT_BYTES:]
        for bracket in text.translate(None, _NON_BRACKETS):
            if bracket in b"[{":
                self._open_brackets = self._open_brackets[-CONTEXT_BYTES:] + bytes([bracket])
            else:
                self._open_brackets = self._open_brackets[:-1]

    def _feed_word(self, text: bytes) -> None:
        """Extend the current span by `text`, else relocate the span, else start a new span.

        `text` starts a word, or continues the last word if no separator came between them.
        """
        opener = self._get_current_opener()
        separator, self._separator = self._separator, b""
        self._last_word = (text if separator else self._last_word + text)[-CONTEXT_BYTES:]
        if self._span_suffix:
            extension, length = separator + text, self._span_end - self._span_start
            if self._normalized_prompt.startswith(extension, self._span_end):
                self._set_span(self._span_start, self._span_end + len(extension))
                return
            if length < CONTEXT_BYTES:
                start = self._find_in_prompt(self._span_suffix + extension)
                if start >= 0:
                    self._set_span(start, start + length + len(extension))
                    return
            self._learn_delimiters(separator)
        if separator:
            self._span_opener = opener
        self._span_suffix = b""
        if (start := self._find_in_prompt(self._last_word)) >= 0:
            self._set_span(start, start + len(self._last_word))

    def _set_span(self, start: int, end: int) -> None:
        self._span_start, self._span_end = start, end
        self._span_suffix = self._normalized_prompt[max(start, end - CONTEXT_BYTES) : end]

    def _learn_delimiters(self, closer: bytes) -> None:
        """Record the delimiters of the current span, which the output ended with `closer`."""
        prompt, start, end = self._normalized_prompt, self._span_start, self._span_end
        left_delimiter = _LEFT_DELIMITER.search(prompt, max(start - 12, 0), start)
        right_delimiter = _RIGHT_DELIMITER.match(prompt, end)
        if left_delimiter and right_delimiter and not prompt.startswith(closer, end):
            pattern = DelimiterPattern(left_delimiter[0], right_delimiter[0], closer)
            if _classify_opener(self._span_opener) == "value":
                self._last_value_pattern = pattern
            self._pattern_by_opener = self._pattern_by_opener | {self._span_opener: pattern}

    def _find_in_prompt(self, text: bytes) -> int:
        """Return an offset of `text` in the prompt, or -1.

        Prefer an occurrence after the current span's start, and among the first 8 occurrences
        prefer one at the start of a word.
        """
        for start in self._span_start, 0:
            for _ in range(8):
                start = self._normalized_prompt.find(text, start + bool(start))
                if start <= 0 or not _WORD.match(self._normalized_prompt, start - 1, start):
                    break
            if start >= 0:
                return start
        return -1


def _join_paragraphs(text: bytes) -> bytes:
    """Give the last sentence of a paragraph the same right delimiter as the other sentences."""
    return text.replace(b".\n", b". ")


def _classify_opener(opener: bytes) -> Literal["key", "value", "item", "text"]:
    """Return the JSON role of the span that follows `opener`, or "text" if it has none."""
    if b":" in opener:
        return "value"
    if opener.startswith(b"{"):
        return "key" if opener.endswith(b'"') else "text"
    return "item" if opener.startswith(b"[") else "text"
