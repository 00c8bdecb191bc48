"""`explain`: a plan in words, whole or for one node."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.graph.model import Model
from pipeline.core.graph.model_file import load_model
from pipeline.core.graph.patterns import matching
from pipeline.core.output_folder import MODEL, PLAN
from pipeline.core.plan import NodePlan, Plan, Quantizer, load_plan
from pipeline.core.sqnr import to_decibels
from pipeline.core.wording import printable
from pipeline.qdq.grid import Grid


@dataclass(frozen=True)
class Explanation:
    """The plan, the entries of the nodes that were asked for, and the lines that `explain` prints."""

    plan: Plan = field(repr=False)
    nodes: dict[str, NodePlan]
    lines: list[str]
    passed: bool = True

    def summary(self) -> str:
        """Returns the lines as text."""
        return "\n".join(map(printable, self.lines))


def explain_command(folder: Path, node: str | None) -> Explanation:
    """Describes the whole plan, or the nodes that match `node`."""
    path = folder if folder.is_file() else folder / PLAN
    if not path.is_file():
        raise InputError(f"There is no {path}. Give a folder that `run` or `quantize` wrote.")
    plan = load_plan(path).flattened()
    if node is None:
        return Explanation(plan, dict(plan.nodes), _describe_plan(plan))
    model = load_model(path.with_name(MODEL)) if path.with_name(MODEL).is_file() else None
    names = matching(plan.nodes, node, "NODE", "node")
    lines = []
    for name in names:
        lines += _describe_node(plan, name, model)
    return Explanation(plan, {name: plan.nodes[name] for name in names}, lines)


def _describe_plan(plan: Plan) -> list[str]:
    rows = [("node", "operator", "precision", "compute", "reason")]
    total_macs = plan.macs
    for name, node in plan.nodes.items():
        share = f"{node.macs / total_macs:.1%}" if node.macs else ""
        rows.append((name, node.op, node.precision, share, node.reason))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines += [
        "",
        f"Target {plan.target.name}: {plan.int8_share:.1%} of multiply-adds quantized, the rest in {plan.float_type}.",
    ]
    lines.append(f"rewrites: {', '.join(plan.rewrites) or 'none'}")
    lines += [f"{found.technique}: {', '.join(found.nodes)}" for found in plan.rescalings]
    shifted: list[str] = []
    for quantizer in plan.active_quantizers().values():
        shifted += quantizer.offsets
    if shifted:
        lines.append(f"offsets: {', '.join(shifted)}")
    if plan.trade_off:
        lines.append(f"Planned for {plan.goal}. Estimated, against plain FP16:")
        for tried in plan.trade_off.plans:
            line = f"  {tried.label}: {plan.trade_off.fp16_ms / tried.estimated_ms:.2f} times"
            lines.append(f"{line}, chosen" if tried.chosen else line)
    search = plan.search
    if search:
        lines.append(f"{search.wanted:g} wanted: {search.result()}.")
        for step in search.steps:
            gain = f"{step.retention_before:.4f} -> {step.retention_after:.4f}"
            lines.append(f"  {step.group} {step.action}: {gain} ({step.reason})")
    return lines


def _describe_node(plan: Plan, name: str, model: Model | None) -> list[str]:
    node = plan.nodes[name]
    lines = [f"{name} ({node.op}): {node.precision}; {node.reason}"]
    members = [other for other, entry in plan.nodes.items() if node.group and entry.group == node.group]
    if len(members) > 1:
        lines.append(f"  group     {', '.join(members)}")
    for port, used in sorted(node.inputs.items()):
        quantizer = plan.quantizers[used]
        title = "weight" if quantizer.kind == "weight" else f"input {port}"
        lines.append(f"  {title:9} {_describe(used, quantizer)}{'' if node.quantized else ' (not in use)'}")
    after = _output_quantizers(plan, members or [name], model)
    lines += [f"  output    {_describe(used, plan.quantizers[used])}" for used in after]
    if not after:
        lines.append("  output    float: no quantizer")
    noise = plan.sensitivity.get(name)
    if noise:
        parts = {
            "weights": noise.weights,
            "input": noise.activations,
            "both": noise.alone,
            "accumulated": noise.accumulated,
        }
        ratios = [f"{key} {to_decibels(value):.1f} dB" for key, value in parts.items() if value]
        lines.append("  SQNR      " + ", ".join(ratios))
    return lines


def _output_quantizers(plan: Plan, group: list[str], model: Model | None) -> list[str]:
    """Returns the group's own output quantizers, and those that its consumers put on its outputs."""
    found: list[str] = []
    outputs: set[str] = set()
    for name in group:
        if plan.nodes[name].quantized:
            found += plan.nodes[name].outputs.values()
        if model and name in model.node:
            outputs.update(model.node[name].output)
    for name, quantizer in plan.active_quantizers().items():
        if not outputs.isdisjoint(quantizer.tensors):
            found.append(name)
    return list(dict.fromkeys(found))


def _describe(name: str, quantizer: Quantizer) -> str:
    scheme, scale = quantizer.scheme, np.atleast_1d(quantizer.scale or 0.0)
    if quantizer.axis is not None:
        grid = f"{len(scale)} scales on axis {quantizer.axis}, {scale.min():.4g} to {scale.max():.4g}"
    else:
        grid = f"scale {scale[0]:.4g}, threshold {Grid.of(quantizer).threshold:.4g}, zero point {quantizer.zero_point}"
    shared = f"; shared by {', '.join(quantizer.tensors)}" if len(quantizer.tensors) > 1 else ""
    offsets = "".join(f"; {source} shifted by {steps} steps" for source, steps in quantizer.offsets.items())
    return f"{name}: {scheme.dtype} {scheme.qmin}..{scheme.qmax}, {grid}, from {quantizer.method}{shared}{offsets}"
