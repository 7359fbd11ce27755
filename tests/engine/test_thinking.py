"""`max_thinking_tokens` limits reasoning, after which the model generates its answer."""

import shutil

import pytest

from dragoman.contract.prompt import ChatPrompt, Message
from dragoman.contract.sampling import LogitBias
from tests.engine.harness import compile_regex, start_engine

TEMPLATE = (
    "{{ messages[0].content }}{% if enable_thinking is false %}<think></think>"
    "{% elif starts_in_reasoning %}<think>{% endif %}"
)


def make_chat(*, starts_in_reasoning):
    return ChatPrompt(
        (Message("user", "Odd or even?"),),
        template_options={"starts_in_reasoning": starts_in_reasoning},
    )


@pytest.fixture(scope="module", params=["special tokens", "plain text"])
def reasoning_engine(request, engine_model_directory, tmp_path_factory):
    model_directory = shutil.copytree(
        engine_model_directory, tmp_path_factory.mktemp("reasoning") / "model"
    )
    (model_directory / "chat_template.jinja").write_text(TEMPLATE)
    if request.param == "special tokens":
        vocabulary = (model_directory / "tokenizer.json").read_bytes()
        vocabulary = vocabulary.replace(b"<repo_name>", b"<think>")
        (model_directory / "tokenizer.json").write_bytes(
            vocabulary.replace(b"<reponame>", b"</think>")
        )
    with start_engine(model_directory) as client:
        yield client


@pytest.mark.parametrize("logprobs", [None, 0])
@pytest.mark.parametrize("grammar", [None, compile_regex("odd|even")])
@pytest.mark.parametrize("budget", [1, 20])
def test_reasoning_ends_at_the_budget(reasoning_engine, budget, grammar, logprobs):
    settings = {"bias": (LogitBias(" the", 50),), "grammar": grammar, "logprobs": logprobs}
    output = reasoning_engine.generate(
        make_chat(starts_in_reasoning=True), max_thinking_tokens=budget, max_tokens=40, **settings
    )
    assert output.reasoning == " the" * budget
    assert output.usage.reasoning_tokens == budget
    assert output.text in ("odd", "even") if grammar else output.text.startswith(" the")


def test_reasoning_is_unlimited_without_a_budget(reasoning_engine):
    output = reasoning_engine.generate(
        make_chat(starts_in_reasoning=True), bias=(LogitBias(" the", 50),), max_tokens=30
    )
    assert (output.reasoning, output.text) == (" the" * 30, "")


def test_budget_starts_at_the_generated_reasoning_marker(reasoning_engine):
    start_marker_tokens = reasoning_engine.tokenizer.encode("<think>")
    marker_biases = tuple(
        LogitBias(token_id, 500 - 100 * index) for index, token_id in enumerate(start_marker_tokens)
    )
    settings = {
        "bias": (*marker_biases, LogitBias(" the", 50, "replace")),
        "presence_penalty": 900.0,
    }
    output = reasoning_engine.generate(
        make_chat(starts_in_reasoning=False), max_thinking_tokens=5, max_tokens=20, **settings
    )
    assert output.reasoning == " the" * 5
    assert output.text


@pytest.mark.parametrize("settings", [{"max_thinking_tokens": 0}, {"reasoning_effort": "none"}])
def test_reasoning_can_be_disabled(reasoning_engine, settings):
    output = reasoning_engine.generate(
        make_chat(starts_in_reasoning=True), grammar=compile_regex("odd|even"), **settings
    )
    assert (output.reasoning, output.text in ("odd", "even")) == ("", True)


def test_forced_completion_keeps_a_prefix_of_the_reasoning_marker(reasoning_engine):
    settings = {
        "bias": (LogitBias("<", 50),),
        "grammar": compile_regex("<|<<<"),
        "on_length": "close",
    }
    output = reasoning_engine.generate(
        make_chat(starts_in_reasoning=False), max_tokens=2, **settings
    )
    assert (output.text, output.finish_reason) == ("<", "length")


def test_backreference_is_enforced_after_reasoning(reasoning_engine):
    output = reasoning_engine.generate(
        make_chat(starts_in_reasoning=True),
        grammar=compile_regex(r"([a-z]{3,8}) and \1"),
        max_thinking_tokens=3,
        max_tokens=40,
        seed=0,
    )
    word, separator, repetition = output.text.partition(" and ")
    assert (output.finish_reason, separator, repetition) == ("eos", " and ", word)
