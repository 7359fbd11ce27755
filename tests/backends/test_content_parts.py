"""A message's content parts keep their order and `detail`, from each dialect to each backend."""

import json
from dataclasses import replace

import pytest

from dragoman.backends.profiles.registry import PROFILES
from dragoman.backends.translation.target import Target
from dragoman.backends.translation.translator import translate_job
from dragoman.contract.errors import UnsupportedParameter
from dragoman.contract.generation import GENERATION_ADAPTER, Generation
from dragoman.contract.model_card import ModelCard
from dragoman.contract.prompt import ChatPrompt, ImagePart, Message, TextPart, ToolCall
from dragoman.dialects.ollama import ChatRequest as OllamaChatRequest
from dragoman.dialects.openai.chat import ChatRequest
from dragoman.dialects.openai.responses import ResponsesRequest
from dragoman.dialects.tokenize import TokenizeRequest
from dragoman.text.tool_formats import append_system_prompt, inject_tool_prompt
from tests.backends.factories import make_job

FIRST_URL, SECOND_URL = "data:image/png;base64,AAAA", "data:image/png;base64,BBBB"
PARTS = TextPart("A:"), ImagePart(FIRST_URL, "low"), TextPart("B:"), ImagePart(SECOND_URL)
CHAT_PARTS = [
    {"type": "text", "text": "A:"},
    {"type": "image_url", "image_url": {"url": FIRST_URL, "detail": "low"}},
    {"type": "text", "text": "B:"},
    {"type": "image_url", "image_url": {"url": SECOND_URL}},
]
RESPONSES_PARTS = [
    {"type": "input_text", "text": "A:"},
    {"type": "input_image", "image_url": FIRST_URL, "detail": "low"},
    {"type": "input_text", "text": "B:"},
    {"type": "input_image", "image_url": SECOND_URL},
]


def parse_messages(request_type, **body):
    [job] = request_type.parse(json.dumps(body).encode()).create_builder().build_jobs()
    return job.generation.prompt.messages


async def translate_content(profile_name, content, **values):
    """Return the upstream message and the notes, for a model that accepts images."""
    profile = PROFILES[profile_name]
    profile = replace(profile, chat=replace(profile.chat, supports_images=True))
    job = make_job(ChatPrompt((Message("user", content),)), **values)
    translation = await translate_job(job, Target(profile_name, ModelCard(name="m"), profile))
    [message] = json.loads(translation.requests[0].body)["messages"]
    return message, " ".join(note.message for note in translation.notes if note.field == "prompt")


@pytest.mark.parametrize(
    ("request_type", "body"),
    [
        *(
            (request_type, {"messages": [{"role": "user", "content": CHAT_PARTS}]})
            for request_type in (ChatRequest, OllamaChatRequest, TokenizeRequest)
        ),
        (ResponsesRequest, {"input": [{"role": "user", "content": RESPONSES_PARTS}]}),
        (
            ResponsesRequest,
            {"input": [{"type": "function_call_output", "output": RESPONSES_PARTS}]},
        ),
    ],
)
def test_dialect_keeps_order_and_detail(request_type, body):
    [message] = parse_messages(request_type, **body)
    assert message.content == PARTS


def test_ollama_images_precede_the_text():
    messages = [{"role": "user", "content": "Hi", "images": ["AAAA"]}]
    [message] = parse_messages(OllamaChatRequest, messages=messages)
    assert message.content == (ImagePart(FIRST_URL), TextPart("Hi"))


def test_consecutive_assistant_items_keep_their_text_and_reasoning():
    items = [
        {"role": "assistant", "content": "One"},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Next"}]},
        {"role": "assistant", "content": "Two"},
    ]
    [message] = parse_messages(ResponsesRequest, input=items)
    assert (message.text, message.reasoning) == ("One\nTwo", "Next")


@pytest.mark.parametrize(
    ("profile_name", "has_note"),
    [
        ("openai", False),
        ("openai-compatible", False),
        ("vllm", True),
        ("llama.cpp", True),
        ("tgi", True),
    ],
)
async def test_backend_receives_order_and_detail(profile_name, has_note):
    message, notes = await translate_content(profile_name, PARTS)
    assert (message["content"], "`detail`" in notes) == (CHAT_PARTS, has_note)


async def test_ollama_notes_order_and_detail_and_strict_rejects_them():
    message, notes = await translate_content("ollama", PARTS)
    assert message == {"role": "user", "content": "A:\nB:", "images": ["AAAA", "BBBB"]}
    assert "`detail`" in notes
    assert "image after text" in notes
    for content in PARTS[1:2], PARTS[2:]:
        with pytest.raises(UnsupportedParameter, match="strict"):
            await translate_content("ollama", content, strict=True)
    await translate_content("ollama", (ImagePart(FIRST_URL, "auto"), TextPart("Hi")), strict=True)


async def test_text_parts_without_images_are_sent_as_lines():
    message, _ = await translate_content("openai", (TextPart("a"), TextPart("b")))
    assert message["content"] == "a\nb"


def test_injected_instructions_and_tool_results_keep_images():
    chat = ChatPrompt(
        (
            Message("system", PARTS),
            Message("assistant", PARTS, tool_calls=(ToolCall("1", "f", "{}"),)),
            Message("tool", PARTS),
        )
    )
    system, assistant, result = inject_tool_prompt(append_system_prompt(chat, "Obey"), ()).messages
    assert system.content[:4] == assistant.content[:4] == result.content[1:5] == PARTS
    assert system.text == "A:\nB:\n\nObey"
    assert result.text == "<tool_response>\nA:\nB:\n</tool_response>"


def test_engine_protocol_round_trips_strings_and_parts():
    generation = Generation(prompt=ChatPrompt((Message("system", "Hi"), Message("user", PARTS))))
    assert GENERATION_ADAPTER.validate_json(GENERATION_ADAPTER.dump_json(generation)) == generation


def test_engine_protocol_accepts_only_an_empty_images_field():
    def parse_prompt(images):
        messages = [{"role": "user", "content": "Hi", "images": images}]
        body = json.dumps({"prompt": {"kind": "chat", "messages": messages}})
        return GENERATION_ADAPTER.validate_json(body).prompt

    assert parse_prompt([]) == ChatPrompt((Message("user", "Hi"),))
    with pytest.raises(ValueError, match="images"):
        parse_prompt([FIRST_URL])
