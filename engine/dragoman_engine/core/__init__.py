"""The step loop: sequences, the scheduler and the paged KV cache."""
