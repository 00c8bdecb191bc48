"""The conditions of a release other than accuracy: the plan, the engine, the evidence and the earlier release."""

from collections.abc import Iterator

from pipeline.core.options import GateLimits
from pipeline.core.speed_records import MIN_USEFUL_SPEEDUP
from pipeline.core.wording import counted
from pipeline.tasks.task import USUAL_MODEL_ERROR
from pipeline.verify.engine.audit import Audit
from pipeline.verify.engine.engine_checks import EngineChecks
from pipeline.verify.figures import figure
from pipeline.verify.findings import Check, checked
from pipeline.verify.measure.combine import combined
from pipeline.verify.measure.evaluation import Evaluation
from pipeline.verify.report.schema import Findings, Quantization, Report, reaches

ENGINE_REMEDY = (
    "The engine is at fault, not the quantization. Build it again without a timing cache, or change TensorRT."
)
WHY_FLOAT = "report.html says why each layer is in float."
EVIDENCE_REMEDIES = {
    "built": "Build an engine: `trt-pipeline doctor` says what to install.",
    "executed": "Verify the engine on a machine with a GPU.",
}


def release_checks(findings: Findings, limits: GateLimits) -> Iterator[Check]:
    """Yields the checks of the quantized share, the search, the audit, the speed-up and the evidence."""
    yield from _plan(findings.quantization, findings.audit, limits)
    if findings.audit:
        remedy = "The engine does not compute what was simulated. Run `lint` on the model for the usual causes."
        message = f"Engine against plan: {findings.audit.summary()}."
        yield checked("audit", findings.audit.passed, message, remedy, len(findings.audit.mismatches), 0)
    yield from _speed(findings, limits)
    yield from _estimated_speed(findings)
    reached = reaches(findings.evidence, limits.require)
    message = f"The evidence is {findings.evidence}; {limits.require} or better is required."
    yield checked("evidence", reached, message, EVIDENCE_REMEDIES.get(limits.require, ""))


def engine_check(checks: EngineChecks) -> Check:
    """Checks that the executed engine agrees with its simulation at every shape."""
    faults = checks.engine_faults
    message = f"The engine showed no fault at {counted(len(checks.shapes), 'shape')}."
    if faults:
        message = faults[0]
    if len(faults) > 1:
        message += f" ({counted(len(faults) - 1, 'more fault')} in the report.)"
    return checked("engine", not faults, message, ENGINE_REMEDY, len(faults), 0)


def baseline_check(findings: Findings, baseline: Report, limits: GateLimits) -> Check:
    """Checks for a regression against an earlier release.

    On the same data the metrics are compared; on other data, only their drops from float. A drop is the one that the
    gate judges, so that chance in the labels decides here no more than there.
    """
    now, then = findings.evaluation.metric, baseline.evaluation.metric
    if (now.name, findings.evaluation.basis) != (then.name, baseline.evaluation.basis):
        message = f"The baseline was judged by {then.name} and this release by {now.name}, which are not comparable."
        return checked("baseline", False, message, "Verify the baseline again on this data, with these options.")
    limit = limits.max_regression
    if findings.evaluation.basis == "user":
        # Its unit is unknown, and half a point may be half of it. So it loses no more than it may against float.
        own_limit = (1 - limits.min_retention) * abs(then.reference) if limits.max_drop is None else limits.max_drop
        limit = min(limit, own_limit)
    is_same_data = findings.validation.fingerprint == baseline.validation.fingerprint or (
        findings.validation_content is not None and findings.validation_content == baseline.validation_content
    )
    now_drop, then_drop = now.kept.drop, _stored_drop(baseline.evaluation)
    if is_same_data:
        before, after = then.reference - then_drop, now.reference - now_drop
        loss = before - after
        pair = f"{figure(after, now.reference)} against the baseline's {figure(before, then.reference)}"
        message = f"By all the evidence, {now.name} is {pair}"
    else:
        loss = now_drop - then_drop
        message = (
            "The baseline was judged on other data, so only the drops from float are compared: "
            f"{figure(now_drop, now.reference)} against its {figure(then_drop, then.reference)}"
        )
    remedy = "Run `diff` on the two folders to see what changed."
    check = checked("baseline", loss <= limit, f"{message}; at most {limit:g} may be lost.", remedy, loss, limit)
    if check.status == "pass" and not is_same_data:
        check.status, check.remedy = "warn", "Verify the baseline again on this data to compare the metric itself."
    return check


def _stored_drop(evaluation: Evaluation) -> float:
    """Returns a report's drop by all its evidence. Before version 3 the label-free estimate stood beside the metric."""
    metric = evaluation.metric
    for score in evaluation.secondary:
        if evaluation.basis == "labels" and metric.combined is None and score.name == f"estimated {metric.name} kept":
            return combined(metric, score, USUAL_MODEL_ERROR).kept.drop
    return metric.kept.drop


def _plan(quantization: Quantization | None, audit: Audit | None, limits: GateLimits) -> Iterator[Check]:
    if quantization is None:
        if limits.min_int8:
            message = "The quantized share of an engine is unknown without the model that it was built from."
            yield checked("int8-share", False, message, "Keep the engine in the folder that `build` wrote.")
        return
    share = quantization.share
    if audit is not None and audit.quantized_share is not None:
        share = min(share, audit.quantized_share)
    message = f"{share:.1%} of multiply-adds are quantized; at least {limits.min_int8:.1%} is required."
    if share or limits.min_int8:
        yield checked("int8-share", share >= limits.min_int8, message, WHY_FLOAT, share, limits.min_int8)
    elif quantization.fell_back or quantization.precision != "FP16":
        yield checked(
            "int8-share", False, "No layer is quantized.", f"Expect no gain in speed. {WHY_FLOAT}", 0, 0, "warn"
        )
    search = quantization.search
    if search:
        message = (
            f"On {counted(search.samples, 'sample')} of the calibration data, the plan reached "
            f"{search.reached:.2%} ({search.measure}) of the {search.wanted:.2%} wanted."
        )
        remedy = "Lower --min-int8 or --min-retention, or calibrate on more data."
        shortfall = search.shortfall(limits.retention)
        if shortfall:
            message = f"On {counted(search.samples, 'sample')} of the calibration data, {shortfall}."
        if shortfall and search.stopped:
            message += f" The search stopped because {search.stopped}."
        yield checked(
            "search", shortfall is None, message, remedy, search.reached, min(search.wanted, limits.retention)
        )


def _speed(findings: Findings, limits: GateLimits) -> Iterator[Check]:
    if limits.min_speedup is None:
        return
    measured = findings.engine_checks or findings.speed
    gain = measured.speedup if measured else None
    alternative = "FP16" if findings.engine_checks else "float"
    if gain is None:
        remedy = "An estimate does not count, so verify the engine on a GPU."
        yield checked("speedup", False, "No speed-up could be measured.", remedy, None, limits.min_speedup)
    else:
        message = (
            f"It runs at {gain:.2f} times the speed of {alternative}; at least {limits.min_speedup:g} is required."
        )
        remedy = f"Ship {alternative} in its place."
        yield checked("speedup", gain >= limits.min_speedup, message, remedy, gain, limits.min_speedup)


def _estimated_speed(findings: Findings) -> Iterator[Check]:
    """Warns where quantizing is estimated to gain nothing. An estimate never passes or fails a release."""
    is_measured = findings.engine_checks is not None and findings.engine_checks.speedup is not None
    if is_measured or (findings.quantization and not findings.quantization.share):
        return
    for estimate in findings.estimates:
        if estimate.speedup < MIN_USEFUL_SPEEDUP:
            message = f"Quantizing gains little or nothing on {estimate.place}, by estimate."
            remedy = "`run` with --precision auto ships the fastest precision that passes."
            yield checked("estimated-speed", False, message, remedy, estimate.speedup, MIN_USEFUL_SPEEDUP, "warn")
