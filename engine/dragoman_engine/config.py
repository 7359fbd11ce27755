"""The engine's start-up options."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineConfig:
    """The options of `dragoman engine`. None selects a default that depends on the hardware."""

    device: str | None = None
    dtype: str | None = None
    thread_count: int | None = None
    kv_cache_tokens: int | None = None
    max_prefill_tokens: int | None = None
    """The limit on prompt tokens per step, summed over all sequences."""
    speculative_decoding: bool = True
    step_overhead_tokens: float | None = None
    """The fixed cost of a forward pass, in units of the marginal cost of one token."""
    max_sequences: int = 1024
    """The limit on running plus queued sequences. Each choice of a request is one sequence."""
