"""The `lint` command."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import onnx

from pipeline.core.destination import replacing_only_ours
from pipeline.core.errors import InputError
from pipeline.core.graph.model import Model
from pipeline.core.graph.model_file import from_proto, load_model, save_model
from pipeline.core.target import load_target
from pipeline.qdq.lint.fix import Change, repair
from pipeline.qdq.lint.rules import Finding, lint, name_findings

SHOWN_PER_RULE = 3  # chosen to keep the output short
STAMP_KEY = "trt-pipeline.repaired"


@dataclass(frozen=True)
class LintOutcome:
    """The result of `lint`. After a repair, `findings` are those of the new file."""

    path: Path
    findings: list[Finding]
    changes: list[Change] | None = None  # None where no repair was asked for

    @property
    def passed(self) -> bool:
        return not any(finding.severity == "error" for finding in self.findings)

    def summary(self) -> str:
        """Returns the repairs, the findings and their counts as text."""
        errors = sum(finding.severity == "error" for finding in self.findings)
        lines = [*map(str, self.changes or ()), *describe_findings(self.findings)]
        if self.changes is not None:
            lines.append(f"Wrote {self.path}." if self.changes else "There was nothing that --fix can repair.")
        if any(change.changes_arithmetic for change in self.changes or ()):
            lines.append("The results differ from the original's: run `verify` on the new file.")
        lines.append(f"{self.path}: errors: {errors}, warnings: {len(self.findings) - errors}.")
        fixable = sum(finding.fixable for finding in self.findings)
        if self.changes is None and fixable:
            lines.append(f"`lint --fix` can repair {fixable} of them.")
        return "\n".join(lines)


def lint_command(model_path: Path, fix: bool = False, out: Path | None = None, target: str = "tensorrt") -> LintOutcome:
    """Lints a model and, with `fix`, writes a repaired copy if anything can be repaired."""
    if out is not None and not fix:
        raise InputError("--out names the repaired model. Add --fix, or drop --out.")
    policy, model = load_target(target), load_model(model_path)
    names = name_findings(onnx.load(model_path, "protobuf", load_external_data=False).graph)
    if not fix:
        findings = sorted([*names, *lint(model, target=policy)], key=lambda finding: finding.severity)
        return LintOutcome(model_path, findings)
    destination = _destination(model_path, out)
    model, changes = repair(model, policy)
    if names:
        changes.insert(0, Change("duplicate-name", [finding.node for finding in names], "Renamed the nodes.", False))
    if changes:
        with replacing_only_ours(destination, lambda _: _is_unchanged_repair(destination)) as scratch:
            save_model(_stamped(model), scratch)
    return LintOutcome(destination if changes else model_path, lint(model, target=policy), changes)


def describe_findings(findings: list[Finding]) -> list[str]:
    """Returns the report's lines: a few nodes for each rule, then its remedy once."""
    by_rule = defaultdict(list)
    for finding in findings:
        by_rule[finding.severity, finding.rule].append(finding)
    lines = []
    for (severity, rule), found in by_rule.items():
        lines += [f"{severity} [{rule}] {finding.node!r}: {finding.message}" for finding in found[:SHOWN_PER_RULE]]
        if len(found) > SHOWN_PER_RULE:
            lines.append(f"  ... and {len(found) - SHOWN_PER_RULE} more.")
        lines.append(f"  {found[0].remedy}")
    return lines


def _destination(model_path: Path, out: Path | None) -> Path:
    name = f"{model_path.stem}.fixed.onnx"
    if out is None:
        return model_path.with_name(name)
    path = out / name if out.is_dir() or not out.suffix else out
    if path.exists() and path.samefile(model_path):
        raise InputError(f"--out is the model itself, {model_path}, which is never changed. Name another file.")
    return path


def _stamped(model: Model) -> Model:
    """Returns the model with its digest in its metadata, by which a later --fix knows the file as its own."""
    bare = _with_stamp(model, None)
    return _with_stamp(bare, bare.exact_digest())


def _is_unchanged_repair(path: Path) -> bool:
    try:
        model = load_model(path)
    except InputError:
        return False
    return model.metadata.get(STAMP_KEY) == _with_stamp(model, None).exact_digest()


def _with_stamp(model: Model, stamp: str | None) -> Model:
    metadata = {key: value for key, value in model.metadata.items() if key != STAMP_KEY}
    if stamp:
        metadata[STAMP_KEY] = stamp
    proto = model.copy_proto()
    onnx.helper.set_model_props(proto, metadata)
    return from_proto(proto, model.label, weights=model.weights)
