"""The validated request that the frontend passes to the engine core."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from dragoman.contract.generation import Generation
from dragoman.grammar.runtime.matcher import Matcher
from dragoman.sandbox.scheduler import TaskOwner
from dragoman.text.prompt_builder import TokenizedPrompt
from dragoman.text.tokenizer import Tokenizer
from dragoman_engine.constraints.state import ConstraintState
from dragoman_engine.constraints.token_filter import TokenFilter
from dragoman_engine.constraints.token_healing import TokenHealer
from dragoman_engine.sampler.params import SamplerConfig
from dragoman_engine.sampler.sampler import SampledToken

MIN_GROWTH_SECONDS = 0.002
"""Constraint work that is faster than this only reads automata that are already built."""
GROWTH_BYTES_PER_SECOND = 128 << 20
"""An upper estimate of how fast automata grow. llguidance does not report its memory."""


@dataclass(slots=True, eq=False)
class CompiledGrammar:
    """A cached grammar, which all requests with that grammar share."""

    matcher: Matcher
    """In its initial state. Its copies share lazily built automata with it."""
    schema_keys: bytes
    """The property names of the grammar's schemas, from `collect_schema_keys`."""
    size_bytes: int
    is_exhausted: bool = False
    """Whether the shared lexer may have reached a limit, which would offload every sequence."""

    def count_work(self, cpu_seconds: float) -> None:
        """Add to `size_bytes` the automata that one call may have built in `cpu_seconds`."""
        self.size_bytes += int(max(cpu_seconds - MIN_GROWTH_SECONDS, 0) * GROWTH_BYTES_PER_SECOND)


@dataclass(slots=True, eq=False, kw_only=True)
class EngineRequest:
    """The state that all choices of one Generation share."""

    generation: Generation
    tokenizer: Tokenizer
    token_healer: TokenHealer
    prompt: TokenizedPrompt
    max_tokens: int
    """`generation.max_tokens`, limited to the context that remains after the prompt."""
    sampler_config: SamplerConfig
    token_filter: TokenFilter
    seed: int
    grammar: CompiledGrammar | None = None
    offloaded_matcher: Matcher | None = None
    """The initial matcher of the offloaded choices. Only the thread of `executor` uses it."""
    executor: ThreadPoolExecutor | None = None
    prompt_samples: list[SampledToken] = field(default_factory=list)
    """With `prompt_logprobs`, the logprobs computed so far, from the second prompt token on."""
    cached_token_count: int | None = None
    """The prompt tokens found in the prefix cache. None until the request is first scheduled."""

    @property
    def task_owner(self) -> TaskOwner:
        """The owner of worker tasks. A gateway starts `cache_salt` with the API key's name."""
        key_name, separator, _ = self.generation.cache_salt.partition(":")
        return TaskOwner(key_name if separator else None)

    @property
    def prompt_token_count(self) -> int:
        return len(self.prompt.token_ids)

    @property
    def unscored_positions(self) -> range:
        """The prompt positions whose logprobs are requested and not yet computed."""
        if self.generation.prompt_logprobs is None:
            return range(0)
        return range(len(self.prompt_samples) + 1, self.prompt_token_count)

    def create_constraint_state(self) -> ConstraintState:
        """Return the initial constraint state for one choice."""
        return ConstraintState(
            generation=self.generation,
            prompt=self.prompt,
            max_tokens=self.max_tokens,
            tokenizer=self.tokenizer,
            matcher=self.grammar.matcher.copy() if self.grammar else None,
            token_filter=self.token_filter,
            token_healer=self.token_healer,
            biased_token_ids=self.sampler_config.biased_token_ids,
        )
