"""The report for CI: summary.md for a pull request or a job's page, and junit.xml with a test case for each check."""

import html
import re
from collections.abc import Iterable
from xml.etree import ElementTree

from pipeline.core.output_folder import SAMPLES_PAGE
from pipeline.core.wording import printable
from pipeline.verify.figures import QUOTED_COMMAND
from pipeline.verify.findings import Check
from pipeline.verify.report.schema import Report

MARKS = {"pass": "✅", "warn": "⚠️", "fail": "❌"}
MARKUP = re.compile(r"([\\`*_\[\]|~$])")
# GitHub and GitLab act on mentions, references and addresses after they have undone any escape. A word joiner
# is invisible and breaks the pattern.
ACTIVE = re.compile(r"([@#!](?=\w)|:(?=//)|(?<=www)(?=\.))")


def markdown_summary(report: Report) -> str:
    """Returns the text of summary.md."""
    title = f"## {MARKS[report.verdict]} {report.verdict.upper()}: {_text(report.float_model.name)}"
    blocks = [title, f"**{'Passed' if report.passed else 'Failed'}:** {_text(report.reason)}"]
    for label, text in report.way_out():
        if text != report.command:
            blocks.append(f"**{label}:** {_text(text)}")
    answer = [f"- **{label}:** {_text(text)}" for label, text in report.answer() if text != report.command]
    blocks.append("\n".join(answer))
    if report.command:
        blocks += ["Run:", f"    {printable(report.command)}"]  # indented, so that it stays text
    if report.command_note:
        blocks.append(report.command_note)
    blocks.append(_table(("Fact", "Value"), report.facts()))
    if report.failures or report.warnings:
        blocks.append(_checks(report, report.failures + report.warnings))
    passed = [check for check in report.checks if check.status == "pass"]
    if passed:
        blocks += [f"<details><summary>{len(passed)} checks passed</summary>", _checks(report, passed), "</details>"]
    for note in report.notes:
        blocks.append(f"Note: {_text(note)}")
    if report.evaluation.worst:
        blocks.append(f"The samples that differ most are in `{SAMPLES_PAGE}`, on the machine that ran the gate.")
    return "\n\n".join(blocks) + "\n"


def _checks(report: Report, checks: Iterable[Check]) -> str:
    rows = []
    for check in checks:
        rows.append((f"{MARKS[check.status]} {check.name}", f"{check.message} {report.advice(check)}".strip()))
    return _table(("Check", "Finding"), rows)


def _table(header: tuple[str, str], rows: Iterable[tuple[str, str]]) -> str:
    lines = []
    for left, right in (header, ("---", "---"), *rows):
        lines.append(f"| {_text(left)} | {_text(right)} |")
    return "\n".join(lines)


def _text(text: str) -> str:
    """Escapes Markdown, HTML, mentions and links, and keeps trt-pipeline commands as code."""
    inert = ACTIVE.sub("\\1\u2060", MARKUP.sub(r"\\\1", printable(text)))
    return QUOTED_COMMAND.sub(r"`\1`", html.escape(inert, quote=False))


def junit_xml(report: Report) -> str:
    """Returns the text of junit.xml. Each failure carries the diagnosis and the remedy, and warnings pass."""
    counts = {"tests": str(len(report.checks)), "failures": str(len(report.failures)), "errors": "0"}
    root = ElementTree.Element("testsuites", counts, name="trt-pipeline")
    suite = ElementTree.SubElement(root, "testsuite", counts, name=printable(report.float_model.name))
    properties = ElementTree.SubElement(suite, "properties")
    answer = report.answer() + report.way_out()
    for name, value in (("verdict", report.verdict), ("evidence", report.evidence), *answer):
        ElementTree.SubElement(properties, "property", name=name.lower(), value=printable(value))
    for check in report.checks:
        case = ElementTree.SubElement(suite, "testcase", classname="trt-pipeline.gate", name=check.name)
        lines = [f"Warning: {check.message}" if check.status == "warn" else check.message, report.advice(check)]
        if check.status == "fail":
            detail = ElementTree.SubElement(case, "failure", message=printable(check.message))
            lines += [text for _, text in report.way_out()]
        else:
            detail = ElementTree.SubElement(case, "system-out")
        detail.text = "\n".join(printable(line) for line in lines if line)
    opening = (f"{label}: {printable(text)}" for label, text in answer)
    ElementTree.SubElement(suite, "system-out").text = "\n".join(opening)  # many CI pages hide the properties
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'
