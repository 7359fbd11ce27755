"""The mapping from request fields to RequestSettings and Jobs, without a server."""

from dataclasses import MISSING, fields
from typing import Annotated

import pytest
from pydantic import ConfigDict, Field
from pydantic.alias_generators import to_camel

from dragoman.contract.errors import InvalidRequest
from dragoman.contract.generation import Generation
from dragoman.contract.sampling import SamplingParams
from dragoman.dialects.field_policies import MapsTo
from dragoman.dialects.request_model import FieldGroup, RequestModel
from dragoman.dialects.request_settings import RequestSettings
from dragoman.dialects.sampling_fields import TopK, build_text_prompts


class GenerationConfig(FieldGroup):
    model_config = ConfigDict(alias_generator=to_camel)

    top_k: TopK = None
    top_p: float | None = None


class CamelCaseRequest(RequestModel):
    defaults = RequestSettings(temperature=0.5)

    text: Annotated[str, MapsTo("prompt", build_text_prompts)]
    max_output_tokens: Annotated[
        int | None, Field(alias="maxOutputTokens"), MapsTo("max_tokens")
    ] = None
    generation_config: GenerationConfig | None = Field(None, alias="generationConfig")


def test_unknown_target_fails_when_the_class_is_defined():
    with pytest.raises(TypeError, match="`top_k` maps to `top_kk`"):

        class MistypedRequest(RequestModel):
            top_k: Annotated[int | None, MapsTo("top_kk")] = None


def test_nested_field_without_a_setting_fails_when_the_class_is_defined():
    class Options(FieldGroup):
        top_a: float | None = None

    with pytest.raises(TypeError, match=r"`options\.top_a` maps to `top_a`"):

        class UnmappedRequest(RequestModel):
            options: Options | None = None


def test_unknown_default_fails_when_the_class_is_defined():
    with pytest.raises(TypeError, match="top_kk"):

        class MistypedRequest(RequestModel):
            defaults = RequestSettings(top_kk=40)


def test_setting_an_unknown_name_fails():
    builder = CamelCaseRequest.parse(b'{"text": "Hi"}').create_builder()
    with pytest.raises(AttributeError, match="top_kk"):
        builder.set_value("top_kk", 40, "topK")


def test_camel_case_aliases_set_values_and_are_the_wire_names():
    body = b'{"text": "Hi", "maxOutputTokens": 7, "generationConfig": {"topK": 3, "topP": 0.5}}'
    [job] = CamelCaseRequest.parse(body).create_builder().build_jobs()
    sampling = job.generation.sampling
    assert (job.generation.max_tokens, sampling.top_k, sampling.top_p) == (7, 3, 0.5)
    assert job.wire_names == {
        "prompt": "text",
        "max_tokens": "maxOutputTokens",
        "top_k": "generationConfig.topK",
        "top_p": "generationConfig.topP",
    }


def test_camel_case_alias_is_used_by_drop_fields_and_suggestions():
    request = CamelCaseRequest.parse(b'{"text": "Hi", "generationConfig": {"topK": 3}}')
    builder = request.create_builder(drop_fields={"generationConfig.topK"})
    assert builder.settings.top_k is None
    assert [note.field for note in builder.notes] == ["generationConfig.topK"]

    with pytest.raises(InvalidRequest, match="did you mean `maxOutputTokens`"):
        CamelCaseRequest.parse(b'{"text": "Hi", "maxOutputToken": 7}').create_builder()


def test_null_under_the_attribute_name_does_not_hide_the_alias():
    body = b'{"text": "Hi", "maxOutputTokens": 7, "max_output_tokens": null}'
    assert CamelCaseRequest.parse(body).create_builder().settings.max_tokens == 7


def test_request_does_not_change_the_defaults():
    CamelCaseRequest.parse(b'{"text": "Hi", "maxOutputTokens": 7}').create_builder().build_jobs()
    assert CamelCaseRequest.defaults == RequestSettings(temperature=0.5)


@pytest.mark.parametrize("contract_type", [Generation, SamplingParams])
def test_settings_have_every_contract_field_with_its_default(contract_type):
    settings = vars(RequestSettings())
    for field in fields(contract_type):
        assert field.name in settings or field.name == "sampling"
        if field.default is not MISSING and field.name != "order":
            assert settings[field.name] == field.default, field.name
