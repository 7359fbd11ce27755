"""The fields that the OpenAI routes share, including other servers' extensions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from dragoman.contract.errors import InvalidRequest
from dragoman.contract.events import Note
from dragoman.contract.generation import NonNegativeInt, PositiveInt, TopLogprobCount
from dragoman.contract.sampling import Probability, TokenId
from dragoman.dialects.constraint_fields import ConstraintFields
from dragoman.dialects.field_policies import AppendsTo, Ignored, MapsTo, MapsToIfTruthy, Rejected
from dragoman.dialects.llamacpp_fields import LlamaCppFields
from dragoman.dialects.request_builder import RequestBuilder
from dragoman.dialects.request_model import FieldGroup, RequestModel
from dragoman.dialects.request_settings import RequestSettings
from dragoman.dialects.sampling_fields import (
    BIAS_COUNT_LIMIT,
    BiasValue,
    MaxTokens,
    Penalty,
    Seed,
    ThinkingTokenLimit,
    TopK,
    parse_additive_biases,
)
from dragoman.dialects.validation_errors import format_value

MAX_BAD_WORDS = 256
ANNOTATIONS = ("request_id", "formatted_prompt", "token_ids")

_TokenIds = Annotated[list[TokenId], BIAS_COUNT_LIMIT]
_BadWords = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=64)]], Field(max_length=MAX_BAD_WORDS)
]


@dataclass(kw_only=True)
class OpenAISettings(RequestSettings):
    """Adds the values that select what an OpenAI response contains."""

    annotations: Sequence[str] = ()
    include_usage: bool = False
    echo: bool = False
    return_logprobs: bool = False
    """Chat's boolean `logprobs`."""
    return_prompt_logprobs: bool = False
    """The client sent vLLM's `prompt_logprobs`. `echo` also sets that setting, but not this one."""
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class _DynamoFields(ConstraintFields):
    """NVIDIA Dynamo's extensions, which are accepted both in `nvext` and at the root."""

    ignore_eos: Annotated[
        bool | None, MapsTo("eos", lambda ignore_eos: "ignore" if ignore_eos else "stop")
    ] = None
    greed_sampling: Annotated[bool | None, MapsTo("greedy")] = None
    use_raw_prompt: Annotated[bool | None, MapsTo("raw_prompt")] = None
    annotations: Annotated[list[str], Field(max_length=16)] | None = None
    backend_instance_id: Annotated[
        Annotated[int, Field(ge=-(2**63), lt=2**64)] | None, MapsTo("instance_id")
    ] = None
    token_data: Annotated[list[TokenId], Field(min_length=1, fail_fast=True)] | None = None
    max_thinking_tokens: NonNegativeInt | None = None


class NvExt(_DynamoFields):
    """NVIDIA Dynamo's `nvext`."""

    top_k: TopK = None
    min_p: Probability | None = None
    repetition_penalty: Annotated[float, Field(gt=0, le=2)] | None = None
    cache_salt: Annotated[str, Field(max_length=1024)] | None = None


class StreamOptions(FieldGroup):
    """OpenAI's `stream_options`."""

    include_usage: bool | None = None
    include_obfuscation: Ignored = None
    continuous_usage_stats: Annotated[
        bool | None, Rejected("usage is sent only in the last chunk")
    ] = None


class OpenAIRequest(RequestModel, LlamaCppFields, _DynamoFields):
    """The base class of the chat, completions and responses bodies."""

    defaults = OpenAISettings()
    rejects_unknown_fields = True

    # OpenAI
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: Annotated[
        BiasValue | None, AppendsTo("bias", lambda biases: parse_additive_biases(biases, limit=100))
    ] = None
    seed: Seed = None
    stream_options: StreamOptions | None = None
    user: Ignored = None
    metadata: Ignored = None
    safety_identifier: Ignored = None
    service_tier: Ignored = None
    prompt_cache_key: Ignored = None
    prompt_cache_retention: Ignored = None
    prompt_cache_options: Ignored = None
    moderation: Annotated[Any, Rejected("responses are not moderated")] = None

    # Dynamo
    nvext: NvExt | None = None

    # vLLM
    min_tokens: NonNegativeInt | None = None
    stop_token_ids: Annotated[_TokenIds | None, MapsTo("stop_token_ids", tuple)] = None
    include_stop_str_in_output: Annotated[bool | None, MapsTo("keep_stop")] = None
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    allowed_token_ids: Annotated[
        Annotated[_TokenIds, Field(min_length=1)] | None, MapsTo("allowed_token_ids", tuple)
    ] = None
    bad_words: Annotated[_BadWords | None, MapsTo("bad_words", tuple)] = None
    truncate_prompt_tokens: Annotated[
        Annotated[int, Field(ge=-1, le=-1)] | PositiveInt | None,
        MapsTo("truncate", lambda token_count: "fit" if token_count == -1 else token_count),
    ] = None
    prompt_logprobs: TopLogprobCount | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    thinking_token_budget: ThinkingTokenLimit = None
    priority: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    request_id: Ignored = None
    spaces_between_special_tokens: Ignored = None
    use_beam_search: Annotated[bool | None, Rejected("there is no beam search")] = None
    length_penalty: Annotated[float | None, Rejected("there is no beam search", 1)] = None

    # SGLang
    no_stop_trim: Annotated[bool | None, MapsToIfTruthy("keep_stop")] = None
    stop_regex: Annotated[Any, Rejected("use `stop` or `stop_token_ids`")] = None

    # llama.cpp, in addition to LlamaCppFields
    n_predict: MaxTokens = None
    thinking_budget_tokens: ThinkingTokenLimit = None

    def apply_cross_field_rules(self, builder: RequestBuilder[Any]) -> None:
        settings: OpenAISettings = builder.settings
        if settings.include_usage and not self.stream:
            raise InvalidRequest("is only for `stream: true`", field="stream_options")
        settings.return_prompt_logprobs = settings.prompt_logprobs is not None
        if settings.return_token_ids:
            builder.set_value("report_tokens", True, "return_token_ids")
            builder.set_value("report_prompt", True, "return_token_ids")
        for annotation in settings.annotations:
            wire_name = builder.get_wire_name("annotations")
            if annotation not in ANNOTATIONS:
                message = f"has no annotation named {format_value(annotation)}"
                builder.notes.append(Note(wire_name, message))
            elif annotation != "request_id":
                builder.set_value("report_prompt", True, wire_name)
