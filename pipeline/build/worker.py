"""The builder's process, and the only code that builds engines.

RTX and TensorRT 8.6, 10 and 11 share it. They differ in typing, in how a GPU is chosen and in where the layer list is.
"""

import json
import sys
import warnings
from pathlib import Path
from typing import Any

from pipeline.build.implicit import cache_calibrator
from pipeline.build.inspector import inspect_engine
from pipeline.build.request import (
    ENGINE_FILE,
    MESSAGES_FILE,
    REPLY_FILE,
    REQUEST_FILE,
    TIMING_FILE,
    Dla,
    Failure,
    Reply,
    Request,
)
from pipeline.core.errors import InputError, MachineError, PipelineError, one_line
from pipeline.execution import machine
from pipeline.execution.runtime import Runtime, load_runtime, readable

FIRST_STRONGLY_TYPED = (10,)  # TensorRT 8.6 has only weakly typed networks
# These only move or convert values. A constraint on one makes the builder fail or add a conversion.
UNPINNED_LAYERS = {
    "CONSTANT",
    "QUANTIZE",
    "DEQUANTIZE",
    "SHAPE",
    "CAST",
    "IDENTITY",
    "CONCATENATION",
    "SLICE",
    "SHUFFLE",
}


def serve(folder: Path) -> None:
    """Builds the request in `folder`, and writes the engine, the messages and the reply there."""
    request = Request.model_validate_json((folder / REQUEST_FILE).read_bytes())
    reply, runtime = Reply(), None
    with (folder / MESSAGES_FILE).open("w", buffering=1) as messages:
        try:
            runtime = load_runtime(request.backend)
            runtime.listener = lambda *message: print(json.dumps(message), file=messages)
            runtime.errors.clear()
            reply.version = runtime.version
            _build(runtime, request, folder, reply)
        except PipelineError as error:
            reply.refusal = (error.exit_status, str(error))
        except Exception as error:  # TensorRT and Polygraphy raise many kinds; without a driver, a TypeError
            detail = f"{runtime.take_errors()} ({one_line(error)})" if runtime and runtime.errors else one_line(error)
            reply.failures.append(Failure(message=detail or type(error).__name__))
        finally:
            if runtime:
                runtime.listener = None
    (folder / REPLY_FILE).write_text(reply.model_dump_json(), "utf-8")


def _build(runtime: Runtime, request: Request, folder: Path, reply: Reply) -> None:
    from polygraphy.backend.trt import create_network

    classic = runtime.backend == "tensorrt"
    weak = classic and (runtime.release < FIRST_STRONGLY_TYPED or request.dla is not None)
    runtime.load_plugins(request.plugins)
    # 11 and RTX have no other kind of network than the strongly typed.
    builder, network = create_network(strongly_typed=classic and not weak and runtime.release < (11,))
    parser = runtime.trt.OnnxParser(network, runtime.logger)
    model = request.weak_model if weak and request.weak_model else request.model
    if not parser.parse_from_file(str(model)):
        errors = [_parser_failure(parser.get_error(index), model) for index in range(parser.num_errors)]
        reply.failures = errors or [Failure(message=runtime.take_errors())]
        return
    config = _configure(runtime, request, builder, network, weak, folder)
    _load_timing_cache(config, folder / TIMING_FILE)
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        reply.failures = [Failure(message=runtime.take_errors())]
        return
    if classic:
        reply.inspector_json = inspect_engine(runtime, engine, request)
        if (folder / TIMING_FILE).exists():
            (folder / TIMING_FILE).write_bytes(config.get_timing_cache().serialize())
    (folder / ENGINE_FILE).write_bytes(engine)


def _parser_failure(error: Any, model: Path) -> Failure:
    message = readable(error.desc())
    if hasattr(error, "node_name"):
        return Failure(message=message, node=error.node_name(), operator=error.node_operator())
    import onnx  # 8.6 gives only the node's index

    nodes, index = onnx.load(model, load_external_data=False).graph.node, error.node()
    return Failure(message=message, node=nodes[index].name if 0 <= index < len(nodes) else "")


def _configure(runtime: Runtime, request: Request, builder: Any, network: Any, weak: bool, folder: Path) -> Any:
    from polygraphy.backend.trt import CreateConfig

    trt, workspace = runtime.trt, request.workspace_bytes
    calibrator = _dla_calibrator(runtime, builder, request.dla, folder) if request.dla else None
    # The DLA has no FP32, so without the FP16 flag whatever is not INT8 would fall back to the GPU.
    fp16 = weak and (request.fp16 or request.dla is not None)
    # With neither flag a weakly typed network computes in FP32 unless Q/DQ says otherwise, and needs no constraint.
    constrained = fp16 and _pin(trt, network, request.pinned)
    create_config = CreateConfig(
        tf32=request.tf32,
        int8=weak and request.int8,
        fp16=fp16,
        precision_constraints="obey" if constrained else None,
        profiles=[],  # Polygraphy would read input names as wildcards, and guess at shapes left out
        profiling_verbosity=trt.ProfilingVerbosity.DETAILED,
        memory_pool_limits=None if workspace is None else {trt.MemoryPoolType.WORKSPACE: workspace},
    )
    with warnings.catch_warnings():  # it always sets a timing cache, which RTX deprecates
        warnings.simplefilter("ignore", DeprecationWarning)
        config = create_config(builder, network)
    profiles = _add_profiles(request, builder, network, config)
    if request.compute_capabilities:
        _set_compute_capabilities(trt, config, request.compute_capabilities)
    if request.dla:
        config.default_device_type, config.DLA_core = trt.DeviceType.DLA, request.dla.core
        config.set_flag(trt.BuilderFlag.GPU_FALLBACK)
        config.int8_calibrator = calibrator
        if profiles:
            config.set_calibration_profile(profiles[0])
    return config


def _pin(trt: Any, network: Any, pinned: dict[str, str]) -> bool:
    """Constrains the layers that the parser named after the given nodes. Returns whether there were any."""
    found = False
    types = {"int8": trt.int8, "fp16": trt.float16, "fp32": trt.float32}
    for layer in network:
        outputs = [layer.get_output(index) for index in range(layer.num_outputs)]
        floats = all(tensor.dtype == trt.float32 for tensor in outputs)
        if layer.name in pinned and floats and layer.type.name not in UNPINNED_LAYERS:
            found = True
            layer.precision = types[pinned[layer.name]]
            if pinned[layer.name] == "fp32":
                for index in range(layer.num_outputs):
                    layer.set_output_type(index, trt.float32)
    return found


def _add_profiles(request: Request, builder: Any, network: Any, config: Any) -> list[Any]:
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    shape_tensors = {tensor.name for tensor in inputs if tensor.is_shape_tensor}
    for given in request.profiles or [{}]:
        if missing := sorted(shape_tensors - given.keys()):
            raise InputError(
                f"The values of input {missing[0]!r} decide shapes, so TensorRT needs their range. "
                f"Give the values as --min-shapes {missing[0]}:1x1, and likewise --opt-shapes and --max-shapes."
            )
    added: list[Any] = []
    for given in request.profiles:
        profile = builder.create_optimization_profile()
        for name, shapes in given.items():
            set_range = profile.set_shape_input if name in shape_tensors else profile.set_shape
            set_range(name, shapes.min, shapes.opt, shapes.max)
        if config.add_optimization_profile(profile) < 0:
            raise InputError(f"TensorRT refuses optimization profile {len(added)}. Check --min-shapes to --max-shapes.")
        added.append(profile)
    return added


def _set_compute_capabilities(trt: Any, config: Any, capabilities: list[str]) -> None:
    known = _known_capabilities(trt)
    gpu = machine.find_gpu()
    if isinstance(gpu, machine.Gpu) and capabilities == ["{}.{}".format(*gpu.capability)]:
        known[capabilities[0]] = trt.ComputeCapability.CURRENT  # the only name for a GPU that it does not list
    if unknown := [capability for capability in capabilities if capability not in known]:
        raise InputError(
            f"TensorRT-RTX cannot build for compute capability {unknown[0]}. "
            f"Choose among {', '.join(known)}, or on that GPU give `current` alone or use --backend tensorrt."
        )
    config.num_compute_capabilities = len(capabilities)
    for index, capability in enumerate(capabilities):
        if not config.set_compute_capability(known[capability], index):
            raise MachineError(f"TensorRT-RTX refuses compute capability {capability}. Leave it out.")


def _known_capabilities(trt: Any) -> dict[str, Any]:
    """Returns the members of ComputeCapability by our spelling: SM89 under "8.9"."""
    known = {}
    for name, member in trt.ComputeCapability.__members__.items():
        if name.startswith("SM"):
            known[f"{name[2:-1]}.{name[-1]}"] = member
    return known


def _dla_calibrator(runtime: Runtime, builder: Any, dla: Dla, folder: Path) -> Any:
    calibrator = cache_calibrator(runtime, dla.calibration_cache, folder / "calibration.cache")
    if dla.core >= builder.num_DLA_cores:
        raise MachineError(
            f"TensorRT {runtime.version} finds {builder.num_DLA_cores} DLA cores here, so there is no core {dla.core}. "
            "Build on the Jetson itself, with TensorRT 8.6 to 10.7, or use --target tensorrt."
        )
    return calibrator


def _load_timing_cache(config: Any, path: Path) -> None:
    """Loads the timing cache, or an empty one if it is from another GPU or TensorRT version."""
    if path.exists():
        for content in (path.read_bytes(), b""):
            cache = config.create_timing_cache(content)
            if cache is not None and config.set_timing_cache(cache, False):
                return


def main() -> None:
    """Serves the folder named on the command line."""
    serve(Path(sys.argv[1]))
