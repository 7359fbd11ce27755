"""The HTML report: one page with no scripts and no external resources."""

from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from dragoman.conformance.reports import describe_result, escape_unprintable, format_summary
from dragoman.conformance.results import Report, Verdict


def render_html(report: Report) -> str:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "escape_unprintable": escape_unprintable,
        "describe_result": describe_result,
    }
    template = environment.from_string(
        files(__package__).joinpath("report.html").read_text("utf-8")
    )
    return template.render(report=report, verdicts=list(Verdict), summary=format_summary(report))
