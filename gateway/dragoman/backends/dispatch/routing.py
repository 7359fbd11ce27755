"""Selects the replica for a job: first by capability, then by load and prefix affinity.

Affinity uses rendezvous hashing with bounded load, so that requests with the same prompt prefix
reach the replica that has cached it.
"""

from collections.abc import Set
from dataclasses import dataclass
from zlib import crc32

from dragoman.backends.discovery.catalog import ModelGroup, Replica
from dragoman.backends.translation.context import Translation
from dragoman.backends.translation.translator import translate_job
from dragoman.contract.errors import DragomanError, InvalidRequest, Unavailable
from dragoman.contract.events import Note
from dragoman.contract.job import Job
from dragoman.contract.prompt import ChatPrompt, Prompt

PREFIX_CHARACTERS = 1024
MIN_AFFINITY_SLACK = 2
"""The in-flight requests above the least loaded replica's at which a replica keeps its prefixes."""


@dataclass(slots=True)
class RoutingDecision:
    """A replica, and the job's translation for it."""

    replica: Replica
    translation: Translation


async def route_job(job: Job, model: ModelGroup, excluded: Set[Replica]) -> RoutingDecision | None:
    """Return the best replica outside `excluded`, or None if no remaining one can serve `job`.

    The model's own replicas precede its fallbacks. Ejected replicas come last: one may have
    recovered, and trying it is no worse than rejecting the job.
    """
    if job.instance_id is not None:
        pinned = _get_pinned_replica(job.instance_id, model)
        return None if pinned in excluded else await _select_replica(job, [pinned])
    errors: list[DragomanError] = []
    for is_up in (True, False):
        for group in (model, *model.fallbacks):
            is_fallback = group is not model
            # A fallback replaces a model that fails, not one that rejects the request.
            if is_fallback and (
                job.strict or any(isinstance(error, InvalidRequest) for error in errors)
            ):
                break
            replicas = [
                replica
                for replica in group.replicas
                if replica.backend.is_up is is_up and replica not in excluded
            ]
            if not replicas:
                continue
            try:
                decision = await _select_replica(job, replicas)
            except DragomanError as error:
                if not is_fallback:
                    errors.append(error)
                continue
            if is_fallback:
                decision.translation.notes.append(Note("model", f"fell back to {group.name}"))
            return decision
    if errors and not excluded:
        raise errors[0]
    return None


async def translate_for_replica(
    job: Job, replica: Replica, *, expects_reasoning: bool = False
) -> RoutingDecision:
    """Translate `job`, taking into account whether the replica's model has generated reasoning."""
    target = replica.target
    expects_reasoning = expects_reasoning or target.card.name in replica.backend.reasoning_models
    return RoutingDecision(
        replica, await translate_job(job, target, expects_reasoning=expects_reasoning)
    )


def _get_pinned_replica(instance_id: int, model: ModelGroup) -> Replica:
    for replica in model.replicas:
        if instance_id == replica.backend.instance_id or instance_id in replica.target.worker_ids:
            return replica
    if any(backend.instance_id == instance_id for backend in model.backends):
        raise Unavailable(f"instance {instance_id} is not up")
    message = f"is {instance_id}, which is not an instance of {model.name}"
    raise InvalidRequest(message, field="instance_id")


async def _select_replica(job: Job, replicas: list[Replica]) -> RoutingDecision:
    """Return the replica with the most exact translation, breaking ties by load and affinity.

    If no replica supports `job`, raise the first translation error.
    """
    if len(replicas) == 1:
        return await translate_for_replica(job, replicas[0])
    decisions: list[RoutingDecision] = []
    errors: list[DragomanError] = []
    tried_capabilities = set()
    for replica in _sort_by_load_and_affinity(job.generation.prompt, replicas):
        # A later replica with the same capabilities would get the same translation.
        chat = replica.target.profile.chat
        capabilities = replica.backend.profile_name, chat and chat.tool_support
        if capabilities in tried_capabilities and not errors:
            continue
        tried_capabilities.add(capabilities)
        try:
            decision = await translate_for_replica(job, replica)
        except DragomanError as error:
            errors.append(error)
            continue
        if not decision.translation.notes:
            return decision
        decisions.append(decision)
    if not decisions:
        raise errors[0]
    return min(decisions, key=_rank_decision)


def _rank_decision(decision: RoutingDecision) -> tuple[bool, int]:
    return decision.translation.is_under_enforced, len(decision.translation.notes)


def _sort_by_load_and_affinity(prompt: Prompt, replicas: list[Replica]) -> list[Replica]:
    """Sort replicas within the load bound by rendezvous hash, followed by the others by load.

    All gateways compute the same hashes, and removing a replica remaps only its own prefixes.
    """
    prefix_hash = crc32(_get_prompt_prefix(prompt).encode())
    min_load = min(replica.backend.in_flight_count for replica in replicas)
    max_load = min_load + max(MIN_AFFINITY_SLACK, min_load // 4)

    def rank_replica(replica: Replica) -> tuple[int, int]:
        backend = replica.backend
        return max(backend.in_flight_count, max_load), hash((prefix_hash, backend.instance_id))

    return sorted(replicas, key=rank_replica)


def _get_prompt_prefix(prompt: Prompt) -> str:
    """Return the affinity key. A chat's is its first messages, which later turns do not change."""
    if isinstance(prompt, ChatPrompt):
        first_messages = prompt.messages[: 2 if prompt.messages[0].role == "system" else 1]
        segments = [message.text for message in first_messages]
    else:
        segments = list(map(str, prompt.parts[: PREFIX_CHARACTERS // 4]))
    return "".join([segment[:PREFIX_CHARACTERS] for segment in segments])[:PREFIX_CHARACTERS]
