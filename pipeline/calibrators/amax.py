"""The amax of every float tensor, reduced inside the graph so that no tensor is copied out."""

import numpy as np
from onnx import NodeProto

from pipeline.core.graph.editor import Editor
from pipeline.core.graph.model import Model
from pipeline.core.options import Compute
from pipeline.core.runtime.parallel import in_order
from pipeline.core.runtime.progress import track
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.core.samples import Source


def observe_amax(model: Model, source: Source, compute: Compute) -> dict[str, float]:
    """Returns each float32 tensor's finite amax. An infinity in the float model is not an FP16 overflow."""
    names = [spec.name for spec in model.inputs] + list(model.producer)
    names = [name for name in names if model.specs[name].dtype == np.float32]
    # The Sigmoid of a SiLU is at most 1, and measuring it would keep ONNX Runtime from fusing the two nodes.
    bounded = {node.output[0] for node in model.nodes if _gates_its_input(model, node)}
    found = _measured(model, [name for name in names if name not in bounded], source, compute, skip_infinities=False)
    if infinite := [name for name, amax in found.items() if not np.isfinite(amax)]:
        found |= _measured(model, infinite, source, compute, skip_infinities=True)
    return found


def _gates_its_input(model: Model, node: NodeProto) -> bool:
    reader = model.only_consumer(node.output[0]) if node.op_type == "Sigmoid" else None
    return reader is not None and reader.op_type == "Mul" and node.input[0] in reader.input


def _measured(
    model: Model, names: list[str], source: Source, compute: Compute, skip_infinities: bool
) -> dict[str, float]:
    if not names:
        return {}
    editor = Editor(model)
    zero, flat = editor.constant("zero", np.float32(0)), editor.constant("flat", np.array([-1]))
    reduced = []
    for name in names:
        if skip_infinities:
            name = editor.add("Where", f"{name}_finite", [editor.add("IsInf", f"{name}_is_inf", [name]), zero, name])
        for op in ("ReduceMax", "ReduceMin"):
            reduced.append(editor.add("Reshape", f"{name}_flat", [editor.add(op, f"{name}_peak", [name]), flat]))
    joined = editor.add("Concat", "peaks", reduced, axis=0)
    runner = OnnxRunner(editor.finish([joined]).extract([joined]), device=compute.device)
    running_amax = np.zeros(len(names), np.float32)
    batches = in_order(lambda index: runner.infer(source.batch(index).feed)[joined], range(source.batch_count))
    for peaks in track(batches, "Checking FP16 ranges", source.batch_count):
        running_amax = np.fmax(running_amax, np.fmax(peaks[0::2], -peaks[1::2]))
    return dict(zip(names, running_amax.tolist(), strict=True))
