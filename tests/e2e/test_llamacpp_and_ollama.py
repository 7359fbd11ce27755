"""The request fields of llama.cpp, the `llm` crate and Ollama take effect with a real model."""

import pytest

from tests.e2e.client import (
    CHAT,
    COMPLETIONS,
    build_body,
    get_text,
    send_request,
    stream_events,
    tokenize_text,
)
from tests.harness import SMALL_MODEL, assert_success, make_user_messages

ROUTE = "/completion"
FRANCE_PROMPT = "The capital of France is"
UNFILTERED = {"temperature": 3, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 1}


@pytest.mark.parametrize(
    "parameters", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 0}]
)
def test_single_candidate_sampling_equals_greedy(gateway, parameters):
    greedy = get_text(gateway, COMPLETIONS)
    assert get_text(gateway, ROUTE, sampling=UNFILTERED) != greedy
    assert get_text(gateway, ROUTE, sampling=UNFILTERED | parameters) == greedy


def test_samplers_apply_in_requested_order(gateway):
    def generate_token(*samplers):
        sampling = UNFILTERED | {"temperature": 50, "top_p": 0.2}
        return get_text(gateway, ROUTE, FRANCE_PROMPT, 1, sampling=sampling, samplers=samplers)

    assert generate_token("top_p", "temperature") == " Paris"
    assert generate_token("temperature", "top_p") != " Paris"


@pytest.mark.parametrize("window_field", ["repetition_penalty_last_n", "repeat_last_n"])
def test_repetition_penalty_applies_only_within_window(gateway, window_field):
    def generate_token(window_size):
        return get_text(
            gateway,
            ROUTE,
            f"The capital of Italy is Rome, not Paris. {FRANCE_PROMPT}",
            1,
            repeat_penalty=5,
            **{window_field: window_size},
        )

    assert generate_token(0) == generate_token(4) == " Paris"
    assert generate_token(64) != " Paris"


def test_bias_tokens_replaces_logit_and_logit_bias_adds(gateway):
    [paris_id], [cat_id] = tokenize_text(gateway, " Paris"), tokenize_text(gateway, " cat")
    assert get_text(gateway, ROUTE, FRANCE_PROMPT, 1, logit_bias=[[paris_id, 1]]) == " Paris"
    for bias_tokens in f"{paris_id} = 1.0", {paris_id: 1}, [[paris_id, 1]], f"{paris_id}=-inf":
        assert get_text(gateway, ROUTE, FRANCE_PROMPT, 1, bias_tokens=bias_tokens) != " Paris"
    assert (
        get_text(gateway, ROUTE, FRANCE_PROMPT, 1, bias_tokens=f"{cat_id}=99,{cat_id}=0") == " cat"
    )


def test_logit_bias_accepts_ids_text_and_false(gateway):
    [cat_id] = tokenize_text(gateway, " cat")
    for bias in [[cat_id, 99]], [[" cat", 99]], {cat_id: 99}, {" cat": 99}:
        assert get_text(gateway, ROUTE, FRANCE_PROMPT, 1, logit_bias=bias) == " cat"
    assert get_text(gateway, ROUTE, FRANCE_PROMPT, 1, logit_bias=[[" Paris", False]]) != " Paris"


def test_execution_fields_do_not_change_output(gateway):
    assert (
        get_text(gateway, ROUTE, FRANCE_PROMPT, 1, n_batch=2, n_threads=3, cache_salt="new")
        == " Paris"
    )
    body = build_body(ROUTE, FRANCE_PROMPT, 1, n_batch=2)
    explanation = assert_success(gateway.post(f"/dragoman/explain{ROUTE}", json=body))
    assert explanation["generation"]["prefill_chunk"] == 2


def test_response_reports_logprobs_counts_and_timings(gateway):
    response = send_request(gateway, ROUTE, FRANCE_PROMPT, 3, n_probs=2, return_tokens=True)
    entries = response["completion_probabilities"]
    assert (
        [entry["id"] for entry in entries]
        == response["tokens"]
        == tokenize_text(gateway, response["content"])
    )
    assert [entry["top_logprobs"][0]["id"] for entry in entries] == response["tokens"]
    assert response["tokens_predicted"] == response["timings"]["predicted_n"] == 3
    assert (
        response["tokens_evaluated"]
        == response["timings"]["prompt_n"] + response["timings"]["cache_n"]
    )
    assert response["generation_settings"]["top_k"] == 40


def test_last_stream_event_has_stop_details(gateway):
    *earlier_events, last_event = stream_events(gateway, ROUTE, "1, 2, 3,", stop=["5"])
    assert "".join(event["content"] for event in earlier_events) == " 4, "
    assert [event["stop"] for event in earlier_events] == [False] * len(earlier_events)
    assert (last_event["stop"], last_event["stop_type"], last_event["stopping_word"]) == (
        True,
        "word",
        "5",
    )


def test_multiple_completions_are_returned_as_list(gateway):
    responses = send_request(gateway, ROUTE, sampling=UNFILTERED, n_cmpl=2)
    assert [response["index"] for response in responses] == [0, 1]
    assert responses[0]["content"] != responses[1]["content"]


def test_prompt_may_mix_text_and_token_ids(gateway):
    prompt = ["The capital of", *tokenize_text(gateway, " France is")]
    assert get_text(gateway, ROUTE, prompt, 1) == " Paris"


def test_unsupported_sampler_is_rejected_unless_neutral(gateway):
    assert get_text(gateway, ROUTE, mirostat=0, dry_multiplier=0, dry_base=2, xtc_probability=0)
    for name, value in ("mirostat", 2), ("dry_multiplier", 0.8), ("xtc_probability", 0.5):
        response = gateway.post(ROUTE, json=build_body(ROUTE, "Hi", 1, **{name: value}))
        assert response.status_code == 400
        assert f"`{name}`" in response.json()["error"]["message"]


def test_ollama_applies_chat_template_unless_raw(gateway):
    assert (
        get_text(gateway, "/api/generate")
        == get_text(gateway, "/api/chat")
        == get_text(gateway, CHAT)
    )
    assert get_text(gateway, "/api/generate", raw=True) == get_text(gateway, COMPLETIONS)


def test_ollama_streams_ndjson_by_default(gateway):
    response = gateway.post(
        "/api/chat", json={"messages": make_user_messages("Hi"), "options": {"num_predict": 2}}
    )
    assert response.headers["content-type"] == "application/x-ndjson"
    assert '"done":true,"done_reason":"length"' in response.text.splitlines()[-1]


def test_ollama_empty_prompt_loads_model(gateway):
    response = assert_success(gateway.post("/api/generate", json={"model": SMALL_MODEL}))
    assert response["done_reason"] == "load"


def test_unsupported_ollama_features_return_specific_errors(gateway):
    image_response = gateway.post(
        "/api/generate", json={"prompt": "What is this?", "images": ["AAAA"]}
    )
    assert image_response.status_code == 400
    assert "image" in image_response.json()["error"]
    embed_response = gateway.post("/api/embed", json={"input": "Hi"})
    assert embed_response.status_code == 404
    assert "/api/embed is not served" in embed_response.json()["error"]
