"""The request fields of OpenAI's routes and of `nvext` take effect with a real model."""

import json
import math
import re

import pytest

from tests.e2e.client import (
    CHAT,
    COMPLETIONS,
    RESPONSES,
    STORY,
    build_body,
    get_streamed_text,
    get_text,
    send_request,
    stream_events,
    tokenize_text,
)
from tests.harness import SMALL_MODEL, assert_success, make_user_messages

HIGH_TEMPERATURE = {"temperature": 2, "seed": 1}
REPETITIVE_PROMPT = "one two one two one two one two one two"


@pytest.fixture(params=["root", "nvext"])
def wrap_fields(request):
    """Put fields at the top level of the body or under `nvext`, which must be equivalent."""
    return lambda **fields: fields if request.param == "root" else {"nvext": fields}


@pytest.mark.parametrize("parameters", [{"top_k": 1}, {"min_p": 1}, {"greed_sampling": True}])
def test_single_candidate_sampling_equals_greedy(gateway, wrap_fields, parameters):
    greedy = get_text(gateway, COMPLETIONS)
    assert get_text(gateway, COMPLETIONS, sampling=HIGH_TEMPERATURE) != greedy
    assert (
        get_text(gateway, COMPLETIONS, sampling=HIGH_TEMPERATURE, **wrap_fields(**parameters))
        == greedy
    )


def test_repetition_penalty_prevents_repetition(gateway, wrap_fields):
    assert "one two" in get_text(gateway, COMPLETIONS, REPETITIVE_PROMPT)
    assert "one two" not in get_text(
        gateway, COMPLETIONS, REPETITIVE_PROMPT, **wrap_fields(repetition_penalty=2)
    )


@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty"])
def test_negative_penalty_reduces_distinct_tokens(gateway, penalty):
    def count_distinct_tokens(**fields):
        response = send_request(
            gateway, COMPLETIONS, token_limit=24, return_token_ids=True, **fields
        )
        return len(set(response["choices"][0]["token_ids"]))

    assert count_distinct_tokens(**{penalty: -2}) < count_distinct_tokens(**{penalty: 2})


@pytest.mark.parametrize("fields", [{"nvext": {"ignore_eos": True}}, {"min_tokens": 48}])
def test_ignore_eos_and_min_tokens_extend_output(gateway, fields):
    question = "What is 2 + 2? Answer with a number."
    assert send_request(gateway, CHAT, question, 48)["usage"]["completion_tokens"] < 48
    assert send_request(gateway, CHAT, question, 48, **fields)["usage"]["completion_tokens"] == 48


def test_raw_prompt_skips_chat_template(gateway, wrap_fields):
    assert get_text(gateway, CHAT, **wrap_fields(use_raw_prompt=True)) == get_text(
        gateway, COMPLETIONS
    )


def test_token_data_replaces_prompt(gateway, wrap_fields):
    fields = wrap_fields(token_data=tokenize_text(gateway, STORY))
    assert get_text(gateway, CHAT, "Something else", **fields) == get_text(gateway, COMPLETIONS)


def test_annotations_match_with_and_without_streaming(gateway, wrap_fields):
    fields = wrap_fields(annotations=["formatted_prompt", "token_ids", "request_id"])
    body, headers = build_body(CHAT, "Hi", 1, **fields), {"x-request-id": "r-1"}
    annotations = assert_success(gateway.post(CHAT, json=body, headers=headers))["nvext"][
        "annotations"
    ]
    assert annotations["request_id"] == "r-1"
    assert annotations["formatted_prompt"].endswith("user\nHi<|im_end|>\n<|im_start|>assistant\n")
    assert annotations["token_ids"] == tokenize_text(gateway, annotations["formatted_prompt"])

    text = gateway.post(CHAT, json=body | {"stream": True}, headers=headers).text
    frames = re.findall("^event: (.*)\n: (.*)\ndata: (.*)", text, re.M)
    streamed = {name: json.loads(comment) for name, comment, _ in frames}
    assert streamed | {"token_ids": json.loads(streamed["token_ids"])} == annotations
    for name, _, data in frames:
        assert json.loads(data)["nvext"]["annotations"] == {name: annotations[name]}


def test_unknown_backend_instance_id_is_rejected(gateway):
    assert get_text(gateway, CHAT, nvext={"backend_instance_id": 0})
    response = gateway.post(CHAT, json=build_body(CHAT, "Hi", 1, nvext={"backend_instance_id": 77}))
    assert response.status_code == 400
    assert response.json()["error"]["param"] == "nvext.backend_instance_id"
    assert "77" in response.text


def test_unavailable_guided_decoding_backend_adds_note(gateway):
    fields = {"guided_choice": ["a"], "guided_decoding_backend": "xgrammar"}
    response = gateway.post(CHAT, json=build_body(CHAT, "Hi", 4, nvext=fields))
    assert assert_success(response)["choices"][0]["message"]["content"] == "a"
    assert "`nvext.guided_decoding_backend`" in response.headers["x-dragoman-notes"]


def test_seed_is_reproducible_and_choices_differ(gateway):
    def generate_texts(seed):
        response = send_request(
            gateway, COMPLETIONS, sampling={"temperature": 1.5, "seed": seed}, n=3
        )
        assert [choice["index"] for choice in response["choices"]] == [0, 1, 2]
        assert response["usage"]["prompt_tokens"] == len(tokenize_text(gateway, STORY))
        return [choice["text"] for choice in response["choices"]]

    assert generate_texts(1) == generate_texts(1) != generate_texts(9)
    assert len(set(generate_texts(1))) == 3


def test_batch_of_texts_or_token_ids_preserves_order(gateway):
    prompts = ["1 2 3 4", "a b c d"]
    unbatched_texts = [get_text(gateway, COMPLETIONS, prompt, 2) for prompt in prompts]
    for batch in prompts, [tokenize_text(gateway, prompt) for prompt in prompts]:
        choices = send_request(gateway, COMPLETIONS, batch, 2, n=2)["choices"]
        assert [choice["text"] for choice in choices] == [
            unbatched_texts[0],
            unbatched_texts[0],
            unbatched_texts[1],
            unbatched_texts[1],
        ]
    chunks = [event["choices"][0] for event in stream_events(gateway, COMPLETIONS, prompts, 2)]
    for index, expected in enumerate(unbatched_texts):
        assert "".join(chunk["text"] for chunk in chunks if chunk["index"] == index) == expected


def test_best_of_returns_highest_logprob_choice(gateway):
    fields = {"sampling": {"temperature": 1.5, "seed": 3}, "logprobs": 0, "min_tokens": 8}
    choices = send_request(gateway, COMPLETIONS, n=4, **fields)["choices"]
    best = max(choices, key=lambda choice: sum(choice["logprobs"]["token_logprobs"]))
    assert get_text(gateway, COMPLETIONS, best_of=4, **fields) == best["text"]


def test_stop_strings_and_stop_token_ids_end_output(gateway):
    prompt = "1, 2, 3,"
    assert get_text(gateway, COMPLETIONS, prompt, 12, stop=", 6") == " 4, 5"
    assert get_streamed_text(gateway, COMPLETIONS, prompt, 12, stop=[", 6"]) == " 4, 5"
    fields = {"stop": ", 6", "include_stop_str_in_output": True}
    assert get_text(gateway, COMPLETIONS, prompt, 12, **fields) == " 4, 5, 6"
    [five_id] = tokenize_text(gateway, "5")
    [choice] = send_request(gateway, COMPLETIONS, prompt, 12, stop_token_ids=[five_id])["choices"]
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", five_id)


def test_logit_bias_allowed_token_ids_and_bad_words_apply(gateway):
    [cat_id] = tokenize_text(gateway, " cat")
    assert (
        get_text(gateway, COMPLETIONS, token_limit=2, logit_bias={str(cat_id): 100}) == " cat cat"
    )
    assert get_text(gateway, COMPLETIONS, token_limit=2, allowed_token_ids=[cat_id]) == " cat cat"
    assert get_text(gateway, COMPLETIONS, "The capital of France is", 1) == " Paris"
    assert (
        get_text(gateway, COMPLETIONS, "The capital of France is", 1, bad_words=["Paris"])
        != " Paris"
    )


def test_echo_logprobs_match_generation_logprobs(gateway):
    [generated] = send_request(gateway, COMPLETIONS, token_limit=4, logprobs=1)["choices"]
    text = STORY + generated["text"]
    [scored] = send_request(gateway, COMPLETIONS, text, 0, echo=True, logprobs=1)["choices"]
    logprobs = scored["logprobs"]
    assert scored["text"] == "".join(logprobs["tokens"]) == text
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    assert logprobs["token_logprobs"][-4:] == pytest.approx(
        generated["logprobs"]["token_logprobs"], abs=0.2
    )
    assert logprobs["text_offset"][-4] == len(STORY)


def test_eos_token_has_logprob_entry(gateway):
    """Evaluation harnesses index the logprobs from the end. Token 2 is this model's EOS."""
    response = send_request(
        gateway, COMPLETIONS, token_limit=1, echo=True, logprobs=1, logit_bias={"2": 100}
    )
    assert len(response["choices"][0]["logprobs"]["tokens"]) == response["usage"]["total_tokens"]


def test_logprobs_can_identify_tokens_by_id(gateway):
    fields = {"logprobs": 2, "return_tokens_as_token_ids": True, "return_token_ids": True}
    [choice] = send_request(gateway, COMPLETIONS, token_limit=2, **fields)["choices"]
    names = [f"token_id:{token_id}" for token_id in choice["token_ids"]]
    assert choice["logprobs"]["tokens"] == names
    assert [next(iter(top)) for top in choice["logprobs"]["top_logprobs"]] == names


def test_logprobs_are_finite_and_bytes_decode_to_text(gateway):
    fields = {"guided_choice": ["🦩 ẞ"], "logprobs": True, "top_logprobs": 3}
    content = send_request(gateway, CHAT, token_limit=16, **fields)["choices"][0]["logprobs"][
        "content"
    ]
    assert bytes(byte for entry in content for byte in entry["bytes"]).decode() == "🦩 ẞ"
    assert all(math.isfinite(entry["logprob"]) and entry["logprob"] < 0 for entry in content)
    assert {len(entry["top_logprobs"]) for entry in content} == {3}
    chunks = [
        event["choices"][0] for event in stream_events(gateway, CHAT, token_limit=16, **fields)
    ]
    entries = [entry for chunk in chunks for entry in (chunk["logprobs"] or {}).get("content", ())]
    assert [entry["bytes"] for entry in entries] == [entry["bytes"] for entry in content]
    assert not any("\ufffd" in chunk["delta"].get("content", "") for chunk in chunks)


def test_usage_chunk_is_last_and_only_sent_on_request(gateway):
    *earlier_events, last_event = stream_events(
        gateway, CHAT, stream_options={"include_usage": True}
    )
    assert last_event["choices"] == []
    assert (
        last_event["usage"]["total_tokens"] == send_request(gateway, CHAT)["usage"]["total_tokens"]
    )
    assert all(event["usage"] is None for event in earlier_events)
    assert not any("usage" in event for event in stream_events(gateway, CHAT))


def test_prefix_cache_is_scoped_by_cache_salt(gateway):
    def get_cached_token_count(salt):
        response = send_request(gateway, CHAT, "Tell me of the sea. " * 20, 1, cache_salt=salt)
        return response["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert get_cached_token_count("a") == 0
    assert get_cached_token_count("a") > 64
    assert get_cached_token_count("b") == 0


def test_truncation_keeps_last_tokens(gateway):
    response = send_request(
        gateway, COMPLETIONS, "a b c d e", 1, truncate_prompt_tokens=2, return_token_ids=True
    )
    assert response["choices"][0]["prompt_token_ids"] == tokenize_text(gateway, " d e")


def test_final_message_can_be_continued(gateway):
    messages = [*make_user_messages("Count to five."), {"role": "assistant", "content": "1, 2, 3,"}]
    assert (
        get_text(gateway, CHAT, token_limit=2, messages=messages, continue_final_message=True)
        == " 4"
    )


def test_tokenize_serves_long_text_up_to_its_limit(tiny_gateway):
    text = "1🦩 " * 5000
    token_ids = assert_success(tiny_gateway.post("/tokenize", json={"content": text}))["tokens"]
    response = tiny_gateway.post("/detokenize", json={"tokens": token_ids})
    assert assert_success(response)["content"] == text
    response = tiny_gateway.post("/tokenize", json={"content": "1" * 10**6})
    assert response.status_code == 400
    assert "limit for tokenization is 262144 tokens" in response.text


def test_tokenize_responds_in_format_of_request_dialect(gateway):
    def post_json(route, **body):
        return assert_success(gateway.post(route, json=body))

    text = "Hi 🦩!"
    token_ids = post_json("/tokenize", content=text)["tokens"]
    assert post_json("/detokenize", tokens=token_ids) == {"content": text, "prompt": text}
    assert post_json("/tokenize", prompt=text)["count"] == len(token_ids)
    tgi_tokens = post_json("/tokenize", inputs=text)
    assert [token["id"] for token in tgi_tokens] == token_ids
    assert "".join(text[token["start"] : token["stop"]] for token in tgi_tokens) == text
    entries = post_json("/tokenize", content=text, with_pieces=True)["tokens"]
    pieces = [entry["piece"] for entry in entries]
    encoded = (piece.encode() if isinstance(piece, str) else bytes(piece) for piece in pieces)
    assert b"".join(encoded) == text.encode()
    messages = make_user_messages(text)
    prompt = post_json("/apply-template", messages=messages)["prompt"]
    assert post_json("/tokenize", messages=messages)["tokens"] == tokenize_text(gateway, prompt)
    assert post_json("/chat_tokenize", messages=messages)["templated_text"] == prompt
    continuation_fields = {"add_generation_prompt": False, "continue_final_message": True}
    continued = post_json("/apply-template", messages=messages, **continuation_fields)
    assert continued["prompt"].endswith(text)
    assert post_json("/tokenize", content="") == {"tokens": []}


def test_models_are_listed(gateway):
    [model] = assert_success(gateway.get("/v1/models"))["data"]
    assert (model["id"], model["max_model_len"]) == (SMALL_MODEL, 8192)
    assert assert_success(gateway.get(f"/v1/models/{SMALL_MODEL}")) == model


def test_responses_output_equals_chat_output(gateway):
    messages = [{"role": "system", "content": "Be brief."}, *make_user_messages("Hi")]
    items = [{"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}]
    expected = get_text(gateway, CHAT, messages=messages)
    assert get_text(gateway, RESPONSES, items, instructions="Be brief.") == expected
    events = stream_events(gateway, RESPONSES, items, instructions="Be brief.")
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[-1]["response"]["output"][0]["content"][0]["text"] == expected
