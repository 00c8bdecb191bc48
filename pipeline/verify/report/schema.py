"""The verdict, with every measurement behind it and the runner that gave each. This is report.json."""

import html
import json
from collections.abc import Container
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, InstanceOf

from pipeline.core.engine import Profile
from pipeline.core.formats import Record, load_record
from pipeline.core.locations import ELSEWHERE
from pipeline.core.output_folder import HTML, SAMPLES_PAGE
from pipeline.core.plan import Search
from pipeline.core.recipe import Evidence
from pipeline.core.runtime.progress import StageTimes
from pipeline.core.speed_records import Goal, TimeEstimate, TriedPlans, against_fp16, is_slower, take_goal
from pipeline.core.wording import counted, listed, printable
from pipeline.execution.shapes import describe
from pipeline.tasks.restore import IMPROVEMENT
from pipeline.verify.engine.audit import Audit
from pipeline.verify.engine.engine_checks import EngineChecks
from pipeline.verify.figures import format_pair
from pipeline.verify.findings import Check, Diagnosis, NextStep, Probe, Speed
from pipeline.verify.measure.evaluation import Evaluation

EVIDENCE: dict[Evidence, str] = {
    "simulated": "the model ran on ONNX Runtime; no engine was checked",
    "built": "NVIDIA's builder made the engine and its layers were audited; accuracy is from simulation",
    "executed": "the engine ran on a GPU; accuracy and latency are its own",
}
# When one of these checks fails, the candidate diverges from the float model, and a diagnosis can say where.
DIVERGENCE_CHECKS = (
    "outputs",
    "metric",
    "boxes",
    "improvement",
    "unlabelled",
    "other-outputs",
    "worst-case",
    "worst-class",
    "precision",
    "recall",
    "score-drift",
    "output-error",
)
RELATIVE_BASES = ("float", "outputs")  # by which the float model scores 100
BASES = {
    "labels": "against the labels",
    "float": "agreement with the float model, without labels",
    "outputs": "the share of the outputs' power that is not error",
    "user": "your own metric",
}


class FileFacts(Record):
    """The name and hashes of a verified file."""

    name: str
    sha256: str
    content: str | None = None  # a digest of graph and weights, external data included


class DataFacts(Record):
    """The size and fingerprint of a data set."""

    samples: int
    fingerprint: str  # of content, labels and preprocessing
    labelled: bool = False
    held_back: bool = False  # from the calibration data, as there was no --val


class Quantization(Record):
    """The candidate's precision, quantized share and fallback layers, from its plan."""

    precision: str  # "INT8", "FP8", "FP16", or "candidate" for another tool's model with nothing quantized
    target: str
    share: float
    fallback_layers: list[str] = Field(default_factory=list)
    search: Search | None = None
    fell_back: bool = False  # it was to be quantized, and is all in float
    goal: Goal = Field(default_factory=Goal)
    trade_off: TriedPlans | None = None


class Findings(Record):
    """All that was measured. `evaluation` is the engine's own if it was executed; `simulation` is then the model's."""

    evidence: Evidence
    float_model: FileFacts
    candidate: FileFacts
    engine: FileFacts | None = None
    builder: str | None = None
    engine_caveat: str = ""  # where the engine is not the one that the plan was made for
    validation: DataFacts
    validation_content: str | None = None  # a hash of the samples and labels alone, in any order and batch size
    calibration: DataFacts | None = None
    profiles: list[Profile] = Field(default_factory=list)  # the engine's, or those that a build would give it
    quantization: Quantization | None = None
    evaluation: Evaluation
    simulation: Evaluation | None = None
    probe: Probe = Field(default_factory=Probe)
    audit: Audit | None = None
    engine_checks: EngineChecks | None = None
    speed: Speed | None = None
    estimates: list[TimeEstimate] = Field(default_factory=list)  # no evidence: no engine was timed for them
    notes: list[str] = Field(default_factory=list)  # how the figures were made, and what could not be checked

    @property
    def candidate_word(self) -> str:
        """The candidate's name in reports, such as "INT8"."""
        return self.quantization.precision if self.quantization else "candidate"


class Report(Findings):
    """The findings with the checks and the verdict."""

    format: Literal["trt-pipeline-report"] = "trt-pipeline-report"
    version: Literal[3] = 3
    verdict: Literal["pass", "fail"]
    checks: list[Check]
    diagnosis: Diagnosis | None = None
    next_step: NextStep | None = None  # after a failure
    follow_up: NextStep | None = None  # after a pass
    recipe: dict[str, Any] = Field(default_factory=dict)
    folder: Path | None = Field(default=None, exclude=True)
    files: list[str] = Field(default_factory=list, exclude=True)
    last_good: Path | None = Field(default=None, exclude=True)
    page: str = Field(default="", exclude=True, repr=False)  # report.html, as it was written
    times: InstanceOf[StageTimes] = Field(default_factory=StageTimes, exclude=True, repr=False)

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if check.status == "fail"]

    @property
    def warnings(self) -> list[Check]:
        return [check for check in self.checks if check.status == "warn"]

    @property
    def reason(self) -> str:
        """One sentence for the verdict: the first failure's message, or else the metric's."""
        if self.failures:
            return self.failures[0].message
        return next(check.message for check in self.checks if check.name == "metric")

    def advice(self, check: Check) -> str:
        """Returns a check's remedy, or "" where `remedy` gives a more specific one."""
        if check.status == "fail" and self.next_step:
            return "" if check.name in self.next_step.checks else check.remedy
        if check.status == "fail" and self.diagnosis and check.name in DIVERGENCE_CHECKS:
            return ""
        return "" if check.remedy == self.remedy else check.remedy

    @property
    def remedy(self) -> str:
        """What to do about a failure, where more is known than its check says."""
        if self.next_step:
            return self.next_step.text
        return self.diagnosis.remedy if self.diagnosis else ""

    @property
    def speedup(self) -> float | None:
        """The speed as a multiple of plain FP16's: measured if it was, and otherwise estimated."""
        if self.engine_checks and self.engine_checks.speedup:
            return self.engine_checks.speedup
        return self.estimates[0].speedup if self.estimates else None

    @property
    def slower_than_fp16(self) -> bool:
        return is_slower(self.speedup or 1)

    @property
    def command(self) -> str:
        """The command to run next, or ""."""
        step = self.follow_up if self.passed else self.next_step
        return step.command if step else ""

    @property
    def command_note(self) -> str:
        """What a reader must know who finds the command in a file, where absolute paths are shortened."""
        if f"{ELSEWHERE}/" not in self.command:
            return ""
        return f"This file hides folders as {ELSEWHERE}/. The terminal or the job's log has the command in full."

    def answer(self) -> list[tuple[str, str]]:
        """Returns the (label, text) lines with which every form of the report opens."""
        lines = [
            ("Ship" if self.passed else "Do not ship", _what(self)),
            ("Speed", _speed(self)),
            ("Accuracy", _accuracy(self)),
            ("Engine", self.engine_caveat),
        ]
        if self.passed and self.follow_up:
            lines += [("Next", self.follow_up.text), ("Command", self.command)]
        return _with_text(lines)

    def way_out(self) -> list[tuple[str, str]]:
        """Returns the (label, text) lines that follow the failed checks."""
        if self.passed:
            return []
        cause = self.diagnosis.message if self.diagnosis else ""
        return _with_text([("Cause", cause), ("Remedy", self.remedy), ("Next", self.command)])

    def facts(self) -> list[tuple[str, str]]:
        """Returns the further (label, text) lines that the terminal and summary.md both show."""
        data = self.validation
        origin = "held back from --calib, as there is no --val" if data.held_back else "from --val"
        lines = [("Data", f"{counted(data.samples, 'sample')} {origin}; {BASES[self.evaluation.basis]}")]
        for score in self.evaluation.secondary:
            if score.name == IMPROVEMENT:
                lines.append(("Improvement", f"{score.kept.retention:.2%} of the float model's is kept"))
        if self.evaluation.layout:
            lines.append(("Layout", self.evaluation.layout))
        quantization = self.quantization
        if quantization:
            word = quantization.precision if quantization.share else "Quantized"
            lines.append((f"{word} share", f"{quantization.share:.1%} of multiply-adds"))
            lines.append(("Fallback layers", listed(quantization.fallback_layers, 5) or "none"))
        for profile in self.profiles:
            lines.append(("Profile", describe(profile)))
        lines.append(("Evidence", f"{self.evidence}: {EVIDENCE[self.evidence]}"))
        lines.append(("Measured on", self.evaluation.candidate_label))
        for check in self.checks:
            if check.name == "server" and check.status == "pass":
                lines.append(("Server", check.message))
        if self.audit:
            lines.append(("Audit", f"{self.builder or 'engine'}: {self.audit.summary()}"))
        if self.engine_checks and self.engine_checks.latency:
            latency = self.engine_checks.latency
            times = f"median {latency.median_ms:.2f} ms, p99 {latency.p99_ms:.2f} ms"
            lines.append(("Latency", f"{times}, {latency.throughput:.0f} samples/s"))
        if self.estimates:
            lines.append(("Estimated time", self.estimates[0].breakdown()))
        if quantization and quantization.trade_off:
            for text in quantization.trade_off.measured():
                lines.append(("Tuned", text))
        return lines

    def summary(self, already_shown: Container[str] = ()) -> str:
        """Returns the verdict as the terminal shows it: what to do, then the details.

        It leaves out the warnings and notes whose text is `already_shown`.
        """
        opening, details = self.answer(), self.facts()
        for check in self.failures:
            opening.append(("Failed", f"{check.message} {self.advice(check)}"))
        opening += self.way_out()
        for check in self.warnings:
            if check.message not in already_shown:
                opening.append(("Warning", f"{check.message} {check.remedy}"))
        for note in self.notes:
            if note not in already_shown:
                details.append(("Note", note))
        details += [*self.times.facts(), *self._places()]

        width = max(len(label) for label, _ in opening + details)
        lines = [f"Verdict: {self.verdict.upper()}"]
        for label, text in [*opening, ("", ""), *details]:
            lines.append(f"  {label:<{width}}  {printable(text)}".rstrip())
        return "\n".join(lines)

    def _places(self) -> list[tuple[str, str]]:
        if self.folder is None:
            return []
        lines = [("Files", f"{self.folder}: {', '.join(self.files)}")]
        if self.last_good and self.last_good.is_dir() and not self.passed:
            lines.append(("Last good", str(self.last_good)))
        if self.evaluation.worst:
            lines.append(("Samples", f"{self.folder / SAMPLES_PAGE}: those that differ most; no part of the release"))
        return [*lines, ("Report", str(self.folder / HTML))]

    def _repr_html_(self) -> str:
        """Returns the page for a notebook, in a frame that keeps its styles apart."""
        page = self.page or f"<pre>{html.escape(self.summary())}</pre>"
        return f'<iframe sandbox srcdoc="{html.escape(page)}" style="width: 100%; height: 720px; border: 0"></iframe>'

    def to_json(self) -> str:
        """Returns the text of report.json, with the verdict and the checks first."""
        values = self.model_dump(mode="json")
        first = {key: values[key] for key in ("format", "version", "verdict", "evidence")}
        return json.dumps({**first, "checks": values["checks"], **values}, indent=1) + "\n"


def _with_text(lines: list[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(label, text) for label, text in lines if text]


def _what(report: Report) -> str:
    quantization = report.quantization
    word = report.candidate.name if report.candidate_word == "candidate" else report.candidate_word
    if quantization and quantization.fell_back and word == "FP16":
        word += ", since nothing quantized is faster within the budget,"
    if report.estimates:
        return f"{word} on {report.estimates[0].place}"
    if quantization and quantization.goal.gpu:
        return f"{word} on {quantization.goal}"
    if quantization and quantization.target != "as found":
        return f"{word} for target {quantization.target}"
    return word


def _speed(report: Report) -> str:
    checks = report.engine_checks
    if checks and checks.speedup and checks.latency:
        return f"{against_fp16(checks.speedup)}, measured here (median {checks.latency.median_ms:.3g} ms)"
    speed = report.speed
    if speed:
        times = f"{speed.candidate_ms:.2f} ms against {speed.float_ms:.2f} ms"
        return f"{speed.speedup:.2f} times float's, measured on this CPU ({times})"
    return report.estimates[0].headline() if report.estimates else "Neither measured nor estimated"


def _accuracy(report: Report) -> str:
    metric = report.evaluation.metric
    span = metric.kept.retention_interval
    kept = f"{metric.kept.retention:.2%} kept"
    if span and f"{span.low:.2%}" != f"{span.high:.2%}":
        kept += f", 95% interval {span.low:.2%} to {span.high:.2%}"
    source = "the engine's own" if report.evidence == "executed" else "simulated"
    before, after = format_pair(metric)
    values = f"{metric.name}: float {before}, now {after}"
    if metric.combined and report.evaluation.basis in ("labels", "user"):
        values += ", combined with the comparison of their outputs"
    return f"{kept} ({values}; {source})"


def load_report(path: Path) -> Report:
    """Reads and validates a report.json."""
    return load_record(path, Report, "Restore it, or run `verify` again.", _migrate)


def _migrate(values: dict[str, Any]) -> None:
    """Later versions add keys, and version 3 takes the goal out of `trade_off`."""
    values["version"] = 3
    quantization = values.get("quantization")
    if isinstance(quantization, dict) and "goal" not in quantization:
        quantization["goal"] = take_goal(quantization.get("trade_off"))


def reaches(evidence: Evidence, required: Evidence) -> bool:
    """Returns whether `evidence` is at least as strong as `required`."""
    levels = list(EVIDENCE)
    return levels.index(evidence) >= levels.index(required)
