"""The generic retry and failover loop, with an operation other than generation."""

from functools import partial
from types import SimpleNamespace

import pytest
from aiohttp import web
from prometheus_client import REGISTRY

from dragoman.backends.discovery.catalog import ModelGroup, Replica
from dragoman.backends.dispatch.retry import Attempt, FailureAction, Operation, run_with_failover
from dragoman.contract.errors import (
    BackendFailure,
    InvalidRequest,
    Overloaded,
    Unavailable,
    UnsupportedParameter,
)
from tests.backends.factories import TEXT, make_job
from tests.backends.fake_backends import FakeBackend, Vllm


class Embedding(Operation[list[float]]):
    """Each keyword argument is a replica, with the vector or exception of each of its attempts."""

    def __init__(self, **results_by_replica):
        replicas = [Replica(SimpleNamespace(name=name), None) for name in results_by_replica]
        super().__init__(ModelGroup("embedder", replicas))
        self.results_by_replica = results_by_replica
        self.attempted_replicas = []

    async def plan_attempt(self, excluded):
        for replica in self.model.replicas:
            if replica not in excluded:
                return Attempt(replica, partial(self.compute_embedding, replica.backend.name))
        return None

    async def compute_embedding(self, replica_name):
        self.attempted_replicas.append(replica_name)
        result = self.results_by_replica[replica_name].pop(0)
        if isinstance(result, Exception):
            raise result
        return result


def get_retry_count(backend_name, cause):
    labels = {"backend": backend_name, "cause": cause}
    return REGISTRY.get_sample_value("dragoman_retries_total", labels) or 0


async def test_operation_fails_over_to_next_replica_and_counts_retry():
    initial_count = get_retry_count("busy", "overloaded")
    operation = Embedding(busy=[Overloaded("is overloaded")], idle=[[0.5]], unused=[[1.0]])
    assert await run_with_failover(operation) == [0.5]
    assert operation.attempted_replicas == ["busy", "idle"]
    assert get_retry_count("busy", "overloaded") == initial_count + 1


async def test_last_error_is_raised_when_no_replica_remains():
    operation = Embedding(first=[Overloaded("first")], second=[BackendFailure("second")])
    with pytest.raises(BackendFailure, match="second"):
        await run_with_failover(operation)
    assert get_retry_count("second", "backend_failure") == 0


async def test_model_without_replicas_is_unavailable():
    with pytest.raises(Unavailable, match="no backend of 'embedder' is up"):
        await run_with_failover(Embedding())


@pytest.mark.parametrize("error", [InvalidRequest("is too long"), ValueError("a bug")], ids=repr)
async def test_invalid_request_or_unexpected_exception_does_not_fail_over(error):
    operation = Embedding(first=[error], second=[[0.5]])
    with pytest.raises(type(error)):
        await run_with_failover(operation)
    assert operation.attempted_replicas == ["first"]


async def test_operation_can_retry_same_replica():
    class RetryingEmbedding(Embedding):
        def handle_failure(self, replica, error):
            return FailureAction.RETRY

    operation = RetryingEmbedding(flaky=[BackendFailure("failed"), [0.5]], unused=[[1.0]])
    assert await run_with_failover(operation) == [0.5]
    assert operation.attempted_replicas == ["flaky", "flaky"]


class TokenizingVllm(Vllm):
    """Tokenizes every prompt as the single token 7."""

    async def handle_request(self, request):
        if request.path in ("/tokenize", "/detokenize"):
            return web.json_response({"tokens": [7], "prompt": "Hello"})
        return await super().handle_request(request)


async def test_tokenization_fails_over_from_replica_without_tokenizer(create_pool):
    with pytest.raises(UnsupportedParameter, match="cannot be tokenized"):
        await (await create_pool(FakeBackend())).tokenize_prompt(make_job(TEXT))
    initial_count = get_retry_count("backend-0", "unsupported")
    pool = await create_pool(FakeBackend(), TokenizingVllm())
    assert [token.id for token in (await pool.tokenize_prompt(make_job(TEXT))).tokens] == [7]
    assert get_retry_count("backend-0", "unsupported") == initial_count
