"""The verdict on a server's model at `export`: that of `run --serve` where it applies, and otherwise a new one."""

import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.core.errors import InputError, MachineError
from pipeline.core.files import hash_file
from pipeline.core.graph.model_file import load_model
from pipeline.core.locations import private_options
from pipeline.core.output_folder import FLOAT_MODEL, HTML, REPORT, SERVER_HTML, SERVER_REPORT, STATS
from pipeline.core.recipe import Recipe
from pipeline.core.recipe_file import full_data_paths, given_values, make_recipe, named_paths, recipe_values
from pipeline.data.forms import PREPROCESSING_OPTIONS
from pipeline.data.sources import open_source
from pipeline.release.export_guard import was_exported
from pipeline.release.exporters import ExportOutcome
from pipeline.release.privacy import public_report
from pipeline.release.workspace import Workspace
from pipeline.serving.opening import OpenedRelease
from pipeline.serving.server_model import ServerModel
from pipeline.serving.server_views import ServerView
from pipeline.stages.server_gate import ServerGate, write_server_report
from pipeline.stages.verify import judge_for_server
from pipeline.tasks.detection.detect import Detect
from pipeline.verify.gate.invocation import Invocation
from pipeline.verify.gate.remedies import MAY_NOT
from pipeline.verify.report.schema import Report, load_report

GATE_OPTIONS = (
    *("min_retention", "max_drop", "max_class_drop", "max_precision_drop", "max_recall_drop", "max_score_drift"),
    *("min_sqnr", "gate_on_bound", "conf"),
)
VALIDATION_OPTIONS = ("val", "images", "classes", "skip_corrupt")


def changed_gate_options(release: OpenedRelease, recipe: Recipe) -> list[str]:
    """Returns the options of `export` that ask for another gate than the release's."""
    given = given_values(recipe, *GATE_OPTIONS) | {"val": full_data_paths(recipe, "val").get("val", recipe.val)}
    return [name for name, value in given.items() if value is not None and value != release.recorded.get(name)]


@dataclass(frozen=True)
class ExportGate:
    """A release, the model that is made from it for a server, and the options that `export` was given."""

    release: OpenedRelease
    view: ServerView
    model: ServerModel
    task: Detect  # of that model
    recipe: Recipe

    def judge(self, staged: Path) -> ExportOutcome:
        """Stages a passing report. A failing one goes into the release's folder."""
        folder = self.release.folder
        if earlier := self._earlier_report():
            shutil.copyfile(folder / SERVER_REPORT, staged / REPORT)
            shutil.copyfile(folder / SERVER_HTML, staged / HTML)
            return ExportOutcome(staged, f"It was gated with the release: {earlier.reason}", report=earlier)
        gate = self._gate()
        if gate.val is None or not (folder / FLOAT_MODEL).is_file():
            lacking = "Give --val" if gate.val is None else f"Restore {FLOAT_MODEL}"
            if unused := changed_gate_options(self.release, self.recipe):
                raise InputError(f"The export cannot be gated, so `{unused[0]}` would have no effect. {lacking}.")
            return ExportOutcome(staged, f"It was not gated with {self.view.difference}. {lacking} for that.")
        report = self._measured(gate)
        shown = public_report(report, [folder, folder / FLOAT_MODEL, *named_paths(gate), *self._recorded_paths()])
        if not report.passed:
            return self._leave_failure(report, shown)
        write_server_report(shown, staged / REPORT, staged / HTML)
        for path in self._failure_files():
            if path.is_file() and was_exported(folder, path):
                path.unlink()
        return ExportOutcome(staged, f"It passed the gate again, in simulation: {report.reason}", report=report)

    def _earlier_report(self) -> Report | None:
        """Returns the report of `run --serve`, if it is about this very model and these limits."""
        folder = self.release.folder
        if changed_gate_options(self.release, self.recipe):
            return None
        if not all((folder / name).is_file() for name in (SERVER_REPORT, SERVER_HTML)):
            return None
        report = load_report(folder / SERVER_REPORT)
        with self.model.saved(self.view.model_file) as path:
            return report if report.candidate.sha256 == hash_file(path) else None

    def _gate(self) -> Recipe:
        """Returns the recorded options whose files are still there, with those that were given."""
        options = {name: self.release.recorded.get(name) for name in (*GATE_OPTIONS, *PREPROCESSING_OPTIONS)}
        for name in VALIDATION_OPTIONS:
            value = self.release.recorded.get(name)
            if not isinstance(value, str) or Path(value).exists():
                options[name] = value
        options |= given_values(self.recipe, *GATE_OPTIONS, *VALIDATION_OPTIONS, "device")
        return replace(make_recipe(**options), held_data=self.recipe.held_data)

    def _measured(self, gate: Recipe) -> Report:
        assert gate.val is not None
        source = load_model(self.release.folder / FLOAT_MODEL)
        trial = ServerGate(self.view, source, self.model, self.task, open_source(gate.val, source, gate, "val"))
        call = self._run_again()
        with tempfile.TemporaryDirectory() as work, Workspace(Path(work, "gate")) as ws:
            report = judge_for_server(ws, trial, gate, call)
        if not report.passed and self.release.recorded.get("serve") != self.view.server:
            text = f"Make the release for {self.view.difference}, so that it is planned and gated for that. {MAY_NOT}"
            report.next_step = call.as_run(text, plan=None)
            report.next_step.checks = [check.name for check in report.failures]
        return report

    def _run_again(self) -> Invocation:
        """Returns the `run` that makes the release anew, for this server."""
        folder, defaults = self.release.folder, recipe_values(Recipe())
        recorded = {**self.release.recorded, **private_options(folder / STATS)}
        options = {name: value for name, value in recorded.items() if value != defaults.get(name, value)}
        options |= given_values(self.recipe, *GATE_OPTIONS, *VALIDATION_OPTIONS)
        options |= {"serve": self.view.server, "out": folder}
        return Invocation(folder / FLOAT_MODEL, None, options)

    def _recorded_paths(self) -> list[Path]:
        return [Path(path) for path in private_options(self.release.folder / STATS).values()]

    def _failure_files(self) -> list[Path]:
        return [self.release.folder / f"{self.view.server}-failed.{suffix}" for suffix in ("json", "html")]

    def _leave_failure(self, report: Report, shown: Report) -> ExportOutcome:
        """Leaves the report with the release, whose replacement removes it. What is being served stays as it is."""
        stored, page = self._failure_files()
        note = f"With {self.view.difference}, the model fails its gate."
        try:
            with Workspace(self.release.folder) as ws:
                write_server_report(shown, ws.path(stored.name), ws.path(page.name))
                ws.publish(exports=True)
        except MachineError as error:  # a read-only release can be exported too
            return ExportOutcome(self.release.folder, f"{note} Its report is not saved: {error}", report=report)
        return ExportOutcome(page, f"{note} The report is {page}.", report=report)
