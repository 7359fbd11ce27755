"""A test request, encoded in the server's own fields.

Unlike the gateway's translation, the encoding neither emulates a parameter nor rewrites a
constraint, because the server's own behaviour is under test.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from itertools import cycle, repeat
from typing import Any, Self

from dragoman.backends.adapters import engine
from dragoman.backends.adapters.base import UpstreamRequest
from dragoman.backends.adapters.endpoint import EndpointCapabilities, UnsupportedValue
from dragoman.backends.profiles.prober import ServedModel
from dragoman.conformance.case import ToolCallConstraint
from dragoman.contract.errors import UnsupportedParameter
from dragoman.contract.generation import Generation
from dragoman.contract.grammar_spec import GrammarSpec, Literal
from dragoman.contract.prompt import ChatPrompt, Message, Role, TextPrompt
from dragoman.contract.sampling import SamplingParams
from dragoman.dialects.normalize_sampling import normalize_sampling
from dragoman.grammar.compiler import Constraint, compile_constraint
from dragoman.grammar.parsers import is_gbnf

_PLACEHOLDER_SPEC = GrammarSpec(Literal(""))
"""Fills `Tool.grammar`, which only the engine reads."""
_ROLES: tuple[Role, ...] = ("user", "assistant")
_SAMPLING_FIELDS = {sampling_field.name for sampling_field in fields(SamplingParams)}


@dataclass(frozen=True, slots=True)
class CaseRequest:
    """The prompt, parameters and constraint of one request, independent of any dialect."""

    messages: tuple[str, ...]
    """Alternating user and assistant messages."""
    parameters: Mapping[str, Any] = field(default_factory=dict)
    """Keyed by the field names of `Generation` and `SamplingParams`."""
    constraint: Constraint | ToolCallConstraint | None = None

    def with_parameters(self, **parameters: Any) -> Self:
        return replace(self, parameters={**self.parameters, **parameters})

    def build_upstream_request(self, model: ServedModel, is_streaming: bool) -> UpstreamRequest:
        """Raise UnsupportedParameter if no endpoint of `model` has all the fields."""
        profile = model.profile
        if profile.uses_native_protocol:
            return engine.encode_request(self._build_compiled_generation())
        error_messages = []
        for endpoint in filter(None, (profile.chat, profile.text)):
            try:
                return self._encode_for_endpoint(
                    endpoint, model.card.name, endpoint is profile.chat, is_streaming
                )
            except UnsupportedValue as error:
                error_messages.append(str(error))
        raise UnsupportedParameter(error_messages[0])

    def build_generation(self, is_chat: bool = True) -> Generation:
        chat_prompt = ChatPrompt(tuple(map(Message, cycle(_ROLES), self.messages)))
        text_prompt = TextPrompt(("".join(f"{message}\n" for message in self.messages),))
        return Generation(
            prompt=chat_prompt if is_chat else text_prompt,
            sampling=normalize_sampling(
                self.parameters, explicit_names=(), add_note=lambda *_: None
            ),
            **{
                name: value
                for name, value in self.parameters.items()
                if name not in _SAMPLING_FIELDS
            },
        )

    def _build_compiled_generation(self) -> Generation:
        """Compile the constraint, since the engine's protocol accepts only a GrammarSpec."""
        generation, constraint = self.build_generation(), self.constraint
        if isinstance(constraint, ToolCallConstraint):
            specs = (
                compile_constraint(function.arguments_constraint)
                for function in constraint.functions
            )
            return constraint.apply_to_generation(generation, specs)
        return replace(generation, grammar=compile_constraint(constraint) if constraint else None)

    def _encode_for_endpoint(
        self, endpoint: EndpointCapabilities, model_name: str, is_chat: bool, is_streaming: bool
    ) -> UpstreamRequest:
        generation, parameters = self.build_generation(is_chat), dict(self.parameters)
        if isinstance(self.constraint, ToolCallConstraint):
            generation = self.constraint.apply_to_generation(generation, repeat(_PLACEHOLDER_SPEC))
        elif self.constraint:
            parameters |= _get_constraint_parameter(self.constraint)
        body = {"model": model_name, **endpoint.neutral_body}
        for name, value in parameters.items():
            if name not in endpoint.parameters:
                raise UnsupportedValue(f"has no field for {name} in its profile")
            endpoint.parameters[name].write_value(value, body)
        request = endpoint.encode(generation, body, is_streaming)
        if generation.tools and not (is_chat and "tool_choice" in json.loads(request.body)):
            raise UnsupportedValue("has no field for tool_choice")
        return request


def _get_constraint_parameter(constraint: Constraint) -> dict[str, object]:
    if constraint.kind == "grammar":
        return {"gbnf" if is_gbnf(constraint.source) else "lark": constraint.source}
    is_regex = constraint.kind == "regex"
    return {constraint.kind: constraint.source if is_regex else json.loads(constraint.source)}
