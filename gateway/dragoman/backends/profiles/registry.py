"""The list of profiles, and the probe that detects which one a server has.

Code outside this package reads capabilities from a Profile, and never branches on its name.
"""

from dragoman.backends.adapters.base import PARSE_ERRORS
from dragoman.backends.profiles import engine, llamacpp, nvidia, ollama, openai, sglang, tgi, vllm
from dragoman.backends.profiles.prober import (
    JsonClient,
    Prober,
    ProbeResult,
    ProbeSettings,
    ProfileSpec,
)
from dragoman.backends.profiles.profile import Profile
from dragoman.contract.errors import BackendFailure

PROFILE_SPECS = (
    engine.GATEWAY,
    engine.ENGINE,
    tgi.TGI,
    tgi.TGI_1,
    llamacpp.LLAMACPP,
    sglang.SGLANG,
    nvidia.NIM,
    nvidia.NIM_1,
    vllm.VLLM,
    vllm.VLLM_0_11,
    ollama.OLLAMA,
    nvidia.DYNAMO,
    openai.OPENAI,
    openai.OPENAI_COMPATIBLE,
)
"""In order of detection. Most servers also implement other servers' routes, so order matters."""

PROFILES: dict[str, Profile] = {spec.name: spec.profile for spec in PROFILE_SPECS}
_SPECS_BY_NAME = {spec.name: spec for spec in PROFILE_SPECS}


async def probe_backend(client: JsonClient, settings: ProbeSettings) -> ProbeResult:
    """Detect the server's profile, unless `settings` names one, and discover its models."""
    prober = Prober(client, settings)
    try:
        spec = (
            _SPECS_BY_NAME[settings.profile] if settings.profile else await _detect_profile(prober)
        )
        return await spec.discover(prober, spec)
    except PARSE_ERRORS:
        raise BackendFailure("sent metadata that does not match its profile") from None


async def _detect_profile(prober: Prober) -> ProfileSpec:
    for spec in PROFILE_SPECS:
        if await spec.detect(prober):
            return spec
    await prober.get_json("/v1/models", use_cache=False)  # Sets `last_error` to this route's.
    raise BackendFailure(f"lists no models: it {prober.last_error or 'sent no list'}")
