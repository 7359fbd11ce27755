"""A model's tokenizer, loaded without transformers so that the gateway can use it too."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import tokenizers
from llguidance import LLTokenizer

from dragoman.contract.errors import InvalidRequest
from dragoman.contract.events import Candidate, Token
from dragoman.text.chat_template import ChatTemplate
from dragoman.text.hub import resolve_model_directory
from dragoman.text.windowed_encoder import WINDOW_CHARACTERS, WindowedEncoder


class Tokenizer:
    """The vocabulary, special tokens and chat template of a Hugging Face model directory."""

    def __init__(self, model_directory: Path) -> None:
        if not (tokenizer_path := model_directory / "tokenizer.json").is_file():
            raise InvalidRequest(f"{model_directory} has no tokenizer.json")
        self._hf_tokenizer = tokenizers.Tokenizer.from_file(str(tokenizer_path))
        self._hf_tokenizer.no_truncation()
        self._hf_tokenizer.no_padding()

        tokenizer_config = _read_config(model_directory / "tokenizer_config.json")
        model_config = _read_config(model_directory / "config.json")
        generation_config = _read_config(model_directory / "generation_config.json")
        named_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in tokenizer_config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self.bos_token: str | None = named_tokens.get("bos_token")
        self.eos_token: str | None = named_tokens.get("eos_token")
        self.chat_template = ChatTemplate.from_directory(
            model_directory, tokenizer_config, named_tokens
        )

        eos_ids = [
            self._hf_tokenizer.token_to_id(self.eos_token or ""),
            *_get_eos_ids(generation_config),
            *_get_eos_ids(model_config),
        ]
        self.eos_ids: tuple[int, ...] = tuple(
            dict.fromkeys(token_id for token_id in eos_ids if token_id is not None)
        )

        # Models pad their embedding tables, and a token mask must cover every logit.
        self.vocab_size: int = max(
            self._hf_tokenizer.get_vocab_size(), model_config.get("vocab_size", 0)
        )
        self.llguidance_tokenizer = LLTokenizer(
            self._hf_tokenizer.to_str(),
            n_vocab=self.vocab_size,
            eos_token=list(self.eos_ids) or None,
        )

        added_tokens = self._hf_tokenizer.get_added_tokens_decoder()
        self.special_tokens: dict[str, int] = {
            token.content: token_id
            for token_id, token in added_tokens.items()
            if self.llguidance_tokenizer.is_special_token(token_id)
        }
        """The tokens that a grammar can match only with a `Marker` node."""
        self.control_ids = frozenset(
            token_id for token_id, token in added_tokens.items() if token.special
        )
        """The tokens that `skip_special_tokens` omits from the output."""
        control_texts = sorted(added_tokens[token_id].content for token_id in self.control_ids)
        self.control_token_pattern = re.compile(_build_trie_pattern(control_texts))
        self._token_bytes = [
            self.llguidance_tokenizer.decode_bytes([token_id])
            if self._hf_tokenizer.id_to_token(token_id)
            else b""
            for token_id in range(self.vocab_size)
        ]
        self.max_token_bytes = max(map(len, self._token_bytes))
        self._encoder = WindowedEncoder(self._encode_window, self.decode, self.max_token_bytes)
        self._newline_ids = self._encode_window("\n")
        # The special tokens, such as BOS, that the post-processor adds around any text.
        encoding = self._hf_tokenizer.encode("a")
        text_indices = [
            index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None
        ] or [len(encoding.ids)]
        self._leading_ids: list[int] = encoding.ids[: text_indices[0]]
        self._trailing_ids: list[int] = encoding.ids[text_indices[-1] + 1 :]

    @classmethod
    def load(cls, model: str | Path) -> Tokenizer:
        """Load the tokenizer of a local directory or a Hugging Face Hub repository."""
        return cls(resolve_model_directory(str(model)))

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        chunks = self.iter_token_chunks(text, add_special_tokens=add_special_tokens)
        return [token_id for chunk in chunks for token_id in chunk]

    def encode_continuation(self, text: str) -> list[int]:
        """Encode `text` without the leading space that SentencePiece adds to a new input."""
        chunks = self.iter_token_chunks(text, is_continuation=True)
        return [token_id for chunk in chunks for token_id in chunk]

    def iter_token_chunks(
        self,
        text: str,
        *,
        add_special_tokens: bool = False,
        is_continuation: bool = False,
        tail_token_count: int | None = None,
    ) -> Iterator[list[int]]:
        """Yield the tokens of `text` lazily, in order.

        With `tail_token_count`, only that many of the last tokens are valid, and earlier ones may
        be missing. `is_continuation` has the effect of `encode_continuation`.
        """
        if self.bos_token and text.startswith(self.bos_token):
            add_special_tokens = False
        if add_special_tokens:
            yield self._leading_ids
        yield from self._iter_text_chunks(text, is_continuation, tail_token_count)
        if add_special_tokens:
            yield self._trailing_ids

    def _iter_text_chunks(
        self, text: str, is_continuation: bool, tail_token_count: int | None
    ) -> Iterator[list[int]]:
        skipped_count = 0
        if is_continuation:
            head_ids = self._encode_window("\n" + text[: WINDOW_CHARACTERS - 1])
            if head_ids[: len(self._newline_ids)] == self._newline_ids:
                text, skipped_count = "\n" + text, len(self._newline_ids)
                if len(text) <= WINDOW_CHARACTERS:
                    yield head_ids[skipped_count:]
                    return
        if len(text) <= WINDOW_CHARACTERS:
            yield self._encode_window(text)
        elif tail_token_count:
            yield self._encoder.encode_tail(text, tail_token_count + skipped_count)[skipped_count:]
        else:
            chunks = self._encoder.iter_chunks(text)
            yield next(chunks)[skipped_count:]
            yield from chunks

    def _encode_window(self, text: str) -> list[int]:
        # The library's batch methods release the GIL, and `encode` and `decode` do not.
        [encoding] = self._hf_tokenizer.encode_batch_fast([text], add_special_tokens=False)
        token_ids: list[int] = encoding.ids
        return token_ids

    def decode(self, token_ids: Iterable[int]) -> str:
        [text] = self._hf_tokenizer.decode_batch([list(token_ids)], skip_special_tokens=False)
        return str(text)

    def get_token_bytes(self, token_id: int) -> bytes:
        return self._token_bytes[token_id]

    def validate_token_ids(self, token_ids: Iterable[int], field: str) -> None:
        """Raise InvalidRequest for `field` if an id is outside the vocabulary."""
        if (max_id := max(token_ids, default=0)) >= self.vocab_size:
            raise InvalidRequest(
                f"must hold ids below {self.vocab_size}, got {max_id}", field=field
            )

    def make_candidate(self, token_id: int, logprob: float | None = None) -> Candidate:
        text, partial_bytes = self._decode_token(token_id)
        return Candidate(token_id, text, logprob, partial_bytes)

    def make_token(
        self,
        token_id: int,
        logprob: float | None = None,
        top_logprobs: tuple[Candidate, ...] = (),
        *,
        forced: bool = False,
    ) -> Token:
        text, partial_bytes = self._decode_token(token_id)
        is_special = token_id in self.control_ids
        return Token(token_id, text, logprob, partial_bytes, top_logprobs, is_special, forced)

    def _decode_token(self, token_id: int) -> tuple[str, tuple[int, ...]]:
        """Return the token's text, and its bytes if they are not valid UTF-8 on their own."""
        token_bytes = self._token_bytes[token_id]
        text = token_bytes.decode(errors="replace")
        return text, () if text.encode() == token_bytes else tuple(token_bytes)


def _build_trie_pattern(sorted_texts: list[str]) -> str:
    """Return a regex for any of `sorted_texts` that tests each common prefix only once."""
    if not sorted_texts:
        return "(?!)"
    if not sorted_texts[0]:
        return ""
    branches = [
        re.escape(character) + _build_trie_pattern([text[1:] for text in texts])
        for character, texts in groupby(sorted_texts, lambda text: text[0])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


def _read_config(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def _get_eos_ids(config: dict[str, Any]) -> list[int | None]:
    value = config.get("eos_token_id")
    return value if isinstance(value, list) else [value]
