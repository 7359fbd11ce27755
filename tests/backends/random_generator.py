"""A random walk over a grammar's bytes, which exposes a grammar that accepts too much."""

import json
import random

from llguidance import LLMatcher, LLTokenizer, grammar_from
from llguidance.gbnf_to_lark import gbnf_to_lark

BYTE_TOKENIZER = LLTokenizer("byte")
CLOSING_BYTES = b'"}],@'
"""Sampled more often than other bytes, which keeps the text short."""


def generate_random_text(language, source, seed):
    if language == "json":
        layout = {"whitespace_flexible": True, "whitespace_pattern": "[ \n]{0,1}"}
        grammar = LLMatcher.grammar_from_json_schema(json.dumps(source), defaults=layout)
    elif language == "gbnf":  # The converter drops the leading zeros of an escape.
        grammar = gbnf_to_lark(source.replace(r"\U0010ffff", r"\uffff"))
    else:
        grammar = grammar_from("regex", source)
    matcher, rng, text = (
        LLMatcher(BYTE_TOKENIZER, grammar, log_level=0),
        random.Random(seed),
        bytearray(),
    )
    while not (matcher.is_accepting() and rng.random() < 0.6):
        mask = matcher.compute_logit_bias()
        assert not matcher.is_error(), matcher.get_error()
        if not (allowed_bytes := [byte for byte in range(256) if mask[byte]]):
            break
        closing_bytes = [byte for byte in allowed_bytes if byte in CLOSING_BYTES]
        # Avoid exponents: a random one has too many digits for JSON parsers.
        exponent_bytes = b"eE" if text[-1:].isdigit() else b""
        ascii_bytes = [byte for byte in allowed_bytes if byte < 127 and byte not in exponent_bytes]
        text.append(
            rng.choice(
                closing_bytes
                if closing_bytes and rng.random() < 0.4
                else ascii_bytes or allowed_bytes
            )
        )
        matcher.consume_token(text[-1])
    return text.decode()
