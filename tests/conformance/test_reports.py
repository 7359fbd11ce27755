"""The terminal, HTML and JUnit reports, and baselines."""

import json
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.backends.fake_backends import Vllm

INJECTION_TEXT = "<script>alert(1)</script>[red]:smile:{{ 7*7 }}]]>\x1b[2J\x00\u202e"
ESCAPED_TEXT = r"<script>alert(1)</script>[red]:smile:{{ 7*7 }}]]>\x1b[2J\x00\u202e"


class ParsedHtml(HTMLParser):
    """The tags, URLs and text of an HTML document."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.urls, self.text = set(), set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls |= {value for key, value in attributes if key in ("href", "src")}

    def handle_data(self, data):
        self.text += data


async def test_outputs_and_names_are_escaped_in_every_report(run_conformance, start_backend):
    server = await start_backend(Vllm(INJECTION_TEXT))
    outputs = ("--html", "report.html", "--junit", "report.xml")
    run = await run_conformance(
        {"name": INJECTION_TEXT, "regex": "a"}, "--url", server.url, *outputs
    )
    assert run.results[INJECTION_TEXT]["example"] == INJECTION_TEXT
    assert f"  text      {ESCAPED_TEXT}" in run.stdout.splitlines()
    assert all(map(str.isprintable, run.stdout.splitlines()))

    page = ParsedHtml(Path("report.html").read_text())
    assert ("script" in page.tags, page.urls) == (False, {"#case-1-1"})
    assert page.text.count(ESCAPED_TEXT) == 3

    [test] = ElementTree.parse("report.xml").iter("testcase")
    assert test.get("name") == ESCAPED_TEXT
    assert f"text: {ESCAPED_TEXT}" in test.find("failure").text.splitlines()


async def test_junit_counts_failures_and_skips_rejections(run_conformance, start_backend):
    server = await start_backend(Vllm("yes"))
    only = ("--only", "choice/words", "--only", "regex/dot", "--only", "sampling/typical_p")
    await run_conformance("--url", server.url, *only, "--junit", "new/report.xml")
    [suite] = ElementTree.parse("new/report.xml").getroot()
    counts = {"tests": "3", "failures": "1", "errors": "0", "skipped": "1"}
    assert suite.attrib == {"name": "vllm"} | counts


@pytest.mark.parametrize(
    ("baseline_verdict", "output", "exit_code"),
    [
        ("violated", "maybe", 0),
        ("violated", "yes", 0),
        ("enforced", "maybe", 1),
        ("refused", "maybe", 1),
        (None, "maybe", 1),
        (None, "yes", 0),
    ],
)
async def test_baseline_fails_only_regressions(
    run_conformance, start_backend, baseline_verdict, output, exit_code
):
    verdicts = {"choice/words" if baseline_verdict else "another": baseline_verdict or "violated"}
    Path("baseline.json").write_text(json.dumps({"vllm": verdicts}), encoding="utf-8-sig")
    url = (await start_backend(Vllm(output))).url
    run = await run_conformance(
        "--url", url, "--only", "choice/words", "--baseline", "baseline.json"
    )
    assert (run.exit_code, run.result["baseline"]) == (exit_code, baseline_verdict)
    assert ("Better than the baseline: 1." in run.stdout) == (
        bool(baseline_verdict) and output == "yes"
    )


async def test_new_rejection_is_regression(run_conformance, start_backend):
    Path("baseline.json").write_text('{"vllm": {"sampling/typical_p": "enforced"}}')
    arguments = ("--url", (await start_backend(Vllm())).url, "--only", "sampling/typical_p")
    assert (await run_conformance(*arguments)).exit_code == 0
    assert (await run_conformance(*arguments, "--baseline", "baseline.json")).exit_code == 1


async def test_update_baseline_merges_verdicts(run_conformance, start_backend):
    arguments = (
        "--url",
        (await start_backend(Vllm("yes"))).url,
        "--baseline",
        "baseline.json",
        "--only",
    )
    for case in ("regex/dot", "choice/words"):
        assert (await run_conformance(*arguments, case, "--update-baseline")).exit_code == 0
    verdicts = {"choice/words": "enforced", "regex/dot": "violated"}
    assert json.loads(Path("baseline.json").read_text()) == {"vllm": verdicts}
    assert (await run_conformance(*arguments, "regex/dot")).exit_code == 0
    renamed = await run_conformance(*arguments, "regex/dot", "--name", "staging")
    assert (renamed.exit_code, "for vllm, but not for staging" in renamed.stderr) == (2, True)
