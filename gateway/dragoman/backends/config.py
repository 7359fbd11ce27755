"""The backend sections of the configuration file: models, replicas, timeouts and routing.

An alias is the key's name in the file.
"""

import os
import tomllib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetPydanticSchema,
    HttpUrl,
    ValidationError,
    model_validator,
)
from pydantic_core.core_schema import literal_schema

from dragoman.backends.profiles.registry import PROFILES

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

ProfileName = Annotated[str, GetPydanticSchema(lambda *_: literal_schema(list(PROFILES)))]
"""Validates like a `Literal` of the names in the profile registry."""
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class ConfigError(Exception):
    """The configuration is invalid. The message names the key."""


class ConfigSection(BaseModel):
    """A TOML table. It is immutable and strictly typed, and rejects unknown keys."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, use_attribute_docstrings=True
    )


class BackendConfig(ConfigSection):
    """One backend: either a server running at `url`, or an `engine` that the gateway starts."""

    url: HttpUrl | None = None
    """The server's base URL, with or without a trailing `/v1`."""
    engine: list[str] | None = None
    """The arguments of `dragoman engine`. The gateway restarts the process if it exits."""
    name: Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")] | None = None
    """Its name in errors, notes, logs and metrics. Default: `backend-<instance_id>`."""
    instance_id: Annotated[int, Field(ge=0, lt=2**64)] | None = None
    """The id by which a request pins this backend. Default: its zero-based index in the file."""
    profile: ProfileName | None = None
    """The type of server. Default: detected by probing."""
    model: str | None = None
    """The server's name for the model. Default: the model's name if listed, else its only model."""
    key_env: Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")] | None = None
    """The environment variable that holds the server's API key."""
    tools: bool | None = None
    """Whether the server accepts tools and parses tool calls. Default: detected by probing."""
    context_tokens: Annotated[int, Field(ge=1)] | None = None
    """The context length, for a server that does not report it."""

    @model_validator(mode="after")
    def _validate_url_and_key(self) -> Self:
        if (self.url is None) == (self.engine is None):
            raise ValueError("needs either `url` or `engine`")
        if self.url and (self.url.username or self.url.password or self.url.query):
            raise ValueError("`url` cannot contain a user, password or query; see `key_env`")
        if self.key_env and not self.api_key:
            # A value that is not upper case may be the API key itself, so it is not printed.
            variable = self.key_env if self.key_env.isupper() else "a variable"
            raise ValueError(f"`key_env` names {variable}, which is not set")
        if self.api_key and not (self.api_key.isascii() and self.api_key.isprintable()):
            raise ValueError(f"`key_env` names {self.key_env}, which is not printable ASCII")
        return self

    @property
    def api_key(self) -> str | None:
        return os.environ.get(self.key_env, "").strip() if self.key_env else None


class ModelGroupConfig(ConfigSection):
    """One model name and the backends that serve it."""

    replicas: Annotated[list[BackendConfig], Field(min_length=1)]
    aliases: list[str] = []
    fallbacks: list[str] = []
    """Other models, tried in order when every replica has failed."""
    tokenizer: str | None = None
    """A hub id or a directory, for backends that cannot apply a chat template or tokenize."""


class Timeouts(ConfigSection):
    """Timeouts of upstream requests, in seconds."""

    connect: Seconds = 5
    first_token: Seconds = 300
    """The maximum time to the first token of a stream, including time in the backend's queue."""
    idle: Seconds = 120
    """The maximum time between two chunks of a stream."""
    non_streaming: Annotated[Seconds, Field(alias="whole_reply")] = 600
    """The maximum duration of a non-streaming request."""


class Routing(ConfigSection):
    """Retry and health check settings."""

    max_attempts: Annotated[int, Field(ge=1, le=16, alias="attempts")] = 3
    """The number of responses that violate their constraint after which a request fails."""
    health_check_interval_seconds: Annotated[Seconds, Field(alias="health_seconds")] = 5
    """The interval between health checks."""
    max_consecutive_failures: Annotated[int, Field(ge=1, alias="eject_after")] = 3
    """The number of consecutive failed requests or health checks that eject a backend.

    A backend that does not accept connections is ejected immediately.
    """


class ResponseLimits(ConfigSection):
    """Limits on the responses of backends."""

    max_response_bytes: Annotated[int, Field(ge=1024, alias="reply_bytes")] = 64 << 20
    """The maximum size of one backend response."""


class Config(ConfigSection):
    """Dragoman's configuration. The first model is also served as `default`."""

    models: dict[str, ModelGroupConfig] = {}
    backends: list[BackendConfig] = []
    """Backends whose models are served under the names that the backends list."""
    timeouts: Timeouts = Timeouts()
    routing: Routing = Routing()
    limits: ResponseLimits = ResponseLimits()

    @classmethod
    def from_cli_options(
        cls, backends: Sequence[str] = (), model: str | None = None, engine_args: Sequence[str] = ()
    ) -> Self:
        """Configure the servers at the URLs in `backends`, or one engine if there are none."""
        replicas: list[dict[str, object]] = [{"url": url} for url in backends]
        if not replicas:
            model = model or DEFAULT_MODEL
            replicas = [{"engine": ["--model", model, *engine_args]}]
        sections = {"models": {model: {"replicas": replicas}}} if model else {"backends": replicas}
        return cls.parse(sections, source="the command line")

    @classmethod
    def from_file(cls, path: Path) -> Self:
        try:
            sections = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise ConfigError(f"{path}: {error}") from None
        return cls.parse(sections, source=str(path))

    @classmethod
    def parse(cls, sections: object, source: str) -> Self:
        """Validate `sections`. Each line of a ConfigError starts with `source`."""
        try:
            return cls.model_validate(sections)
        except ValidationError as error:
            lines = (f"{source}: {message}" for message in _format_errors(error))
            raise ConfigError("\n".join(lines)) from None

    def iter_backends(self) -> Iterator[tuple[str | None, int, BackendConfig]]:
        """Yield `(model name, instance id, config)` for each backend, with `config.name` set.

        The model name is None for an entry of `backends`.
        """
        entries: list[tuple[str | None, BackendConfig]] = [
            (name, replica) for name, model in self.models.items() for replica in model.replicas
        ]
        entries += [(None, backend) for backend in self.backends]
        for index, (model_name, backend) in enumerate(entries):
            instance_id = index if backend.instance_id is None else backend.instance_id
            name = backend.name or f"backend-{instance_id}"
            yield model_name, instance_id, backend.model_copy(update={"name": name})

    @model_validator(mode="after")
    def _validate_names(self) -> Self:
        if not self.models and not self.backends:
            raise ValueError("needs at least one entry in `models` or `backends`")
        aliases = [alias for model in self.models.values() for alias in model.aliases]
        values_by_unique_key: dict[str, list[object]] = {
            "aliases": [*self.models, *aliases],
            "instance_id": [instance_id for _, instance_id, _ in self.iter_backends()],
            "name": [backend.name for _, _, backend in self.iter_backends()],
        }
        for key, values in values_by_unique_key.items():
            for value, count in Counter(values).items():
                if count > 1:
                    raise ValueError(f"`{key}`: {value!r} is used {count} times")
        for name, model in self.models.items():
            for fallback in model.fallbacks:
                if fallback == name or fallback not in self.models:
                    message = f"{fallback!r} is not another configured model"
                    raise ValueError(f"`models.{name}.fallbacks`: {message}")
        return self


def _format_errors(error: ValidationError) -> Iterator[str]:
    """Yield one message per error. Input values are omitted, since one may be an API key."""
    for detail in error.errors():
        segments = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in detail["loc"])
        key = "".join(segments).removeprefix(".")
        is_unknown_key = detail["type"] == "extra_forbidden"
        message = "unknown key" if is_unknown_key else detail["msg"].removeprefix("Value error, ")
        yield f"`{key}`: {message}" if key else message
