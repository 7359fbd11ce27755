"""The JUnit XML report. A case that is neither enforced nor a failure is marked as skipped."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from dragoman.conformance.reports import describe_result, escape_unprintable
from dragoman.conformance.results import CaseResult, Report, Verdict

_TAGS_BY_COUNT_ATTRIBUTE = {
    "tests": "testcase",
    "failures": "failure",
    "errors": "error",
    "skipped": "skipped",
}


def render_junit(report: Report) -> str:
    root = Element("testsuites", name="dragoman conformance")
    for target in report.targets:
        suite = SubElement(root, "testsuite", name=target.name)
        for case_name, result in target.results.items():
            testcase = SubElement(
                suite, "testcase", classname=target.name, name=escape_unprintable(case_name)
            )
            if result.verdict is not Verdict.ENFORCED:
                entry = SubElement(testcase, _select_tag(result), message=result.verdict.label)
                entry.text = "\n".join(
                    f"{label}: {line}" for label, line in describe_result(result)
                )
    for group in (root, *root):
        for attribute, tag in _TAGS_BY_COUNT_ATTRIBUTE.items():
            group.set(attribute, str(len(group.findall(f".//{tag}"))))
    indent(root)
    return tostring(root, "unicode")


def _select_tag(result: CaseResult) -> str:
    if not result.is_failure:
        return "skipped"
    return "error" if result.verdict is Verdict.ERRORED else "failure"
