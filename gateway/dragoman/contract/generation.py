"""Generation: a validated, dialect-independent request. The engine receives it as JSON."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter, with_config

from dragoman.contract.grammar_spec import GrammarSpec, Schema
from dragoman.contract.prompt import Prompt
from dragoman.contract.sampling import SamplingParams, TokenId

MAX_CHOICES = 128
MAX_STOP_STRINGS = 32
MAX_STOP_CHARACTERS = 1024
MAX_LOGPROBS = 20

NonNegativeInt = Annotated[int, Field(ge=0)]
PositiveInt = Annotated[int, Field(ge=1)]
TopLogprobCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]


@dataclass(frozen=True, slots=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str
    parameters: Schema
    """The client's schema in standard keywords, which is rendered into the prompt."""
    grammar: GrammarSpec
    """The constraint on the arguments: a single JSON Schema node."""
    strict: Annotated[bool | None, Field(exclude=True)] = None
    """False waives verification of the arguments. The engine always enforces `grammar`."""


@with_config(extra="forbid", allow_inf_nan=False)
@dataclass(frozen=True, slots=True, kw_only=True)
class Generation:
    """One prompt, with the parameters and constraints of its output."""

    prompt: Annotated[Prompt, Field(discriminator="kind")]
    truncate: PositiveInt | Literal["fit"] | None = None
    """Keep this many of the prompt's last tokens. `fit` truncates only if the context overflows."""
    sampling: SamplingParams = field(default_factory=SamplingParams)
    choices: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1

    max_tokens: NonNegativeInt | None = None
    """Output also finishes with `length` when the context is full. 0 only prefills the prompt."""
    min_tokens: NonNegativeInt = 0
    stop: Annotated[tuple[StopString, ...], Field(max_length=MAX_STOP_STRINGS)] = ()
    """Stop strings. They match in the answer only, not in reasoning or tool calls."""
    stop_token_ids: tuple[TokenId, ...] = ()
    keep_stop: bool = False
    """Include the matched stop string in the output."""
    eos: Literal["stop", "ignore", "ban"] = "stop"
    """The effect of an EOS token. Output always finishes when its grammar allows no more text."""
    skip_special_tokens: bool = True

    grammar: GrammarSpec | None = None
    """Constrains the answer. With tools, the output is either tool calls or such an answer."""
    declared_keys_only: bool = True
    """The engine generates no undeclared key for an object whose schema is silent about them."""
    on_length: Literal["cut", "close"] = "cut"
    """At the token limit, `cut` truncates the output and `close` forces a valid completion."""
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "required", "none"] = "auto"
    tool_name: str | None = None
    """The only tool that may be called. Set only if `tool_choice` is `required`."""
    parallel_tool_calls: bool = True
    max_thinking_tokens: NonNegativeInt | None = None
    reasoning_effort: str | None = None

    logprobs: TopLogprobCount | None = None
    """Return each token with its logprob and this many of the most probable candidates."""
    prompt_logprobs: TopLogprobCount | None = None
    report_tokens: bool = False
    """Return each generated token, even without `logprobs`."""
    report_prompt: bool = False
    """Return the prompt's text and tokens, after templating and truncation."""

    prefill_chunk: PositiveInt | None = None
    priority: int = 0
    """Lower values are scheduled first."""
    cache_salt: str = ""
    """Requests share cached prefixes only if their salts are equal."""

    def get_prompt_token_limit(self, context_tokens: int) -> int:
        """Return how many prompt tokens `truncate: "fit"` keeps of a prompt that is too long.

        The output is left `max_tokens` (by default a quarter of the context), but at most half.
        """
        return context_tokens - min(self.max_tokens or context_tokens // 4, context_tokens // 2)

    @property
    def callable_tools(self) -> tuple[Tool, ...]:
        if not self.tools or self.tool_choice == "none":
            return ()
        return tuple(tool for tool in self.tools if self.tool_name in (None, tool.name))


GENERATION_ADAPTER = TypeAdapter(Generation)
