"""The profiles of NVIDIA's servers: NIM 2 (which runs vLLM), NIM 1 and Dynamo."""

from dataclasses import replace

from dragoman.backends.adapters.endpoint import ParameterMapping
from dragoman.backends.profiles import vllm
from dragoman.backends.profiles.openai import OPENAI_PARAMETERS, build_openai_profile
from dragoman.backends.profiles.parameters import map_same_name, map_with_neutral, require_range
from dragoman.backends.profiles.prober import (
    Prober,
    ProbeResult,
    ProfileSpec,
    discover_listed_models,
    parse_version,
)
from dragoman.grammar.emitters import schema_subset

_NIM_PROFILE = replace(vllm.VLLM.profile, health_path="/v1/health/ready")

_NIM_1_PROFILE = replace(
    build_openai_profile(
        parameters={
            **vllm.map_guided_decoding("nvext."),
            **map_with_neutral("nvext.", top_k=-1, repetition_penalty=1),
        },
        schema_capabilities=schema_subset.XGRAMMAR,
    ),
    health_path=_NIM_PROFILE.health_path,
)

_DYNAMO_PROFILE = build_openai_profile(
    parameters={
        **vllm.EXTENDED_PARAMETERS,
        **vllm.map_guided_decoding(),
        **map_same_name("allowed_token_ids"),
        "temperature": OPENAI_PARAMETERS["temperature"],
        "stop": OPENAI_PARAMETERS["stop"],
        "repetition_penalty": ParameterMapping("repetition_penalty", 1, require_range(0, 2)),
        "eos": replace(vllm.EXTENDED_PARAMETERS["eos"], note="also disables stop strings"),
        "max_thinking_tokens": ParameterMapping("nvext.max_thinking_tokens"),
        "worker": ParameterMapping("nvext.backend_instance_id"),
    },
    chat_parameters=map_same_name("add_generation_prompt", "continue_final_message"),
    schema_capabilities=schema_subset.XGRAMMAR,
)


async def _is_nim(prober: Prober) -> bool:
    return bool((await prober.get_json("/v1/version")).get("release"))


async def _is_nim_2_or_later(prober: Prober) -> bool:
    return parse_version((await prober.get_json("/v1/version")).get("release")) >= (2,)


async def _is_dynamo(prober: Prober) -> bool:
    return "instances" in await prober.get_json("/health")


async def _discover_dynamo_workers(prober: Prober, spec: ProfileSpec) -> ProbeResult:
    instances = (await prober.get_json("/health")).get("instances") or ()
    worker_ids = frozenset(int(instance["instance_id"]) for instance in instances)
    return replace(await discover_listed_models(prober, spec), worker_ids=worker_ids)


NIM = ProfileSpec("nim", _NIM_PROFILE, _is_nim_2_or_later, vllm.discover_models)
NIM_1 = ProfileSpec("nim-1", _NIM_1_PROFILE, _is_nim, discover_listed_models)
DYNAMO = ProfileSpec("dynamo", _DYNAMO_PROFILE, _is_dynamo, _discover_dynamo_workers)
