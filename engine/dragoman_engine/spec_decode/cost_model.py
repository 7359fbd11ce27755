"""The cost model of speculative decoding: when verifying a draft token saves time on average."""

import time

from dragoman_engine.batch import SequenceChunk
from dragoman_engine.model_runner import ModelRunner

DRAFT_HOST_SECONDS = 100e-6
"""The host time per draft token: proposing it, computing its bitmask and rolling it back."""
TRIAL_COUNT = 3


def compute_acceptance_threshold(step_overhead_tokens: float, sequence_count: int) -> float:
    """Return the break-even acceptance probability of a draft token.

    Verifying it costs one token of compute. Accepting it saves that token plus, about half of the
    time, the per-sequence step overhead, `step_overhead_tokens / sequence_count`. In the other
    half, the next step would have covered the token as lookahead.
    """
    return 1 / (1 + step_overhead_tokens / sequence_count / 2)


def measure_step_overhead_tokens(runner: ModelRunner) -> float:
    """Return the fixed cost of a forward pass divided by the marginal cost of a draft token.

    The fixed cost is mostly reading the weights. The ratio is about 5 on a CPU with only AVX2, and
    about 50 on a GPU. The measurement overwrites page 0 of the KV cache.
    """

    def time_forward_pass(token_count: int) -> float:
        start_time = time.perf_counter()
        chunk = SequenceChunk([0] * token_count, 0, [0], list(range(token_count)))
        runner.launch_forward([chunk])[0, 0].item()  # `item` waits for the device.
        return time.perf_counter() - start_time

    page_tokens = min(runner.page_tokens, runner.context_tokens)
    fixed_seconds = min(time_forward_pass(1) for _ in range(TRIAL_COUNT))
    page_seconds = min(time_forward_pass(page_tokens) for _ in range(TRIAL_COUNT))
    token_seconds = max(page_seconds - fixed_seconds, 0) / page_tokens
    return fixed_seconds / (token_seconds + DRAFT_HOST_SECONDS)
