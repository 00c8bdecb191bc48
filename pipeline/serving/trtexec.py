"""The command that builds a release's engine on the machine that will serve it."""

import shlex
from collections.abc import Sequence

from pipeline.core.engine import Profile
from pipeline.core.errors import InputError
from pipeline.core.graph.model import Model
from pipeline.core.plan import Plan

BUILD_SCRIPT = "build_engine.sh"


def build_script(
    model: Model, plan: Plan | None, model_file: str, engine_file: str, profiles: Sequence[Profile]
) -> str:
    """Returns a shell script that builds with trtexec as `build` would. It takes trtexec's further flags."""
    words = [f"--onnx={model_file}", f"--saveEngine={engine_file}", "--noTF32"]
    for index, profile in enumerate(profiles):
        words += [f"--profile={index}"] * (len(profiles) > 1)
        for point in ("min", "opt", "max") if profile else ():
            shapes = (
                f"{_quoted(name)}:{'x'.join(map(str, getattr(bounds, point)))}" for name, bounds in profile.items()
            )
            words.append(f"--{point}Shapes={','.join(shapes)}")
    if plan and plan.goal.trt_version == "8.6":
        typing = shlex.join(_weak_typing(model, plan))
        remark = "TensorRT 8.6 has no strong typing, so flags give the plan's types."
    else:
        typing = "${TYPING---stronglyTyped}"
        remark = "TensorRT 8.6 has no strong typing: for it, export a release that was made with --trt-version 8.6."
    return (
        "#!/bin/sh\n"
        "# Run this where the engine will be served, with the trtexec of that server's TensorRT.\n"
        f"# {remark}\n"
        'cd "$(dirname "$0")" || exit\n'
        f'"${{TRTEXEC:-trtexec}}" {shlex.join(words)} {typing} "$@"\n'
    )


def _weak_typing(model: Model, plan: Plan) -> list[str]:
    """Returns the flags that allow the plan's types, and keep its FP32 nodes out of FP16."""
    flags = ["--int8"] if plan.int8_share else []
    if "fp16" not in plan.precisions:
        return flags
    flags.append("--fp16")
    pinned = [name for name, node in plan.nodes.items() if node.precision == "fp32" and name in model.node]
    if pinned:
        layers = ",".join(f"{_quoted(name)}:fp32" for name in pinned)
        flags += ["--precisionConstraints=obey", f"--layerPrecisions={layers}", f"--layerOutputTypes={layers}"]
    return flags


def _quoted(name: str) -> str:
    if "," in name or "'" in name:
        raise InputError(f"trtexec cannot take the name {name!r}. Rename that input or node in the export.")
    return f"'{name}'" if ":" in name else name
