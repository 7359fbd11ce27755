"""The entry point of the JSON Schema compiler."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from pydantic_core import to_json

from dragoman.contract.errors import InvalidConstraint
from dragoman.contract.grammar_spec import GrammarSpec, JsonLayout, JsonSchemaNode, Schema
from dragoman.grammar.ir import walk_spec
from dragoman.grammar.ir.budget import BudgetExceeded
from dragoman.grammar.json_schema.additional_properties import disable_additional_properties
from dragoman.grammar.json_schema.lark_printer import print_lark_rules
from dragoman.grammar.json_schema.lowering import LoweredSchema
from dragoman.grammar.json_schema.resolved_schema import ResolvedSchema
from dragoman.grammar.json_schema.satisfiability import SchemaSolver
from dragoman.grammar.json_schema.values import compute_nesting_depth

MAX_SCHEMA_BYTES = 2 << 20
MAX_SCHEMA_DEPTH = 100


def compile_schema(
    schema: Schema, layout: JsonLayout | None = None, *, closed: bool = False
) -> JsonSchemaNode:
    """Return the grammar node for `schema`. `closed` applies `disable_additional_properties`.

    The node holds `ResolvedSchema.standard_schema`, so that every backend reads it alike.
    Raise InvalidConstraint if the schema is malformed, exceeds a limit or is proven unsatisfiable.
    """
    if len(schema_json := to_json(schema)) > MAX_SCHEMA_BYTES:
        raise InvalidConstraint(
            f"may have at most {MAX_SCHEMA_BYTES} bytes, got {len(schema_json)}"
        )
    if (
        schema_json.count(b"{") + schema_json.count(b"[") > MAX_SCHEMA_DEPTH
        and (depth := compute_nesting_depth(schema)) > MAX_SCHEMA_DEPTH
    ):
        raise InvalidConstraint(f"may nest at most {MAX_SCHEMA_DEPTH} levels deep, got {depth}")
    with _translate_limit_errors():
        resolved_schema = ResolvedSchema(schema)
        if closed:
            notes = resolved_schema.notes
            resolved_schema = ResolvedSchema(disable_additional_properties(resolved_schema))
            resolved_schema.notes = notes
    node = JsonSchemaNode(resolved_schema.standard_schema, layout or JsonLayout())
    _get_compiled_schema(node, resolved_schema)
    return node


def lower_schema(node: JsonSchemaNode) -> LoweredSchema:
    compiled = _get_compiled_schema(node)
    if compiled.lowered_schema is None:
        compiled.run_lowering()
    assert compiled.lowered_schema
    return compiled.lowered_schema


def schema_to_lark(node: JsonSchemaNode, rule_name: str) -> str:
    """Return Lark text that defines `rule_name`, and auxiliary rules with it as their prefix."""
    return print_lark_rules(lower_schema(node).spec, rule_name)


def get_resolved_schema(node: JsonSchemaNode) -> ResolvedSchema:
    return _get_compiled_schema(node).solver.resolved_schema


def get_schema_notes(spec: GrammarSpec) -> tuple[str, ...]:
    """Return what the client should be told about the schemas in `spec`."""
    nodes = (node for node in walk_spec(spec) if isinstance(node, JsonSchemaNode))
    return tuple(dict.fromkeys(*get_resolved_schema(node).notes for node in nodes))


def get_guard_pointers(spec: GrammarSpec) -> list[str]:
    """Return the JSON Pointers of the keywords that token masks alone do not enforce."""
    guard_lists = (
        lower_schema(node).guards for node in walk_spec(spec) if isinstance(node, JsonSchemaNode)
    )
    return list(dict.fromkeys(guard.pointer for guards in guard_lists for guard in guards))


class _CompiledSchema:
    """The passes of one schema. Lowering is lazy: the gateway often needs only satisfiability."""

    def __init__(self, node: JsonSchemaNode, resolved_schema: ResolvedSchema | None) -> None:
        self._layout, self._declared_keys_only = node.layout, node.declared_keys_only
        self.lowered_schema: LoweredSchema | None = None
        self._lock = threading.Lock()
        with _translate_limit_errors():
            self.solver = solver = SchemaSolver(resolved_schema or ResolvedSchema(node.schema))
            if not solver.is_satisfiable(solver.root):
                raise InvalidConstraint(
                    f"cannot be satisfied {solver.explain_unsatisfiability(solver.root)}"
                )

    def run_lowering(self) -> None:
        """Set `lowered_schema`. If a limit is exceeded, retry with guards instead of expansion."""
        lower = partial(
            LoweredSchema, layout=self._layout, declared_keys_only=self._declared_keys_only
        )
        with self._lock, _translate_limit_errors():
            try:
                self.lowered_schema = self.lowered_schema or lower(self.solver)
            except BudgetExceeded, RecursionError:
                self.solver = SchemaSolver(self.solver.resolved_schema, max_expansion_steps=0)
                self.lowered_schema = lower(self.solver)


def _get_compiled_schema(
    node: JsonSchemaNode, resolved_schema: ResolvedSchema | None = None
) -> _CompiledSchema:
    """Return the compiled form of `node`, which is memoized on the node and freed with it."""
    memo: dict[str, _CompiledSchema] = vars(node)
    return memo.get("compiled") or memo.setdefault(
        "compiled", _CompiledSchema(node, resolved_schema)
    )


@contextmanager
def _translate_limit_errors() -> Iterator[None]:
    try:
        yield
    except BudgetExceeded as error:
        raise InvalidConstraint("has too many combinations of subschemas to enforce") from error
    except RecursionError as error:
        raise InvalidConstraint("has required values or applicators nested too deeply") from error
