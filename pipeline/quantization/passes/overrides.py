"""Applying the recipe's overrides to the plan's quantizers, and finding those that came to nothing."""

import fnmatch
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pipeline.core.graph.patterns import matching
from pipeline.core.plan import NodePlan, Plan, Quantizer
from pipeline.core.recipe import Override
from pipeline.qdq.placement.quantizers import layers_of, set_threshold
from pipeline.quantization.state import Pass, QuantizationState

ACTIVATION_KEYS = ("threshold", "calibrator", "method", "percentile")
WEIGHT_KEYS = ("weight_threshold", "weight_method", "granularity")
# A key has no effect on a quantizer for which one of these is given too.
OUTRANKED_BY = {
    "calibrator": ("threshold",),
    "method": ("threshold", "calibrator"),
    "percentile": ("threshold", "calibrator"),
    "weight_method": ("weight_threshold",),
    "granularity": ("weight_threshold",),
}


class Setting(NamedTuple):
    """One key of one override, as it applies to one quantizer."""

    value: Any
    number: int  # of the override, counted from 1
    key: str  # as the user wrote it


@dataclass(frozen=True)
class Overrides(Pass):
    """Finds each quantizer's override. It replaces a trained or imported scale."""

    needs = ("quantizers",)
    gives = ("quantizers",)

    overrides: tuple[Override, ...]

    def run(self, state: QuantizationState) -> None:
        plan = state.plan
        for name, settings in settings_by_quantizer(plan, self.overrides).items():
            state.overrides[name] = Override(**{key: setting.value for key, setting in settings.items()})
            plan.quantizers[name].scale = None
        for layer in layers_of(state.model, plan):
            name = plan.nodes[layer.name].inputs[layer.weight_port]
            quantizer, override = plan.quantizers[name], state.overrides.get(name, Override())
            if override.granularity:
                quantizer.axis = layer.weight_axis if override.granularity == "channel" else None
            if override.weight_threshold:
                quantizer.axis = None
                set_threshold(plan, quantizer, override.weight_threshold, None, "override")


def settings_by_quantizer(plan: Plan, overrides: Sequence[Override]) -> dict[str, dict[str, Setting]]:
    """Returns the keys that apply to each quantizer. Later overrides win, key by key."""
    found: dict[str, dict[str, Setting]] = defaultdict(dict)
    for number, override in enumerate(overrides, 1):
        if not set(_given_keys(override)) - {"precision"}:
            continue
        for name in _matching_quantizers(plan, override):
            for key, written in _applicable_keys(override, plan.quantizers[name]).items():
                found[name][key] = Setting(getattr(override, written), number, written)
    return dict(found)


def idle_overrides(plan: Plan, overrides: Sequence[Override]) -> list[str]:
    """Returns a sentence for each override that has a key without effect on the finished plan."""
    active, effective = plan.active_quantizers(), set()
    for name, settings in settings_by_quantizer(plan, overrides).items():
        if name in active:
            effective |= {(each.number, each.key) for key, each in settings.items() if _is_decisive(key, settings)}
    sentences = []
    for number, override in enumerate(overrides, 1):
        if override.precision and _has_precision(plan, override):
            effective.add((number, "precision"))
        title, keys = f"Override {number}, for {override.node or override.tensor!r},", _given_keys(override)
        if not keys:
            sentences.append(f"{title} sets nothing. Give it a key such as `precision`, or remove it.")
        elif idle := [f"`{key}`" for key in keys if (number, key) not in effective]:
            sentences.append(
                f"{title} has no effect through {', '.join(idle)}: nothing that it matches is quantized in that way, "
                "or another key wins. `explain` shows each node's quantizers."
            )
    return sentences


def _given_keys(override: Override) -> list[str]:
    return [key for key in ("precision", *ACTIVATION_KEYS, *WEIGHT_KEYS) if getattr(override, key) is not None]


def _matching_entries(plan: Plan, pattern: str) -> list[NodePlan]:
    exact = [node for name, node in plan.nodes.items() if pattern in (name, node.op)]
    return exact or [
        plan.nodes[name] for name in matching(plan.nodes, pattern, "overrides.node", "node or operator type")
    ]


def _matching_quantizers(plan: Plan, override: Override) -> list[str]:
    if override.node is not None:
        return [name for node in _matching_entries(plan, override.node) for name in node.inputs.values()]
    known = dict.fromkeys(tensor for quantizer in plan.quantizers.values() for tensor in quantizer.tensors)
    tensors = set(matching(known, override.tensor or "", "overrides.tensor", "tensor that has a quantizer"))
    return [name for name, quantizer in plan.quantizers.items() if not tensors.isdisjoint(quantizer.tensors)]


def _applicable_keys(override: Override, quantizer: Quantizer) -> dict[str, str]:
    """Maps each key that the quantizer takes from the override to the key that the user wrote."""
    given = _given_keys(override)
    if quantizer.kind == "activation":
        return {key: key for key in given if key in ACTIVATION_KEYS}
    keys = {}
    if override.tensor in quantizer.tensors:  # for a weight named outright, the plain keys can mean nothing else
        if override.threshold:
            keys["weight_threshold"] = "threshold"
        if override.method in ("max", "mse"):
            keys["weight_method"] = "method"
    return keys | {key: key for key in given if key in WEIGHT_KEYS}


def _is_decisive(key: str, settings: dict[str, Setting]) -> bool:
    if key == "percentile" and "method" in settings and settings["method"].value != "percentile":
        return False
    return settings.keys().isdisjoint(OUTRANKED_BY.get(key, ()))


def _has_precision(plan: Plan, override: Override) -> bool:
    """Returns whether any node that the override is about has the precision that it asks for."""
    if override.node is not None:
        nodes = _matching_entries(plan, override.node)
    else:
        pattern, users = override.tensor or "", plan.quantizer_users()
        holding = [
            name
            for name, each in plan.quantizers.items()
            if pattern in each.tensors or fnmatch.filter(each.tensors, pattern)
        ]
        nodes = [plan.nodes[user] for name in holding for user in users[name]]
    if override.precision == "int8":
        return any(plan.nodes[node.group].quantized for node in nodes if node.group)
    return any(node.rule == "user" for node in nodes)
