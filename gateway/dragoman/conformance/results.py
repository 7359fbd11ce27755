"""The results of a conformance run. A serialization alias is a field's name in the JSON report."""

from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated

from pydantic import Field, TypeAdapter

from dragoman import __version__


class Verdict(StrEnum):
    """The classification of a case's result, in order of increasing severity."""

    ENFORCED = "enforced"
    TRUNCATED = "cut-short"
    """Inconclusive: no output finished, or the precondition of a sampling check failed."""
    REJECTED = "refused"
    ERRORED = "errored"
    VIOLATED = "violated"

    @property
    def severity(self) -> int:
        """The index in the enum, so 0 for ENFORCED."""
        return list(Verdict).index(self)

    @property
    def label(self) -> str:
        return "silently violated" if self is Verdict.VIOLATED else self.replace("-", " ")


@dataclass(slots=True)
class CaseResult:
    """The verdict of one case on one target, with its evidence."""

    verdict: Verdict
    detail: str = ""
    example: str | None = None
    """The shortest output or instance that has this verdict."""
    curl_command: Annotated[str | None, Field(serialization_alias="curl")] = None
    warnings: Annotated[list[str], Field(serialization_alias="remarks")] = field(
        default_factory=list
    )
    notes: Annotated[list[str], Field(exclude=True)] = field(default_factory=list)
    """The `warnings` about the case's schemas, which the terminal shows even if it passes."""
    guarded: list[str] = field(default_factory=list)
    """Compiler only: the keywords that guards enforce because token masks cannot."""
    unenforced: dict[str, list[str]] = field(default_factory=dict)
    """Compiler only: by profile, the keywords that the gateway must verify after generation."""
    is_failure: Annotated[bool, Field(serialization_alias="fails")] = False
    baseline: Verdict | None = None


@dataclass(slots=True)
class TargetResults:
    """The results of one target, which is a server or the compiler, by case name."""

    name: str
    description: str
    results: Annotated[dict[str, CaseResult], Field(serialization_alias="outcomes")] = field(
        default_factory=dict
    )

    @property
    def verdict_counts(self) -> dict[Verdict, int]:
        counts = Counter(result.verdict for result in self.results.values())
        return {verdict: counts[verdict] for verdict in Verdict}

    @property
    def unenforced_counts(self) -> dict[str, Counter[str]]:
        """By profile, the number of cases for each unenforced keyword.

        Profiles with equal counts share one entry, whose key lists their names.
        """
        by_profile: dict[str, Counter[str]] = {}
        for result in self.results.values():
            for profile, keywords in result.unenforced.items():
                by_profile.setdefault(profile, Counter()).update(keywords)
        groups = (
            [profile for profile in by_profile if by_profile[profile] == counts]
            for counts in by_profile.values()
        )
        return {", ".join(group): by_profile[group[0]] for group in groups}


@dataclass(slots=True)
class Report:
    """The results of a run. Every target has the same cases."""

    targets: Annotated[list[TargetResults], Field(serialization_alias="subjects")]
    seed: int
    version: str = __version__

    @property
    def results_by_case(self) -> dict[str, list[CaseResult]]:
        """By case name, one result for each of `targets`."""
        names = self.targets[0].results
        return {name: [target.results[name] for target in self.targets] for name in names}

    @property
    def failure_count(self) -> int:
        return sum(result.is_failure for row in self.results_by_case.values() for result in row)


REPORT_ADAPTER = TypeAdapter(Report)
