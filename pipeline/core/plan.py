"""The plan, and plan.json: the only place where precision is decided.

The writer renders it, and the audit checks engines by it.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import Field

from pipeline.core.errors import InputError
from pipeline.core.files import hash_values, write_atomic
from pipeline.core.formats import Record, load_record
from pipeline.core.graph.operators import WEIGHTED_OPS
from pipeline.core.recipe import FloatType
from pipeline.core.runtime.progress import log
from pipeline.core.speed_records import Goal, TriedPlans, take_goal
from pipeline.core.target import Scheme, Target
from pipeline.core.wording import counted

# "unchanged" is for nodes that compute no floats.
Precision = Literal["int8", "fp8", "fp16", "fp32", "unchanged"]
QuantizedType = Literal["int8", "fp8"]
QUANTIZED = ("int8", "fp8")
# Why a node has its precision. docs/release.md lists them.
QuantizingRule = Literal["weighted", "forced", "skip", "other", "tied"]
StructuralRule = Literal[
    "fused", "float", "shape", "tail", "control", "recurrent", "unknown", "unsupported", "as found"
]
FallbackRule = Literal[
    "last", "small", "attention", "user", "search", "infinite", "overflow", "imprecise", "island", "slower"
]
Rule = Literal[QuantizingRule, StructuralRule, FallbackRule]
MOVABLE_RULES = ("weighted", "skip", "other")
Reason = tuple[Rule, str]  # the rule, and its explanation in words
ONE_ENTRY_A_LINE = ("nodes", "quantizers", "sensitivity")


class Quantizer(Record):
    """The parameters of real = (code - zero_point) * scale. Tensors that share a scale share a quantizer."""

    kind: Literal["activation", "weight"]
    tensors: list[str]
    scheme: Scheme
    axis: int | None = None
    method: str = ""  # where the scale came from: "mse", "trained", "override", ...
    scale: float | list[float] | None = None
    zero_point: int | list[int] = 0
    offsets: dict[str, int] = Field(default_factory=dict)  # steps subtracted upstream, and added back in biases
    padded_readers: list[str] = Field(default_factory=list)  # Convs whose padding moves before Q, to read an offset
    factored: bool = False  # a Conv's weight: written under one scale, with the channels' factors behind the Conv


class NodePlan(Record):
    """One node's precision, and the reason for it.

    `inputs` and `outputs` map a port's index to a quantizer. They apply only while `precision` is quantized.
    """

    op: str
    precision: Precision
    rule: Rule
    reason: str
    group: str | None = None  # the Conv, Gemm or MatMul that it fuses with, and falls back with
    macs: int = 0
    wide: bool = False  # quantized, but with FP32 around its Q/DQ even where the non-quantized layers are FP16
    inputs: dict[int, str] = Field(default_factory=dict)
    outputs: dict[int, str] = Field(default_factory=dict)

    @property
    def quantized(self) -> bool:
        return self.precision in QUANTIZED

    def keep_out_of_fp16(self, rule: Rule, reason: str) -> None:
        """Makes the node compute in FP32 wherever it would have computed in FP16."""
        self.wide = bool(self.inputs or self.outputs)
        if self.precision == "fp16":
            self.precision, self.rule, self.reason = "fp32", rule, reason


class Sensitivity(Record):
    """Noise as a share of the signal's power, at one fusion group's output."""

    weights: float  # from its own weights alone
    activations: float  # from its own input quantizer alone
    alone: float  # from both
    accumulated: float | None = None  # from everything up to and including it
    confirmed: float | None = None  # the share of the model's output error that it caused when tried alone


class SearchStep(Record):
    """One step of the fallback search: a fusion group moved to float, a quantizer given offsets, or either undone."""

    action: Literal["to float", "offset", "given back"]
    group: str  # or the quantizer
    reason: str
    retention_before: float
    retention_after: float
    int8_share: float
    estimated_ms: float | None = None  # on the goal's GPU


class Search(Record):
    """The accuracy budget, judged on the calibration data by weights that were fitted on other samples."""

    measure: str
    samples: int
    wanted: float
    reached: float
    met: bool
    uncertainty: float | None = None  # the standard error of `reached`
    stopped: str = ""  # why the search ended, where it ran
    judged: str = ""  # the plan's `arithmetic_digest` then; after an edit, these figures no longer hold
    steps: list[SearchStep] = Field(default_factory=list)

    def result(self) -> str:
        """Returns the figure with its uncertainty, and why the search stopped, in words."""
        spread = "" if self.uncertainty is None else f" ± {self.uncertainty:.4f}"
        found = f"{self.measure} {self.reached:.4f}{spread} on {counted(self.samples, 'calibration sample')}, simulated"
        return f"{found}; the search stopped because {self.stopped}" if self.stopped else found

    def shortfall(self, min_retention: float) -> str | None:
        """Returns what keeps the plan from its budget, or None. `min_retention` may be lower than it was then."""
        if self.met or min_retention <= self.reached < self.wanted:
            return None
        if self.reached >= self.wanted:
            return "an output is noisier than --min-sqnr allows"
        return f"{self.measure} reached {self.reached:.4f}, and {self.wanted:g} is wanted"


class Rescaling(Record):
    """A per-channel factor moved between neighbours; the float function stays the same."""

    technique: Literal["equalization", "smoothquant", "ranges", "outliers"]
    tensors: list[str]
    nodes: list[str]


class Plan(Record):
    """The precision of every node and the parameters of every quantizer, as stored in plan.json."""

    format: Literal["trt-pipeline-plan"] = "trt-pipeline-plan"
    version: Literal[3] = 3
    model_digest: str
    target: Target
    goal: Goal = Field(default_factory=Goal)
    rewrites: list[str] = Field(default_factory=list)  # from the float model to the one whose nodes are named here
    rearranged_attention: list[str] = Field(default_factory=list)  # by its Softmax: written as TensorRT fuses it
    input_shapes: dict[str, list[list[int]]] = Field(default_factory=dict)  # min, opt and max from calibration
    arrays_digest: str | None = None  # of the fitted weights in the file beside the plan
    search: Search | None = None
    trade_off: TriedPlans | None = None
    nodes: dict[str, NodePlan]
    quantizers: dict[str, Quantizer] = Field(default_factory=dict)
    rescalings: list[Rescaling] = Field(default_factory=list)
    sensitivity: dict[str, Sensitivity] = Field(default_factory=dict)
    bodies: dict[str, "Plan"] = Field(default_factory=dict)  # of If and Loop nodes, each under NODE/ATTRIBUTE
    runs: float = 1.0  # how often this graph ran for each run of the graph around it

    @property
    def quantized_precision(self) -> QuantizedType:
        return "fp8" if self.target.activations.dtype == "fp8" else "int8"

    @property
    def float_type(self) -> FloatType:
        return self.goal.float_type

    @property
    def precisions(self) -> set[Precision]:
        return {node.precision for node in self.flattened().nodes.values()}

    @property
    def shipped_precision(self) -> Precision:
        """The quantized type, or the float type where nothing is quantized."""
        return self.quantized_precision if self.quantized_precision in self.precisions else self.float_type

    @property
    def movable_groups(self) -> list[str]:
        """The quantized fusion groups that may move to float, and the skip edges, whose Q/DQ can go on its own."""
        return [name for name, node in self.nodes.items() if node.rule in MOVABLE_RULES and node.quantized]

    @property
    def macs(self) -> int:
        return sum(node.macs for node in self.flattened().nodes.values())

    @property
    def int8_share(self) -> float:
        """The quantized share of all multiply-adds. FP8 counts too."""
        return sum(node.macs for node in self.flattened().nodes.values() if node.quantized) / max(self.macs, 1)

    @property
    def fallback_layers(self) -> list[str]:
        """The weighted nodes that the search or the user moved to float."""
        moved = []
        for name, node in self.flattened().nodes.items():
            if node.op in WEIGHTED_OPS and not node.quantized and node.rule in ("search", "user"):
                moved.append(name)
        return moved

    def arithmetic_digest(self) -> str:
        """Returns a hash of the precisions and quantizer parameters, which determine what the model computes."""
        nodes = [[node.precision, node.wide, node.inputs, node.outputs] for node in self.nodes.values()]
        quantizers = [[each.scale, each.zero_point, each.offsets] for each in self.quantizers.values()]
        return hash_values(nodes, quantizers, *(body.arithmetic_digest() for body in self.bodies.values()))

    def decisions_digest(self) -> str:
        """Returns a hash of what rendering reads. Plans for two GPUs that come out alike have the same."""
        record: Any = dict.fromkeys(("goal", "search", "sensitivity", "bodies", "trade_off"), True)
        record["nodes"] = {"__all__": {"reason"}}
        bodies = {key: body.decisions_digest() for key, body in self.bodies.items()}
        return hash_values(self.model_dump_json(exclude=record), self.float_type, bodies)

    def flattened(self) -> "Plan":
        """Returns a view to read from, in which the bodies' nodes follow the graph's own, weighted by their runs."""
        if not self.bodies:
            return self
        nodes, quantizers, sensitivity = dict(self.nodes), dict(self.quantizers), dict(self.sensitivity)
        for key, body in self.bodies.items():
            flat = body.flattened()
            for name, quantizer in flat.quantizers.items():
                quantizers[f"{key}/{name}"] = quantizer
            sensitivity.update(flat.sensitivity)
            for name, node in flat.nodes.items():
                nodes[name] = node.model_copy(update={"macs": round(node.macs * body.runs)})
                nodes[name].inputs = {port: f"{key}/{used}" for port, used in node.inputs.items()}
                nodes[name].outputs = {port: f"{key}/{used}" for port, used in node.outputs.items()}
        return self.model_copy(
            update={"nodes": nodes, "quantizers": quantizers, "sensitivity": sensitivity, "bodies": {}}
        )

    def quantizer_users(self) -> dict[str, list[str]]:
        """Returns the nodes that list each quantizer, whether they are quantized or not."""
        users: dict[str, list[str]] = {name: [] for name in self.quantizers}
        for name, node in self.nodes.items():
            for quantizer in dict.fromkeys((*node.inputs.values(), *node.outputs.values())):
                users[quantizer].append(name)
        return users

    def active_quantizers(self) -> dict[str, Quantizer]:
        """Returns the quantizers that quantized nodes use."""
        active = {}
        for node in self.nodes.values():
            if node.precision in QUANTIZED:
                for name in (*node.inputs.values(), *node.outputs.values()):
                    active[name] = self.quantizers[name]
        return active

    def move_to_fp32(self, moves: Mapping[str, Reason]) -> None:
        """Moves nodes or whole fusion groups to FP32. Their quantizers stay listed, so that an edit can undo it."""
        for name, node in self.nodes.items():
            reason = moves.get(name) or moves.get(node.group or "")
            if reason and node.precision != "unchanged":
                node.precision = "fp32"
                node.rule, node.reason = reason

    def move_to_float(self, moves: Mapping[str, Reason]) -> None:
        """Moves nodes or fusion groups to the float type. What FP16 cannot hold goes to FP32, or stays there."""
        for name, node in self.nodes.items():
            reason = moves.get(name) or moves.get(node.group or "")
            needs_fp32 = node.precision == "fp32" and self.float_type == "fp16"
            if reason and node.precision != "unchanged" and not needs_fp32:
                node.precision = "fp32" if node.wide else self.float_type
                node.rule, node.reason = reason

    def with_floats(self, groups: Iterable[str]) -> "Plan":
        """Returns a copy for a trial, with these fusion groups in the float type."""
        trial = self.copy_for_trial()
        trial.move_to_float(dict.fromkeys(groups, ("search", "")))
        return trial

    def copy_for_trial(self) -> "Plan":
        """Returns a copy whose nodes can be edited. It shares the quantizers."""
        return self.model_copy(update={"nodes": {name: node.model_copy() for name, node in self.nodes.items()}})

    def activation_quantizers(self) -> dict[str, Quantizer]:
        """Returns the activation quantizers, whether in use or not."""
        return {name: quantizer for name, quantizer in self.quantizers.items() if quantizer.kind == "activation"}


def save_plan(plan: Plan, path: Path) -> None:
    """Writes plan.json, with one line for each node and each quantizer, so that it can be edited by hand."""

    def text(value: object) -> str:
        return json.dumps(value, ensure_ascii=False)

    sections = []
    for key, value in plan.model_dump(mode="json").items():
        if key in ONE_ENTRY_A_LINE and value:
            entries = ",\n".join(f"    {text(name)}: {text(entry)}" for name, entry in value.items())
            sections.append(f"  {text(key)}: {{\n{entries}\n  }}")
        else:
            sections.append(f"  {text(key)}: {text(value)}")
    write_atomic(path, "{\n" + ",\n".join(sections) + "\n}\n")


def load_plan(path: Path) -> Plan:
    """Reads and validates a plan.json."""
    plan = load_record(path, Plan, "Use the plan.json that `quantize` wrote, or run it again.", _migrate)
    for name, node in plan.nodes.items():
        if unknown := {*node.inputs.values(), *node.outputs.values()} - plan.quantizers.keys():
            raise InputError(f"{path}: node {name!r} uses quantizer {min(unknown)!r}, which the plan lacks. Add it.")
    return plan


def _migrate(values: dict[str, Any]) -> None:
    if str(values.get("version", 1)) == "1":
        _from_version_1(values)
    if "goal" not in values:
        _from_version_2(values)


def _from_version_2(values: dict[str, Any]) -> None:
    """Version 2 has its goal in `trade_off`, and a fixed chain of rewrites."""
    goal = take_goal(values.get("trade_off")) | {"float_type": values.pop("float_type", "fp32")}
    is_fp8 = '"dtype": "fp8"' in json.dumps(values.get("target"))
    opset = 19 if goal["float_type"] == "fp16" or goal.get("assumed") is False or is_fp8 else 13
    rewrites = ["strip-qdq", "fp32", f"opset-{opset}", "fold-constants", "fold-into-layers"]
    for key, rewrite in (("as_matmuls", "matmuls"), ("decompose_rnn", "unroll-rnn")):
        if values.pop(key, False):
            rewrites.append(rewrite)
    values.pop("fallback_type", None)  # each node has its own precision
    values.update(version=3, goal=goal, rewrites=rewrites)
    bodies = values.get("bodies")
    if isinstance(bodies, dict):
        for body in bodies.values():
            if isinstance(body, dict):
                _from_version_2(body)


def _from_version_1(values: dict[str, Any]) -> None:
    """An unknown `rule` becomes "user", because version 1 allowed any text."""
    nodes = values.get("nodes")
    if not isinstance(nodes, dict):
        return
    for name, node in nodes.items():
        if isinstance(node, dict) and isinstance(node.get("rule"), str) and node["rule"] not in get_args(Rule):
            log.warning("Node %s has the unknown rule %r in the plan, which is read as 'user'.", name, node["rule"])
            node["rule"] = "user"
