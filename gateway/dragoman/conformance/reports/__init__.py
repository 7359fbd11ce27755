"""The JSON report, and formatting that the other reports share.

Text from servers and case files is untrusted, so every format escapes it.
"""

import json
from collections.abc import Iterator

from dragoman.conformance.results import REPORT_ADAPTER, CaseResult, Report, Verdict

MAX_DISPLAY_CHARACTERS = 600


def render_json(report: Report) -> str:
    document = REPORT_ADAPTER.dump_python(report, by_alias=True)
    for entry, target in zip(document["subjects"], report.targets, strict=True):
        entry["totals"] = target.verdict_counts
    return json.dumps({"failures": report.failure_count} | document, indent=2)


def escape_unprintable(text: str) -> str:
    """Return one line, escaping the characters that terminals interpret or XML forbids."""
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in text
    )


def describe_result(result: CaseResult) -> Iterator[tuple[str, str]]:
    """Yield a label and a printable line for each field of `result` that is set."""
    if result.detail:
        yield "detail", _format_excerpt(result.detail)
    if result.example is not None:
        yield "text", _format_excerpt(result.example) or "(empty)"
    if result.baseline and result.baseline != result.verdict:
        yield "baseline", result.baseline.label
    for warning in result.warnings:
        yield "note", _format_excerpt(warning)
    if result.guarded:
        yield "guarded", _format_excerpt(", ".join(result.guarded))
    if result.curl_command:
        yield "curl", result.curl_command


def format_summary(report: Report) -> str:
    results = [result for row in report.results_by_case.values() for result in row]
    improved_count = sum(
        result.baseline is not None and result.verdict.severity < result.baseline.severity
        for result in results
    )
    truncated_count = sum(result.verdict is Verdict.TRUNCATED for result in results)
    sentences = [
        f"Failed: {report.failure_count} of {len(results)}." if report.failure_count else "Passed.",
        f"Inconclusive (cut short): {truncated_count}." if truncated_count else "",
        f"Better than the baseline: {improved_count}." if improved_count else "",
    ]
    return " ".join(filter(None, sentences))


def _format_excerpt(text: str) -> str:
    ellipsis = "..." if len(text) > MAX_DISPLAY_CHARACTERS else ""
    return escape_unprintable(text[:MAX_DISPLAY_CHARACTERS]) + ellipsis
