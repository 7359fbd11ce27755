"""The terminal report."""

import sys
from collections import Counter
from io import TextIOWrapper
from typing import cast

from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.table import Table
from rich.text import Text

from dragoman.conformance.reports import describe_result, escape_unprintable, format_summary
from dragoman.conformance.results import CaseResult, Report, TargetResults, Verdict

LOG_WIDTH = 160
MAX_ROWS = 150
MAX_DETAILED_FAILURES = 20
MAX_KEYWORDS = 20
MAX_NOTES = 50

_STYLES = {
    Verdict.ENFORCED: "green",
    Verdict.TRUNCATED: "yellow",
    Verdict.REJECTED: "cyan",
    Verdict.ERRORED: "magenta",
    Verdict.VIOLATED: "bold red",
}


def print_report(report: Report) -> None:
    cast(TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = LOG_WIDTH
    for target in report.targets:
        console.print(escape_unprintable(f"{target.name}: {target.description}"), soft_wrap=True)
    console.print(_build_verdict_table(report))
    for target in report.targets:
        if target.unenforced_counts:
            console.print(_build_unenforced_table(target))
    _print_notes(console, report)
    failures = [
        (case_name, target.name, result)
        for target in report.targets
        for case_name, result in target.results.items()
        if result.is_failure
    ]
    failures.sort(key=lambda failure: -failure[2].verdict.severity)
    for case_name, target_name, result in failures[:MAX_DETAILED_FAILURES]:
        heading = escape_unprintable(f"{case_name} on {target_name}: ")
        console.print(Text.assemble(heading, _style_verdict(result)))
        for label, line in describe_result(result):
            console.print(f"  {label:<10}{line}", soft_wrap=True)
        console.print()
    if len(failures) > MAX_DETAILED_FAILURES:
        omitted_count = len(failures) - MAX_DETAILED_FAILURES
        console.print(f"Use --html or --json for details of the other {omitted_count} failures.")
    console.print(format_summary(report), style="bold red" if failures else "bold green")


def _print_notes(console: Console, report: Report) -> None:
    """Print the notes about schemas, which are the same for every target."""
    results = report.targets[0].results
    lines = [f"{name}: {note}" for name, result in results.items() for note in result.notes]
    for line in lines[:MAX_NOTES]:
        console.print(escape_unprintable(line), style="yellow", soft_wrap=True)
    if len(lines) > MAX_NOTES:
        console.print(f"Use --html or --json for the other {len(lines) - MAX_NOTES} notes.")


def _build_verdict_table(report: Report) -> Table:
    """Build the table of verdicts. Past MAX_ROWS, keep only the most severe rows."""
    rows = list(report.results_by_case.items())
    if len(rows) > MAX_ROWS:
        rows = [row for row in rows if any(result.verdict.severity for result in row[1])]
        rows.sort(key=lambda row: -max(result.verdict.severity for result in row[1]))
        rows = rows[:MAX_ROWS]
    guarded = [result.guarded for result in report.targets[0].results.values() if result.guarded]
    names = [target.name for target in report.targets]
    table = _create_table("case", *names, *["guarded keywords"] * bool(guarded))
    for case_name, results in rows:
        guard_cells = [escape_unprintable(", ".join(results[0].guarded))] if guarded else []
        table.add_row(escape_unprintable(case_name), *map(_style_verdict, results), *guard_cells)
    if omitted_count := len(report.targets[0].results) - len(rows):
        table.add_row(f"and {omitted_count} more")
    table.add_row()
    for verdict in Verdict:
        counts = [str(target.verdict_counts[verdict]) for target in report.targets]
        counts += [str(len(guarded))] if guarded and verdict is Verdict.ENFORCED else []
        table.add_row(Text(verdict.label, _STYLES[verdict]), *counts)
    return table


def _build_unenforced_table(target: TargetResults) -> Table:
    table = _create_table("profile", "would not enforce (cases)")
    for profiles, counts in target.unenforced_counts.items():
        table.add_row(profiles, escape_unprintable(_format_counts(counts)))
    return table


def _format_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{keyword} ({count})" for keyword, count in counts.most_common(MAX_KEYWORDS))


def _create_table(*headings: str) -> Table:
    table = Table(box=SIMPLE_HEAD, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    return table


def _style_verdict(result: CaseResult) -> Text:
    label = "VIOLATED" if result.verdict is Verdict.VIOLATED else result.verdict.label
    return Text(label, _STYLES[result.verdict])
