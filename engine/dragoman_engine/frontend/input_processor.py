"""Validates a Generation and tokenizes its prompt, off the engine thread."""

import secrets

from dragoman.contract.errors import ContextLengthExceeded, InvalidRequest, UnsupportedParameter
from dragoman.contract.generation import MAX_CHOICES, Generation
from dragoman.text.prompt_builder import tokenize_prompt
from dragoman.text.tokenizer import Tokenizer
from dragoman_engine.constraints.token_filter import TokenFilter, expand_biases
from dragoman_engine.constraints.token_healing import TokenHealer
from dragoman_engine.constraints.vocabulary_index import get_vocabulary_index
from dragoman_engine.core.request import EngineRequest
from dragoman_engine.sampler.params import SamplerConfig

_RANDOM_SEED_LIMIT = 2**31 - MAX_CHOICES
"""Choice `i` uses `seed + i`, which then fits in a signed 32-bit integer."""


class InputProcessor:
    """Converts a Generation to an EngineRequest, or raises an error with status 400.

    It is thread-safe.
    """

    def __init__(self, tokenizer: Tokenizer, context_tokens: int) -> None:
        self._tokenizer = tokenizer
        self._token_healer = TokenHealer(tokenizer)
        get_vocabulary_index(tokenizer)  # Built now, so that the first request does not wait.
        self._context_tokens = context_tokens

    def process_input(self, generation: Generation) -> EngineRequest:
        sampling, tokenizer = generation.sampling, self._tokenizer
        if sampling.native:
            name = next(iter(sampling.native))
            raise UnsupportedParameter("is a sampler that only llama.cpp supports", field=name)
        tokenizer.validate_token_ids(generation.stop_token_ids, "stop_token_ids")
        tokenizer.validate_token_ids(sampling.allowed_token_ids or (), "allowed_token_ids")
        biases = expand_biases(sampling.bias, tokenizer)

        prompt = tokenize_prompt(generation, tokenizer, self._context_tokens, must_fit_context=True)
        max_tokens = self._resolve_max_tokens(generation, len(prompt.token_ids))
        is_constrained = prompt.output_format.is_constrained(generation)
        seed = secrets.randbelow(_RANDOM_SEED_LIMIT) if sampling.seed is None else sampling.seed
        return EngineRequest(
            generation=generation,
            tokenizer=tokenizer,
            token_healer=self._token_healer,
            prompt=prompt,
            max_tokens=max_tokens,
            sampler_config=SamplerConfig(sampling, biases),
            token_filter=TokenFilter(generation, biases, tokenizer, is_constrained=is_constrained),
            seed=seed,
        )

    def _resolve_max_tokens(self, generation: Generation, prompt_token_count: int) -> int:
        """Return `generation.max_tokens`, limited to the context that remains after the prompt."""
        if not prompt_token_count:
            raise InvalidRequest("must not be empty", field="prompt")
        requested, remaining = generation.max_tokens, self._context_tokens - prompt_token_count
        min_output_tokens = 0 if requested == 0 else 1
        if remaining < min_output_tokens:
            raise ContextLengthExceeded(
                f"has {prompt_token_count} tokens, and the context length is "
                f"{self._context_tokens} tokens, including the output",
                field="prompt",
            )
        max_tokens = remaining if requested is None else min(requested, remaining)
        if generation.min_tokens > max_tokens:
            bound = "the output token limit" if max_tokens == requested else "the remaining context"
            message = f"must be at most {bound}, {max_tokens}, got {generation.min_tokens}"
            raise InvalidRequest(message, field="min_tokens")
        return max_tokens
