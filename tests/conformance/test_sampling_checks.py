"""The sampling checks must pass if a parameter takes effect, and fail if it is ignored."""

import httpx
from aiohttp import web

from dragoman.conformance.sampling_checks import SAMPLING_CHECKS
from tests.backends.fake_backends import FakeBackend

SAMPLING_CHECK_OPTIONS = ("--only", "sampling", "--only", "stop")


class FieldDroppingProxy(FakeBackend):
    """Forwards only `forwarded_fields` to `gateway`, like a server that ignores the others."""

    def __init__(self, gateway, *forwarded_fields):
        super().__init__(model="default")
        self.gateway, self.forwarded_fields = gateway, ("messages", "max_tokens", *forwarded_fields)

    async def handle_completion(self, request, body):
        async with httpx.AsyncClient(base_url=self.gateway.url, timeout=60) as client:
            response = await client.post(
                request.path, json={key: body.get(key) for key in self.forwarded_fields}
            )
        return web.Response(status=response.status_code, body=response.content)


def get_results_except(verdict, run):
    return {name: result for name, result in run.results.items() if result["verdict"] != verdict}


async def test_real_model_behind_gateway_passes_every_check(run_conformance, gateway):
    cases = ("json/not", "json/uniqueItems", "regex/backreference", "tools/bounds")
    case_filter = (argument for case in cases for argument in ("--only", case))
    run = await run_conformance(
        "--url", gateway.url, *SAMPLING_CHECK_OPTIONS, *case_filter, "--tries", 1
    )
    assert len(run.results) == len(SAMPLING_CHECKS) + len(cases)
    assert get_results_except("enforced", run) == {}


async def test_dropped_sampling_parameters_are_detected(
    run_conformance, start_backend, tiny_gateway
):
    async def run_through_proxy(*forwarded_fields, case_filter="sampling"):
        url = (await start_backend(FieldDroppingProxy(tiny_gateway, *forwarded_fields))).url
        return await run_conformance("--url", url, "--profile", "dragoman", "--only", case_filter)

    run = await run_through_proxy("temperature", "seed")
    passing_checks = {"sampling/greedy", "sampling/temperature", "sampling/seed"}
    assert get_results_except("violated", run).keys() == passing_checks
    run = await run_through_proxy()
    assert (run.verdicts["sampling/greedy"], run.verdicts["sampling/seed"]) == ("violated",) * 2
    assert run.verdicts["sampling/logit_bias"] == "cut-short"
    run = await run_through_proxy("logit_bias", case_filter="stop/stop_token_ids")
    assert run.result["verdict"] == "violated"


async def test_ignored_stop_parameters_are_detected(run_conformance, start_backend):
    class StopIgnoringBackend(FakeBackend):
        def apply_stop_conditions(self, token_texts, stop_strings, max_tokens):
            return token_texts, {"finish_reason": "stop"}

    server = await start_backend(
        StopIgnoringBackend("There was once a lighthouse on a rock far out at sea")
    )
    run = await run_conformance("--url", server.url, "--profile", "vllm", "--only", "stop")
    assert get_results_except("violated", run).keys() == {"stop/stop_token_ids"}
    assert run.results["stop/inside-a-word"]["detail"] == "continues after 'ighthous'"
