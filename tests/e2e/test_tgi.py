"""TGI's request fields take effect with a real model."""

from statistics import fmean

import pytest

from tests.e2e.client import (
    COMPLETIONS,
    STORY,
    get_text,
    send_request,
    stream_events,
    tokenize_text,
)
from tests.harness import SMALL_MODEL, assert_success

GENERATE, STREAM = "/generate", "/generate_stream"


def generate_text(gateway, **parameters):
    return get_text(gateway, GENERATE, token_limit=12, sampling={"temperature": None} | parameters)


def test_decoding_is_greedy_unless_sampling_is_requested(gateway):
    greedy = get_text(gateway, COMPLETIONS, token_limit=12)
    assert (
        generate_text(gateway, seed=1)
        == generate_text(gateway, temperature=1, top_p=1, seed=1)
        == greedy
    )
    assert generate_text(gateway, do_sample=True, seed=1) != greedy
    assert generate_text(gateway, temperature=1.5, seed=1) != greedy


@pytest.mark.parametrize("parameters", [{"top_k": 1}, {"top_p": 1e-6}])
def test_single_candidate_sampling_equals_greedy(gateway, parameters):
    assert generate_text(gateway, temperature=5, **parameters) == generate_text(gateway)


def test_minimal_typical_p_selects_typical_token_instead_of_argmax(gateway):
    texts = {generate_text(gateway, typical_p=1e-6, seed=seed) for seed in (1, 2)}
    assert len(texts) == 1
    assert texts != {generate_text(gateway)}


def test_reported_seed_reproduces_output(gateway):
    response = send_request(
        gateway, GENERATE, token_limit=12, sampling={"temperature": 1.5}, details=True
    )
    reproduced_text = generate_text(gateway, temperature=1.5, seed=response["details"]["seed"])
    assert reproduced_text == response["generated_text"]


def test_best_of_returns_highest_logprob_sequence_and_lists_others(gateway):
    details = send_request(
        gateway, GENERATE, sampling={"temperature": 1.5}, best_of=3, details=True
    )["details"]
    sequences = [details, *details["best_of_sequences"]]
    scores = [fmean(token["logprob"] for token in sequence["tokens"]) for sequence in sequences]
    assert len({sequence["seed"] for sequence in sequences}) == 3
    assert scores[0] == max(scores)


def test_details_list_prefill_and_top_tokens(gateway):
    response = send_request(
        gateway, GENERATE, token_limit=3, decoder_input_details=True, top_n_tokens=2
    )
    details = response["details"]
    assert (details["finish_reason"], details["generated_tokens"]) == ("length", 3)
    assert details["seed"] is None
    assert [token["id"] for token in details["prefill"]] == tokenize_text(gateway, STORY)
    assert [token["logprob"] is None for token in details["prefill"]] == [True, False, False, False]
    assert "".join(token["text"] for token in details["tokens"]) == response["generated_text"]
    assert [top_token for top_token, _ in details["top_tokens"]] == details["tokens"]
    assert "details" not in send_request(gateway, GENERATE)


def test_stop_string_inside_token_is_included_in_text(gateway):
    response = send_request(
        gateway, GENERATE, "The capital of France is", stop=["Par"], details=True
    )
    assert response["generated_text"] == " Par"
    assert response["details"]["finish_reason"] == "stop_sequence"


def test_truncate_keeps_last_tokens(gateway):
    details = send_request(gateway, GENERATE, truncate=2, decoder_input_details=True)["details"]
    assert [token["text"] for token in details["prefill"]] == [" a", " time"]


def test_return_full_text_defaults_to_true_only_at_root_route(gateway):
    text = get_text(gateway, GENERATE)
    assert (
        get_text(gateway, GENERATE, return_full_text=True) == get_text(gateway, "/") == STORY + text
    )
    assert get_text(gateway, "/", return_full_text=False) == text


def test_watermark_changes_output(gateway):
    watermarked_text = get_text(gateway, GENERATE, token_limit=24, watermark=True)
    assert watermarked_text != get_text(gateway, GENERATE, token_limit=24)


def test_stream_has_one_event_per_token_and_ends_with_full_text(gateway):
    *earlier_events, last_event = events = stream_events(
        gateway, STREAM, token_limit=5, details=True
    )
    assert [event["index"] for event in events] == [1, 2, 3, 4, 5]
    assert all(event["generated_text"] is event["details"] is None for event in earlier_events)
    assert last_event["generated_text"] == "".join(event["token"]["text"] for event in events)
    expected_details = {
        "finish_reason": "length",
        "generated_tokens": 5,
        "seed": None,
        "input_length": 4,
    }
    assert last_event["details"] == expected_details


def test_limits_reported_by_info_are_enforced(gateway):
    info = assert_success(gateway.get("/info"))
    assert info["model_id"] == SMALL_MODEL
    for parameters in (
        {"max_new_tokens": info["max_total_tokens"]},
        {"stop": list(map(str, range(info["max_stop_sequences"] + 1)))},
        {"best_of": info["max_best_of"] + 1, "do_sample": True},
    ):
        response = gateway.post(GENERATE, json={"inputs": "Hi", "parameters": parameters})
        assert (response.status_code, response.json()["error_type"]) == (422, "validation")
    long_input_response = gateway.post(
        GENERATE, json={"inputs": " a" * (info["max_input_tokens"] + 1)}
    )
    assert long_input_response.status_code == 422
    assert "`inputs`" in long_input_response.text
