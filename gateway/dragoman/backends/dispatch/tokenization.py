"""The operation that templates and tokenizes a prompt."""

from collections.abc import Set
from functools import partial

from dragoman.backends.discovery.catalog import ModelGroup, Replica
from dragoman.backends.dispatch.retry import Attempt, FailureAction, Operation
from dragoman.contract.errors import DragomanError
from dragoman.contract.events import StartEvent
from dragoman.contract.generation import Generation


class Tokenization(Operation[StartEvent]):
    """Tries the model's replicas in order, those that are up first.

    Fallback models are not tried, because their tokenizers differ.
    """

    reports_retries = False

    def __init__(self, model: ModelGroup, generation: Generation) -> None:
        super().__init__(model)
        self._generation = generation

    async def plan_attempt(self, excluded: Set[Replica]) -> Attempt[StartEvent] | None:
        for replica in sorted(self.model.replicas, key=lambda replica: not replica.backend.is_up):
            if replica not in excluded:
                return Attempt(replica, partial(replica.target.tokenize_prompt, self._generation))
        return None

    def handle_failure(self, replica: Replica, error: DragomanError) -> FailureAction:
        """Fail over after any error: a replica that cannot tokenize raises an InvalidRequest."""
        return FailureAction.FAIL_OVER
