"""The configuration file: the gateway's own sections, added to those of the backends.

An alias is the key's name in the file.
"""

import os
from typing import Annotated, Self

from pydantic import Field, model_validator

from dragoman.backends.config import Config, ConfigSection, ResponseLimits, Seconds
from dragoman.sandbox.pool import TaskLimits
from dragoman.sandbox.service import CACHE_BYTES

KEY_VARIABLE = "DRAGOMAN_API_KEY"

_PositiveInt = Annotated[int, Field(ge=1)]


class ApiKeyConfig(ConfigSection):
    """One API key, with its permissions and limits."""

    name: Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")]
    """Identifies the key in logs."""
    key_env: str
    """The environment variable that holds the secret."""
    models: list[str] | None = None
    """The models that the key may use. Default: all."""
    requests_per_minute: _PositiveInt | None = None
    """The sustained request rate, which is also the burst size."""
    concurrency: _PositiveInt | None = None
    """The maximum number of requests in progress."""

    @property
    def secret(self) -> str:
        return os.environ.get(self.key_env, "").strip()

    @model_validator(mode="after")
    def _validate_secret(self) -> Self:
        if not self.secret:
            raise ValueError(f"`key_env` names {self.key_env}, which is not set")
        return self


class Limits(ResponseLimits):
    """Limits on size, concurrency and time."""

    max_body_bytes: Annotated[_PositiveInt, Field(alias="body_bytes")] = 16 << 20
    """The maximum size of one request body."""
    max_total_body_bytes: Annotated[_PositiveInt, Field(alias="all_body_bytes")] = 512 << 20
    """The maximum total size of the bodies of the requests in progress in one worker."""
    client_timeout_seconds: Annotated[Seconds, Field(alias="client_seconds")] = 60
    """The timeout for a client to send its headers, to send its body, or to resume reading."""
    max_concurrent_requests: Annotated[_PositiveInt, Field(alias="requests")] = 4096
    """The maximum number of requests in progress in one worker."""
    grammar_cache_bytes: _PositiveInt = CACHE_BYTES
    """The memory of one worker's cache of compiled constraints."""
    constraint_seconds: Seconds = TaskLimits().cpu_seconds
    """The CPU time to compile one constraint, or to verify one output against it."""
    constraint_memory_bytes: Annotated[int, Field(ge=128 << 20)] = TaskLimits().memory_bytes
    """The resident memory of the process that compiles or verifies."""
    drain_seconds: Seconds = 30
    """The time that open requests have to finish after SIGTERM."""


class Settings(Config):
    """Dragoman's configuration. The first model is `default`."""

    keys: list[ApiKeyConfig] = []
    """With any key, here or in DRAGOMAN_API_KEY, every request needs one."""
    origins: list[Annotated[str, Field(pattern=r"^(\*|[a-z][a-z+.-]*://[^/]+)$")]] = []
    """Web origins whose pages may call the gateway, such as `https://app.example.org`."""
    allowed_hosts: list[Annotated[str, Field(pattern=r"^[\w.-]+$")]] | None = None
    """More names that a keyless gateway accepts in `Host`. Enables that check on any address."""
    drop_fields: list[str] = []
    """Request fields to drop with a note, for clients that cannot be changed."""
    limits: Limits = Limits()

    @property
    def all_keys(self) -> list[ApiKeyConfig]:
        if not os.environ.get(KEY_VARIABLE, "").strip():
            return self.keys
        return [*self.keys, ApiKeyConfig(name=KEY_VARIABLE, key_env=KEY_VARIABLE)]

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        keys = self.all_keys
        if len(keys) > min(len({key.name for key in keys}), len({key.secret for key in keys})):
            raise ValueError("`keys`: two keys have the same name or the same secret")
        for key in keys if not self.backends else ():
            if unknown := set(key.models or ()) - self.models.keys():
                raise ValueError(f"`keys`: {key.name} lists {min(unknown)!r}, which is not a model")
        return self
