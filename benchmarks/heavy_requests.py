"""Seeded generators of requests that are within the size limits, yet expensive to serve.

Each takes a `random.Random` and returns a route and a body. The mock backend answers a prompt that
starts with ECHO_PREFIX with the rest of that prompt, so a request chooses the output to verify.
"""

import json

from benchmarks.gateway_harness import CHAT_ROUTE
from benchmarks.mock_backend import ECHO_PREFIX

CHECK_ROUTE = "/dragoman/check"
MAX_TEXT_BYTES = 15 << 20


def draw_size(rng, minimum, maximum):
    """Return a log-uniform size that is the larger of two draws, to favour sizes near a limit."""
    return round(minimum * (maximum / minimum) ** max(rng.random(), rng.random()))


def make_chat(output="{}", **fields):
    messages = [{"role": "user", "content": ECHO_PREFIX + output}]
    return CHAT_ROUTE, {"messages": messages, "max_tokens": 16} | fields


def use_schema(rng, schema, value):
    """Evaluate `schema` on `value` at compile time, in verification, in a check or in a tool."""
    text = json.dumps(value)
    tool = {"name": "f", "parameters": {"properties": {"a": {"$id": "urn:a"} | schema}}}
    return rng.choice(
        [
            make_chat(text, guided_json=schema | {"const": value}),
            make_chat(text, guided_json=schema),
            make_chat(text, guided_json=schema, dragoman={"on_length": "close"}),
            make_chat(text, tools=[{"type": "function", "function": tool}], tool_choice="required"),
            (CHECK_ROUTE, {"guided_json": schema, "texts": [text]}),
        ]
    )


def generate_reference_chain(rng):
    length, depth = draw_size(rng, 50, 1990), draw_size(rng, 10, 95)
    wrap = rng.choice([lambda ref: ref | {"maxItems": 5}, lambda ref: {"anyOf": [ref, False]}])
    definitions = {f"d{index}": wrap({"$ref": f"#/$defs/d{index + 1}"}) for index in range(length)}
    definitions[f"d{length}"] = {"type": "array", "items": {"$ref": "#/$defs/d0"}}
    value = json.loads("[" * depth + rng.choice(["", "1"]) + "]" * depth)
    return use_schema(rng, {"$defs": definitions, "$ref": "#/$defs/d0"}, value)


def generate_reference_diamonds(rng):
    depth, keyword = rng.randint(10, 60), rng.choice(["anyOf", "allOf", "oneOf"])
    definitions = {
        f"d{level}": {keyword: [{"$ref": f"#/$defs/d{level + 1}"}] * 2} for level in range(depth)
    }
    definitions[f"d{depth}"] = {"type": "object", "minProperties": rng.randint(0, 3)}
    extra = rng.choice([{}, {"unevaluatedProperties": False}])
    return use_schema(rng, {"$defs": definitions, "$ref": "#/$defs/d0"} | extra, {"a": 1})


def generate_backtracking_pattern(rng):
    pattern = rng.choice([r"^(a|aa|a*)*\1b$", r"^(?=(a+)+b)", r"^(?!.*(.{3,})\1{4}b)", r"(a*)*\1c"])
    items = rng.choice([{"pattern": pattern}, {"not": {"pattern": pattern}}])
    value = ["a" * rng.randint(10, 40) + str(index) for index in range(draw_size(rng, 1, 500))]
    return use_schema(rng, {"type": "array", "items": items}, value)


def generate_unicode_patterns(rng):
    letters, length = rng.choice([r"\p{L}", r"\p{Lu}\p{Nd}", r"^\p{S}"]), draw_size(rng, 5, 200)
    properties = {
        f"p{index}": {"type": "string", "pattern": f"^[{letters} ]{{1,{length}}}{index}$"}
        for index in range(draw_size(rng, 1, 500))
    }
    return use_schema(rng, {"type": "object", "properties": properties}, {"p0": "A0"})


def generate_wide_schema(rng):
    names = [f"name_{rng.random()}" for _ in range(draw_size(rng, 30, 1000))]
    enum = {"enum": names[:40]}
    member = rng.choice([enum, {"type": "number", "multipleOf": 0.37}, {"maxLength": 900}])
    return use_schema(rng, {"type": "object", "properties": dict.fromkeys(names, member)}, {})


def generate_unique_items(rng):
    count = draw_size(rng, 10, 50_000)
    schema = {"type": "array", "uniqueItems": True, "minItems": min(count, 500)}
    return use_schema(rng, schema, [{"id": [index]} for index in range(count)])


def generate_ambiguous_grammar(rng):
    grammar = rng.choice(['root ::= root "+" root | [0-9]', 'root ::= (root | "+")* [0-9]'])
    text = "+".join("1" * draw_size(rng, 50, 5000))
    check = CHECK_ROUTE, {"guided_grammar": grammar, "texts": [text]}
    return rng.choice([make_chat(text, guided_grammar=grammar), check])


def generate_large_regex(rng):
    count = draw_size(rng, 10, 3000)
    patterns = [
        rf"[ab]*a[ab]{{{count}}}",
        "".join(rf"(?=.*\p{{Lu}}{index})" for index in range(min(count, 30))) + ".*",
        "|".join(rf"\p{{L}}{index}\p{{Nd}}" for index in range(count // 4)),
    ]
    return make_chat("a" * (count + 1), guided_regex=rng.choice(patterns))


def generate_large_choice(rng):
    count = draw_size(rng, 100, 20_000)
    choices = [rng.randbytes(draw_size(rng, 4, 40)).hex() for _ in range(count)]
    return make_chat(choices[0], guided_choice=choices)


def generate_many_tools(rng):
    count = draw_size(rng, 10, 1024)
    properties = {f"{rng.random()}": {"type": "string"} for _ in range(draw_size(rng, 1, 60))}
    functions = (
        {
            "name": f"tool_{index}",
            "description": "d " * draw_size(rng, 1, 3000),
            "parameters": {"properties": properties | {f"own_{index}": {}}},
        }
        for index in range(count)
    )
    tools = [{"type": "function", "function": function} for function in functions]
    return make_chat(tools=tools, tool_choice=rng.choice(["auto", "required"]))


def generate_long_text(rng):
    unit = rng.choice(["1", "word ", '"\\', "é", "\n", "<|im_end|>"])
    text = unit * (draw_size(rng, 1 << 16, MAX_TEXT_BYTES) // len(json.dumps(unit)[1:-1]))
    return rng.choice(
        [
            make_chat(messages=[{"role": "user", "content": text}]),
            make_chat(text),
            make_chat(user=text),
            ("/v1/completions", {"prompt": text, "truncate_prompt_tokens": 8, "max_tokens": 4}),
            ("/dragoman/explain/generate", {"inputs": text}),
            ("/tokenize", {"content": text}),
        ]
    )


def generate_many_values(rng):
    count = draw_size(rng, 1000, 290_000)
    part = {"type": "text", "text": "a"}
    return rng.choice(
        [
            make_chat(messages=[{"role": "user", "content": "a"}] * min(count // 3, 10_000)),
            make_chat(messages=[{"role": "user", "content": [part] * (count // 3)}]),
            make_chat(messages=[{"role": "user", "content": [1] * count}]),
            make_chat(logit_bias={str(index): 1 for index in range(min(count, 40_000))}),
            make_chat(chat_template_kwargs={str(index): 0.5 for index in range(count)}),
            make_chat(guided_json={"enum": [[0.5]] * (count // 2)}),
            ("/v1/completions", {"prompt": [5] * count, "max_tokens": 4}),
            ("/completion", {"prompt": ["a", 5] * (count // 2), "n_predict": 4}),
            ("/detokenize", {"tokens": [5] * count}),
        ]
    )


def generate_large_response(rng):
    prompt = [{"role": "user", "content": "Write."}]
    token_count = draw_size(rng, 100, 4000)
    fields = {"max_tokens": token_count, "logprobs": True, "top_logprobs": rng.randint(1, 20)}
    return make_chat(messages=prompt, **fields)


GENERATORS = {
    name.removeprefix("generate_"): generator
    for name, generator in globals().copy().items()
    if name.startswith("generate_")
}
