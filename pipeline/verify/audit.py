"""Holding the builder's layer list against the plan: a build that succeeds proves little."""

from collections import defaultdict
from typing import Literal

from pydantic import Field

from pipeline.core.engine import EngineLayer, activation_bytes, kernels
from pipeline.core.model import Model
from pipeline.core.plan import QUANTIZED, WEIGHTED_OPS, NodePlan, Plan, Record

FLOAT_TYPES = ("fp32", "fp16", "bf16")
NAMED_IN_SUMMARY = 3


class NodeAudit(Record):
    """What the builder did with one node of the plan."""

    planned: str
    built: str  # a precision; "fused" where it has no arithmetic of its own; "removed"; or "unknown"
    status: Literal["ok", "mismatch", "unknown"] = "ok"
    layers: list[str] = Field(default_factory=list)
    note: str = ""  # a sentence, where the status is not "ok"


class Audit(Record):
    """ "unknown" means that the list could not be read or does not show a layer's precision. It never passes."""

    status: Literal["pass", "fail", "unknown"]
    nodes: dict[str, NodeAudit] = Field(default_factory=dict)
    kernels: int | None = None
    quantized_kernels: int | None = None
    activation_bytes: int | None = None
    quantized_share: float | None = None  # of the multiply-adds, as the engine computes them

    @property
    def passed(self) -> bool:
        return self.status == "pass"

    @property
    def mismatches(self) -> dict[str, NodeAudit]:
        return {name: node for name, node in self.nodes.items() if node.status == "mismatch"}

    @property
    def unknown(self) -> dict[str, NodeAudit]:
        return {name: node for name, node in self.nodes.items() if node.status == "unknown"}

    def summary(self) -> str:
        """One line that names the first nodes at fault."""
        if self.kernels is None:
            return "unknown: the builder's layer list could not be read"
        if self.passed:
            moved = f", {self.activation_bytes / 1e6:.1f} MB of activations moved" if self.activation_bytes else ""
            return f"no mismatch; {self.kernels} kernels, {self.quantized_kernels} of them quantized products{moved}"
        faults = self.mismatches or self.unknown
        named = "; ".join(f"{name} {node.note}" for name, node in list(faults.items())[:NAMED_IN_SUMMARY])
        more = f"; and {len(faults) - NAMED_IN_SUMMARY} more" if len(faults) > NAMED_IN_SUMMARY else ""
        return f"{'mismatch' if self.mismatches else 'unknown'}: {named}{more}"


def audit(plan: Plan, model: Model, layers: list[EngineLayer] | None) -> Audit:
    """`model` is the one that was built."""
    if layers is None:
        return Audit(status="unknown")
    naming = defaultdict(list)
    for layer in layers:
        for name in layer.nodes:
            naming[name].append(layer)
    nodes = {name: _judge(node, naming[name]) for name, node in plan.nodes.items()}
    found = {node.status for node in nodes.values()}
    total = sum(node.macs for node in plan.nodes.values())
    quantized = sum(plan.nodes[name].macs for name, node in nodes.items() if node.built in QUANTIZED)
    return Audit(
        status="fail" if "mismatch" in found else "unknown" if "unknown" in found else "pass",
        nodes=nodes,
        kernels=len(kernels(layers)),
        quantized_kernels=sum(layer.role == "product" and layer.precision in QUANTIZED for layer in kernels(layers)),
        activation_bytes=activation_bytes(layers),
        quantized_share=quantized / total if total else 0.0,
    )


def _judge(node: NodePlan, layers: list[EngineLayer]) -> NodeAudit:
    names = [layer.name for layer in layers]
    if node.op not in WEIGHTED_OPS:
        return NodeAudit(planned=node.precision, built="fused" if layers else "removed", layers=names)
    built = next((layer.precision for layer in layers if layer.role == "product"), "unknown")
    if built == node.precision:
        return NodeAudit(planned=node.precision, built=built, layers=names)
    note = f"was planned {node.precision} but runs in {built}"
    return NodeAudit(planned=node.precision, built=built, status="mismatch", layers=names, note=note)
