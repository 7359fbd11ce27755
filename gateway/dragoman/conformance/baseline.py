"""Baseline files of accepted verdicts, and the rule for which results fail a run."""

import json
from collections.abc import Collection
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from dragoman.conformance.case import SetupError
from dragoman.conformance.results import Report, Verdict

Baseline = dict[str, dict[str, Verdict]]
"""Maps a target name, then a case name, to the accepted verdict."""

_BASELINE_ADAPTER = TypeAdapter(Baseline)


def read_baseline(path: Path) -> Baseline:
    try:
        return _BASELINE_ADAPTER.validate_python(json.loads(path.read_bytes()))
    except FileNotFoundError:
        raise SetupError(f"{path}: no such file; --update-baseline creates it") from None
    except ValidationError as error:
        first_error = error.errors()[0]
        location = "".join(f"{key}: " for key in first_error["loc"])
        raise SetupError(f"{path}: invalid baseline: {location}{first_error['msg']}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise SetupError(f"{path}: invalid baseline: {error}") from None


def merge_baseline(baseline: Baseline, report: Report) -> Baseline:
    """Return `baseline` updated with the verdicts in `report`. Other entries are kept."""
    return baseline | {
        target.name: baseline.get(target.name, {})
        | {case_name: result.verdict for case_name, result in target.results.items()}
        for target in report.targets
    }


def mark_failures(
    report: Report, failing_verdicts: Collection[Verdict], baseline: Baseline
) -> None:
    """Set `is_failure` and `baseline` on every result in `report`.

    A case that `baseline` lists fails only if its verdict is more severe than the accepted one.
    A new rejection is then a regression even if REJECTED is not in `failing_verdicts`.
    """
    regression_verdicts = {*failing_verdicts, Verdict.REJECTED}
    for target in report.targets:
        for case_name, result in target.results.items():
            result.baseline = baseline.get(target.name, {}).get(case_name)
            if result.baseline is None:
                result.is_failure = result.verdict in failing_verdicts
            else:
                is_worse = result.verdict.severity > result.baseline.severity
                result.is_failure = is_worse and result.verdict in regression_verdicts
