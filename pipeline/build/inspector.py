"""Getting a classic engine's layer list from the engine inspector, with the types that dynamic shapes hide."""

import json
from typing import Any

from pipeline.build.request import Request
from pipeline.core.engine import Profile
from pipeline.core.errors import MachineError
from pipeline.execution.runtime import Runtime

HIDDEN = "N/A due to dynamic shapes"
DEFAULT_STREAM = 0


def inspect_engine(runtime: Runtime, serialized: Any, request: Request) -> str:
    """Returns the inspector's JSON for the layers of all profiles."""
    loader = runtime.trt.Runtime(runtime.logger)
    if request.dla:
        loader.DLA_core = request.dla.core
    engine = loader.deserialize_cuda_engine(serialized)
    if engine is None:
        raise MachineError(f"TensorRT cannot load the engine that it built: {runtime.take_errors()}. Free the GPU.")
    text = engine_information(runtime, engine)
    # A context shows the formats of its own profile only.
    for index, profile in enumerate(request.profiles):
        if HIDDEN in text and (context := _context_at_opt_shapes(engine, index, profile)):
            text = _filled_in(text, engine_information(runtime, engine, context))
    return text


def engine_information(runtime: Runtime, engine: Any, context: Any = None) -> str:
    """Returns the inspector's JSON for a loaded engine."""
    inspector = engine.create_engine_inspector()
    if context is not None:
        inspector.execution_context = context
    return str(inspector.get_engine_information(runtime.trt.LayerInformationFormat.JSON))


def _context_at_opt_shapes(engine: Any, index: int, profile: Profile) -> Any:
    """Returns an execution context with the profile's opt shapes set, or None. The tactics' names then stand in."""
    if any(map(engine.is_shape_inference_io, profile)):  # for those, a profile holds values and not a shape
        return None
    context = engine.create_execution_context()
    if context is None:
        return None
    if index and not context.set_optimization_profile_async(index, DEFAULT_STREAM):
        return None
    return context if all(context.set_input_shape(name, shapes.opt) for name, shapes in profile.items()) else None


def _filled_in(text: str, with_context: str) -> str:
    """Replaces the layers whose formats are hidden by those that were read with a context."""
    try:
        document = json.loads(text)
        shown = {_identity(layer): layer for layer in json.loads(with_context)["Layers"] if HIDDEN not in str(layer)}
        for index, layer in enumerate(document["Layers"]):
            if HIDDEN in str(layer):
                document["Layers"][index] = shown.get(_identity(layer), layer)
    except (ValueError, KeyError, TypeError, AttributeError):  # the layout is no stable interface
        return text
    return json.dumps(document, indent=1)


def _identity(layer: dict[str, Any]) -> tuple[str, ...]:
    """Returns what tells a layer from its copies in other profiles, which may have its name."""
    tensors = [*layer.get("Inputs", ()), *layer.get("Outputs", ())]
    return layer["Name"], layer.get("TacticName", ""), *(tensor["Name"] for tensor in tensors)
