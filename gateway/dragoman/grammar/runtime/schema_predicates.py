"""The guards of one JSON Schema that need a validator, as plain data that can be pickled."""

import pickle
from functools import cached_property, lru_cache

from jsonschema_rs import Validator

from dragoman.grammar.ir.supervisor import check_limits, run_in_worker
from dragoman.grammar.json_schema.resolved_schema import ResolvedSchema, build_validator
from dragoman.grammar.json_schema.subschema import Conjunction, Subschema, to_plain_data
from dragoman.grammar.json_schema.values import parse_json
from dragoman.grammar.runtime.inline_validation import plan_subschema_validation


class SchemaPredicates:
    """Validates the text that a rule matched: inline if provably cheap, otherwise in a worker.

    All rules share one schema, with a property for each, so definitions are bundled only once.
    """

    def __init__(self, resolved_schema: ResolvedSchema, schemas: dict[str, Conjunction]) -> None:
        properties = {rule: Subschema({"allOf": list(schemas[rule])}) for rule in schemas}
        root = Subschema({"properties": properties})
        self._pickled_schema = pickle.dumps(to_plain_data(resolved_schema.bundle_definitions(root)))
        self._plan = plan_subschema_validation(resolved_schema, root)
        self.size_bytes = self._plan.size_bytes if self._plan else 0
        """An upper estimate of the inline validator's memory."""

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_inline_validator"}

    def is_valid(self, rule: str, text: bytes) -> bool:
        check_limits()
        if self._plan and self._plan.is_cheap(text.decode(errors="replace")):
            return _validate_text(self._inline_validator, rule, text)
        return run_in_worker(_validate_without_limits, self._pickled_schema, rule, text)

    @cached_property
    def _inline_validator(self) -> Validator:
        assert self._plan
        return self._plan.build_validator().validator


def _validate_without_limits(pickled_schema: bytes, rule: str, text: bytes) -> bool:
    return _validate_text(_get_validator(pickled_schema), rule, text)


@lru_cache(maxsize=16)
def _get_validator(pickled_schema: bytes) -> Validator:
    return build_validator(pickle.loads(pickled_schema))


def _validate_text(validator: Validator, rule: str, text: bytes) -> bool:
    try:
        return validator.is_valid({rule: parse_json(text.decode())})
    except ValueError:
        return False
