"""Unmodified third-party client libraries against the gateway with a real model."""

from contextlib import closing
from typing import Literal

import huggingface_hub
import instructor
import ollama
import openai
import pydantic_ai
import pytest
import text_generation
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.harness import SMALL_MODEL, make_user_messages

PET_PROMPT = "Rex is a dog, and he is 3 years old."
GREEDY_ARGUMENTS = {"model": SMALL_MODEL, "temperature": 0}


class Pet(BaseModel):
    """A pet that the text speaks of."""

    kind: Literal["cat", "dog"]
    age: int = Field(ge=0, le=30)


@pytest.fixture
def client(gateway):
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def ollama_client(gateway):
    with closing(ollama.Client(gateway.url)) as client:
        yield client


def test_openai_chat_create_and_parse(client):
    response = client.chat.completions.create(
        messages=make_user_messages("Hi"), max_tokens=4, **GREEDY_ARGUMENTS
    )
    assert response.choices[0].message.content
    assert response.usage.total_tokens == response.usage.prompt_tokens + 4
    parsed = client.chat.completions.parse(
        messages=make_user_messages(PET_PROMPT), response_format=Pet, **GREEDY_ARGUMENTS
    )
    assert isinstance(parsed.choices[0].message.parsed, Pet)


def test_openai_stream_helper_with_tools_and_annotations(client):
    extra_body = {"nvext": {"annotations": ["token_ids"]}, "parallel_tool_calls": False}
    tools = {"tools": [openai.pydantic_function_tool(Pet)], "tool_choice": "required"}
    with client.chat.completions.stream(
        messages=make_user_messages(PET_PROMPT), extra_body=extra_body, **tools, **GREEDY_ARGUMENTS
    ) as stream:
        [call] = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Pet)


def test_openai_responses_parse_and_stream(client):
    assert isinstance(
        client.responses.parse(input=PET_PROMPT, text_format=Pet, **GREEDY_ARGUMENTS).output_parsed,
        Pet,
    )
    with client.responses.stream(input=PET_PROMPT, text_format=Pet, **GREEDY_ARGUMENTS) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Pet)
    with pytest.raises(openai.BadRequestError, match="nothing is stored"):
        client.responses.create(input="Hi", previous_response_id="resp_1", **GREEDY_ARGUMENTS)


# The SDK deprecates its completions API, which the gateway still serves.
@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_openai_completions_stream_and_errors(client):
    chunks = client.completions.create(
        prompt="1, 2, 3,", max_tokens=2, stream=True, **GREEDY_ARGUMENTS
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == " 4"
    with pytest.raises(openai.NotFoundError) as error_info:
        client.completions.create(model="other", prompt="Hi")
    assert (error_info.value.code, error_info.value.param) == ("model_not_found", "model")


def test_huggingface_hub_generates_and_streams(gateway):
    client = huggingface_hub.InferenceClient(base_url=gateway.url, api_key="none")
    grammar = {"type": "json", "value": Pet.model_json_schema() | {"additionalProperties": False}}
    assert Pet.model_validate_json(
        client.text_generation(PET_PROMPT, grammar=grammar, max_new_tokens=40)
    )
    assert "".join(client.text_generation("1, 2, 3,", max_new_tokens=2, stream=True)) == " 4"
    response = client.text_generation(
        "1, 2, 3,", max_new_tokens=2, details=True, return_full_text=False
    )
    assert (response.generated_text, response.details.generated_tokens) == (" 4", 2)
    chunks = client.chat_completion(
        make_user_messages("Hi"), max_tokens=3, temperature=0, stream=True
    )
    completion = client.chat_completion(make_user_messages("Hi"), max_tokens=3, temperature=0)
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        == completion.choices[0].message.content
    )


# This client uses the pydantic 1 API.
@pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")
def test_text_generation_client_generates_and_streams(gateway):
    client = text_generation.Client(gateway.url, timeout=60)
    response = client.generate(
        "1, 2, 3,", max_new_tokens=2, decoder_input_details=True, top_n_tokens=2
    )
    assert (response.generated_text, len(response.details.prefill)) == (" 4", 8)
    *_, last_event = client.generate_stream("1, 2, 3,", max_new_tokens=2)
    assert (last_event.generated_text, last_event.details.finish_reason) == (" 4", "length")
    best_of_response = client.generate("Hi", max_new_tokens=2, best_of=2, do_sample=True)
    assert len(best_of_response.details.best_of_sequences) == 1
    assert (
        client.chat(make_user_messages("Hi"), max_tokens=3, temperature=0)
        .choices[0]
        .message.content
    )
    with pytest.raises(text_generation.errors.ValidationError, match="max_new_tokens"):
        client.generate("Hi", max_new_tokens=100_000)


def test_ollama_client_generates_and_streams(ollama_client):
    options = {"temperature": 0, "num_predict": 40}
    [model] = ollama_client.list().models
    assert "tools" in ollama_client.show(model.model).capabilities
    schema = Pet.model_json_schema() | {"additionalProperties": False}
    response = ollama_client.chat(
        model.model, make_user_messages(PET_PROMPT), format=schema, options=options
    )
    assert Pet.model_validate_json(response.message.content)
    chunks = ollama_client.generate(
        model.model, PET_PROMPT, format=schema, options=options, stream=True
    )
    assert "".join(chunk.response for chunk in chunks) == response.message.content
    with pytest.raises(ollama.ResponseError, match="not served"):
        ollama_client.embed(model.model, "Hi")


def test_ollama_tool_call_arguments_are_an_object(ollama_client):
    def weather(city: str):
        """Gets the weather."""

    def make_exchange(city):
        call = {"function": {"name": "weather", "arguments": {"city": city}}}
        return [
            *make_user_messages(f"What is the weather in {city}?"),
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_name": "weather", "content": "Sunny"},
            {"role": "assistant", "content": "It is sunny."},
        ]

    messages = [
        *make_exchange("Lima"),
        *make_exchange("Rome"),
        *make_exchange("Bern"),
        make_exchange("Oslo")[0],
    ]
    options = {"temperature": 0, "num_predict": 48}
    response = ollama_client.chat(SMALL_MODEL, messages, tools=[weather], options=options)
    assert response.message.tool_calls[0].function.arguments == {"city": "Oslo"}


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_returns_structured_output(gateway, method):
    model = ChatOpenAI(
        base_url=f"{gateway.url}/v1", api_key="none", max_tokens=64, **GREEDY_ARGUMENTS
    )
    assert isinstance(model.with_structured_output(Pet, method=method).invoke(PET_PROMPT), Pet)


def test_instructor_returns_response_model(client):
    pet = instructor.from_openai(client).create(
        messages=make_user_messages(PET_PROMPT),
        response_model=Pet,
        max_retries=1,
        **GREEDY_ARGUMENTS,
    )
    assert isinstance(pet, Pet)


@pytest.mark.parametrize("model_class", [OpenAIChatModel, OpenAIResponsesModel])
@pytest.mark.parametrize(
    "output_type", [Pet, pydantic_ai.NativeOutput(Pet)], ids=["tool", "native"]
)
async def test_pydantic_ai_returns_structured_output(gateway, model_class, output_type):
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="none") as client:
        model = model_class(SMALL_MODEL, provider=OpenAIProvider(openai_client=client))
        settings = {"temperature": 0, "max_tokens": 128}
        agent = pydantic_ai.Agent(
            model, output_type=output_type, model_settings=settings, retries=0
        )
        assert isinstance((await agent.run(PET_PROMPT)).output, Pet)
        async with agent.run_stream(PET_PROMPT) as run:
            assert isinstance(await run.get_output(), Pet)
