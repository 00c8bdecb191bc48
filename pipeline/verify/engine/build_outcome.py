"""The result of `build`, as the Python API returns it."""

from dataclasses import dataclass
from pathlib import Path

from pipeline.build.profiles import describe
from pipeline.core.engine import BuildResult, Profile
from pipeline.core.graph.model import Model
from pipeline.core.output_folder import REJECTED_SUFFIX
from pipeline.core.plan import Plan
from pipeline.qdq.lint.rules import lint
from pipeline.qdq.read.as_plan import read_plan
from pipeline.verify.engine.audit import Audit, audit


@dataclass(frozen=True)
class BuildOutcome:
    """The builder's result, the engine's path and its audit."""

    result: BuildResult
    audit: Audit | None  # None where no engine was built
    engine: Path | None
    refusals: tuple[str, ...] = ()  # lint errors, where no engine was built

    @property
    def passed(self) -> bool:
        """Whether the audit passed or, without an engine, lint found no error."""
        return not self.refusals and (self.audit is None or self.audit.passed)

    def summary(self) -> str:
        """Returns the verdict and its details, as `build` prints them."""
        verdict = "PASS" if self.passed else "FAIL"
        if self.audit is None:
            return "\n".join([f"{verdict}: simulated, no engine was built: {self.result.note}", *self.refusals])
        lines = [f"{verdict}: built by {self.result.builder}; accuracy is not checked here, `verify` does that"]
        lines.append(f"audit    {self.audit.summary()}")
        if self.audit.quantized_share is not None:
            lines.append(f"share    {self.audit.quantized_share:.1%} of multiply-adds are quantized in the engine")
        lines += [f"profile  {describe(profile)}" for profile in self.result.profiles]
        if self.result.note:
            lines.append(f"note     {self.result.note}")
        return "\n".join([*lines, f"engine   {self.engine or 'none'}"])


def audit_build(model: Model, plan: Plan | None, result: BuildResult, out: Path) -> BuildOutcome:
    """Audits the engine against the plan, or against the model's own Q/DQ. Without an engine, lint stands in."""
    if result.engine is None:
        errors = tuple(str(finding) for finding in lint(model) if finding.severity == "error")
        return BuildOutcome(result, None, None, errors)
    checked = audit(plan or _plan_as_found(model, result.profiles), model, result.layers)
    return BuildOutcome(result, checked, out / (result.engine + ("" if checked.passed else REJECTED_SUFFIX)))


def _plan_as_found(model: Model, profiles: list[Profile]) -> Plan:
    """Reads a plan from the model's Q/DQ, at the first profile's opt shapes."""
    shapes = {name: bounds.opt for name, bounds in profiles[0].items()} if profiles else {}
    dynamic = {spec.name for spec in model.inputs if spec.static_shape is None}
    specs = model.infer_specs({name: shape for name, shape in shapes.items() if name in dynamic})
    return read_plan(model, specs)
