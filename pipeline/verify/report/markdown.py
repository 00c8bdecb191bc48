"""summary.md, for a pull request or a CI job's page."""

import html
import re
from collections.abc import Iterable, Sequence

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
    if diagnosis := report.diagnosis:
        blocks.append(f"**Cause:** {_text(diagnosis.message)}")
    if report.remedy:
        blocks.append(f"**Remedy:** {_text(report.remedy)}")
    step = report.follow_up if report.passed else report.next_step
    command = step.command if step else ""
    blocks.append("\n".join(f"- **{label}:** {_text(text)}" for label, text in report.answer() if text != command))
    if command:
        blocks += ["Run:", f"    {printable(command)}"]  # indented, so that it stays text
    blocks.append(_table(("Fact", "Value"), report.facts()))
    if urgent := [*report.failures, *report.warnings]:
        blocks.append(_checks(report, urgent))
    if passed := [check for check in report.checks if check.status == "pass"]:
        blocks += [f"<details><summary>{len(passed)} checks passed</summary>", _checks(report, passed), "</details>"]
    blocks += [f"Note: {_text(note)}" for note in report.notes]
    if report.evaluation.worst:
        blocks.append(f"The samples that differ most are in `{SAMPLES_PAGE}`, on the machine that ran the gate.")
    return "\n\n".join(blocks) + "\n"


def _checks(report: Report, checks: Iterable[Check]) -> str:
    rows = (
        (f"{MARKS[check.status]} {check.name}", f"{check.message} {report.advice(check)}".strip()) for check in checks
    )
    return _table(("Check", "Finding"), rows)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _text(text: str) -> str:
    """Escapes Markdown, HTML, mentions and links, and keeps trt-pipeline commands as code."""
    inert = ACTIVE.sub("\\1\u2060", MARKUP.sub(r"\\\1", printable(text)))
    return QUOTED_COMMAND.sub(r"`\1`", html.escape(inert, quote=False))
