"""ModelCard: the metadata of a served model."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, TypeAdapter, with_config


@with_config(serialize_by_alias=True)
@dataclass(frozen=True, slots=True, kw_only=True)
class ModelCard:
    """None means that the backend does not report the value. An alias is the name in JSON."""

    name: str
    context_tokens: int | None = None
    vocabulary_size: int | None = None
    architecture: str | None = None
    parameter_count: Annotated[int | None, Field(alias="parameters")] = None
    revision: str | None = None
    dtype: str | None = None
    device: str | None = None
    chat_template: str | None = None
    bos_token: str | None = None
    eos_token: str | None = None
    supports_reasoning: Annotated[bool, Field(alias="reasons")] = False
    cache_tokens: int | None = None
    """The capacity of the KV cache."""
    max_requests: int | None = None
    """The limit on running and queued requests together."""


MODEL_CARD_ADAPTER = TypeAdapter(ModelCard)
