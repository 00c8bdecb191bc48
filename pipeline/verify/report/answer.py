"""The lines with which every report opens: what to ship and where, how fast and accurate it is, and what to do next."""

from typing import TYPE_CHECKING

from pipeline.core.speed_records import against_fp16
from pipeline.verify.figures import format_pair

if TYPE_CHECKING:
    from pipeline.verify.report.schema import Report


def answer(report: "Report") -> list[tuple[str, str]]:
    """Returns (label, text) lines. Those that say nothing are left out."""
    step = report.follow_up if report.passed else report.next_step
    lines = [
        ("Ship" if report.passed else "Do not ship", _what(report)),
        ("Speed", _speed(report)),
        ("Accuracy", _accuracy(report)),
        ("Engine", report.engine_caveat),
        ("Next", step.text if step and step.command and report.passed else ""),
        ("Command" if report.passed else "Next", step.command if step else ""),
    ]
    return [(label, text) for label, text in lines if text]


def _what(report: "Report") -> str:
    quantization = report.quantization
    word = report.candidate.name if report.candidate_word == "candidate" else report.candidate_word
    if quantization and quantization.fell_back and word == "FP16":
        word += ", since nothing quantized is faster within the budget,"
    if report.estimates:
        return f"{word} on {report.estimates[0].place}"
    if quantization and quantization.goal.gpu:
        return f"{word} on {quantization.goal}"
    return f"{word} for target {quantization.target}" if quantization and quantization.target != "as found" else word


def _speed(report: "Report") -> str:
    checks = report.engine_checks
    if checks and checks.speedup and checks.latency:
        return f"{against_fp16(checks.speedup)}, measured here (median {checks.latency.median_ms:.3g} ms)"
    if speed := report.speed:
        times = f"{speed.candidate_ms:.2f} ms against {speed.float_ms:.2f} ms"
        return f"{speed.speedup:.2f} times float's, measured on this CPU ({times})"
    return report.estimates[0].headline() if report.estimates else "Neither measured nor estimated"


def _accuracy(report: "Report") -> str:
    metric = report.evaluation.metric
    span = metric.kept.retention_interval
    interval = f", 95% interval {span.low:.2%} to {span.high:.2%}" if span else ""
    source = "the engine's own" if report.evidence == "executed" else "simulated"
    before, after = format_pair(metric)
    values = f"{metric.name}: float {before}, now {after}"
    if metric.combined and report.evaluation.basis in ("labels", "user"):
        values += ", combined with the comparison of their outputs"
    return f"{metric.kept.retention:.2%} kept{interval} ({values}; {source})"
