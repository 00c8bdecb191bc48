"""The result of `quantize`, as the Python API returns it."""

from dataclasses import dataclass, field
from pathlib import Path

from pipeline.core.options import Budget
from pipeline.core.output_folder import MODEL, PLAN
from pipeline.core.plan import Plan
from pipeline.core.runtime.progress import StageTimes
from pipeline.core.speed_records import TimeEstimate
from pipeline.core.wording import listed, printable

NAMES_SHOWN = 8


@dataclass(frozen=True)
class Quantized:
    """The plan, the folder that holds the model, and any budget or lint rule that it misses."""

    plan: Plan
    folder: Path
    problems: tuple[str, ...] = ()
    estimates: tuple[TimeEstimate, ...] = ()
    times: StageTimes = field(default_factory=StageTimes, compare=False)

    @property
    def model(self) -> Path:
        return self.folder / MODEL

    @property
    def passed(self) -> bool:
        return not self.problems

    def summary(self) -> str:
        """Returns the lines that the command prints."""
        plan, fallback = self.plan, self.plan.fallback_layers
        lines = ["Quantized. `verify` or `run` gives the verdict." if self.passed else "FAIL", *self.problems]
        word = plan.shipped_precision.upper()
        place = str(plan.goal) if plan.goal.gpu else plan.target.name
        if self.estimates:
            place = self.estimates[0].place
        lines.append(f"plan      {word} for {place}")
        lines += [f"speed     {estimate.headline()}" for estimate in self.estimates]
        if search := plan.search:
            lines.append(f"budget    {search.result()}")
        lines.append(f"share     {plan.int8_share:.1%} of multiply-adds are quantized")
        lines.append(f"fallback  {listed(fallback, NAMES_SHOWN) or 'none'}")
        lines += [f"time      estimated: {estimate.breakdown()}" for estimate in self.estimates]
        if plan.trade_off:
            lines += [f"tuned     {text}" for text in plan.trade_off.measured()]
        lines += [f"{label.lower():<10}{text}" for label, text in self.times.facts()]
        return "\n".join(map(printable, [*lines, f"files     {self.model}, {self.folder / PLAN}"]))


def missed_budgets(plan: Plan, budget: Budget) -> list[str]:
    """Returns a sentence for each part of the budget that the plan misses."""
    missed = []
    if short := plan.search and plan.search.shortfall(budget.retention):
        missed.append(
            f"The budget cannot be met: with {plan.int8_share:.1%} quantized, {short}. "
            "Lower --min-int8 or --min-retention, or calibrate on more data."
        )
    if plan.int8_share < budget.min_int8 - 1e-9:
        missed.append(f"{plan.int8_share:.1%} is quantized, below --min-int8 {budget.min_int8:g}. `explain` says why.")
    return missed
