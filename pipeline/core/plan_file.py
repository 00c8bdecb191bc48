"""plan.json, laid out for editing by hand, and plan.npz, which holds the arrays that fitting produced."""

import json
from pathlib import Path
from typing import Any, get_args

from pipeline.core.errors import InputError
from pipeline.core.files import write_atomic
from pipeline.core.formats import load_record
from pipeline.core.plan import Plan, Rule
from pipeline.core.runtime.progress import log
from pipeline.core.speed_records import take_goal

ONE_ENTRY_A_LINE = ("nodes", "quantizers", "sensitivity")


def save_plan(plan: Plan, path: Path) -> None:
    """Writes plan.json, with one line for each node and each quantizer."""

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
    for body in bodies.values() if isinstance(bodies, dict) else ():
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
