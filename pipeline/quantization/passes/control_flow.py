"""Quantizing inside If and Loop. Each body goes through all the passes as a model of its own, with the feeds that it
gets on the calibration data. Its Q/DQ then lie wholly inside it, which is the only form that TensorRT fuses.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

from pipeline.core.graph.bodies import as_model, bodies_of
from pipeline.core.graph.model import Model
from pipeline.core.graph.nodes import all_nodes
from pipeline.core.graph.operators import is_qdq
from pipeline.core.graph.patterns import names_a_node
from pipeline.core.graph.traversal import plugin_dependent
from pipeline.core.options import PlacementOptions, SearchBudget
from pipeline.core.plan import Plan, Reason
from pipeline.core.recipe import Override
from pipeline.core.runtime.progress import log
from pipeline.core.samples import Source
from pipeline.qdq.grid import Grid
from pipeline.qdq.placement.quantizers import set_threshold
from pipeline.quantization.body_feeds import body_feeds
from pipeline.quantization.passes.budget import MET, record_judgement
from pipeline.quantization.state import Pass, Products, QuantizationState

TIGHTENING = (1 / 4, 1 / 16)  # of a body's allowed noise, where the whole model misses its budget; by judgement
APART = 1 + 2**-9  # the factor on a scale that makes it another number in FP16 too
GIVEN_UP: Reason = ("search", "search: the body's error was too large for the whole model")


@dataclass(frozen=True)
class Bodies(Pass):
    """Gives each body that runs a plan. Bodies share the budget, and are judged by their own outputs."""

    gives: ClassVar[Products] = ("placement",)

    fp32: tuple[str, ...]
    overrides: tuple[Override, ...]
    budget: SearchBudget

    def applies(self, state: QuantizationState) -> bool:
        return state.plan.quantized_precision in state.precisions

    def run(self, state: QuantizationState) -> None:
        self.plan_bodies(state, 1.0)

    def plan_bodies(self, state: QuantizationState, tightening: float) -> None:
        """Plans every body anew, with this share of its usual allowance."""
        hidden, running = plugin_dependent(state.model), []
        for body in bodies_of(state.model):
            inner, entry = as_model(state.model, body), state.plan.nodes[body.node.name]
            is_typed = all(spec.dtype is not None for spec in inner.inputs)
            if not is_typed or body.node.output[0] in hidden or any(map(is_qdq, all_nodes(body.graph))):
                continue
            feeds, runs = body_feeds(state.model, body, inner, state.evaluator.data, state.evaluator.compute)
            if runs:
                running.append((body, inner, feeds, runs))
                entry.reason = entry.reason if entry.rule == "user" else "control flow: its body has a plan of its own"
            elif tightening == 1:
                log.warning("No calibration sample runs %s, so it stays in float", body.key)
        graphs = len(running) + any(node.quantized for node in state.plan.nodes.values())
        for body, inner, feeds, runs in running:
            log.info("Quantizing inside %s", body.key)
            allowed = (1 - self.budget.retention) * tightening / graphs
            pinned = ("*",) if state.plan.nodes[body.node.name].rule == "user" else None
            planned = self._planned(state, inner, feeds, allowed, pinned)
            planned.plan.runs = runs
            if state.plan.goal.gpu:
                _set_scales_apart(planned.plan)
            state.plan.bodies[body.key] = planned.plan
            state.fitted.set_body(body.key, planned.fitted)

    def _planned(
        self, state: QuantizationState, inner: Model, feeds: Source, allowed: float, pinned: tuple[str, ...] | None
    ) -> QuantizationState:
        nodes = list(all_nodes(inner.proto.graph))
        changes = {
            "fp32": pinned or tuple(each for each in self.fp32 if names_a_node(each, nodes)),
            "overrides": tuple(each for each in self.overrides if each.node and names_a_node(each.node, nodes)),
            "search_retention": 1 - allowed,
            "min_int8": 0.0,
        }
        return state.plan_body(inner, feeds, state.plan.goal, state.precisions, changes)


@dataclass(frozen=True)
class BodyFallback(Bodies):
    """Where the whole model still misses its budget, allows the bodies less noise, and at last none."""

    needs = ("judgement", "fallback")
    gives = ("fallback",)
    standard_only = True
    switch = "search"

    def applies(self, state: QuantizationState) -> bool:
        return state.misses(self.budget) and any(body.int8_share for body in state.plan.bodies.values())

    def run(self, state: QuantizationState) -> None:
        steps = state.plan.search.steps if state.plan.search else []
        for tightening in (*TIGHTENING, 0):
            if tightening:
                self.plan_bodies(state, tightening)
            else:
                _give_up(state.plan)
            judgement = state.judge(state.plan)
            is_met = judgement.meets(self.budget)
            record_judgement(state, judgement, self.budget, steps, MET if is_met else "the bodies are all float")
            if is_met:
                return


def patterns_outside_bodies(model: Model, given: PlacementOptions) -> dict[str, Any]:
    """Returns the user's --fp32 and overrides, without those that name nodes of a body alone."""
    inner = [node for body in bodies_of(model) for node in all_nodes(body.graph)]

    def applies(pattern: str | None) -> bool:
        return pattern is None or names_a_node(pattern, model.nodes) or not names_a_node(pattern, inner)

    return {
        "fp32": tuple(filter(applies, given.fp32)),
        "overrides": tuple(each for each in given.overrides if applies(each.node)),
    }


def _set_scales_apart(plan: Plan) -> None:
    """TensorRT merges a body's Q/DQ with an equal one outside it, and the body's Conv then runs in float."""
    for quantizer in plan.activation_quantizers().values():
        is_ours = quantizer.method not in ("trained", "override", "calibrator")
        if is_ours and quantizer.scale and not quantizer.offsets:
            set_threshold(plan, quantizer, Grid.of(quantizer).threshold * APART, None, quantizer.method)
    for body in plan.bodies.values():
        _set_scales_apart(body)


def _give_up(plan: Plan) -> None:
    for body in plan.bodies.values():
        body.move_to_fp32({name: GIVEN_UP for name, node in body.nodes.items() if node.quantized})
        _give_up(body)
