"""A step limit for algorithms whose cost can be exponential in the size of the input."""

from dataclasses import dataclass


class BudgetExceeded(Exception):
    """A step or size limit was exceeded. The handler approximates or rejects the constraint."""


@dataclass(slots=True)
class Budget:
    """Counts steps instead of seconds, so that a grammar compiles identically on every machine.

    A step is about one derivative. Callers scale their counts for cheaper or costlier operations,
    as in `spend_steps(len(ranges) // 8)`.
    """

    remaining_steps: int = 200_000

    def spend_steps(self, step_count: int = 1) -> None:
        self.remaining_steps -= step_count
        if self.remaining_steps < 0:
            raise BudgetExceeded
