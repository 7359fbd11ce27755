"""The output grammar and the output parser agree, in each model family's tool-call format."""

import pytest

from dragoman.contract.generation import Generation, Tool
from dragoman.contract.prompt import TextPrompt, ToolCall
from dragoman.grammar.compiler import Constraint, compile_constraint
from dragoman.grammar.runtime.verifier import find_matcher_violations
from dragoman.text.output_format import OutputFormat
from dragoman.text.output_parser import OutputParser
from dragoman.text.tool_formats import HERMES, LLAMA, MISTRAL, MISTRAL_SPACED, MISTRAL_TEKKEN

SCHEMA = '{"type": "object", "properties": {"q": {"type": "string"}}, "required": ["q"]}'
ARGUMENTS_GRAMMAR = compile_constraint(Constraint("json", SCHEMA))
TOOLS = (Tool("find", "", {}, ARGUMENTS_GRAMMAR), Tool("find_all", "", {}, ARGUMENTS_GRAMMAR))
CALLS = (ToolCall("", "find_all", r'{"q": "}\"</tool_call>"}'), ToolCall("", "find", '{"q": ""}'))

parametrize_call_format = pytest.mark.parametrize(
    "call_format",
    [HERMES, LLAMA, MISTRAL, MISTRAL_SPACED, MISTRAL_TEKKEN],
    ids=["hermes", "llama", "mistral", "mistral_spaced", "mistral_tekken"],
)


def make_generation(**fields):
    return Generation(prompt=TextPrompt(()), **fields)


def parse_output(output_format, generation, text, chunk_size=1, is_truncated=False):
    """Return the reasoning, the answer, and `[name, arguments]` for each tool call."""
    parser = OutputParser(output_format, generation)
    deltas = []
    for offset in range(0, len(text), chunk_size):
        deltas += parser.feed(text[offset : offset + chunk_size])
    deltas += parser.finish(is_truncated=is_truncated)
    calls = []
    for call in filter(None, (delta.tool_call for delta in deltas)):
        if call.index == len(calls):
            calls.append([call.name, ""])
        calls[call.index][1] += call.arguments
    reasoning = "".join(delta.reasoning for delta in deltas)
    return reasoning, "".join(delta.text for delta in deltas), calls


def is_accepted(output_format, generation, text):
    return find_matcher_violations(output_format.build_grammar(generation), [text]) == [None]


@parametrize_call_format
def test_reasoning_answer_and_calls_are_parsed_at_any_chunk_size(call_format):
    output_format, generation = OutputFormat("optional", call_format), make_generation(tools=TOOLS)
    calls = CALLS[:1] if call_format.separator is None else CALLS
    text = f"<think>a < b</think>\n\nLet me [see] {{it}}.{call_format.serialize_calls(calls)}"
    assert is_accepted(output_format, generation, text)
    expected = "a < b", "Let me [see] {it}.", [[call.name, call.arguments] for call in calls]
    for chunk_size in range(1, len(text)):
        assert parse_output(output_format, generation, text, chunk_size) == expected


@parametrize_call_format
def test_grammar_enforces_arguments_tool_choice_and_call_count(call_format):
    def is_accepted_with(text, **fields):
        generation = make_generation(tools=TOOLS, **fields)
        return is_accepted(OutputFormat(tool_call_format=call_format), generation, text)

    one_call, two_calls = map(call_format.serialize_calls, (CALLS[:1], CALLS))
    assert is_accepted_with("Only prose.")
    assert not is_accepted_with(one_call.replace('"q"', '"x"'))
    assert not is_accepted_with("Only prose.", tool_choice="required")
    assert not is_accepted_with(two_calls, parallel_tool_calls=False)
    assert not is_accepted_with(one_call, tool_choice="required", tool_name="find")


@parametrize_call_format
@pytest.mark.parametrize("reasoning", ["", "<think>Hm.</think>\n\n"])
def test_truncated_call_is_not_parsed_as_constrained_answer(call_format, reasoning):
    digits = compile_constraint(Constraint("regex", "[0-9]+"))
    output_format = OutputFormat("optional", call_format)
    generation = make_generation(tools=TOOLS, grammar=digits)
    text = reasoning + call_format.serialize_calls(CALLS[:1])
    for end in range(len(text)):
        _, answer, _ = parse_output(output_format, generation, text[:end], is_truncated=True)
        assert answer == ""


def test_complete_answer_may_be_prefix_of_call():
    grammar = compile_constraint(Constraint("regex", "[<>]"))
    generation = make_generation(tools=TOOLS, grammar=grammar)
    assert parse_output(OutputFormat("optional", HERMES), generation, "<") == ("", "<", [])


def test_constrained_answer_may_quote_call():
    output_format = OutputFormat(tool_call_format=MISTRAL_TEKKEN)
    generation = make_generation(tools=TOOLS, grammar=ARGUMENTS_GRAMMAR)
    answer = '{"q": "[TOOL_CALLS]find[ARGS]{}"}'
    assert is_accepted(output_format, generation, answer)
    assert parse_output(output_format, generation, answer) == ("", answer, [])


def test_stop_strings_apply_only_to_answer():
    generation = make_generation(stop=(".",))
    text = "one. two</think>\n\nthree. four"
    assert parse_output(OutputFormat("started"), generation, text) == ("one. two", "three", [])


@pytest.mark.parametrize("text", ["<thin", "see <tool_ca"])
def test_buffered_marker_prefix_is_flushed_as_answer(text):
    output_format = OutputFormat("optional", HERMES)
    assert parse_output(output_format, make_generation(tools=TOOLS), text) == ("", text, [])
