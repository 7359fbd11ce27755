"""Equivalent requests in different dialects produce equal Generations."""

from hypothesis import given
from hypothesis import strategies as st

from tests.harness import assert_success

PROBABILITIES = st.floats(0.05, 1)
SCHEMA = {"type": "object", "properties": {"b": {"type": "null"}, "a": {"type": "null"}}}


def get_generation(gateway, route, body):
    return assert_success(gateway.post(f"/dragoman/explain{route}", json=body))["generation"]


@given(
    temperature=st.just(0) | st.floats(0.1, 2),
    top_k=st.integers(1, 50),
    top_p=PROBABILITIES,
    penalty=st.just(1) | st.floats(0.5, 2),
    seed=st.integers(0, 2**32 - 2),  # In llama.cpp, 2**32 - 1 requests a random seed.
    max_tokens=st.integers(1, 50),
    schema=st.none() | st.just(SCHEMA),
)
def test_openai_tgi_and_llamacpp_produce_equal_generations(
    tiny_gateway, temperature, top_k, top_p, penalty, seed, max_tokens, schema
):
    common = {"temperature": temperature, "top_p": top_p, "seed": seed}
    nvext = {"top_k": top_k, "repetition_penalty": penalty, "guided_json": schema}
    openai = {"prompt": "Hi", "max_tokens": max_tokens, "nvext": nvext}
    tgi = {"max_new_tokens": max_tokens, "top_k": top_k, "repetition_penalty": penalty}
    tgi["grammar"] = schema and {"type": "json", "value": schema}
    llamacpp = {"prompt": "Hi", "n_predict": max_tokens, "top_k": top_k, "json_schema": schema}
    llamacpp |= {"repeat_penalty": penalty, "repeat_last_n": -1, "min_p": 0}
    llamacpp["samplers"] = ["penalties", "temperature", "top_k", "top_p"]
    assert (
        get_generation(tiny_gateway, "/v1/completions", openai | common)
        == get_generation(tiny_gateway, "/generate", {"inputs": "Hi", "parameters": tgi | common})
        == get_generation(tiny_gateway, "/completion", llamacpp | common)
    )


@given(
    options=st.fixed_dictionaries(
        {"top_p": PROBABILITIES, "min_p": PROBABILITIES},
        optional={
            "temperature": st.floats(0, 2),
            "typical_p": PROBABILITIES,
            "presence_penalty": st.floats(-2, 2),
            "repeat_last_n": st.integers(-1, 99),
            "stop": st.lists(st.text(max_size=3), max_size=3),
        },
    )
)
def test_ollama_and_llamacpp_produce_equal_generations(tiny_gateway, options):
    ollama = {"prompt": "Hi", "raw": True, "format": SCHEMA, "options": options}
    llamacpp = {"prompt": "Hi", "json_schema": SCHEMA} | options
    assert get_generation(tiny_gateway, "/api/generate", ollama) == get_generation(
        tiny_gateway, "/completion", llamacpp
    )


def test_each_dialect_has_its_own_defaults(tiny_gateway):
    def get_defaults(route, body):
        generation = get_generation(tiny_gateway, route, body)
        sampling = generation["sampling"]
        return (
            generation["max_tokens"],
            sampling["temperature"],
            sampling["top_k"],
            sampling["top_p"],
        )

    assert get_defaults("/v1/completions", {"prompt": "Hi"}) == (16, 1, None, 1)
    assert get_defaults("/generate", {"inputs": "Hi"}) == (None, 0, None, 1)
    assert get_defaults("/completion", {"prompt": "Hi"}) == (None, 0.8, 40, 0.95)
    assert get_defaults("/api/generate", {"prompt": "Hi"}) == (None, 0.8, 40, 0.9)
