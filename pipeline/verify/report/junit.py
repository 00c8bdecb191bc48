"""junit.xml: each check is a test case."""

from xml.etree import ElementTree

from pipeline.core.wording import printable
from pipeline.verify.report.schema import Report


def junit_xml(report: Report) -> str:
    """Returns the text of junit.xml. The first failure carries the diagnosis, and warnings pass."""
    counts = {"tests": str(len(report.checks)), "failures": str(len(report.failures)), "errors": "0"}
    root = ElementTree.Element("testsuites", counts, name="trt-pipeline")
    suite = ElementTree.SubElement(root, "testsuite", counts, name=printable(report.float_model.name))
    properties = ElementTree.SubElement(suite, "properties")
    for name, value in (("verdict", report.verdict), ("evidence", report.evidence), *report.answer()):
        ElementTree.SubElement(properties, "property", name=name.lower(), value=printable(value))
    cause = [report.diagnosis.message, report.diagnosis.remedy] if report.diagnosis else []
    for check in report.checks:
        case = ElementTree.SubElement(suite, "testcase", classname="trt-pipeline.gate", name=check.name)
        if check.status == "fail":
            lines = [check.message, check.remedy, *(cause if check is report.failures[0] else ())]
            detail = ElementTree.SubElement(case, "failure", message=printable(check.message))
        else:
            lines = [f"Warning: {check.message}", check.remedy] if check.status == "warn" else [check.message]
            detail = ElementTree.SubElement(case, "system-out")
        detail.text = "\n".join(map(printable, lines))
    opening = (f"{label}: {printable(text)}" for label, text in report.answer())
    ElementTree.SubElement(suite, "system-out").text = "\n".join(opening)  # many CI pages hide the properties
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'
