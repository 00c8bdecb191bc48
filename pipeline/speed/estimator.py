"""The estimated time of any plan for one model, on one GPU and TensorRT, and the layers that are faster in float."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial

import numpy as np

from pipeline.build.profiles import profiles_for
from pipeline.core.graph.bodies import bodies_of
from pipeline.core.graph.model import Model, Specs, TensorSpec
from pipeline.core.graph.nodes import attribute
from pipeline.core.graph.operators import RECURRENT_OPS, is_integer_operator
from pipeline.core.options import ProfileOptions, SpeedOptions
from pipeline.core.plan import NodePlan, Plan
from pipeline.core.runtime.shapes import specs_for
from pipeline.core.speed_records import Goal, TimeEstimate, trt_title
from pipeline.qdq.prepare.rewrites import rewritten
from pipeline.speed.fusion import GENERATIONS, has_fp8
from pipeline.speed.gpu import REFERENCE_GPU, load_gpu
from pipeline.speed.kernels import KernelPlanner
from pipeline.speed.roofline import FITTED, Kernel

SLOWEST_SHOWN = 8  # chosen for the report's table
KIND_TITLES = {"pointwise": "pointwise and pooling", "reformat": "reformats"}
# Trials x the model's nodes, chosen to bound the time. A nano detector is tried layer by layer, a large graph in runs.
NODES_TRIED = 100_000
FEWEST_RUNS = 4


class Estimator:
    """Sums the roofline over a plan's kernels. `specs` are for one sample's feed; the options may ask for others."""

    def __init__(self, model: Model, specs: Specs, goal: Goal, options: SpeedOptions) -> None:
        self.gpu = goal.gpu or load_gpu(REFERENCE_GPU)  # for another runtime, the search still needs costs
        self.generation = GENERATIONS[goal.trt_version]
        specs = _at_opt_shapes(model, specs, options.shapes)
        rows = batch_of(model, {spec.name: specs[spec.name].static_shape or () for spec in model.inputs})
        self.batch = goal.batch or rows
        self.goal = goal.model_copy(update={"batch": self.batch})
        self._planner = KernelPlanner(model, specs, self.generation, self.batch / rows, options.tf32)
        self.graph = self._planner.graph
        self._kernel_ms = cache(partial(FITTED.milliseconds, gpu=self.gpu))  # plans share most of their kernels

    def milliseconds(self, plan: Plan) -> float:
        """Returns the plan's estimated time for one batch."""
        return self._total_ms(self._planner.kernels(plan))

    def _total_ms(self, kernels: list[Kernel]) -> float:
        return max(math.fsum(map(self._kernel_ms, kernels)), FITTED.launch_ms)

    def fp16_milliseconds(self, plan: Plan) -> float:
        """Returns the estimated time of the plan's model with every layer in FP16."""
        return self.milliseconds(_in_fp16(plan))

    def attention_to_rearrange(self, plan: Plan) -> list[str]:
        """Returns the Softmax of each attention that is faster in the fused form, before any layer is quantized."""
        candidates = [each.softmax.name for each in self.graph.attention if each.can_be_rearranged]
        if not candidates:
            return []
        trial = _in_fp16(plan)
        trial.rearranged_attention = []
        before, faster = self.milliseconds(trial), []
        for name in candidates:
            trial.rearranged_attention = [name]
            if self.milliseconds(trial) < before:
                faster.append(name)
        return faster

    def estimate(self, plan: Plan) -> TimeEstimate:
        """Returns the plan's time beside plain FP16's, and where it goes."""
        kernels = self._planner.kernels(plan)
        parts: dict[str, float] = defaultdict(float)
        by_node: dict[str, float] = defaultdict(float)
        for kernel in kernels:
            ms = self._kernel_ms(kernel)
            parts[_title(kernel, plan)] += ms
            by_node[kernel.node] += ms
        return TimeEstimate(
            gpu=self.gpu.title,
            runtime=trt_title(self.goal.trt_version),
            batch=self.batch,
            planned=not self.goal.assumed,
            ms=self._total_ms(kernels),
            fp16_ms=self.fp16_milliseconds(plan),
            kernels=len(kernels),
            parts=_largest(parts, len(parts)),
            slowest=_largest(by_node, SLOWEST_SHOWN),
        )


def _in_fp16(plan: Plan) -> Plan:
    """Returns a plan to estimate, and no more, in which every node is in FP16."""
    plain = NodePlan(op="", precision="fp16", rule="float", reason="")
    nodes = dict(plan.nodes)
    for name, node in nodes.items():
        if node.precision != "unchanged":
            nodes[name] = plain
    return plan.model_copy(update={"nodes": nodes, "goal": plan.goal.model_copy(update={"float_type": "fp16"})})


def _at_opt_shapes(model: Model, specs: Specs, options: ProfileOptions) -> Specs:
    if not options.opt_shapes:
        return specs
    seen = {spec.name: [specs[spec.name].static_shape or ()] * 3 for spec in model.inputs}
    profiles = profiles_for(model, options, seen)
    wanted = {name: shapes[1] for name, shapes in seen.items()}
    if profiles:
        wanted.update((name, bounds.opt) for name, bounds in profiles[0].items())
    return specs_at(model, wanted)


def specs_at(model: Model, shapes: Mapping[str, Sequence[int]]) -> Specs:
    """Returns every tensor's shape, given those of the inputs."""
    return specs_for(model, {spec.name: np.zeros(shapes[spec.name], spec.dtype) for spec in model.inputs})


def batch_of(model: Model, shapes: Mapping[str, Sequence[int]]) -> int:
    """Returns the batch size of these input shapes. It is the first axis, except in a sequence-first input."""
    for spec in model.inputs:
        if shape := shapes.get(spec.name):
            return max(shape[batch_axis(model, spec)], 1)
    return 1


def batch_axis(model: Model, spec: TensorSpec) -> int:
    """Returns the axis of an input that counts samples: 1 where a recurrent layer reads it as it is."""
    for node in model.consumers(spec.name):
        if node.op_type in RECURRENT_OPS and spec.rank == 3 and not attribute(node, "layout", 0):
            return 1
    return 0


def _title(kernel: Kernel, plan: Plan) -> str:
    if kernel.kind in KIND_TITLES:
        return KIND_TITLES[kernel.kind]
    precision = plan.nodes[kernel.node].precision
    return f"{'FP32' if precision == 'unchanged' else precision.upper()} layers"


def _largest(times: Mapping[str, float], count: int) -> dict[str, float]:
    return {name: round(times[name], 6) for name in heapq.nlargest(count, times, key=times.__getitem__)}


def estimates_for_plan(float_model: Model, plan: Plan, goal: Goal, options: SpeedOptions) -> list[TimeEstimate]:
    """Returns the estimate for a plan of ours, where there can be one."""
    if plan.target.runtime != "tensorrt":
        return []
    model = rewritten(float_model, plan.rewrites).model
    shapes = {name: seen[1] for name, seen in plan.input_shapes.items()}
    if model.node.keys() != plan.nodes.keys() or any(spec.name not in shapes for spec in model.inputs):
        return []
    return estimates_for(model, specs_at(model, shapes), plan, goal, options)


def estimates_for(model: Model, specs: Specs, plan: Plan, goal: Goal, options: SpeedOptions) -> list[TimeEstimate]:
    """Returns the estimates for a model whose nodes the plan names. It may be any tool's Q/DQ model."""
    if any(map(is_integer_operator, model.nodes)) or bodies_of(model):  # the latency model has no control flow
        return []
    estimate = Estimator(model, specs, goal, options).estimate(plan)
    fixed = next((spec.shape[batch_axis(model, spec)] for spec in model.inputs if spec.shape), None)
    if "fp8" in plan.precisions and not has_fp8(goal):
        estimate.advice = "There is no FP8 there, so this model will not build: quantize it for that GPU and runtime."
    elif isinstance(fixed, int) and fixed != estimate.batch:
        estimate.advice = f"The model's batch is fixed at {fixed}: export it for {estimate.batch} to get this speed."
    return [estimate]


def slow_groups(plan: Plan, estimator: Estimator, least_share: float = 0) -> list[str]:
    """Returns the fusion groups whose move to float lowers the estimate, leaving `least_share` quantized."""
    in_float: dict[str, dict[str, NodePlan]] = defaultdict(dict)  # by group: its entries once it has moved
    for name, node in plan.with_floats(plan.movable_groups).nodes.items():
        in_float[name][name] = in_float[node.group or name][name] = node
    moved: dict[str, None] = {}
    best, best_ms = plan, estimator.milliseconds(plan)
    for run in runs_of(plan):
        if moved.keys() >= set(run):
            continue
        trial = best.model_copy(update={"nodes": dict(best.nodes)})  # a copy of each entry would cost a third more
        for group in run:
            trial.nodes.update(in_float[group])
        if least_share and trial.int8_share < least_share:
            continue
        trial_ms = estimator.milliseconds(trial)
        if trial_ms < best_ms:
            best, best_ms = trial, trial_ms
            moved.update(dict.fromkeys(run))
    return list(moved)


def runs_of(plan: Plan) -> Iterator[list[str]]:
    """Yields runs of neighbouring quantized groups, shortest first. A run pays for two borders, however long it is."""
    groups = plan.movable_groups
    most_runs = max(NODES_TRIED / len(plan.nodes) / 2, FEWEST_RUNS)
    size = 1
    while size < 2 * len(groups):
        starts = range(0, len(groups), size)
        for start in starts if len(starts) <= most_runs else starts[:1]:  # the first layers gain least from INT8
            yield groups[start : start + size]
        size *= 2
