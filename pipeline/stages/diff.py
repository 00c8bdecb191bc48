"""`diff`: how two output folders differ in result, inputs, policy, graph, precisions and scales."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from onnx import NodeProto

from pipeline.core.errors import InputError
from pipeline.core.graph.model import Model
from pipeline.core.graph.model_file import load_model
from pipeline.core.graph.nodes import optional_input
from pipeline.core.graph.operators import DQ, WEIGHTED_OPS, Q
from pipeline.core.output_folder import MANIFEST, MODEL, PLAN, REPORT
from pipeline.core.plan import Plan, Quantizer, load_plan
from pipeline.core.sqnr import decibels
from pipeline.core.target import Scheme, Target
from pipeline.core.wording import counted, listed, printable
from pipeline.release.manifest import Manifest, load_manifest
from pipeline.verify.figures import format_pair
from pipeline.verify.report.schema import Report, load_report

SHOWN = 10  # names or tensors listed; chosen to keep the summary short
SAME_SCALE = 1e-4  # the relative change below which scales count as equal; chosen well above float32 rounding
# What each key of a target means for the graph.
POLICY = {
    "runtime": "the runtime that will execute it",
    "activations": "activation type and range",
    "weights": "weight type and range",
    "granularity": "one weight scale per",
    "bias_bits": "bits of an integer bias (none keeps it float)",
    "weighted_ops": "operators with quantized weights",
    "other_ops": "other operators with quantized inputs",
    "quantize_outputs": "a quantizer on each layer's output too",
    "quantize_skips": "a quantizer on residual skips",
    "fused_ops": "operators that fuse with the layer before them",
    "tied_ops": "operators whose inputs and output share a scale",
    "min_channels": "the fewest channels worth quantizing",
    "channel_multiple": "the channel multiple that its kernels need",
    "max_attention_length": "the longest attention that is quantized",
}
T = TypeVar("T")


@dataclass(frozen=True)
class Run:
    """The files of one output folder. Each is None where the folder has none."""

    folder: Path
    plan: Plan | None
    model: Model | None
    report: Report | None
    manifest: Manifest | None


@dataclass(frozen=True)
class Difference:
    """The differences between two runs, by section.

    A section is empty where the two agree, and absent where one folder lacks its file.
    """

    folders: tuple[Path, Path]
    sections: dict[str, list[str]]
    passed = True  # a difference is no failure

    def summary(self) -> str:
        """Returns the differences as text."""
        lines = [f"A: {self.folders[0]}", f"B: {self.folders[1]}"]
        same = []
        for title, found in self.sections.items():
            if found:
                lines += ["", title, *(f"  {line}" for line in found)]
            else:
                same.append(title.lower())
        if same:
            lines += ["", f"The same: {', '.join(same)}."]
        return "\n".join(map(printable, lines))


def compare_runs(first: Run, second: Run) -> Difference:
    """Compares two runs in every section for which both have the files."""
    sections: dict[str, list[str]] = {}
    if first.report and second.report:
        sections["Result"] = _changes(_result(first.report), _result(second.report))
        sections["Inputs"] = _changes(_inputs(first.report), _inputs(second.report))
        sections["Options"] = _changes(first.report.recipe, second.report.recipe)
    if first.manifest and second.manifest:
        sections["Libraries"] = _changes(_libraries(first.manifest), _libraries(second.manifest))
    if first.plan and second.plan:
        sections["Policy"] = list(_policy(first.plan.target, second.plan.target))
        sections["Precisions"] = list(_precisions(first.plan, second.plan))
        sections["Activation scales"] = list(_scales(first.plan, second.plan, "activation"))
        sections["Weight scales"] = list(_scales(first.plan, second.plan, "weight"))
    if first.model and second.model:
        sections["Graph"] = _changes(_graph(first.model), _graph(second.model), missing=0)
    for side, run, other in (("A", first, second), ("B", second, first)):
        for part in ("plan", "report"):
            if getattr(other, part) and not getattr(run, part):
                sections.setdefault("Not compared", []).append(f"{side} has no {part}")
    return Difference((first.folder, second.folder), sections)


def _changes(first: Mapping[str, Any], second: Mapping[str, Any], missing: object = None) -> list[str]:
    lines: list[str] = []
    for key in {**first, **second}:
        lines += _change(key, first.get(key, missing), second.get(key, missing))
    return lines


def _change(label: str, old: object, new: object) -> Iterator[str]:
    if old != new:
        yield f"{label}: {_show(old)} -> {_show(new)}"


def _show(value: object) -> str:
    if isinstance(value, Scheme):
        return f"{value.dtype} {value.qmin}..{value.qmax} {'symmetric' if value.symmetric else 'with a zero point'}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "none" if value is None or value == [] else str(value)


def _result(report: Report) -> dict[str, str]:
    evaluation, point = report.evaluation, report.evaluation.operating_point
    result = {"verdict": report.verdict, "evidence": report.evidence, "retention": f"{evaluation.retention:.2%}"}
    scores = [evaluation.metric, *evaluation.secondary]
    if point:
        scores += [point.precision, point.recall]
    for score in scores:
        reference, candidate = format_pair(score)
        result[score.name] = f"{candidate} (float {reference})"
    for output in evaluation.outputs[:SHOWN]:
        result[f"SQNR of {output.label}"] = decibels(output.sqnr)
    result["failed checks"] = ", ".join(check.name for check in report.failures) or "none"
    for label, text in report.facts():
        if label in ("Audit", "Speed", "Latency"):
            result[label.lower()] = text
    return result


def _inputs(report: Report) -> dict[str, str]:
    inputs = {"float model": (report.float_model.content or report.float_model.sha256)[:12]}
    for name, facts in (("validation data", report.validation), ("calibration data", report.calibration)):
        if facts:
            inputs[name] = f"{counted(facts.samples, 'sample')} ({facts.fingerprint[:12]})"
    return inputs


def _libraries(manifest: Manifest) -> dict[str, str]:
    return {**manifest.libraries, "trt-pipeline's code": manifest.code_sha256[:12]}


def _policy(first: Target, second: Target) -> Iterator[str]:
    yield from _change("target", first.name, second.name)
    for key in Target.model_fields:
        if key in ("name", "version"):
            continue
        meaning, old, new = POLICY.get(key, key), getattr(first, key), getattr(second, key)
        if not isinstance(old, tuple):
            yield from _change(meaning, old, new)
            continue
        sides = []
        for side, ops in (("A", set(old) - set(new)), ("B", set(new) - set(old))):
            if ops:
                sides.append(f"only {side} has {', '.join(sorted(ops))}")
        if sides:
            yield f"{meaning}: {'; '.join(sides)}"


def _precisions(first: Plan, second: Plan) -> Iterator[str]:
    """Yields the precision changes. Nodes with the same change and the same rule share a line."""
    yield from _change("quantized multiply-adds", f"{first.int8_share:.1%}", f"{second.int8_share:.1%}")
    groups = defaultdict(list)
    for name, old in first.nodes.items():
        new = second.nodes.get(name)
        if new and new.precision != old.precision:
            groups[old.op, old.precision, new.precision, new.rule].append(name)
    for (op, before, after, _), names in sorted(groups.items(), key=lambda group: group[0][0] not in WEIGHTED_OPS):
        reason = second.nodes[names[0]].reason
        yield f"{len(names)} {op}, {before} -> {after} ({reason}): {listed(names, SHOWN if op in WEIGHTED_OPS else 3)}"
    yield from _one_sided("node", first.nodes, second.nodes)


def _one_sided(noun: str, first: Mapping[str, object], second: Mapping[str, object]) -> Iterator[str]:
    for side, own, other in (("A", first, second), ("B", second, first)):
        names = [name for name in own if name not in other]
        if names:
            yield f"{counted(len(names), noun)} only in {side}: {listed(names)}"


def _scales(first: Plan, second: Plan, kind: str) -> Iterator[str]:
    old, new = _by_tensor(first, kind), _by_tensor(second, kind)
    yield from _change("distinct scales", len(set(map(id, old.values()))), len(set(map(id, new.values()))))
    yield from _one_sided("quantized tensor", old, new)
    regrouped, moves = [], {}
    for name in old:
        if name not in new:
            continue
        if _count(old[name]) == _count(new[name]):
            moves[name] = _largest_change(old[name], new[name])
        else:
            regrouped.append(name)
    if regrouped:
        change = f"{_granularity(old[regrouped[0]])} -> {_granularity(new[regrouped[0]])}"
        yield f"{counted(len(regrouped), 'tensor')}, {change}: {listed(regrouped)}"
    moved = [name for name in moves if _size(moves[name]) > SAME_SCALE]
    moved.sort(key=lambda name: -_size(moves[name]))
    if moved:
        ending = f"; the {SHOWN} that differ most:" if len(moved) > SHOWN else ":"
        yield f"{len(moved)} of {len(moves)} differ{ending}"
    for name in moved[:SHOWN]:
        before, after = moves[name]
        yield f"  {name}: {before:.4g} -> {after:.4g} ({after / before - 1:+.1%})"
    shifted = [name for name in moves if old[name].zero_point != new[name].zero_point]
    if shifted:
        yield f"zero points differ for {counted(len(shifted), 'tensor')}: {listed(shifted)}"


def _granularity(quantizer: Quantizer) -> str:
    return "per tensor" if quantizer.axis is None else "per channel"


def _by_tensor(plan: Plan, kind: str) -> dict[str, Quantizer]:
    found = {}
    for quantizer in plan.active_quantizers().values():
        if quantizer.kind == kind and quantizer.scale:
            found.update(dict.fromkeys(quantizer.tensors, quantizer))
    return found


def _count(quantizer: Quantizer) -> int:
    return len(quantizer.scale) if isinstance(quantizer.scale, list) else 1


def _largest_change(first: Quantizer, second: Quantizer) -> tuple[float, float]:
    old, new = np.ravel(first.scale or []).tolist(), np.ravel(second.scale or []).tolist()
    return max(zip(old, new, strict=True), key=_size)


def _size(move: tuple[float, float]) -> float:
    return float(abs(np.log(move[1] / move[0]))) if min(move) > 0 else 0.0


def _feeds_quantizer(model: Model, node: NodeProto) -> bool:
    """Returns whether a node's output goes into a Q, directly or through a Clip that narrows its range."""
    consumers = model.consumers(node.output[0])
    return any(each.op_type == Q or (each.op_type == "Clip" and _feeds_quantizer(model, each)) for each in consumers)


def _graph(model: Model) -> dict[str, Any]:
    """Returns the model's digest, and counts of its operators, biases and Q/DQ placements."""
    found: Counter[str] = Counter(f"{node.op_type} nodes" for node in model.nodes)
    for node in model.nodes:
        sources = [model.producer.get(name) for name in node.input]
        dequantized = [source is not None and source.op_type == DQ for source in sources]
        if node.op_type in WEIGHTED_OPS and optional_input(node, 2):
            found["integer biases" if dequantized[2] else "float biases"] += 1
        elif node.op_type not in WEIGHTED_OPS and any(dequantized):
            found[f"{node.op_type} nodes with {'all' if all(dequantized) else 'some'} inputs quantized"] += 1
        if _feeds_quantizer(model, node):
            found[f"{node.op_type} outputs that go straight into a quantizer"] += 1
    return {"content": model.digest[:12], **dict(sorted(found.items()))}


def diff_command(first: Path, second: Path) -> Difference:
    """Compares two output folders."""
    return compare_runs(_read_run(Path(first)), _read_run(Path(second)))


def _read_run(folder: Path) -> Run:
    if not any((folder / name).is_file() for name in (PLAN, REPORT)):
        raise InputError(
            f"{folder} holds no {PLAN} or {REPORT}. Give a folder that `quantize`, `run` or `verify` wrote."
        )

    def read(name: str, reader: Callable[[Path], T]) -> T | None:
        return reader(folder / name) if (folder / name).is_file() else None

    return Run(
        folder, read(PLAN, load_plan), read(MODEL, load_model), read(REPORT, load_report), read(MANIFEST, load_manifest)
    )
