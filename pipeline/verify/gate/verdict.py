"""From findings to a verdict."""

from collections.abc import Iterable

from pipeline.core.options import GateLimits
from pipeline.verify.findings import Check, Diagnosis
from pipeline.verify.gate.accuracy_checks import accuracy_checks
from pipeline.verify.gate.coverage_checks import executed_profiles, executed_shapes_check, profile_check
from pipeline.verify.gate.release_checks import ENGINE_REMEDY, baseline_check, engine_check, release_checks
from pipeline.verify.report.schema import DIVERGENCE_CHECKS, Findings, Report


def apply_gate(
    findings: Findings, limits: GateLimits, others: Iterable[Check] = (), baseline: Report | None = None
) -> Report:
    """Runs every check on the findings and returns the report. The first failing check is given as the reason."""
    findings = _with_real_profiles(findings)
    checks = []
    if findings.engine_checks:
        checks.append(engine_check(findings.engine_checks))
    checks += [
        *accuracy_checks(findings.evaluation, limits, findings.validation.labelled),
        *profile_check(findings),
        *executed_shapes_check(findings),
        *release_checks(findings, limits),
    ]
    if baseline:
        checks.append(baseline_check(findings, baseline, limits))
    checks += others
    report = Report(**dict(findings), verdict="pass", checks=checks)
    if report.failures:
        report.verdict = "fail"
    return report


def _with_real_profiles(findings: Findings) -> Findings:
    """Nothing records how another tool built its engine, so that engine's own word replaces the assumed profiles."""
    reported = executed_profiles(findings)
    if findings.builder is not None or not findings.profiles or not reported:
        return findings
    profiles = []
    for profile in reported:
        profiles.append({name: bounds for name, bounds in profile.items() if name in findings.profiles[0]})
    return findings.model_copy(update={"profiles": profiles})


def has_diverged(report: Report) -> bool:
    """Returns whether a check failed that compares the candidate's outputs with the float model's."""
    return any(check.name in DIVERGENCE_CHECKS and check.value is not None for check in report.failures)


def blame_engine(report: Report, limits: GateLimits) -> Diagnosis | None:
    """Returns a diagnosis if the engine diverges from its simulation, or fails checks that the simulation passes."""
    if report.engine_checks and report.engine_checks.engine_faults:
        return Diagnosis(cause="engine", message=report.engine_checks.engine_faults[0], remedy=ENGINE_REMEDY)
    if report.simulation is None or not has_diverged(report):
        return None
    if any(check.status == "fail" for check in accuracy_checks(report.simulation, limits)):
        return None
    message = "The simulated model passes every accuracy check, and the engine does not."
    return Diagnosis(cause="engine", message=message, remedy=ENGINE_REMEDY)
