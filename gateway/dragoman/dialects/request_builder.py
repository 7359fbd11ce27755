"""RequestBuilder: collects a request's settings, validates them together and builds its Jobs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from functools import cached_property
from typing import Any, Final

from pydantic_core import to_json

from dragoman.contract.errors import DragomanError, InvalidConstraint, InvalidRequest
from dragoman.contract.events import Note
from dragoman.contract.generation import MAX_CHOICES, Generation, Tool
from dragoman.contract.grammar_spec import GrammarSpec, JsonSchemaNode, Schema
from dragoman.contract.job import Job
from dragoman.contract.prompt import ChatPrompt, Prompt, TextPrompt
from dragoman.dialects.normalize_sampling import normalize_sampling
from dragoman.dialects.request_settings import RequestSettings, ToolDefinition
from dragoman.grammar.compiler import CompiledConstraint, Constraint, ConstraintCompiler
from dragoman.text.tool_formats import append_system_prompt

_COPIED_FIELDS = tuple(
    {field.name for field in fields(Generation)} - {"prompt", "sampling", "grammar", "tools"}
)
"""The fields of Generation that are copied unchanged from RequestSettings."""
_JSON_OPTIONS = ("whitespace_pattern", "disable_any_whitespace", "disable_additional_properties")
_CHAT_TEMPLATE_INPUTS = ("tools", "template_options", "reasoning_effort")
_PARAMETER_LIST_KEYWORDS = frozenset(
    {"type", "required", "title", "description", "$schema", "$defs", "definitions"}
)


class RequestBuilder[Settings: RequestSettings = RequestSettings]:
    """The state of one request between parsing and its Jobs.

    A setting's wire name is the path of the request field that sets it, such as `nvext.top_k` for
    `top_k`. Code outside the dialects names settings, and the builder replaces each name by its
    wire name in errors and notes.
    """

    def __init__(self, defaults: Settings, default_wire_names: Mapping[str, str]) -> None:
        self.settings: Final = defaults.copy()
        self.wire_names: dict[str, str] = {}
        """The wire name of each setting that the client set."""
        self.notes: list[Note] = []
        self._default_wire_names = default_wire_names

    def set_value(self, name: str, value: object, wire_name: str) -> None:
        """Set the setting `name`, or reject the request if another field set a different value."""
        if value != getattr(self.settings, name) and name in self.wire_names:
            message = f"conflicts with `{self.wire_names[name]}`: send only one of them"
            raise InvalidRequest(message, field=wire_name)
        setattr(self.settings, name, value)
        self.wire_names.setdefault(name, wire_name)

    def merge_value(self, name: str, value: Any, wire_name: str) -> None:
        """Extend the setting `name`, a tuple or a dict, with `value`."""
        if current := getattr(self.settings, name):
            value = current | value if isinstance(current, dict) else current + value
        setattr(self.settings, name, value)
        self.wire_names.setdefault(name, wire_name)

    def get_wire_name(self, name: str) -> str:
        """Return the field that set `name`, or else the dialect's first field that can set it."""
        return self.wire_names.get(name) or self._default_wire_names.get(name, name)

    def make_error(self, name: str, message: str) -> InvalidRequest:
        return InvalidRequest(message, field=self.get_wire_name(name))

    def map_error_field(self, error: DragomanError) -> DragomanError:
        """Return a copy of `error` whose field is a wire name."""
        return error.with_field(error.field and self.get_wire_name(error.field))

    def add_notes(self, notes: Iterable[Note] = ()) -> None:
        """Record `notes` under their wire names, and reject a strict request that has any note."""
        for note in notes:
            self._add_note(note.field, note.message)
        if self.notes and self.settings.strict:
            raise self.notes[0].to_error()

    @cached_property
    def constraints(self) -> dict[str, Constraint]:
        """The constraints to compile, by wire name: each tool's arguments, and then `grammar`."""
        settings = self.settings
        constraints = {
            f"tools[{index}]": _build_arguments_constraint(tool.parameters)
            for index, tool in enumerate(settings.tools)
        }
        constraint = settings.grammar
        options = {name: value for name in _JSON_OPTIONS if (value := getattr(settings, name))}
        if constraint and options and constraint.kind in ("json", "structural_tag"):
            constraint = replace(constraint, **options)
        else:
            for name in options:
                self._add_note(name, "has no effect without a JSON constraint")
        if constraint:
            constraints[self.get_wire_name("grammar")] = constraint
        return constraints

    def unpack_specs(self, compiled: Mapping[str, CompiledConstraint]) -> dict[str, GrammarSpec]:
        """Return the spec of each compiled constraint, and record the compiler's notes."""
        specs = {}
        for wire_name, constraint in compiled.items():
            specs[wire_name] = constraint.spec
            for message in constraint.notes:
                self.notes.append(Note(wire_name, message))
        return specs

    def build_jobs(
        self,
        compiled: Mapping[str, CompiledConstraint] | None = None,
        headers: Mapping[str, str] | None = None,
        size_bytes: int = 0,
    ) -> list[Job]:
        """Return one Job per prompt.

        `compiled` holds the results of `constraints`. If it is None, they are compiled here.
        """
        settings = self.settings
        values = vars(settings)
        sampling = normalize_sampling(values, self.wire_names, self._add_note)
        prompts = self._build_prompts()
        self._validate_limits(len(prompts))
        self._validate_tools()
        if isinstance(prompts[0], TextPrompt):
            for name in filter(values.__getitem__, _CHAT_TEMPLATE_INPUTS):
                self._add_note(name, "has no effect: a raw prompt skips the chat template")
        if settings.on_length == "close" and not self.constraints:
            self._add_note("on_length", "has no effect without a constraint")

        if compiled is None:
            compiled = {
                wire_name: compile_constraint_field(wire_name, constraint)
                for wire_name, constraint in self.constraints.items()
            }
        specs = self.unpack_specs(compiled)
        arguments = {name: values[name] for name in _COPIED_FIELDS}
        arguments["sampling"] = sampling
        if settings.best_of:
            arguments.update(choices=settings.best_of, logprobs=settings.logprobs or 0)
        if settings.grammar:
            arguments["grammar"] = specs[self.get_wire_name("grammar")]
        if settings.tools:
            arguments["tools"] = tuple(
                _build_tool(tool, specs[f"tools[{index}]"])
                for index, tool in enumerate(settings.tools)
            )
        self.add_notes()
        return [
            Job(
                generation=Generation(prompt=prompt, **arguments),
                model=settings.model or "default",
                instance_id=settings.instance_id,
                grammar_backend=settings.grammar_backend,
                strict=settings.strict,
                is_streaming=settings.stream,
                wire_names=self.wire_names,
                headers=headers or {},
                size_bytes=size_bytes,
            )
            for prompt in prompts
        ]

    def _add_note(self, name: str, message: str) -> None:
        self.notes.append(Note(self.get_wire_name(name), message))

    def _validate_limits(self, prompt_count: int) -> None:
        settings = self.settings
        if (total := prompt_count * (settings.best_of or settings.choices)) > MAX_CHOICES:
            message = f"times the number of prompts must be at most {MAX_CHOICES}, got {total}"
            raise self.make_error("best_of" if settings.best_of else "choices", message)
        if settings.max_tokens is not None and settings.min_tokens > settings.max_tokens:
            limit = f"`{self.get_wire_name('max_tokens')}` ({settings.max_tokens})"
            message = f"must be at most {limit}, got {settings.min_tokens}"
            raise self.make_error("min_tokens", message)

    def _validate_tools(self) -> None:
        settings = self.settings
        names = [tool.name for tool in settings.tools]
        if len(set(names)) < len(names):
            duplicate = next(name for name in names if names.count(name) > 1)
            raise self.make_error("tools", f"has two tools named {duplicate!r}")
        if settings.tool_name and settings.tool_name not in names:
            message = f"names {settings.tool_name!r}, which is not in `tools`"
            raise self.make_error("tool_choice", message)
        if settings.tool_choice == "required" and not names:
            raise self.make_error("tool_choice", "requires a call, but there are no `tools`")

    def _build_prompts(self) -> Sequence[Prompt]:
        settings = self.settings
        if settings.token_data:
            if len(settings.prompt) > 1:
                message = f"replaces one prompt, got {len(settings.prompt)}"
                raise self.make_error("token_data", message)
            wire_name = self.wire_names["prompt"] = self.wire_names["token_data"]
            if settings.show_schema:
                self._add_note("show_schema", f"has no effect with `{wire_name}`")
            return [TextPrompt(tuple(settings.token_data))]
        if not settings.prompt:
            raise self.make_error("prompt", "is required")
        return [self._apply_prompt_options(prompt) for prompt in settings.prompt]

    def _apply_prompt_options(self, prompt: Prompt) -> Prompt:
        settings = self.settings
        if isinstance(prompt, ChatPrompt) and settings.raw_prompt:
            if prompt.has_images:
                raise self.make_error("raw_prompt", "cannot be used with images in the messages")
            prompt = TextPrompt(("".join(message.text for message in prompt.messages),))
        if isinstance(prompt, ChatPrompt):
            if settings.add_special_tokens:
                message = "has no effect: the chat template adds the special tokens"
                self._add_note("add_special_tokens", message)
            if settings.ending != "answer" or settings.template_options:
                prompt = ChatPrompt(prompt.messages, settings.ending, {**settings.template_options})
        elif settings.add_special_tokens is False:
            prompt = replace(prompt, add_special_tokens=False)
        return self._inject_schema(prompt) if settings.show_schema else prompt

    def _inject_schema(self, prompt: Prompt) -> Prompt:
        if not (constraint := self.settings.grammar) or constraint.kind != "json":
            self._add_note("show_schema", "has no effect without a JSON constraint")
            return prompt
        instruction = f"Answer with JSON that follows this schema:\n{constraint.source}"
        if isinstance(prompt, ChatPrompt):
            return append_system_prompt(prompt, instruction)
        return replace(prompt, parts=(f"{instruction}\n\n", *prompt.parts))


def compile_constraint_field(wire_name: str, constraint: Constraint) -> CompiledConstraint:
    """Compile `constraint`, and name the field `wire_name` in any error."""
    try:
        return ConstraintCompiler().compile(constraint)
    except InvalidConstraint as error:
        raise error.with_field(wire_name) from error


def _build_tool(tool: ToolDefinition, spec: GrammarSpec) -> Tool:
    """Take the parameters from `spec`, where `nullable` and format conflicts are rewritten."""
    assert isinstance(spec.start, JsonSchemaNode)
    parameters, schema = tool.parameters, spec.start.schema
    if isinstance(parameters, dict) and isinstance(schema, dict):
        added_keywords = {"type", "additionalProperties"} - parameters.keys()
        rewritten = {key: value for key, value in schema.items() if key not in added_keywords}
        parameters = parameters if rewritten == parameters else rewritten
    return Tool(tool.name, tool.description, parameters, spec, tool.strict)


def _build_arguments_constraint(parameters: Schema) -> Constraint:
    """Return the constraint on a tool's arguments.

    A schema that only lists properties gets `additionalProperties: false`, because an undeclared
    argument would make the client's function call fail.
    """
    schema: Any = parameters
    if isinstance(parameters, dict):
        schema = {"type": "object", **parameters}
        schema.pop("nullable", None)  # The arguments of a call are always an object.
    match schema:
        case {"properties": dict(properties), **rest} if rest.keys() <= _PARAMETER_LIST_KEYWORDS:
            required = rest.get("required", [])
            if isinstance(required, list) and all(str(name) in properties for name in required):
                schema = {**schema, "additionalProperties": False}
    return Constraint("json", to_json(schema).decode())
