"""The generation operations, which also retry when an output violates its constraint."""

from abc import abstractmethod
from collections.abc import AsyncGenerator, Set
from contextlib import closing
from dataclasses import replace
from functools import partial

from dragoman.backends.discovery.catalog import ModelGroup, Replica
from dragoman.backends.dispatch.reasoning_detector import ReasoningDetector
from dragoman.backends.dispatch.retry import Attempt, FailureAction, Operation, run_with_failover
from dragoman.backends.dispatch.routing import RoutingDecision, route_job, translate_for_replica
from dragoman.backends.dispatch.upstream import FanOutStream, UpstreamStream, remap_choice_indices
from dragoman.backends.dispatch.verification import OutputVerifier
from dragoman.backends.translation.context import Translation
from dragoman.contract.errors import ConstraintViolated, DragomanError
from dragoman.contract.events import Event, StartEvent
from dragoman.contract.generation import MAX_CHOICES
from dragoman.contract.job import Job


async def generate_events(job: Job, model: ModelGroup, max_attempts: int) -> AsyncGenerator[Event]:
    """Yield the verified events of `job`.

    Nothing is yielded while a retry is possible: until the first batch of events if the job is
    streaming, and until the end otherwise. `max_attempts` constraint violations fail the job.
    """
    if not job.is_streaming:
        for event in await run_with_failover(NonStreamingGeneration(model, job, max_attempts)):
            yield event
        return
    stream, events = await run_with_failover(StreamingGeneration(model, job, max_attempts))
    with closing(stream):
        verifier = stream.verifier
        while True:
            for event in events:
                yield event
            if not (events := await stream.read()):
                break
            if verifier.needs_verification(events):
                events = await verifier.verify_events(events)
                verifier.raise_if_invalid()
        stream.record_success()


class ReplicaStream:
    """The events of one job from one replica. It counts as the backend's load until closed."""

    def __init__(self, job: Job, decision: RoutingDecision) -> None:
        self._job, self._replica = job, decision.replica
        self._backend = backend = decision.replica.backend
        self.verifier = OutputVerifier(job.generation, backend.name, decision.replica.target)
        self._create_source(decision.translation)
        backend.in_flight_count += 1

    def _create_source(self, translation: Translation) -> None:
        self._translation = translation
        streams = [
            UpstreamStream(self._backend, request, translation.postprocess, self._job.headers)
            for request in translation.requests
        ]
        self._source = FanOutStream(streams) if len(streams) > 1 else streams[0]
        self.read = self._source.read

    async def read_first_batch(self) -> list[Event]:
        """Send the requests, and return a batch whose StartEvent has the translation's notes."""
        events = await self._source.read_first_batch()
        if self._translation.assumes_no_reasoning:
            events = await self._retry_if_reasoning(events)
        start = self._translation.prompt or events[0]
        assert isinstance(start, StartEvent)
        start.notes = (*self._translation.notes, *start.notes)
        events[0] = start
        return events

    async def _retry_if_reasoning(self, events: list[Event]) -> list[Event]:
        """Return the first batch, from a request without stop strings if the model may reason."""
        job, replica = self._job, self._replica
        detector = ReasoningDetector(job.generation)
        detector.add_events(events)
        while not detector.is_decided and (batch := await self.read()):
            detector.add_events(batch)
            events += batch
        if not detector.needs_retry:
            return events
        if detector.has_reasoning:
            self._backend.reasoning_models.add(replica.target.card.name)
        translation = (
            await translate_for_replica(job, replica, expects_reasoning=True)
        ).translation
        # Routing adds a note for a fallback model.
        translation.notes = list(dict.fromkeys(self._translation.notes + translation.notes))
        self._source.close()
        self._create_source(translation)
        return await self._source.read_first_batch()

    def record_success(self) -> None:
        self._backend.consecutive_failures = 0

    def close(self) -> None:
        """Cancel any unfinished upstream request."""
        self._backend.in_flight_count -= 1
        self._source.close()


class GenerationOperation[Result](Operation[Result]):
    """Routes each attempt, and retries with a new seed after a constraint violation."""

    def __init__(self, model: ModelGroup, job: Job, max_attempts: int) -> None:
        super().__init__(model)
        self._job = job
        """The job of the next attempt."""
        self._remaining_attempts = max_attempts
        self._violating_replicas: set[Replica] = set()
        self._pending_choices = list(range(job.generation.choices))
        """The client's index of each choice that the next attempt generates."""

    @abstractmethod
    async def _run_attempt(self, decision: RoutingDecision) -> Result: ...

    async def plan_attempt(self, excluded: Set[Replica]) -> Attempt[Result] | None:
        job, model = self._job, self.model
        decision = None
        if self._violating_replicas and job.generation.sampling.is_greedy:
            excluded = excluded | self._violating_replicas  # Each would repeat its output.
        elif self._violating_replicas and job.instance_id is None:
            # Prefer another replica, then another sample, and only then a fallback model.
            up_replicas = [replica for replica in model.replicas if replica.backend.is_up]
            group = ModelGroup(model.name, up_replicas)
            decision = await route_job(job, group, excluded | self._violating_replicas)
        if not (decision := decision or await route_job(job, model, excluded)):
            return None
        return Attempt(decision.replica, partial(self._run_attempt, decision))

    def handle_failure(self, replica: Replica, error: DragomanError) -> FailureAction:
        if not isinstance(error, ConstraintViolated):
            return super().handle_failure(replica, error)
        self._remaining_attempts -= 1
        if not self._remaining_attempts:
            return FailureAction.RAISE
        self._violating_replicas.add(replica)
        generation = self._job.generation
        sampling = generation.sampling
        if sampling.seed is not None:
            # Choice `i` uses `seed + i`, so this offset is deterministic and repeats no seed.
            sampling = replace(sampling, seed=(sampling.seed + MAX_CHOICES) % 2**63)
        generation = replace(generation, sampling=sampling, choices=len(self._pending_choices))
        self._job = replace(self._job, generation=generation)
        return FailureAction.RETRY


class StreamingGeneration(GenerationOperation[tuple[ReplicaStream, list[Event]]]):
    """Returns an open stream, which must be closed, and its first verified batch of events."""

    async def _run_attempt(self, decision: RoutingDecision) -> tuple[ReplicaStream, list[Event]]:
        stream = ReplicaStream(self._job, decision)
        try:
            events, verifier = await stream.read_first_batch(), stream.verifier
            if verifier.needs_verification(events):
                events = await verifier.verify_events(events)
                verifier.raise_if_invalid()
        except BaseException:
            stream.close()
            raise
        return stream, events


class NonStreamingGeneration(GenerationOperation[list[Event]]):
    """Returns all events. A retry generates only the choices that violated the constraint."""

    def __init__(self, model: ModelGroup, job: Job, max_attempts: int) -> None:
        super().__init__(model, job, max_attempts)
        self._retained_events: list[Event] = []

    async def _run_attempt(self, decision: RoutingDecision) -> list[Event]:
        with closing(ReplicaStream(self._job, decision)) as stream:
            events, verifier = await stream.read_first_batch(), stream.verifier
            while batch := await stream.read():
                events += batch
            if verifier.needs_verification(events):
                events = await verifier.verify_events(events)
            if verifier.violations or self._retained_events:
                self._retain_valid_choices(events, verifier.violations.keys())
                verifier.raise_if_invalid()
                events = self._retained_events
            stream.record_success()
            return events

    def _retain_valid_choices(self, events: list[Event], invalid_choices: Set[int]) -> None:
        """Add the valid choices to `_retained_events`, and leave the invalid ones pending."""
        start, *choice_events = events
        valid_events: list[Event] = [
            event
            for event in choice_events
            if not isinstance(event, StartEvent) and event.choice_index not in invalid_choices
        ]
        if valid_events:  # The response has the notes of only those attempts that contribute to it.
            first_start, *earlier_events = self._retained_events or [start]
            assert isinstance(first_start, StartEvent)
            assert isinstance(start, StartEvent)
            first_start.notes = tuple(dict.fromkeys(first_start.notes + start.notes))
            remap_choice_indices(valid_events, self._pending_choices)
            self._retained_events = [first_start, *earlier_events, *valid_events]
        self._pending_choices = [self._pending_choices[index] for index in sorted(invalid_choices)]
