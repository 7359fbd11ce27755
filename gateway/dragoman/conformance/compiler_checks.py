"""Tests the compiler without a server: a case must compile, and match its instances' labels."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from dragoman.backends.adapters.endpoint import EndpointCapabilities
from dragoman.backends.translation.constraint_encoding import encode_constraint
from dragoman.conformance.case import Case, Instance, ToolCallConstraint
from dragoman.conformance.instance_generator import generate_instances
from dragoman.conformance.results import CaseResult, Verdict
from dragoman.conformance.validators import ValidatorError, create_validator
from dragoman.contract.errors import InvalidRequest
from dragoman.contract.generation import Generation
from dragoman.contract.grammar_spec import GrammarSpec
from dragoman.contract.prompt import ChatPrompt
from dragoman.grammar.compiler import Constraint, compile_constraint
from dragoman.grammar.json_schema.compiler import get_guard_pointers, get_schema_notes
from dragoman.grammar.runtime.verifier import find_matcher_violations
from dragoman.sandbox.service import ConstraintService

ENTIRE_CONSTRAINT = "all of it"
"""The entry in `CaseResult.unenforced` for a profile that cannot enforce a constraint at all."""


@dataclass(slots=True)
class CompileResult:
    """The compiled grammars of a case, and the instances on which they contradict the label."""

    compile_error: str | None = None
    specs: list[GrammarSpec] = field(default_factory=list)
    """One grammar, or one for each function of a ToolCallConstraint."""
    false_accepts: list[str] = field(default_factory=list)
    false_rejects: list[str] = field(default_factory=list)

    @property
    def guarded_keywords(self) -> list[str]:
        pointers = (pointer for spec in self.specs for pointer in get_guard_pointers(spec))
        return sorted({pointer.rpartition("/")[2] for pointer in pointers})


def compile_and_match(case: Case) -> CompileResult:
    """Compile `case` and run its instances through the Matcher. Labels are taken as correct."""
    compiled = CompileResult()
    try:
        for constraint, instances in _list_constraints(case):
            compiled.specs.append(spec := compile_constraint(constraint))
            violations = find_matcher_violations(spec, [instance.text for instance in instances])
            for instance, violation in zip(instances, violations, strict=True):
                if instance.is_valid != (violation is None):
                    mismatches = (
                        compiled.false_rejects if instance.is_valid else compiled.false_accepts
                    )
                    mismatches.append(instance.text)
    except InvalidRequest as error:
        return CompileResult(str(error))
    return compiled


def list_schema_notes(case: Case) -> list[str]:
    """Return the notes that a gateway would send about the schemas of `case`."""
    if isinstance(case.constraint, Constraint):
        constraints = {"the constraint": case.constraint}
    else:
        constraints = {
            f"`{function.name}`": function.arguments_constraint
            for function in case.constraint.functions
        }
    notes = []
    for subject, constraint in constraints.items():
        with suppress(InvalidRequest):
            spec = compile_constraint(constraint)
            notes += [f"{subject} {note}" for note in get_schema_notes(spec)]
    return notes


def _list_constraints(case: Case) -> list[tuple[Constraint, tuple[Instance, ...]]]:
    """Return each constraint of `case` with its instances, which are generated if it has none."""
    if isinstance(case.constraint, Constraint):
        return [(case.constraint, case.instances or generate_instances(case.constraint))]
    return [
        (function.arguments_constraint, generate_instances(function.arguments_constraint))
        for function in case.constraint.functions
    ]


async def run_compiler_case(
    case: Case, endpoints: Mapping[str, EndpointCapabilities]
) -> CaseResult:
    compiled = await asyncio.to_thread(compile_and_match, case)
    if compiled.compile_error:
        return CaseResult(Verdict.REJECTED, compiled.compile_error)
    result = _make_result(case, compiled)
    result.guarded = compiled.guarded_keywords
    generation = _build_generation(case, compiled.specs)
    constraints = ConstraintService()
    for profile, endpoint in endpoints.items():
        encoded = await encode_constraint(generation, endpoint, constraints)
        if (
            unenforced := list(dict.fromkeys(encoded.unenforced))
            if encoded
            else [ENTIRE_CONSTRAINT]
        ):
            result.unenforced[profile] = unenforced
    return result


def _make_result(case: Case, compiled: CompileResult) -> CaseResult:
    false_accepts = _drop_mislabelled(case, compiled.false_accepts, label=False)
    false_rejects = _drop_mislabelled(case, compiled.false_rejects, label=True)
    mislabelled_count = len(compiled.false_accepts + compiled.false_rejects) - len(
        false_accepts + false_rejects
    )
    warnings = (
        [f"labels that the validators contradict: {mislabelled_count}"] if mislabelled_count else []
    )
    if false_accepts:
        detail = f"invalid instances accepted: {len(false_accepts)}"
        return CaseResult(Verdict.VIOLATED, detail, min(false_accepts, key=len), warnings=warnings)
    if false_rejects:
        shortest = min(false_rejects, key=len)
        detail = f"valid instances rejected: {len(false_rejects)}"
        return CaseResult(Verdict.REJECTED, detail, shortest, warnings=warnings)
    return CaseResult(Verdict.ENFORCED, warnings=warnings)


def _drop_mislabelled(case: Case, texts: list[str], label: bool) -> list[str]:
    """Return `texts` without those whose `label` both JSON Schema validators contradict."""
    if texts and isinstance(case.constraint, Constraint) and case.constraint.kind == "json":
        with suppress(ValidatorError):
            validator = create_validator(case.constraint)
            return [
                text
                for text in texts
                if (validator.find_violation(text) is None) == label
                or validator.find_disagreement(text)
            ]
    return texts


def _build_generation(case: Case, specs: list[GrammarSpec]) -> Generation:
    if not isinstance(constraint := case.constraint, ToolCallConstraint):
        return Generation(prompt=ChatPrompt(()), grammar=specs[0])
    return constraint.apply_to_generation(Generation(prompt=ChatPrompt(())), specs)
