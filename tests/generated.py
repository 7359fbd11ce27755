"""Generates `schemas/` and `docs/fields.md` from the code. `make generated` runs this module."""

import asyncio
import json
from collections import defaultdict
from dataclasses import fields

from pydantic import TypeAdapter

from dragoman.backends.profiles.registry import PROFILES
from dragoman.backends.translation.target import Target
from dragoman.backends.translation.translator import translate_job
from dragoman.contract.errors import UnsupportedParameter
from dragoman.contract.events import EVENT_ADAPTER
from dragoman.contract.generation import GENERATION_ADAPTER, Generation
from dragoman.contract.grammar_spec import GRAMMAR_SPEC_ADAPTER
from dragoman.contract.job import Job
from dragoman.contract.model_card import ModelCard
from dragoman.contract.sampling import SamplingParams
from dragoman.dialects.constraint_fields import ConstraintFields
from dragoman.dialects.field_policies import IgnoredSilently, IgnoredWithNote, MapsTo, Rejected
from dragoman.dialects.registry import DIALECTS, parse_request
from dragoman.dialects.request_model import RequestModel
from dragoman.server.settings import Settings
from dragoman.text.tokenizer import Tokenizer
from tests.harness import ROOT, SMALL_MODEL, make_user_messages

SCHEMAS = {
    "generation": GENERATION_ADAPTER,
    "grammar-spec": GRAMMAR_SPEC_ADAPTER,
    "event": EVENT_ADAPTER,
    "config": TypeAdapter(Settings),
}

_OBJECT_SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
_CLOSED_SCHEMA = _OBJECT_SCHEMA | {"additionalProperties": False}
_TOOLS = [{"type": "function", "function": {"name": "f", "parameters": _OBJECT_SCHEMA}}]
_BASE_BODIES = {
    "openai": {"messages": make_user_messages("Hi")},
    "tgi": {"inputs": "Hi"},
    "llama": {"prompt": "Hi", "temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0},
}
# Each row is one request, as (dialect name, fields). Its label is the first field.
BACKEND_TABLE_ROWS = [
    *(
        ("openai", body_fields)
        for body_fields in (
            {"guided_json": _CLOSED_SCHEMA},
            {"guided_regex": "[a-z]+"},
            {"guided_choice": ["yes", "no"]},
            {"guided_grammar": 'root ::= "(" root ")" | "x"'},
            {"tools": _TOOLS},
            {"tool_choice": "required", "tools": _TOOLS},
            {"temperature": 0.5},
            {"top_p": 0.5},
            {"top_k": 5},
            {"min_p": 0.1},
            {"typical_p": 0.5},
            {"repetition_penalty": 1.2},
            {"repeat_last_n": 8, "repetition_penalty": 1.2},
            {"frequency_penalty": 0.5},
            {"presence_penalty": 0.5},
            {"logit_bias": {"5": 1}},
            {"allowed_token_ids": [5]},
            {"bad_words": ["no"]},
            {"mirostat": 2},
            {"seed": 1},
            {"n": 2},
            {"stop": ["."]},
            {"stop_token_ids": [5]},
            {"min_tokens": 4},
            {"ignore_eos": True},
            {"logprobs": True},
            {"prompt_logprobs": 0},
            {"token_data": [5, 6]},
            {"truncate_prompt_tokens": 4},
            {"max_thinking_tokens": 8},
            {"n_batch": 8},
        )
    ),
    ("tgi", {"parameters": {"watermark": True}}),
    ("tgi", {"parameters": {"best_of": 2, "do_sample": True}}),
    ("llama", {"bias_tokens": "5=1"}),
    ("openai", {"dragoman": {"on_length": "close"}, "guided_json": _CLOSED_SCHEMA}),
]

FIELDS_PAGE = """\
# Fields

`make generated` generates this page from the code. [Dialects](dialects.md) explains the rules.

## Field names by dialect

A field is listed if any generation route of the dialect accepts it. The first column is its
canonical name in `/dragoman/explain` and in `schemas/generation.json`.

{names}

## Support by backend

✓ means that the backend applies the field, or that the gateway emulates it. *note* means that the
request is served with a note, and ✗ that it is rejected. The table assumes that the model has a
`tokenizer` in the configuration. `dragoman translate` prints the reason for any cell. The
`guided_grammar` row uses a recursive grammar; more backends support a regular one.

{backends}

## Ignored and rejected fields

A rejected field is accepted if its value is null, empty or neutral.

{unsupported}
"""


def _format_table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _format_names(names):
    return ", ".join(f"`{name}`" for name in dict.fromkeys(names))


def _iter_all_policies():
    for dialect in DIALECTS.values():
        for route in dialect.generation_routes.values():
            for path, policy in route.request_type.iter_field_policies():
                yield dialect.name, path, policy


def _render_name_table():
    canonical_names = {
        field.name for class_ in (Generation, SamplingParams, Job) for field in fields(class_)
    }
    common_paths = [
        path
        for group in (ConstraintFields, RequestModel)
        for path, _ in group.iter_field_policies()
    ]
    paths_by_label = defaultdict(lambda: {dialect_name: [] for dialect_name in DIALECTS})
    for dialect_name, path, policy in _iter_all_policies():
        unprefixed_path = path.removeprefix("nvext.").removeprefix("parameters.")
        if isinstance(policy, MapsTo) and unprefixed_path not in common_paths:
            label = f"`{policy.target}`" if policy.target in canonical_names else "other"
            paths_by_label[label][dialect_name].append(path)
    rows = [
        [label, *map(_format_names, paths_by_dialect.values())]
        for label, paths_by_dialect in sorted(paths_by_label.items())
    ]
    table = _format_table(["Field", *DIALECTS], rows)
    return f"{table}\n\nEvery dialect accepts {_format_names(common_paths)}."


def _render_unsupported_table():
    paths_by_outcome = defaultdict(list)
    for dialect_name, path, policy in _iter_all_policies():
        match policy:
            case IgnoredSilently():
                outcome = "Accepted: it does not affect the output"
            case IgnoredWithNote(message):
                outcome = f"Served with a note that it {message}"
            case Rejected(reason):
                outcome = f"Rejected: {reason}"
            case _:
                continue
        paths_by_outcome[dialect_name, outcome].append(path)
    rows = [
        [dialect_name, _format_names(paths), outcome]
        for (dialect_name, outcome), paths in sorted(paths_by_outcome.items())
    ]
    return _format_table(["Dialect", "Fields", "Outcome"], rows)


async def _render_backend_table():
    tokenizer, card = Tokenizer.load(SMALL_MODEL), ModelCard(name="model", context_tokens=4096)

    async def render_cell(job, profile):
        try:
            translation = await translate_job(job, Target("", card, profile, tokenizer))
        except UnsupportedParameter:
            return "✗"
        return "note" if any(note.field in job.wire_names for note in translation.notes) else "✓"

    rows = []
    for dialect_name, body_fields in BACKEND_TABLE_ROWS:
        body = json.dumps(_BASE_BODIES[dialect_name] | body_fields).encode()
        [job] = parse_request(dialect_name, body).build_jobs()
        label = next(iter(body_fields))
        if label in ("parameters", "dragoman"):
            label = next(iter(body_fields[label]))
        cells = [await render_cell(job, profile) for profile in PROFILES.values()]
        rows.append([f"`{label}`", *cells])
    return _format_table(["Field", *PROFILES], rows)


def generate_files():
    """Return the text of each generated file, by its path relative to the repository root."""
    page = FIELDS_PAGE.format(
        names=_render_name_table(),
        backends=asyncio.run(_render_backend_table()),
        unsupported=_render_unsupported_table(),
    )
    meta_schema = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {"docs/fields.md": page} | {
        f"schemas/{name}.json": json.dumps(meta_schema | adapter.json_schema(), indent=2) + "\n"
        for name, adapter in SCHEMAS.items()
    }


if __name__ == "__main__":
    for path, text in generate_files().items():
        (ROOT / path).write_text(text, encoding="utf-8")
