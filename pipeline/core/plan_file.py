"""plan.json, laid out for editing by hand, and plan.npz, which holds the arrays that fitting produced."""

import json
from pathlib import Path

from pydantic import ValidationError

from pipeline.core.errors import InputError
from pipeline.core.files import read_text, write_atomic
from pipeline.core.plan import NodePlan, Plan, Quantizer
from pipeline.core.recipe_file import describe_invalid

ONE_ENTRY_A_LINE = ("nodes", "quantizers", "sensitivity")


def save_plan(plan: Plan, path: Path) -> None:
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
    try:
        values = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Correct it, or run `quantize` again.") from error
    if not isinstance(values, dict) or values.get("format") != Plan.model_fields["format"].default:
        raise InputError(f"{path} is not a plan. Give the plan.json that `quantize` wrote.")
    if values.get("version") != Plan.model_fields["version"].default:
        raise InputError(f"{path} is a version {values.get('version')} plan. Upgrade trt-pipeline to read it.")
    try:
        plan = Plan.model_validate(values)
    except ValidationError as error:
        known = [*Plan.model_fields, *NodePlan.model_fields, *Quantizer.model_fields]
        raise InputError(f"{path}: {describe_invalid(error, known)}") from error
    for name, node in plan.nodes.items():
        if unknown := {*node.inputs.values(), *node.outputs.values()} - plan.quantizers.keys():
            raise InputError(f"{path}: node {name!r} uses quantizer {min(unknown)!r}, which the plan lacks. Add it.")
    return plan
