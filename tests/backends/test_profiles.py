"""The profile registry, and profiles that have only one endpoint."""

from dataclasses import replace

import pytest

from dragoman.backends.config import BackendConfig
from dragoman.backends.profiles.registry import PROFILE_SPECS, PROFILES
from dragoman.backends.translation.target import Target
from dragoman.backends.translation.translator import translate_job
from dragoman.contract.errors import UnsupportedParameter
from dragoman.contract.model_card import ModelCard
from dragoman.text.tokenizer import Tokenizer
from tests.backends.factories import CHAT, TEXT, TOKENIZER, make_job

CHAT_ONLY = replace(PROFILES["vllm"], text=None)
TEXT_ONLY = replace(PROFILES["vllm"], chat=None)


async def translate_for_profile(profile, job, tokenizer=None):
    return await translate_job(job, Target("custom", ModelCard(name="m"), profile, tokenizer))


def test_config_schema_lists_each_registered_profile_once():
    names = [spec.name for spec in PROFILE_SPECS]
    assert len(set(names)) == len(names)
    assert BackendConfig.model_json_schema()["properties"]["profile"]["anyOf"][0]["enum"] == names


@pytest.mark.parametrize("has_tokenizer", [False, True], ids=["no-tokenizer", "tokenizer"])
async def test_chat_only_profile_serves_chat_and_rejects_raw_prompt(has_tokenizer):
    tokenizer = Tokenizer.load(TOKENIZER) if has_tokenizer else None
    translation = await translate_for_profile(CHAT_ONLY, make_job(CHAT), tokenizer)
    assert [request.path for request in translation.requests] == ["/v1/chat/completions"]
    with pytest.raises(UnsupportedParameter, match="`prompt` needs a text completion endpoint"):
        await translate_for_profile(CHAT_ONLY, make_job(TEXT), tokenizer)
    with pytest.raises(UnsupportedParameter, match="`watermark` is not supported on custom"):
        await translate_for_profile(CHAT_ONLY, make_job(CHAT, watermark=True), tokenizer)


async def test_text_only_profile_serves_chat_only_with_tokenizer():
    with pytest.raises(UnsupportedParameter, match="`prompt` cannot be tokenized by custom"):
        await translate_for_profile(TEXT_ONLY, make_job(CHAT))
    translation = await translate_for_profile(TEXT_ONLY, make_job(CHAT), Tokenizer.load(TOKENIZER))
    assert [request.path for request in translation.requests] == ["/v1/completions"]


async def test_chat_endpoint_that_requires_max_tokens_rejects_job_without_it():
    profile = CHAT_ONLY.map_endpoints(lambda endpoint: replace(endpoint, requires_max_tokens=True))
    await translate_for_profile(profile, make_job(CHAT, max_tokens=8))
    with pytest.raises(UnsupportedParameter, match="`max_tokens` is required by custom"):
        await translate_for_profile(profile, make_job(CHAT))


async def test_gateway_scans_stop_strings_for_endpoint_without_stop_parameter():
    profile = CHAT_ONLY.map_endpoints(
        lambda endpoint: endpoint.with_parameters({}, without=["stop"])
    )
    translation = await translate_for_profile(profile, make_job(CHAT, stop=("END",)))
    assert translation.postprocess.scans_stop_strings
    assert b"END" not in translation.requests[0].body
