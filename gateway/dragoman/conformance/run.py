"""Runs cases on a server or on the compiler, with bounded concurrency."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial

from dragoman.backends.adapters.endpoint import EndpointCapabilities
from dragoman.conformance.case import Case
from dragoman.conformance.compiler_checks import list_schema_notes, run_compiler_case
from dragoman.conformance.constraint_checks import RunOptions, run_server_case
from dragoman.conformance.results import CaseResult, Verdict
from dragoman.conformance.sampling_checks import SamplingCheck, SamplingChecker
from dragoman.conformance.target import TargetServer

ProgressCallback = Callable[[], None]
"""Called after each case."""


async def run_on_compiler(
    cases: Sequence[Case],
    endpoints: Mapping[str, EndpointCapabilities],
    on_progress: ProgressCallback,
) -> dict[str, CaseResult]:
    return await _run_concurrently(
        cases, partial(run_compiler_case, endpoints=endpoints), 1, on_progress
    )


async def run_on_server(
    server: TargetServer,
    cases: Sequence[Case],
    checks: Mapping[str, SamplingCheck],
    options: RunOptions,
    on_progress: ProgressCallback,
) -> dict[str, CaseResult]:
    results = await _run_concurrently(
        cases, partial(run_server_case, server, options), options.concurrency, on_progress
    )
    checker = SamplingChecker(server, options.seed)
    for name, check in checks.items():
        results[name] = await checker.run_check(check)
        on_progress()
    return results


async def _run_concurrently(
    cases: Sequence[Case],
    run_case: Callable[[Case], Awaitable[CaseResult]],
    concurrency: int,
    on_progress: ProgressCallback,
) -> dict[str, CaseResult]:
    pending_cases, results = iter(cases), {}

    async def run_worker() -> None:
        for case in pending_cases:
            try:
                result = results[case.name] = await run_case(case)
                result.notes = await asyncio.to_thread(list_schema_notes, case)
                result.warnings += result.notes
            except Exception as error:  # A bug in one case must not abort the others.
                detail = f"Dragoman failed with {type(error).__name__}: {error}"
                results[case.name] = CaseResult(Verdict.ERRORED, detail)
            on_progress()

    await asyncio.gather(*(run_worker() for _ in range(concurrency)))
    return {case.name: results[case.name] for case in cases}
