"""Each field of Generation and SamplingParams takes effect, or is rejected by name."""

import math
import re
from itertools import pairwise

import pytest
import torch

from dragoman.contract.errors import (
    ContextLengthExceeded,
    InvalidRequest,
    UnsupportedParameter,
)
from dragoman.contract.grammar_spec import GrammarSpec, Literal, Marker, Sequence
from dragoman.contract.prompt import ChatPrompt, ImagePart, Message
from dragoman.contract.sampling import LogitBias
from tests.engine.harness import EOS_TOKEN_ID, compile_regex, encode_single_token

EOS_BIAS = (LogitBias(EOS_TOKEN_ID, 100),)


@pytest.mark.parametrize("limit", [0, 1, 9])
def test_max_tokens_limits_the_output(tiny_engine, limit):
    output = tiny_engine.generate([5, 6, 7], max_tokens=limit)
    usage = output.usage
    assert (len(output.token_ids), output.finish_reason) == (limit, "length")
    assert (usage.prompt_tokens, usage.completion_tokens) == (3, limit)


@pytest.mark.parametrize("limit", [None, 10**30])
def test_output_is_limited_by_the_context_length(small_cache_engine, limit):
    output = small_cache_engine.generate([500] * 250, max_tokens=limit, eos="ban")
    assert (len(output.token_ids), output.finish_reason) == (6, "length")


def test_eos_token_is_applied_ignored_or_banned(tiny_engine):
    stopped, ignored, banned = (
        tiny_engine.generate(bias=EOS_BIAS, eos=eos, max_tokens=3)
        for eos in ("stop", "ignore", "ban")
    )
    assert (stopped.token_ids, stopped.text, stopped.finish_reason) == ([EOS_TOKEN_ID], "", "eos")
    assert (ignored.token_ids, ignored.finish_reason) == ([EOS_TOKEN_ID] * 3, "length")
    assert len(banned.token_ids) == 3
    assert EOS_TOKEN_ID not in banned.token_ids


@pytest.mark.parametrize("eos", ["ignore", "ban"])
def test_terminated_grammar_finishes_regardless_of_eos_policy(tiny_engine, eos):
    output = tiny_engine.generate(
        grammar=compile_regex("[0-9]{1,5}"), bias=EOS_BIAS, eos=eos, min_tokens=9
    )
    assert (len(output.text), output.finish_reason) == (5, "eos")


def test_grammar_completed_at_max_tokens_finishes_with_eos(tiny_engine):
    grammar = compile_regex("[0-9]{4}")
    assert tiny_engine.generate(grammar=grammar, max_tokens=4).finish_reason == "eos"
    assert tiny_engine.generate(grammar=grammar, max_tokens=3).finish_reason == "length"


def test_min_tokens_suppresses_every_stop_condition(tiny_engine):
    assert tiny_engine.generate(bias=EOS_BIAS, min_tokens=4).token_ids.index(EOS_TOKEN_ID) == 4
    by_id = tiny_engine.generate(bias=(LogitBias(900, 100),), stop_token_ids=(900,), min_tokens=4)
    assert by_id.token_ids.index(900) == 4
    assert (by_id.finish_reason, by_id.finish_event.stop_reason) == ("stop", 900)
    by_text = tiny_engine.generate(bias=(LogitBias("x", 100),), stop=("x",), min_tokens=4)
    assert (by_text.text, by_text.finish_reason) == ("xxxx", "stop")


@pytest.mark.parametrize(
    ("stop", "expected_text"), [("ow fo", "yell"), ("ll", "ye"), ("!", "yellow fox")]
)
@pytest.mark.parametrize("keep_stop", [False, True])
def test_stop_strings_match_within_and_across_tokens(tiny_engine, stop, expected_text, keep_stop):
    output = tiny_engine.generate(
        grammar=compile_regex("yellow fox! [a-z]+"), stop=("?", stop), keep_stop=keep_stop
    )
    assert output.text == expected_text + stop * keep_stop
    assert (output.finish_reason, output.finish_event.stop_reason) == ("stop", stop)
    assert output.usage.completion_tokens == len(output.token_ids) <= 3


def test_skip_special_tokens_omits_their_text(tiny_engine):
    settings = {"bias": (LogitBias(1, 100),), "max_tokens": 2}
    assert tiny_engine.generate(**settings).text == ""
    assert tiny_engine.generate(**settings, skip_special_tokens=False).text == "<|im_start|>" * 2


def test_special_token_required_by_the_grammar_is_not_skipped(tiny_engine):
    output = tiny_engine.generate(
        grammar=GrammarSpec(Sequence((Marker("<|im_start|>"), Literal("a"))))
    )
    assert (output.token_ids[0], output.text) == (1, "<|im_start|>a")


def test_stream_never_splits_a_utf8_character(tiny_engine):
    complete = tiny_engine.generate(grammar=compile_regex("🦔[鼹鸛]🦩"), seed=1)
    assert re.fullmatch("🦔[鼹鸛]🦩", complete.text)
    assert (
        bytes(byte for token in complete.tokens for byte in token.utf8_bytes)
        == complete.text.encode()
    )
    for limit in range(1, len(complete.token_ids)):
        truncated = tiny_engine.generate(
            grammar=compile_regex("🦔[鼹鸛]🦩"), seed=1, max_tokens=limit
        )
        assert complete.text.startswith(truncated.text)


def test_choices_differ_and_are_reproducible_by_seed(tiny_engine):
    outputs = tiny_engine.generate_choices(choices=3, temperature=1.0)
    assert len({output.text for output in outputs}) == 3
    for output in outputs:
        assert tiny_engine.generate(seed=output.finish_event.seed).text == output.text
    assert tiny_engine.generate(temperature=1.0).text != tiny_engine.generate(temperature=1.0).text
    assert tiny_engine.generate().finish_event.seed is None


@pytest.mark.parametrize("seed", [-(2**63), -1, 2**64 - 1])
def test_extreme_seeds_are_reproducible(tiny_engine, seed):
    second = tiny_engine.generate_choices(choices=2, seed=seed)[1]
    assert tiny_engine.generate(seed=second.finish_event.seed).token_ids == second.token_ids


@pytest.mark.parametrize(
    "greedy_setting", [{"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}, {"temperature": 1e-30}]
)
def test_sampler_stage_applies_only_if_listed_in_order(tiny_engine, greedy_setting):
    assert (
        tiny_engine.generate(seed=1, **greedy_setting).token_ids == tiny_engine.generate().token_ids
    )
    assert (
        tiny_engine.generate(seed=1, order=(), **greedy_setting).token_ids
        == tiny_engine.generate(seed=1).token_ids
        != tiny_engine.generate().token_ids
    )


def test_typical_p_can_exclude_the_most_probable_token(tiny_engine):
    output = tiny_engine.generate(seed=1, typical_p=0.0, logprobs=1)
    assert output.token_ids == tiny_engine.generate(seed=2, typical_p=0.0).token_ids
    assert all(token.id != token.top_logprobs[0].id for token in output.tokens)


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [
        ({}, "aaaa"),
        ({"presence_penalty": 150.0}, "abca"),
        ({"frequency_penalty": 150.0}, "abca"),
        ({"frequency_penalty": 30.0}, "aaba"),
        ({"presence_penalty": 150.0, "count_scope": "all"}, "bcaa"),
        ({"presence_penalty": 150.0, "penalty_window": 1}, "abab"),
        ({"repetition_penalty": 2.0}, "bcaa"),
        ({"repetition_penalty": 2.0, "penalty_window": 1}, "baba"),
    ],
)
def test_penalties_change_the_token_ranking(tiny_engine, penalty, expected):
    biases = LogitBias("a", 500), LogitBias("b", 455), LogitBias("c", 410)
    assert tiny_engine.generate("a", bias=biases, max_tokens=4, **penalty).text == expected


def test_logit_bias_adds_replaces_or_bans(tiny_engine):
    def generate_token(*biases):
        [token_id] = tiny_engine.generate(max_tokens=1, bias=biases).token_ids
        return token_id

    top_token = generate_token()
    assert generate_token(LogitBias(top_token, 0.0)) == top_token
    assert generate_token(LogitBias(top_token, 0.0, "replace")) != top_token
    ban = LogitBias(top_token, mode="ban")
    assert generate_token(LogitBias(top_token, 1e300), ban) != top_token
    replaced = tiny_engine.generate(
        bias=(LogitBias(700, 50, "replace"),), frequency_penalty=99.0, max_tokens=3
    )
    assert replaced.token_ids == [700] * 3


def test_allowed_token_ids_restricts_the_output(tiny_engine):
    output = tiny_engine.generate(seed=1, allowed_token_ids=(300, 49151), max_tokens=30)
    assert set(output.token_ids) == {300, 49151}


def test_bad_word_is_banned_in_every_tokenization_but_not_as_a_substring(tiny_engine):
    allowed_tokens = tuple(
        encode_single_token(tiny_engine, text)
        for text in (" cat", " c", " ca", "at", "a", "t", " location")
    )
    settings = {
        "seed": 1,
        "temperature": 9.0,
        "allowed_token_ids": allowed_tokens,
        "max_tokens": 150,
    }
    assert re.search(r"\bcat\b", tiny_engine.generate(**settings).text)
    filtered_text = tiny_engine.generate(**settings, bad_words=("cat",)).text
    assert " location" in filtered_text
    assert not re.search(r"\bcat\b", filtered_text)


def test_bad_word_does_not_match_the_suffix_of_a_multi_token_word(tiny_engine):
    output = tiny_engine.generate(grammar=compile_regex("In 2013[.!]"), bad_words=("13",))
    assert output.text.startswith("In 2013")


def test_bad_word_bans_the_eos_token_only_by_exact_match(tiny_engine):
    assert tiny_engine.generate(bias=EOS_BIAS, bad_words=("<", "|")).token_ids == [EOS_TOKEN_ID]
    assert (
        EOS_TOKEN_ID not in tiny_engine.generate(bias=EOS_BIAS, bad_words=("<|im_end|>",)).token_ids
    )


def test_watermark_is_detected_by_the_tgi_algorithm(tiny_engine):
    def compute_z_score(token_ids):
        green_count = 0
        for previous, current in pairwise(token_ids):
            generator = torch.Generator().manual_seed(15485863 * previous)
            green_count += current in torch.randperm(49152, generator=generator)[: 49152 // 2]
        return (2 * green_count - len(token_ids) + 1) / math.sqrt(len(token_ids) - 1)

    watermarked = tiny_engine.generate(seed=1, max_tokens=80, watermark=True)
    assert compute_z_score(watermarked.token_ids) > 4
    assert abs(compute_z_score(tiny_engine.generate(seed=1, max_tokens=80).token_ids)) < 3


def test_logprobs_match_the_reference_even_for_forced_tokens(tiny_engine, reference_logprobs):
    prompt, grammar = [400, 401], compile_regex("The answer is [0-9]{2}, surely")
    output = tiny_engine.generate(
        prompt, grammar=grammar, logprobs=3, seed=1, top_k=2, bias=(LogitBias("7", 9),)
    )
    assert {token.forced for token in output.tokens} == {True, False}
    expected_rows = reference_logprobs(prompt + output.token_ids)[1:]
    for token, expected in zip(output.tokens, expected_rows, strict=False):
        assert token.logprob == pytest.approx(expected[token.id].item(), abs=1e-4)
        top_ids = [candidate.id for candidate in token.top_logprobs]
        assert top_ids == expected.topk(3).indices.tolist()


def test_prompt_logprobs_are_complete_for_a_cached_prompt(tiny_engine, reference_logprobs):
    prompt = list(range(1000, 1300))
    tiny_engine.generate(prompt)
    first, second = tiny_engine.generate_choices(prompt, prompt_logprobs=1, choices=2)
    first_token, *scored_tokens = first.start_event.tokens
    expected = reference_logprobs(prompt)[:-1]
    assert (first_token.id, first_token.logprob) == (1000, None)
    assert [token.logprob for token in scored_tokens] == pytest.approx(
        expected[range(299), prompt[1:]].tolist(), abs=1e-4
    )
    assert [token.top_logprobs[0].id for token in scored_tokens] == expected.argmax(1).tolist()
    assert first.token_ids == second.token_ids == tiny_engine.generate(prompt).token_ids


def test_prompt_that_fills_the_context_can_be_scored(small_cache_engine):
    output = small_cache_engine.generate([500] * 256, prompt_logprobs=0, max_tokens=0)
    assert sum(token.logprob is not None for token in output.start_event.tokens) == 255


def test_tokens_and_prompt_are_reported_only_on_request(tiny_engine):
    unreported = tiny_engine.generate("Hi there", report_tokens=False)
    reported = tiny_engine.generate("Hi there", report_prompt=True)
    assert (unreported.tokens, unreported.start_event.prompt) == ([], None)
    assert unreported.text == reported.text
    assert (
        reported.start_event.prompt
        == "".join(token.text for token in reported.start_event.tokens)
        == "Hi there"
    )


def test_truncate_keeps_the_end_of_the_prompt(small_cache_engine):
    prompt = list(range(500, 900))
    assert (
        small_cache_engine.generate(prompt, truncate=5).token_ids
        == small_cache_engine.generate(prompt[-5:]).token_ids
    )
    output = small_cache_engine.generate(prompt, truncate="fit", max_tokens=6)
    assert output.usage.prompt_tokens == 250


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"prompt": ""}, InvalidRequest, "`prompt` must not be empty"),
        (
            {"prompt": [5] * 2048},
            ContextLengthExceeded,
            "`prompt` has 2048 tokens.* length is 2048",
        ),
        ({"prompt": "word " * 10**6}, ContextLengthExceeded, "`prompt` has 5000000 characters"),
        ({"prompt": [49152]}, InvalidRequest, "`prompt` .* below 49152, got 49152"),
        (
            {"prompt": ChatPrompt((Message("user", (ImagePart("data:,"),)),))},
            UnsupportedParameter,
            "image",
        ),
        ({"native": {"mirostat": 2}}, UnsupportedParameter, "mirostat"),
        ({"stop_token_ids": (2**31,)}, InvalidRequest, "`stop_token_ids` .* below 49152"),
        ({"allowed_token_ids": (49152,)}, InvalidRequest, "`allowed_token_ids` .* below"),
        ({"bias": (LogitBias(50000, 1),)}, InvalidRequest, "`bias` .* got 50000"),
        ({"bias": (LogitBias("a" * 2**17, 1),) * 3}, InvalidRequest, "`bias` .* 262144 characters"),
        ({"min_tokens": 13}, InvalidRequest, "`min_tokens` .* 12, got 13"),
        ({"bad_words": ("",)}, InvalidRequest, "`bad_words` .* 1 to 256 bytes"),
        ({"bad_words": ("a",) * 1025}, InvalidRequest, "`bad_words` .* 1024 words, got 1025"),
        ({"allowed_token_ids": ()}, InvalidRequest, "`allowed_token_ids` bans every token"),
        (
            {"allowed_token_ids": (9,), "bias": (LogitBias(9, mode="ban"),)},
            InvalidRequest,
            "`bias` bans",
        ),
        (
            {"allowed_token_ids": (EOS_TOKEN_ID,), "eos": "ban"},
            InvalidRequest,
            "`eos` bans every token",
        ),
        (
            {"allowed_token_ids": (EOS_TOKEN_ID,), "min_tokens": 1},
            InvalidRequest,
            "`min_tokens` bans",
        ),
        (
            {"allowed_token_ids": (900,), "grammar": compile_regex("7+")},
            InvalidRequest,
            "`allowed_token",
        ),
        (
            {"grammar": compile_regex("a cat"), "bad_words": ("cat",)},
            InvalidRequest,
            "`bad_words` leaves",
        ),
    ],
)
def test_invalid_request_error_names_the_field(tiny_engine, settings, error, message):
    with pytest.raises(error, match=message):
        tiny_engine.generate(**settings)
