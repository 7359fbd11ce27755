"""Long prompts get the tokenizers library's tokens, at a cost bounded by what is kept."""

import json
import random

import pytest
import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers

from dragoman.backends.profiles.registry import PROFILES
from dragoman.backends.translation.target import Target
from dragoman.backends.translation.translator import translate_job
from dragoman.contract.errors import ContextLengthExceeded, InvalidRequest
from dragoman.contract.events import EVENT_ADAPTER
from dragoman.contract.generation import Generation, Tool
from dragoman.contract.model_card import ModelCard
from dragoman.contract.prompt import ChatPrompt, Message, TextPrompt, ToolCall
from dragoman.text.chat_template import ChatTemplate
from dragoman.text.hub import resolve_model_directory
from dragoman.text.prompt_builder import MAX_TOKENIZED_TOKENS, tokenize_prompt
from dragoman.text.prompt_report import (
    build_prompt_event,
    parse_prompt_event,
    serialize_prompt_event,
)
from dragoman.text.tokenizer import Tokenizer
from dragoman.text.windowed_encoder import WINDOW_CHARACTERS, WindowedEncoder
from tests.backends.factories import compile_spec, make_job
from tests.harness import SMALL_MODEL

PROSE = "".join(
    f"Row {index}: it's {index**3} km from Łódź, isn't it? 🦩\n\n" for index in range(200)
)
LENGTH = 2 * WINDOW_CHARACTERS + 1001
FRAGMENTS = ["a", " ", "\n", "=", "1", "ab", "é", "🦩", "<s>", "<|im_end|>", "it's ", "\r\n  "]


def generate_text(seed):
    """Return a mix of prose and of runs, inside which tokens depend on where the run starts."""
    generator, text = random.Random(seed), ""
    while len(text) < LENGTH:
        text += generator.choice(FRAGMENTS) * generator.choice([1, 3, 70, 999, 9001])
        text += PROSE[generator.randrange(len(PROSE)) :][: generator.choice([0, 5, 2000])]
    return text


TEXTS = {
    "letters": "x" + "a" * LENGTH,
    "spaces": "Hi" + " " * LENGTH,
    "digits": "".join(random.Random(0).choices("0123456789", k=LENGTH)),
    "mixed": generate_text(seed=0),
}


def write_trained_tokenizer(directory, style):
    """Write a tokenizer that prepends a space like Llama 2's, or groups digits like Llama 3's."""
    backend = tokenizers.Tokenizer(models.BPE())
    if style == "llama2":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    else:
        split = pre_tokenizers.Split(Regex(r"\p{N}{1,3}| ?\p{L}+|\s+(?!\S)|\s+"), "isolated")
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, byte_level])
        backend.decoder = decoders.ByteLevel()
    corpus = [*PROSE.splitlines(), *[fragment * 16 for fragment in FRAGMENTS] * 50]
    trainer = trainers.BpeTrainer(
        vocab_size=900, special_tokens=["<s>", "</s>"], max_token_length=17, show_progress=False
    )
    backend.train_from_iterator([*corpus, TEXTS["digits"][:3000]], trainer)
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    backend.save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    return directory


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.load(SMALL_MODEL)


@pytest.fixture(scope="module", params=["smollm", "llama2", "llama3"])
def tokenizer_and_reference(request, tmp_path_factory):
    if request.param == "smollm":
        directory = resolve_model_directory(SMALL_MODEL)
    else:
        directory = write_trained_tokenizer(tmp_path_factory.mktemp("tokenizer"), request.param)
    return Tokenizer(directory), tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json"))


@pytest.mark.parametrize("name", TEXTS)
def test_long_text_and_its_truncations_match_the_library(tokenizer_and_reference, name):
    tokenizer, reference = tokenizer_and_reference
    expected = reference.encode(TEXTS[name]).ids
    for truncate in None, 1, 700, len(expected) - 1:
        generation = Generation(prompt=TextPrompt((TEXTS[name],)), truncate=truncate)
        assert tokenize_prompt(generation, tokenizer).token_ids == expected[-(truncate or 0) :]


def test_truncation_inside_a_periodic_run_matches_the_library(tokenizer_and_reference):
    tokenizer, reference = tokenizer_and_reference
    for suffix_length in range(4):
        text = "\r\n  " * 9001 + "!" * suffix_length
        generation = Generation(prompt=TextPrompt((text,)), truncate=20)
        assert tokenize_prompt(generation, tokenizer).token_ids == reference.encode(text).ids[-20:]


@pytest.mark.parametrize("truncate", [5, 3000, 10**9])
def test_truncated_chat_keeps_the_end_of_the_whole_chat(tokenizer, truncate):
    content = "a" * (2 * WINDOW_CHARACTERS - 4) + "<|im_end|>" + PROSE * 5 + "<|im_start|>" * 30
    chat = ChatPrompt((Message("user", content),))
    whole = tokenize_prompt(Generation(prompt=chat), tokenizer)
    assert content in whole.text
    assert sum(token_id in tokenizer.control_ids for token_id in whole.token_ids) == 5
    truncated = tokenize_prompt(Generation(prompt=chat, truncate=truncate), tokenizer)
    assert truncated.token_ids == whole.token_ids[-truncate:]
    assert truncated.text == tokenizer.decode(truncated.token_ids)


@pytest.mark.parametrize("unit", ["a", "1", " ", "Some words. "])
def test_truncation_tokenizes_little_of_a_huge_text(tokenizer, unit):
    lengths = []

    def encode_and_record(text):
        lengths.append(len(text))
        return tokenizer.encode(text)

    encoder = WindowedEncoder(encode_and_record, tokenizer.decode, tokenizer.max_token_bytes)
    assert len(encoder.encode_tail(unit * (8_000_000 // len(unit)), 8)) == 8
    assert max(lengths) <= WINDOW_CHARACTERS
    assert sum(lengths) < 1_000_000


HUGE_TEXT = "1" * 4_000_000


@pytest.mark.parametrize(
    "generation",
    [
        Generation(prompt=TextPrompt((HUGE_TEXT,)), truncate=10**9),
        Generation(
            prompt=ChatPrompt((Message("user"),)),
            tools=(Tool("f", "", {"title": HUGE_TEXT}, compile_spec("json", {})),),
        ),
        Generation(
            prompt=ChatPrompt((Message("assistant", tool_calls=(ToolCall("", "f", HUGE_TEXT),)),))
        ),
    ],
    ids=["truncate", "tool", "arguments"],
)
def test_prompt_that_cannot_fit_is_rejected_early(tokenizer, generation):
    with pytest.raises(ContextLengthExceeded, match=r"(more than|at least) \d{3,5} tokens.*is 100"):
        tokenize_prompt(generation, tokenizer, 100, must_fit_context=True)


def test_tokenization_limit_is_exact(tokenizer):
    def tokenize_ids(count):
        return tokenize_prompt(Generation(prompt=TextPrompt((7,) * count)), tokenizer, 100)

    assert len(tokenize_ids(MAX_TOKENIZED_TOKENS).token_ids) == MAX_TOKENIZED_TOKENS
    with pytest.raises(InvalidRequest, match=r"262145 tokens.*limit for tokenization is 262144"):
        tokenize_ids(MAX_TOKENIZED_TOKENS + 1)


@pytest.mark.parametrize(
    ("source", "expected_cause"),
    [
        ("{% for _ in range(99999) %}{{ text }}{% endfor %}", "characters"),
        ("{{ text * count }}", "characters"),
        ("{{ (count * [text]) | length }}", "characters"),
        ("{{ ([text] * 99999) | tojson }}", "characters"),
        ("{% for _ in range(count) %}{% endfor %}", "Range too big"),
        (
            "{% for a in messages %}{% for b in messages if b.x %}{% endfor %}{% endfor %}",
            "operations",
        ),
    ],
)
def test_template_that_amplifies_its_input_is_rejected(monkeypatch, source, expected_cause):
    monkeypatch.setattr("dragoman.text.chat_template.MAX_TEMPLATE_OPERATIONS", 1000)
    with pytest.raises(InvalidRequest, match=expected_cause):
        ChatTemplate(source, {}).render([{}] * 1000, {"text": HUGE_TEXT, "count": 10**12})


def test_arguments_with_too_many_values_are_rejected_before_parsing(tmp_path):
    directory = write_trained_tokenizer(tmp_path, "llama3")
    (directory / "chat_template.jinja").write_text("{# tools <tool_call> #}Hi")
    call = ToolCall("", "f", json.dumps([[]] * 200_000))
    chat = ChatPrompt((Message("assistant", tool_calls=(call,)),))
    with pytest.raises(InvalidRequest, match="more than 300000 commas and brackets"):
        tokenize_prompt(Generation(prompt=chat), Tokenizer(directory))


@pytest.mark.parametrize("is_compact", [False, True])
def test_prompt_event_round_trips(tokenizer, is_compact):
    prompt = tokenize_prompt(Generation(prompt=TextPrompt((PROSE + "<|im_end|>",))), tokenizer)
    event = build_prompt_event(prompt, tokenizer)
    body = serialize_prompt_event(event, is_compact=is_compact)
    assert parse_prompt_event(json.loads(body)) == event
    assert is_compact or json.loads(body) == EVENT_ADAPTER.dump_python(event, mode="json")


async def test_gateway_truncates_a_huge_prompt_with_its_tokenizer(tokenizer):
    target = Target("backend", ModelCard(name="m"), PROFILES["openai-compatible"], tokenizer)
    job = make_job(TextPrompt((HUGE_TEXT + "234",)), truncate=4, max_tokens=1)
    [request] = (await translate_job(job, target)).requests
    assert json.loads(request.body)["prompt"] == tokenizer.encode("1234")


@pytest.mark.parametrize(
    "prompt", [TextPrompt((HUGE_TEXT,)), ChatPrompt((Message("assistant", reasoning=HUGE_TEXT),))]
)
async def test_huge_prompt_is_not_sent_to_a_remote_tokenizer(prompt):
    target = Target("backend", ModelCard(name="m"), PROFILES["llama.cpp"], post_json=pytest.fail)
    with pytest.raises(ContextLengthExceeded, match="by backend is 1048576 bytes"):
        await target.tokenize_prompt(Generation(prompt=prompt))
