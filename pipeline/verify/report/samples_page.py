"""samples.html: the validation samples on which the two models differ most. It is private, unlike the report."""

from pipeline.verify.report.pictures import picture
from pipeline.verify.report.schema import Report
from pipeline.verify.report.templates import page_template


def samples_page(report: Report) -> str:
    """Returns the page's text."""
    worst = [(sample, picture(sample.image)) for sample in report.evaluation.worst]
    return page_template("samples.html.jinja").render(report=report, worst=worst)
