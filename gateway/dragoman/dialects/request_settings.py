"""RequestSettings: the values of one request, under names that all dialects share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from dragoman.contract.grammar_spec import Schema
from dragoman.contract.prompt import Prompt
from dragoman.contract.sampling import LogitBias, SamplerStage
from dragoman.dialects.normalize_sampling import DEFAULT_SAMPLER_ORDER
from dragoman.grammar.compiler import Constraint


class ToolDefinition(NamedTuple):
    """A tool whose `parameters` are not compiled yet."""

    name: str
    description: str
    parameters: Schema
    strict: bool | None = None


@dataclass(kw_only=True)
class RequestSettings:
    """The typed values that a request's fields map to, and from which its Jobs are built.

    An attribute that has the name of a field of Generation, SamplingParams, Job, ChatPrompt or
    Constraint sets that field, and is documented there. A dialect declares a subclass for values
    that only its own cross-field rules and renderers read.

    Replace a container instead of mutating it: copies are shallow, so requests share the defaults.
    """

    # Job
    model: str | None = None
    instance_id: int | None = None
    grammar_backend: str | None = None
    strict: bool = False
    stream: bool = False
    is_load_only: bool = False
    """The request gets a response with no choices, and no Job is built."""

    # Prompt
    prompt: Sequence[Prompt] = ()
    """A batch. Each prompt becomes one Job."""
    token_data: Sequence[int] = ()
    """Token ids that replace `prompt`."""
    raw_prompt: bool = False
    """Concatenate the contents of the messages instead of applying the chat template."""
    add_special_tokens: bool | None = None
    show_schema: bool = False
    """Insert the constraint's JSON Schema into the prompt."""
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    ending: Literal["answer", "continue", "none"] = "answer"
    template_options: dict[str, Any] = field(default_factory=dict)

    # Constraint
    grammar: Constraint | None = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False

    # Generation
    truncate: int | Literal["fit"] | None = None
    choices: int = 1
    best_of: int | None = None
    """Generate this many choices with logprobs. The renderer returns the most probable ones."""
    max_tokens: int | None = None
    min_tokens: int = 0
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    keep_stop: bool = False
    eos: Literal["stop", "ignore", "ban"] = "stop"
    skip_special_tokens: bool = True
    declared_keys_only: bool = True
    on_length: Literal["cut", "close"] = "cut"
    tools: tuple[ToolDefinition, ...] = ()
    tool_choice: Literal["auto", "required", "none"] = "auto"
    tool_name: str | None = None
    parallel_tool_calls: bool = True
    max_thinking_tokens: int | None = None
    reasoning_effort: str | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    report_tokens: bool = False
    report_prompt: bool = False
    prefill_chunk: int | None = None
    priority: int = 0
    cache_salt: str = ""

    # SamplingParams
    greedy: bool = False
    """Overrides `temperature` with 0."""
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    order: tuple[SamplerStage, ...] = DEFAULT_SAMPLER_ORDER
    """The enabled stages. Those whose parameters are neutral are pruned later."""
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    count_scope: Literal["output", "all"] = "output"
    penalty_window: int | None = None
    """0 disables the penalties."""
    bias: tuple[LogitBias, ...] = ()
    allowed_token_ids: tuple[int, ...] | None = None
    bad_words: tuple[str, ...] = ()
    watermark: bool = False
    seed: int | None = None
    native: dict[str, Any] = field(default_factory=dict)

    def copy(self) -> Self:
        """Return a shallow copy. This runs once per request, and `copy.copy` is slower."""
        settings = object.__new__(type(self))
        settings.__dict__ = self.__dict__.copy()
        return settings
