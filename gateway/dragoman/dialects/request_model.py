"""The pydantic base classes of request bodies, and the handling of unknown fields.

Each declared field has a policy from `field_policies.py`. A field with no annotation maps to the
setting that has its name. A null value is treated as absent.
"""

from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from functools import cache, lru_cache
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dragoman.contract.errors import InvalidRequest, RequestTooLarge
from dragoman.contract.events import Note
from dragoman.dialects.field_policies import FieldPolicy, IgnoredSilently, MapsTo, MapsToIfTruthy
from dragoman.dialects.request_builder import RequestBuilder
from dragoman.dialects.request_settings import RequestSettings
from dragoman.dialects.validation_errors import format_validation_error
from dragoman.grammar.compiler import Constraint

MAX_UNKNOWN_FIELDS = 128
MAX_JSON_VALUES = 300_000
_VALUE_DELIMITERS = b",", b"[", b"{"
# With a lower similarity, fields of other servers (`min_new_tokens`, `top_a`) count as typos.
_MIN_TYPO_SIMILARITY = 0.87
_DROPPED_MESSAGE = "is dropped by this gateway's configuration"

StringList = Annotated[list[str], Field(fail_fast=True)]


class WireModel(BaseModel):
    """A JSON object that is converted as a unit, such as a message. Unknown keys are ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """Validate the JSON text `body`, which may start with a UTF-8 byte order mark."""
        body = body.removeprefix(b"\xef\xbb\xbf")
        if len(body) > MAX_JSON_VALUES and _has_too_many_values(body):
            raise RequestTooLarge(f"the body may hold at most {MAX_JSON_VALUES} JSON values")
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            raise format_validation_error(error, body) from error


def _has_too_many_values(body: bytes) -> bool:
    """Estimate the number of JSON values by counting `,`, `[` and `{` outside strings.

    Parsing holds the GIL, and its time depends more on the values than on the bytes.
    """
    if sum(map(body.count, _VALUE_DELIMITERS)) <= MAX_JSON_VALUES:
        return False
    without_escapes = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    outside_strings = b"".join(without_escapes.split(b'"', 4 * MAX_JSON_VALUES)[::2])
    return sum(map(outside_strings.count, _VALUE_DELIMITERS)) > MAX_JSON_VALUES


class _DeclaredField(NamedTuple):
    key: str
    """The key in JSON: the field's alias, or else its attribute name."""
    policy: FieldPolicy
    group_type: type[FieldGroup] | None
    """Set for a nested group, whose own fields' policies apply instead of `policy`."""


class FieldGroup(WireModel):
    """A JSON object in which each declared key has a policy and each unknown key is reported."""

    model_config = ConfigDict(extra="allow")

    @classmethod
    def get_field_keys(cls) -> set[str]:
        """Return the JSON keys of the declared fields."""
        return {field.key for field in cls._get_declared_fields().values()}

    @classmethod
    def iter_field_policies(cls, prefix: str = "") -> Iterator[tuple[str, FieldPolicy]]:
        """Yield each field's dotted path and policy, with the fields of nested groups last."""
        declared_fields = cls._get_declared_fields().values()
        for key, policy, group_type in declared_fields:
            if not group_type:
                yield prefix + key, policy
        for key, _, group_type in declared_fields:
            if group_type:
                yield from group_type.iter_field_policies(f"{prefix}{key}.")

    def apply_field_policies(
        self, builder: RequestBuilder, drop_fields: Collection[str], prefix: str = ""
    ) -> list[str]:
        """Apply each field that is not in `drop_fields`, and return the unknown fields' paths."""
        extra_fields = self.__pydantic_extra__ or {}
        if len(extra_fields) > MAX_UNKNOWN_FIELDS:
            limit = f"at most {MAX_UNKNOWN_FIELDS} unknown fields"
            raise InvalidRequest(f"an object may have {limit}, got {len(extra_fields)}")
        declared_fields, values = self._get_declared_fields(), self.__dict__
        unknown_paths: list[str] = []
        for name in sorted(self.__pydantic_fields_set__):
            # Both branches run if an unknown key equals the attribute name of an aliased field.
            if extra_fields.get(name) is not None:
                if prefix + name in drop_fields:
                    builder.notes.append(Note(prefix + name, _DROPPED_MESSAGE))
                else:
                    unknown_paths.append(prefix + name)
            if (value := values.get(name)) is not None:
                key, policy, group_type = declared_fields[name]
                wire_name = prefix + key
                if wire_name in drop_fields:
                    field = type(self).model_fields[name]
                    if field.is_required():
                        raise InvalidRequest(
                            f"is required, but {_DROPPED_MESSAGE}", field=wire_name
                        )
                    # Routes and cross-field rules read some fields from the model itself.
                    values[name] = field.get_default(call_default_factory=True)
                    builder.notes.append(Note(wire_name, _DROPPED_MESSAGE))
                elif group_type:
                    group: FieldGroup = value
                    unknown_paths += group.apply_field_policies(
                        builder, drop_fields, f"{wire_name}."
                    )
                else:
                    try:
                        policy.apply_value(builder, value, wire_name)
                    except ValueError as error:
                        raise InvalidRequest(str(error), field=wire_name) from error
        return unknown_paths

    @classmethod
    @cache
    def _get_declared_fields(cls) -> Mapping[str, _DeclaredField]:
        """Return the declared fields by attribute name."""
        declared_fields = {}
        for name, field in cls.model_fields.items():
            policies = [item for item in field.metadata if isinstance(item, FieldPolicy)]
            group_types = [
                member
                for member in (field.annotation, *get_args(field.annotation))
                if isinstance(member, type) and issubclass(member, FieldGroup)
            ]
            declared_fields[name] = _DeclaredField(
                field.alias or name,
                policies[0] if policies else MapsTo(name),
                group_types[0] if group_types else None,
            )
        return declared_fields


class DragomanOptions(FieldGroup):
    """Dragoman's own options, which are the same in every dialect."""

    strict: bool | None = None
    on_length: Literal["cut", "close"] | None = None
    show_schema: bool | None = None


class RequestModel(FieldGroup):
    """The body of a POST route."""

    defaults: ClassVar[RequestSettings] = RequestSettings()
    """The settings of an empty request. Their class defines the targets that policies may name."""
    rejects_unknown_fields: ClassVar[bool] = False
    """Whether an unknown field is an error. If not, it gets a note."""

    model: Annotated[str | None, MapsToIfTruthy("model")] = None
    stream: bool | None = None
    dragoman: DragomanOptions | None = None

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        """Fail at import if a field maps to an unknown setting, whose value nothing would read."""
        super().__pydantic_init_subclass__(**kwargs)
        for path, policy in cls.iter_field_policies():
            if isinstance(policy, MapsTo) and policy.target not in vars(cls.defaults):
                raise TypeError(
                    f"{cls.__name__}: `{path}` maps to `{policy.target}`, "
                    f"which is not a field of {type(cls.defaults).__name__}"
                )

    def create_builder(self, drop_fields: Collection[str] = ()) -> RequestBuilder:
        """Apply the field policies, handle unknown fields, and then apply the cross-field rules."""
        builder = RequestBuilder(self.defaults, self._get_default_wire_names())
        for path in self.apply_field_policies(builder, drop_fields):
            path = path[:100]
            if suggestion := self._suggest_field_name(path):
                raise InvalidRequest(f"is not a field; did you mean `{suggestion}`?", field=path)
            if self.rejects_unknown_fields or path.startswith("dragoman."):
                raise InvalidRequest("is not a known field", field=path)
            builder.notes.append(Note(path, "is not a known field, and is ignored"))
        self.apply_cross_field_rules(builder)
        return builder

    def collect_constraints(self) -> dict[str, Constraint]:
        """Return the constraints by wire name, skipping unknown fields and cross-field rules."""
        builder = RequestBuilder(self.defaults, {})
        self.apply_field_policies(builder, drop_fields=())
        return builder.constraints

    def apply_cross_field_rules(self, builder: RequestBuilder[Any]) -> None:
        """Validate and derive the settings that depend on several fields.

        An override annotates `builder` with the class of its `defaults`.
        """

    def get_model_name(self) -> str | None:
        return self.model

    @classmethod
    @cache
    def _get_default_wire_names(cls) -> Mapping[str, str]:
        """Map each setting to the first declared field that sets it."""
        policies = reversed(list(cls.iter_field_policies()))
        return {policy.target: path for path, policy in policies if isinstance(policy, MapsTo)}

    @classmethod
    @lru_cache(1024)
    def _suggest_field_name(cls, path: str) -> str | None:
        """Return the declared field that `path` misspells or puts in the wrong object."""
        parent, _, key = path.rpartition(".")
        paths_by_key = cls._index_paths_by_key(parent)
        matches = get_close_matches(key.lower(), paths_by_key, n=1, cutoff=_MIN_TYPO_SIMILARITY)
        return paths_by_key[matches[0]] if matches else None

    @classmethod
    @lru_cache(64)
    def _index_paths_by_key(cls, parent: str) -> Mapping[str, str]:
        """Index the paths by their last key in lowercase, preferring those in `parent`."""
        paths = [
            path
            for path, policy in cls.iter_field_policies()
            if not isinstance(policy, IgnoredSilently)
        ]
        paths += [path.partition(".")[0] for path in paths if "." in path]
        paths.sort(key=lambda path: path.rpartition(".")[0] == parent)
        return {path.rpartition(".")[2].lower(): path for path in paths}
