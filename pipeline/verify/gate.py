"""From findings to a verdict."""

from collections.abc import Iterable

from pipeline.core.recipe import Recipe
from pipeline.verify.accuracy_checks import accuracy_checks
from pipeline.verify.findings import Check, Diagnosis
from pipeline.verify.release_checks import ENGINE_REMEDY, baseline_check, engine_check, release_checks
from pipeline.verify.report import DEPARTURES, Findings, Report


def judge(findings: Findings, recipe: Recipe, others: Iterable[Check] = (), baseline: Report | None = None) -> Report:
    """The order of the checks is that of blame: the first to fail is given as the reason."""
    checks = [engine_check(findings.engine_checks)] if findings.engine_checks else []
    checks += [
        *accuracy_checks(findings.evaluation, recipe, findings.validation.labelled),
        *release_checks(findings, recipe),
    ]
    if baseline:
        checks.append(baseline_check(findings, baseline, recipe))
    checks += others
    failed = any(check.status == "fail" for check in checks)
    return Report(**dict(findings), verdict="fail" if failed else "pass", checks=checks)


def departs(report: Report) -> bool:
    return any(check.name in DEPARTURES for check in report.failures)


def blame_engine(report: Report, recipe: Recipe) -> Diagnosis | None:
    """A diagnosis if the engine departs from its simulation, or fails checks that the simulation passes."""
    if report.engine_checks and (faults := report.engine_checks.engine_faults):
        return Diagnosis(cause="engine", message=faults[0], remedy=ENGINE_REMEDY)
    if report.simulation is None or not departs(report):
        return None
    if any(check.status == "fail" for check in accuracy_checks(report.simulation, recipe)):
        return None
    message = "The simulated model passes every accuracy check, and the engine does not."
    return Diagnosis(cause="engine", message=message, remedy=ENGINE_REMEDY)
