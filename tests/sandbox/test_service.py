import asyncio
import json

import pytest

from dragoman.grammar.compiler import Constraint, compile_constraint
from dragoman.sandbox.service import ConstraintService

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^[A-Z][a-z]{1,20}$"},
        "email": {"anyOf": [{"type": "string", "format": "email"}, {"type": "null"}]},
        "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True},
        "friends": {"type": "array", "items": {"$ref": "#"}},
    },
}
FLAT_PERSON = {"properties": {name: PERSON["properties"][name] for name in ("name", "email")}}
TREE = {"properties": {"children": {"items": {"$ref": "#"}}}}
DIAMONDS = {"items": {"anyOf": [{"$ref": "#"}, {"$ref": "#", "maxItems": 9}]}}


class RecordingService(ConstraintService):
    """Counts the tasks that would go to a worker process."""

    task_count = 0

    async def run_task(self, *args):
        self.task_count += 1
        return await super().run_task(*args)


@pytest.mark.parametrize(
    ("schema", "text", "is_inline"),
    [
        (FLAT_PERSON, '{"name": "Ada"}', True),
        (PERSON, '{"name": "Ada", "tags": ["a"]}', True),
        (TREE, '{"children": [{}]}', True),
        (FLAT_PERSON, json.dumps({"other": "x" * 100_000}), False),
        ({"items": {"minimum": 0, "maximum": 1}}, json.dumps([1 / 3, 1e-7] * 200), True),
        ({"uniqueItems": True}, json.dumps(list(range(1000))), True),
        ({"items": {"enum": list(range(300))}}, "[7, 299]", True),
        ({"items": {"enum": list(range(300))}}, json.dumps([299.0] * 100), False),
        ({"items": {"not": {"enum": [1e-300, 2e-300]}}}, json.dumps([7] * 1000), False),
        ({"items": {"minimum": 0}}, f"[{','.join(['1E-0999'] * 200)}]", False),
        ({"uniqueItems": True}, json.dumps([10**22 + index for index in range(100)]), False),
        ({"uniqueItems": True}, f"[{','.join(f'{digit}e999' for digit in range(1, 10))}]", False),
        (DIAMONDS, "[]", False),
        ({"pattern": r"(a)\1"}, '"aa"', False),
        ({"pattern": r"^\p{L}{1,100}0$"}, '"a0"', False),
        ({"anyOf": [FLAT_PERSON], "unevaluatedProperties": False}, "{}", False),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_only_provably_cheap_validation_runs_inline(schema, text, is_inline):
    service, spec = RecordingService(), compile_constraint(Constraint("json", json.dumps(schema)))
    assert await service.find_violation(spec, text, is_truncated=False) is None
    service.task_count = 0
    assert await service.find_violation(spec, text, is_truncated=False) is None
    assert service.task_count == (0 if is_inline else 1)
    service.task_count = 0
    assert "not JSON" in await service.find_violation(spec, text + "}", is_truncated=False)
    assert service.task_count == 1


async def test_many_inline_validations_yield_to_the_event_loop():
    service, spec = ConstraintService(), compile_constraint(Constraint("json", json.dumps(TREE)))
    text = json.dumps({"other": [0.5] * 200})
    await service.find_violation(spec, text, is_truncated=False)
    other_task = asyncio.create_task(asyncio.sleep(0))
    for _ in range(1000):
        await service.find_violation(spec, text, is_truncated=False)
    assert other_task.done()


async def test_concurrent_requests_share_one_compilation():
    service, constraint = RecordingService(), Constraint("regex", "a+")
    first, second = await asyncio.gather(*(service.compile_constraint(constraint) for _ in "ab"))
    assert first is second is await service.compile_constraint(constraint)
    assert service.task_count == 1


async def test_computation_is_cancelled_when_its_last_waiter_leaves():
    service, computation = ConstraintService(), asyncio.Future()

    async def compute_entry():
        return await computation

    waiters = [asyncio.create_task(service.get_cached("key", compute_entry)) for _ in range(2)]
    for waiter in waiters:
        await asyncio.sleep(0.01)
        assert not computation.cancelled()
        waiter.cancel()
    await asyncio.sleep(0.01)
    assert computation.cancelled()


async def test_cache_evicts_entries_beyond_its_size():
    service = RecordingService(cache_bytes=20_000)
    for index in (*range(10), 9, 0):
        await service.compile_constraint(Constraint("regex", f"a{index}"))
    assert service.task_count == 11
