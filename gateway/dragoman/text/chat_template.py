"""Jinja chat templates, rendered compatibly with transformers' `apply_chat_template`."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextvars import ContextVar
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from dragoman.contract.errors import InvalidRequest

MAX_RENDERED_CHARACTERS = 32 << 20
MAX_TEMPLATE_OPERATIONS = 2_000_000
"""Lookups and calls in one rendering. Common templates need under 100 per message."""

_operation_counter = ContextVar[Iterator[int]]("operation_counter")


class ChatTemplate:
    """A compiled template. `named_tokens` holds its global variables, such as `eos_token`."""

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._template = _ENVIRONMENT.from_string(source, globals=dict(named_tokens))

    @classmethod
    def from_directory(
        cls,
        model_directory: Path,
        tokenizer_config: Mapping[str, Any],
        named_tokens: Mapping[str, str],
    ) -> ChatTemplate | None:
        """Load `chat_template.jinja`, or else the default template in `tokenizer_config`."""
        path = model_directory / "chat_template.jinja"
        source = (
            path.read_text("utf-8-sig") if path.is_file() else tokenizer_config.get("chat_template")
        )
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        return cls(source, named_tokens) if source else None

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        """Render within the limits on size and operations, as a template may amplify its input."""
        reset_token = _operation_counter.set(count())
        try:
            return _join_limited(self._template.generate({**variables, "messages": messages}))
        except (TemplateError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
            message = f"was rejected by the model's chat template: {error}"
            raise InvalidRequest(message, field="prompt") from error
        finally:
            _operation_counter.reset(reset_token)


class _LimitedEnvironment(ImmutableSandboxedEnvironment):
    """A sandbox that also limits the number of operations and the size of their results."""

    intercepted_binops = frozenset({"+", "*"})

    def getattr(self, obj: Any, attribute: str) -> Any:
        _count_operation()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _count_operation()
        return super().getitem(obj, argument)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _count_operation()
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        match operator, left, right:
            case ("*", Sized() as items, int(factor)) | ("*", int(factor), Sized() as items):
                _check_length(len(items) * factor)
            case "+", str(), str():
                _check_length(len(left) + len(right))
        return super().call_binop(context, operator, left, right)


def _count_operation() -> None:
    # There is no counter while Jinja folds constants at compile time.
    if (counter := _operation_counter.get(None)) and next(counter) > MAX_TEMPLATE_OPERATIONS:
        raise TemplateError(f"rendering takes more than {MAX_TEMPLATE_OPERATIONS} operations")


def _check_length(character_count: int) -> None:
    if character_count > MAX_RENDERED_CHARACTERS:
        raise TemplateError(f"it renders to more than {MAX_RENDERED_CHARACTERS} characters")


def _join_limited(chunks: Iterable[str]) -> str:
    accepted_chunks, character_count = [], 0
    for chunk in chunks:
        _check_length(character_count := character_count + len(chunk))
        accepted_chunks.append(chunk)
    return "".join(accepted_chunks)


class _GenerationTag(Extension):
    """Renders the body of `{% generation %}`, a tag that only marks assistant text for training."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _serialize_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Replace Jinja's `tojson` filter, which escapes HTML characters."""
    # Unlike `json.dumps`, `iterencode` is incremental, so other threads run between chunks.
    return _join_limited(json.JSONEncoder(ensure_ascii=ensure_ascii, **options).iterencode(value))


def _raise_template_error(message: str) -> NoReturn:
    raise TemplateError(message)


_ENVIRONMENT = _LimitedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
)
_ENVIRONMENT.filters["tojson"] = _serialize_json
_ENVIRONMENT.globals["raise_exception"] = _raise_template_error
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
