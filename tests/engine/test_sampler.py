"""The batched sampler, on a GPU if there is one, compared with a pure-Python reference."""

import math
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from dragoman.contract.sampling import LogitBias, SamplingParams
from dragoman_engine.sampler.logits_processors import process_logits
from dragoman_engine.sampler.params import SamplerConfig, SamplingRow
from dragoman_engine.sampler.sampler import sample_tokens
from tests.engine.harness import SAMPLER_ORDER

VOCABULARY_SIZE = 20
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def compute_softmax(scores):
    weights = {token: math.exp(score - max(scores.values())) for token, score in scores.items()}
    return {token: weight / sum(weights.values()) for token, weight in weights.items()}


def is_at_least(value, boundary):
    """Return `value >= boundary`, but discard the example if rounding could change the result."""
    assume(abs(value - boundary) > 1e-4)
    return value >= boundary


def take_until_mass(ranked_tokens, probabilities, mass):
    """Return the shortest prefix of `ranked_tokens` whose total probability is at least `mass`."""
    total = 0
    for count, token in enumerate(ranked_tokens, 1):
        total += probabilities[token]
        if is_at_least(total, mass):
            return ranked_tokens[:count]
    return ranked_tokens


def rank_tokens(sort_keys):
    """Return the tokens by descending key, and discard the example if two keys are nearly tied."""
    ranked_tokens = sorted(sort_keys, key=sort_keys.get, reverse=True)
    for higher, lower in pairwise(ranked_tokens):
        assume(sort_keys[higher] - sort_keys[lower] > 1e-4)
    return ranked_tokens


def compute_reference_scores(logits, sampling, token_ids, prompt_token_count, allowed):
    """Return the final score of each token that no stage removes."""
    scores = {token: logits[token] for token in allowed}
    overrides = {}
    for bias in sampling.bias:
        if bias.token in scores and bias.mode == "add":
            scores[bias.token] += bias.value
        elif bias.token in scores:
            overrides.setdefault(bias.token, bias.value)
    scores |= overrides
    window = list(enumerate(token_ids))[-(sampling.penalty_window or len(token_ids)) :]
    count_start = prompt_token_count if sampling.count_scope == "output" else 0
    counts = Counter(token for position, token in window if position >= count_start)
    window_tokens = {token for _, token in window}

    for stage in sampling.order:
        probabilities, kept = compute_softmax(scores), list(scores)
        if stage == "penalties":
            for token in window_tokens & set(scores) - set(overrides):
                factor = sampling.repetition_penalty
                scores[token] *= 1 / factor if scores[token] > 0 else factor
                scores[token] -= counts[token] * sampling.frequency_penalty
                scores[token] -= bool(counts[token]) * sampling.presence_penalty
        elif stage == "temperature":
            for token in set(scores) - set(overrides):
                scores[token] /= sampling.temperature
        elif stage == "top_k":
            kept = rank_tokens(scores)[: sampling.top_k]
        elif stage == "top_p" and sampling.top_p < 1:
            kept = take_until_mass(rank_tokens(scores), probabilities, sampling.top_p)
        elif stage == "min_p" and sampling.min_p:
            max_probability = max(probabilities.values())
            kept = [
                token
                for token, probability in probabilities.items()
                if is_at_least(probability / max_probability, sampling.min_p)
            ]
        elif stage == "typical_p" and sampling.typical_p < 1:
            assume(min(probabilities.values()) > 1e-30)
            logprobs = {token: math.log(probabilities[token]) for token in scores}
            entropy = -sum(probabilities[token] * logprobs[token] for token in scores)
            typicality = {token: -abs(entropy + logprobs[token]) for token in scores}
            kept = take_until_mass(rank_tokens(typicality), probabilities, sampling.typical_p)
        scores = {token: scores[token] for token in kept}
    return scores


TOKEN_IDS = st.integers(0, VOCABULARY_SIZE - 1)
PROBABILITIES = st.sampled_from([0.0, 0.07, 0.33, 0.61, 0.93, 1.0])
BIAS_MODES = st.sampled_from(["add", "replace"])
SAMPLING_PARAMS = st.builds(
    SamplingParams,
    temperature=st.sampled_from([0.37, 1.0, 1.9]),
    top_k=st.none() | st.integers(1, VOCABULARY_SIZE + 5),
    top_p=PROBABILITIES,
    min_p=st.sampled_from([0.0, 0.07, 0.61]),
    typical_p=PROBABILITIES,
    order=st.builds(
        lambda stages, start: tuple(stages[start:]),
        st.permutations(SAMPLER_ORDER),
        st.integers(0, 2),
    ),
    repetition_penalty=st.sampled_from([0.7, 1.0, 1.3]),
    frequency_penalty=st.sampled_from([-0.31, 0.0, 0.43]),
    presence_penalty=st.sampled_from([-0.57, 0.0, 1.11]),
    count_scope=st.sampled_from(["output", "all"]),
    penalty_window=st.none() | st.integers(1, 12),
    bias=st.lists(
        st.builds(LogitBias, TOKEN_IDS, st.sampled_from([-2.17, 1.53]), BIAS_MODES), max_size=3
    ).map(tuple),
)


def make_row(sampling, token_ids=(0,), prompt_token_count=1, allowed=None, **fields):
    bitmask = allowed and np.packbits(
        np.isin(np.arange(VOCABULARY_SIZE), list(allowed)), bitorder="little"
    )
    config = SamplerConfig(sampling, [(bias.token, bias) for bias in sampling.bias])
    return SamplingRow(
        config, list(token_ids), len(token_ids), prompt_token_count, token_bitmask=bitmask, **fields
    )


def make_logits(seed, size=VOCABULARY_SIZE):
    return torch.tensor(np.random.default_rng(seed).normal(0, 2, size)).to(DEVICE, torch.float32)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    sampling=SAMPLING_PARAMS,
    seed=st.integers(0, 1000),
    token_ids=st.lists(TOKEN_IDS, min_size=3, max_size=10),
    banned=st.sets(TOKEN_IDS, max_size=8),
)
def test_stages_match_reference_in_any_order(sampling, seed, token_ids, banned):
    logits, allowed = make_logits(seed), set(range(VOCABULARY_SIZE)) - banned
    expected = compute_reference_scores(logits.tolist(), sampling, token_ids, 3, allowed)
    row = make_row(sampling, token_ids, 3, allowed)
    [scores] = process_logits(logits[None], [row], row.config.stages).tolist()
    actual = {token: score for token, score in enumerate(scores) if score > -math.inf}
    if row.config.is_greedy:
        assert [max(actual, key=actual.get)] == list(expected)
    else:
        assert actual == pytest.approx(expected, abs=1e-4)
    assert sample_tokens(logits[None], [row])[0].token_id in expected


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(SAMPLING_PARAMS, min_size=1, max_size=3), st.sampled_from([None, 0, 3]))
def test_sampled_token_is_batch_invariant(samplings, top_logprob_count):
    rows = [
        make_row(
            sampling,
            [seed % 7, 3, seed],
            allowed=(seed % 2 and {1, 5, 9}) or None,
            seed=seed,
            top_logprob_count=top_logprob_count,
        )
        for seed, sampling in enumerate([*samplings, *samplings, SamplingParams(temperature=0)])
    ]
    logits = torch.stack([make_logits(seed) for seed in range(len(rows))])
    original_logits = logits.clone()
    unbatched = [sample_tokens(logits[[index]], [row])[0] for index, row in enumerate(rows)]
    assert sample_tokens(logits, rows) == unbatched
    assert torch.equal(logits, original_logits)


def test_samples_follow_softmax_distribution():
    vocabulary_size, sample_count = 300, 6000
    logits = make_logits(1, vocabulary_size)
    rows = [make_row(SamplingParams(), seed=seed) for seed in range(sample_count)]
    samples = sample_tokens(logits.expand(sample_count, -1), rows)
    counts = np.bincount([sample.token_id for sample in samples], minlength=vocabulary_size)
    expected = logits.softmax(0).cpu().numpy() * sample_count
    assert (np.abs(counts - expected) < 4.5 * np.sqrt(expected) + 2).all()


@pytest.mark.parametrize("parameters", [{"top_k": 1}, {"top_p": 0.0}, {"temperature": 1e-300}])
def test_stage_that_leaves_one_token_is_greedy_on_ties(parameters):
    logits = torch.zeros(8, 300, device=DEVICE)
    logits[:, [170, 171, 290]] = 1
    sampling = SamplingParams(order=SAMPLER_ORDER, **parameters)
    rows = [make_row(sampling, seed=seed) for seed in range(8)]
    assert {sample.token_id for sample in sample_tokens(logits, rows)} == {170}


def test_temperature_before_top_k_of_one_scales_logits_relative_to_overrides():
    logits = torch.tensor([[0.0, 2.0]], device=DEVICE)
    override = LogitBias(0, 3.0, "replace")
    sampling = SamplingParams(order=SAMPLER_ORDER, temperature=0.5, top_k=1, bias=(override,))
    assert sample_tokens(logits, [make_row(sampling)])[0].token_id == 1


@pytest.mark.parametrize("top_k", [None, 40, 700])
def test_top_p_on_large_vocabulary(top_k):
    logits = make_logits(2, 5000) * 2
    ranked_ids = logits.argsort(descending=True)[:top_k]
    kept_count = (logits[ranked_ids].softmax(0).cumsum(0) < 0.9).sum() + 1
    row = make_row(SamplingParams(order=SAMPLER_ORDER, top_k=top_k, top_p=0.9))
    [scores] = process_logits(logits[None], [row], row.config.stages)
    assert set(scores.isfinite().nonzero()[:, 0].tolist()) == set(ranked_ids[:kept_count].tolist())


EXTREME_VALUES = st.sampled_from([5e-324, 1e-30, 1e-8, 1.0, 1e30, 1.7e308])
SIGNED_EXTREME_VALUES = st.builds(
    lambda magnitude, sign: magnitude * sign, EXTREME_VALUES, st.sampled_from([-1, 1])
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.builds(
        SamplingParams,
        temperature=EXTREME_VALUES,
        top_k=st.sampled_from([None, 1, 2**70]),
        top_p=st.sampled_from([0.0, 5e-324, 1 - 1e-16, 1.0]),
        min_p=st.sampled_from([0.0, 5e-324, 1.0]),
        typical_p=st.sampled_from([0.0, 1 - 1e-16, 1.0]),
        order=st.permutations(SAMPLER_ORDER).map(tuple),
        repetition_penalty=EXTREME_VALUES,
        frequency_penalty=SIGNED_EXTREME_VALUES,
        presence_penalty=SIGNED_EXTREME_VALUES,
        penalty_window=st.sampled_from([None, 2**70]),
        bias=st.lists(
            st.builds(LogitBias, st.sampled_from([4, 7]), SIGNED_EXTREME_VALUES, BIAS_MODES),
            max_size=3,
        ).map(tuple),
    ),
    st.sampled_from([{4}, {4, 7}, {4, 7, 11}]),
)
def test_extreme_parameters_never_select_masked_token(sampling, allowed):
    row = make_row(sampling, [1, 4, 4, 7], allowed=allowed, top_logprob_count=2)
    [sample] = sample_tokens(make_logits(0)[None], [row])
    assert sample.token_id in allowed
    assert math.isfinite(sample.logprob)


def test_soft_clamp_preserves_order_of_large_biases():
    sampling = SamplingParams(bias=(LogitBias(3, 1e200), LogitBias(9, 1e300)))
    assert sample_tokens(make_logits(0)[None], [make_row(sampling)])[0].token_id == 9


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_non_finite_logits_affect_only_their_row(value):
    logits = torch.stack([make_logits(0), make_logits(1)])
    logits[0, 5] = value
    sampling = SamplingParams(order=SAMPLER_ORDER, top_k=9, top_p=0.9, min_p=0.01, typical_p=0.9)
    invalid_sample, valid_sample = sample_tokens(logits, [make_row(sampling), make_row(sampling)])
    assert invalid_sample.token_id is None
    assert [valid_sample] == sample_tokens(logits[1:], [make_row(sampling)])
