"""Proposes draft tokens without a draft model.

The sources are prompt lookup, n-gram lookup in the output, the schema's keys and the bytes that the
grammar forces. `AcceptanceModel` ranks their proposals. Lookups use bytes instead of tokens,
because a word in a sentence is often tokenized differently from the same word after a quote.
"""

import re
from collections.abc import Callable, Iterator
from copy import copy
from functools import lru_cache
from typing import NamedTuple, Self

from dragoman.text.tokenizer import Tokenizer
from dragoman_engine.spec_decode.acceptance_model import AcceptanceModel, FeatureWeights
from dragoman_engine.spec_decode.prompt_lookup import PROPOSAL_BYTES, PromptLookup, Proposal
from dragoman_engine.spec_decode.schema_keys import propose_next_key

PUNCTUATION_SUFFIXES = {b" ": [b'"'], b"{": [b'"'], b"[": [b'"', b'{"'], b'"': [b",", b"}"]}
"""By last forced byte, the JSON punctuation that often follows it within the same token."""
MAX_FORCED_BYTES = 128
"""Longer than any token, so further forced bytes cannot affect the next one."""
MAX_CONSECUTIVE_MISSES = 8
"""After more misses than this, only every 8th position gets proposals, until one is correct."""

_FIRST_WORD = re.compile(rb"[^A-Za-z0-9\x80-\xff]*[A-Za-z0-9\x80-\xff]*")


class DraftToken(NamedTuple):
    """A proposed token, with its predicted acceptance probability and the features behind it."""

    probability: float
    token: int
    features: list[str]


class DraftProposer:
    """Tracks one sequence's output and proposes its next token."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_tokens: list[int],
        schema_keys: bytes,
        shared_weights: FeatureWeights,
    ) -> None:
        self._tokenizer = tokenizer
        self._output = b""
        self._schema_keys = schema_keys
        self._prompt_lookup = PromptLookup(b"".join(map(self._decode_token, prompt_tokens)))
        self._acceptance_model = AcceptanceModel(shared_weights)
        self._consecutive_misses = 0

    def fork(self) -> Self:
        """Return a copy that can append lookahead tokens without changing this proposer."""
        forked = copy(self)
        forked._prompt_lookup = copy(self._prompt_lookup)
        return forked

    def append_token(self, token: int) -> None:
        self._append_bytes(self._decode_token(token))

    def propose_tokens(
        self, forced_bytes: bytes, is_token_valid: Callable[[int], bool]
    ) -> list[DraftToken]:
        """Return drafts of the next token, most probable first.

        `forced_bytes` is the text that the grammar requires next. Its tokenization is not forced,
        because a token may extend past its end.
        """
        misses = self._consecutive_misses
        if misses > MAX_CONSECUTIVE_MISSES and misses % MAX_CONSECUTIVE_MISSES and not forced_bytes:
            return []
        proposer, forced_bytes = self, forced_bytes[:MAX_FORCED_BYTES]
        if forced_bytes:
            proposer = self.fork()
            proposer._append_bytes(forced_bytes)
        sources_by_token: dict[int, list[str]] = {}
        for source, text in proposer._generate_proposals(forced_bytes):
            if text:
                token = self._encode_first_token(forced_bytes + text)
                sources_by_token.setdefault(token, []).append(source)
        if forced_bytes:
            sources_by_token = {
                token: [*sources, "extends forced"]
                for token, sources in sources_by_token.items()
                if len(self._decode_token(token)) > len(forced_bytes) and is_token_valid(token)
            }
            is_partial = any(
                "punctuation after forced" in sources for sources in sources_by_token.values()
            )
            token = self._encode_first_token(forced_bytes)
            sources_by_token[token] = ["partial forced" if is_partial else "forced"]

        features = [
            self._build_features(token, sources) for token, sources in sources_by_token.items()
        ]
        probabilities = self._acceptance_model.predict_probabilities(features)
        drafts = map(DraftToken, probabilities, sources_by_token, features, strict=True)
        return sorted(drafts, reverse=True)

    def update_model(self, drafts: list[DraftToken], actual_token: int) -> None:
        """Train the acceptance model on the `drafts` of a position that got `actual_token`."""
        self._consecutive_misses += 1
        for probability, token, features in drafts:
            if token == actual_token:
                self._consecutive_misses = 0
            self._acceptance_model.update_weights(features, (token == actual_token) - probability)

    def _append_bytes(self, text: bytes) -> None:
        self._output += text
        self._prompt_lookup.feed(text)

    def _generate_proposals(self, forced_bytes: bytes) -> Iterator[Proposal]:
        yield from self._prompt_lookup.generate_proposals()
        key_proposal = propose_next_key(self._schema_keys, self._output)
        yield from filter(None, (key_proposal, self._propose_from_output_ngram()))
        if not forced_bytes.endswith((b' "', b'{"', b'["')):  # An opening quote: a string follows.
            for suffix in PUNCTUATION_SUFFIXES.get(forced_bytes[-1:], ()):
                yield "punctuation after forced", suffix

    def _propose_from_output_ngram(self) -> Proposal | None:
        """Propose the text after the latest earlier occurrence of the output's longest suffix."""
        output, proposal = self._output, None
        end = len(output) - 1
        for ngram_bytes in 2, 4, 8, 16, 32:
            if (start := output.rfind(output[-ngram_bytes:], 0, end)) < 0:
                break
            end = start + ngram_bytes
            proposal = f"ngram {ngram_bytes}", output[end : end + PROPOSAL_BYTES]
        return proposal

    def _encode_first_token(self, text: bytes) -> int:
        first_word = _FIRST_WORD.match(text)
        assert first_word
        return _encode_word_start(self._tokenizer, first_word[0])

    def _build_features(self, token: int, sources: list[str]) -> list[str]:
        """Return the token's class, its `sources`, and each source crossed with the class."""
        text = self._decode_token(token)
        if not _is_word_byte(text[-1:]):
            token_class = "punctuation"
        elif _is_word_byte(self._output[-1:]) and _is_word_byte(text[:1]):
            token_class = "subword"
        else:
            token_class = "word"
        return [token_class, *sources, *[f"{source}, {token_class}" for source in sources]]

    def _decode_token(self, token: int) -> bytes:
        """Return the token's bytes. A control token counts as a line break."""
        is_control = token in self._tokenizer.control_ids
        return b"\n" if is_control else self._tokenizer.get_token_bytes(token)


@lru_cache(16384)
def _encode_word_start(tokenizer: Tokenizer, word: bytes) -> int:
    """Return the first token of `word`. If it cannot be encoded, return 0, an incorrect draft."""
    return next(iter(tokenizer.llguidance_tokenizer.tokenize_bytes(word)), 0)


def _is_word_byte(byte: bytes) -> bool:
    return byte.isalnum() or byte >= b"\x80"
