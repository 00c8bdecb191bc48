"""Stand-ins for classic TensorRT, and for TensorRT-RTX's runtime, that compute through ONNX Runtime.

An object answers only to the names that its class has in that version's real bindings (names.json, from
list_names.py). They keep NVIDIA's documented rules, and know nothing of its kernels or its real fusions.
"""

import base64
import enum
import importlib.machinery
import json
import weakref
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import onnx

from pipeline.core.graph.model_file import from_proto
from pipeline.core.graph.operators import is_plugin
from pipeline.core.runtime.runner import OnnxRunner
from tests.standins.cuda import OUT_OF_MEMORY, CudaError
from tests.standins.list_names import ENUMS

NAMES = json.loads(Path(__file__).with_name("names.json").read_text())
VERSIONS = sorted(NAMES, key=lambda version: [int(part) for part in version.split(".")])
V8, V10, V11 = VERSIONS[0], VERSIONS[1], VERSIONS[-1]
RTX = "rtx"  # a version for `classic`: the runtime alone, with the names of the installed TensorRT-RTX
ALIASES = {"float32": "FLOAT", "float16": "HALF", "bfloat16": "BF16"}
LAYER_TYPES = {"Conv": "CONVOLUTION", "QuantizeLinear": "QUANTIZE", "DequantizeLinear": "DEQUANTIZE", "Cast": "CAST"}
PRODUCTS = {"Conv": "CaskConvolution", "Gemm": "CaskGemmConvolution", "MatMul": "CaskGemmMatrixMultiply"}
SYNCHRONIZING = {"NonZero", "NonMaxSuppression", "If", "Loop"}  # the host waits for their results
ACTIVATION_BYTES = 1024
RTX_HEADER = b"vtrt" + bytes(20) + b"\x01"
NO_INT8_CONV = (  # as TensorRT-RTX 1.6.1 says it
    "IBuilder::buildSerializedNetwork: Error Code 1: Myelin ([myelin_graph.h:1259: attachExceptionMsgToGraph] "
    "MyelinCheckException: cudnn_impl.cpp:89: CHECK(dtype == myelinTypeFloat || dtype == myelinTypeHalf || "
    "dtype == myelinTypeBF16 || dtype == myelinTypeFP8E4M3) failed. )"
)
FORMATS = {
    "Int8": "Thirty-two wide channel vectorized row major Int8 format",
    "Half": "Channel major FP16 format where channel % 8 == 0",
    "Float": "Row major linear FP32",
}


class Controls(SimpleNamespace):
    """What a test sets, and what it reads back."""

    def __init__(self):
        self.corrupt = None  # changes the outputs of a Q/DQ engine in place
        self.build_error = None
        self.has_int8_conv = True
        self.failing_call = None
        self.runs_in_float = ()  # nodes whose Q/DQ the builder ignores
        self.plugins = {}  # operator type to the ONNX operator that computes it
        self.dla_cores = 0
        self.not_on_dla = ()  # nodes that the DLA cannot run
        self.host_inputs = ()  # shape tensors
        self.capturable = True
        self.run_ms = lambda model: 1.0  # the GPU's time for one inference
        self.rtx_diagnostics, self.rtx_loads = 0, True
        self.enqueues = self.contexts = self.compilations = 0
        self.builds, self.batches_run, self.calibration_batches = [], [], []


def serialized(version, model, profiles=(), layers=()):
    """An engine's bytes. A profile gives each dynamic input's min, opt and max shapes."""
    content = {
        "version": version,
        "profiles": profiles,
        "layers": layers,
        "model": base64.b64encode(model.to_proto().SerializeToString()).decode(),
    }
    major = int(version.partition(".")[0])
    return (RTX_HEADER if major < 8 else b"ftrt" if major >= 10 else b"ptrt") + json.dumps(content).encode()


def make_tensorrt(version, gpu, controls, rtx_names=None):
    """With the names of TensorRT-RTX's bindings it is that runtime, which otherwise behaves as 11 does."""
    names, major = rtx_names or NAMES[version], 11 if rtx_names else int(version.partition(".")[0])
    trt = ModuleType("tensorrt_rtx" if rtx_names else "tensorrt")
    trt.__version__, trt.__spec__ = version, importlib.machinery.ModuleSpec(trt.__name__, None, origin=__file__)
    for name in names.keys() & set(ENUMS):
        members = {key: int(value) for key, value in (pair.split("=") for pair in names[name].split())}
        setattr(trt, name, enum.IntEnum(name, members))
    for alias in names["type aliases"].split():
        setattr(trt, alias, trt.DataType[ALIASES.get(alias, alias.upper())])

    def real(cls):
        """Names that start with an underscore are the stand-in's own."""
        if cls.__name__ not in names:
            return cls
        allowed = names[cls.__name__].split()

        def check(name):
            if name[0] != "_" and name not in allowed:
                raise AttributeError(f"{cls.__name__} has no attribute {name!r} in TensorRT {version}")
            return name

        cls.__getattribute__ = lambda self, name: object.__getattribute__(self, check(name))
        cls.__setattr__ = lambda self, name, value: object.__setattr__(self, check(name), value)
        setattr(trt, cls.__name__, cls)
        return cls

    calibrators = {"IInt8EntropyCalibrator2", "IInt8Calibrator", "IInt8LegacyCalibrator"}
    for name in {"ILogger", "IOutputAllocator", "IDebugListener", *calibrators} & names.keys():
        setattr(trt, name, type(name, (), {}))
    severity = enum.IntEnum("Severity", names["ILogger"].replace("Severity", "").replace("log", ""))

    def bound_dtype(spec):
        return np.dtype(np.int32) if spec.dtype == np.int64 and major < 10 else spec.dtype or np.dtype(np.float32)

    def dims(spec):
        return tuple(dim if isinstance(dim, int) else -1 for dim in spec.shape or ())

    trt.nptype = lambda dtype: next(
        np.dtype(alias).type for alias in names["type aliases"].split() if getattr(trt, alias) == dtype
    )
    trt.init_libnvinfer_plugins = lambda logger, namespace: True

    @real
    class IHostMemory(bytes):
        pass

    @real
    class ITensor:
        def __init__(self, spec):
            self.name, self.shape, self.is_shape_tensor = spec.name, dims(spec), False
            self.dtype = getattr(trt, bound_dtype(spec).name)

    @real
    class ILayer:
        precision_is_set = False

        def __init__(self, node, specs):
            self.name, self.type = node.name, trt.LayerType[LAYER_TYPES.get(node.op_type, "ELEMENTWISE")]
            self._outputs = [ITensor(specs[name]) for name in node.output]
            self.num_outputs, self._output_types = len(node.output), {}

        def get_output(self, index):
            return self._outputs[index]

        def set_output_type(self, index, dtype):
            self._output_types[index] = dtype

    @real
    class INetworkDefinition:
        def __init__(self, flags):
            known = trt.NetworkDefinitionCreationFlag
            self._flags = {flag.name for flag in known if flags & 1 << flag}
            self._strong = major >= 11 or "STRONGLY_TYPED" in self._flags

        def __iter__(self):
            return iter(self._layers)

        num_inputs = property(lambda self: len(self._model.inputs))

        def get_input(self, index):
            return ITensor(self._model.inputs[index])

    @real
    class ParserError:
        def __init__(self, index, node):
            self._index, self._node = index, node

        def desc(self):
            return 'creator && "Plugin not found, are the plugin name, version, and namespace correct?"'

        def node(self):
            return self._index

        def node_name(self):
            return self._node.name

        def node_operator(self):
            return self._node.op_type

    @real
    class OnnxParser:
        def __init__(self, network, logger):
            self._network = network

        def parse_from_file(self, model):
            assert major >= 10 or "EXPLICIT_BATCH" in self._network._flags, "the parser needs an explicit batch"
            proto = onnx.load(model)
            for node in proto.graph.node:
                if node.op_type in controls.plugins:
                    node.op_type, node.domain = controls.plugins[node.op_type], ""
            self._network._model = parsed = from_proto(proto)
            self._errors = [ParserError(index, node) for index, node in enumerate(parsed.nodes) if is_plugin(node)]
            self._network._layers = [ILayer(node, parsed.specs) for node in parsed.nodes]
            self.num_errors = len(self._errors)
            return not self._errors

        def get_error(self, index):
            return self._errors[index]

    @real
    class IOptimizationProfile:
        def __init__(self):
            self._shapes = {}

        def set_shape(self, input, min, opt, max):
            self._shapes[input] = [min, opt, max]

    @real
    class ITimingCache:
        def __init__(self, content):
            self._content = content

        def serialize(self):
            return IHostMemory(self._content)

    @real
    class IBuilderConfig:
        int8_calibrator = default_device_type = profiling_verbosity = None

        def __init__(self):
            self._flags, self._profiles, self._limits, self._cache = {"TF32"}, [], {}, None

        def set_flag(self, flag):
            self._flags.add(flag.name)

        def clear_flag(self, flag):
            self._flags.discard(flag.name)

        def set_memory_pool_limit(self, pool, pool_size):
            self._limits[pool.name] = pool_size

        def add_optimization_profile(self, profile):
            self._profiles.append(profile._shapes)
            return len(self._profiles) - 1

        def set_calibration_profile(self, profile):
            return True

        def create_timing_cache(self, serialized_timing_cache):
            return ITimingCache(bytes(serialized_timing_cache))

        def set_timing_cache(self, cache, ignore_mismatch):
            fits = not cache._content or cache._content.startswith(version.encode())
            self._cache = cache if fits else self._cache
            return fits

        def get_timing_cache(self):
            return self._cache

    def objection(network, config):
        has_qdq = any(node.op_type == "QuantizeLinear" for node in network._model.nodes)
        if network._strong and config._flags & {"INT8", "FP16", "OBEY_PRECISION_CONSTRAINTS"}:
            return "Precision flags may not be set on a strongly typed network"
        if has_qdq and not network._strong and "INT8" not in config._flags:
            return "Int8 precision has been set for a layer or layer output, but int8 is not configured in the builder"
        halves = (array.dtype == np.float16 for array in network._model.weights.values())
        if has_qdq and major < 10 and any(halves):
            return (
                "Assertion failed: scaleAllPositive && Scale coefficients must all be positive"  # it reads them as FP32
            )
        if calibrator := vars(config).get("int8_calibrator"):
            cache = bytes(calibrator.read_calibration_cache() or b"").decode(errors="replace")
            for layer in network:
                if vars(layer).get("precision") == trt.int8 and f"\n{layer._outputs[0].name}: " not in cache:
                    return f"Missing scale and zero-point for tensor {layer._outputs[0].name}"
        if not config._profiles and any(spec.static_shape is None for spec in network._model.inputs):
            return "Network has dynamic or shape inputs, but no optimization profile has been defined"
        if has_qdq and not controls.has_int8_conv and any(node.op_type == "Conv" for node in network._model.nodes):
            return NO_INT8_CONV
        return controls.build_error

    def precision_of(node, layer, network, config):
        model = network._model
        pinned = vars(layer).get("precision") if "OBEY_PRECISION_CONSTRAINTS" in config._flags else None
        sources = [model.producer[name].op_type for name in node.input[:2] if name in model.producer]
        if pinned == trt.int8 or (sources == ["DequantizeLinear"] * 2 and node.name not in controls.runs_in_float):
            return "Int8"
        if network._strong:
            return "Half" if model.specs[node.output[0]].dtype == np.float16 else "Float"
        return "Half" if "FP16" in config._flags and pinned != trt.float32 else "Float"

    def runs_on_dla(node, dtype, config):
        """GPU fallback takes all else, and says nothing."""
        fixed = all(least == largest for profile in config._profiles for least, _, largest in profile.values())
        wanted = config.default_device_type == trt.DeviceType.DLA
        return wanted and fixed and dtype != "Float" and node.name not in controls.not_on_dla

    def layer_entry(node, dtype, specs, profile, config):
        def port(name):
            typed = {"Format": "Linear", "Datatype": dtype} if major >= 11 else {"Format/Datatype": FORMATS[dtype]}
            return {"Name": name, "Location": "Device", "Dimensions": dims(specs[name]), **typed}

        return {
            "Name": node.name + (f" [profile {profile}]" if profile else ""),
            "LayerType": "DLA" if runs_on_dla(node, dtype, config) else PRODUCTS.get(node.op_type, "PointWiseV2"),
            "Inputs": [port(node.input[0])],
            "Outputs": [port(node.output[0])],
            "Metadata": f"[ONNX Layer: {node.name}]",
        }

    def calibrate(calibrator, model):
        if cache := calibrator.read_calibration_cache():
            return bytes(cache)
        while addresses := calibrator.get_batch([spec.name for spec in model.inputs]):
            spec = model.inputs[0]
            controls.calibration_batches.append(gpu.read(addresses[0], dims(spec), bound_dtype(spec)))
        calibrator.write_calibration_cache(memoryview(b"calibrated"))
        return None

    @real
    class Builder:
        num_DLA_cores = property(lambda self: controls.dla_cores)

        def __init__(self, logger):
            self._logger = logger

        def create_network(self, flags=0):
            return INetworkDefinition(flags)

        def create_builder_config(self):
            return IBuilderConfig()

        def create_optimization_profile(self):
            return IOptimizationProfile()

        def build_serialized_network(self, network, config):
            if message := objection(network, config):
                self._logger.log(severity.ERROR, message)
                return None
            model, calibrator = network._model, vars(config).get("int8_calibrator")
            cache = calibrator and calibrate(calibrator, model)
            controls.builds.append(SimpleNamespace(network=network, config=config, calibration_cache=cache))
            if config._cache:
                config._cache._content = (config._cache._content or version.encode()) + b"+"
            layers = [
                layer_entry(node, precision_of(node, layer, network, config), model.specs, profile, config)
                for profile in range(len(config._profiles) or 1)
                for node, layer in zip(model.nodes, network, strict=True)
                if layer.type.name not in ("QUANTIZE", "DEQUANTIZE", "CAST")
            ]
            detailed = config.profiling_verbosity == trt.ProfilingVerbosity.DETAILED
            listed = layers if detailed else [layer["Name"] for layer in layers]
            return IHostMemory(serialized(version, model, config._profiles, listed))

    @real
    class Runtime:
        def __init__(self, logger):
            self._logger = logger

        def get_engine_validity(self, buffer):
            return trt.EngineValidity["INVALID" if controls.rtx_diagnostics else "VALID"], controls.rtx_diagnostics

        def deserialize_cuda_engine(self, serialized_engine):
            content = json.loads(bytes(serialized_engine)[len(RTX_HEADER) if rtx_names else 4 :])
            if content["version"] != version or not controls.rtx_loads:
                self._logger.log(severity.ERROR, "Serialization assertion failed. Version tag does not match.")
                return None
            return ICudaEngine(content, self._logger)

    @real
    class IRuntimeCache:
        def __init__(self):
            self._kernels = set()

        def serialize(self):
            return IHostMemory(json.dumps(sorted(self._kernels)).encode())

        def deserialize(self, blob):
            self._kernels = set(json.loads(blob))  # raises for a damaged one, which must not get this far
            return True

    @real
    class IRuntimeConfig:
        dynamic_shapes_kernel_specialization_strategy = _cache = _strategy = None

        def set_execution_context_allocation_strategy(self, strategy):
            self._strategy = strategy

        def create_runtime_cache(self):
            return IRuntimeCache()

        def set_runtime_cache(self, cache):
            self._cache = weakref.ref(cache)  # the real one does not keep it alive either
            return True

    @real
    class EngineInspector:
        def __init__(self, engine):
            self._engine, self.execution_context = engine, None

        def _shown(self, layer):
            """A dynamic tensor's format shows only for the profile of a context whose input shapes are set."""
            context = self.execution_context
            if isinstance(layer, str) or major >= 11:
                return layer
            profile = int(layer["Name"].partition(" [profile ")[2].rstrip("]") or 0)
            if (
                context
                and context.active_optimization_profile == profile
                and -1 not in sum(context._shapes.values(), ())
            ):
                return layer
            hidden = {"Format/Datatype": "N/A due to dynamic shapes"}
            return layer | {
                side: [port | hidden if -1 in port["Dimensions"] else port for port in layer[side]]
                for side in ("Inputs", "Outputs")
            }

        def get_engine_information(self, format):
            assert format == trt.LayerInformationFormat.JSON
            tensors = list(self._engine._specs)
            ends = {"I/O Tensors": [{"Name": name} for name in tensors]} if major >= 11 else {"Bindings": tensors}
            return json.dumps({"Layers": list(map(self._shown, self._engine._layers)), **ends})

    @real
    class ICudaEngine:
        device_memory_size_v2 = ACTIVATION_BYTES

        def __init__(self, content, logger):
            self._model = from_proto(onnx.load_from_string(base64.b64decode(content["model"])))
            self._runner, self._logger = OnnxRunner(self._model), logger
            self._layers, self._profiles = content["layers"], content["profiles"] or [{}]
            self._specs = {spec.name: spec for spec in (*self._model.inputs, *self._model.outputs)}
            self.num_io_tensors, self.num_optimization_profiles = len(self._specs), len(self._profiles)
            self._synchronizes = any(node.op_type in SYNCHRONIZING for node in self._model.nodes)
            self._contexts = weakref.WeakSet()

        def get_tensor_name(self, index):
            return list(self._specs)[index]

        def get_tensor_mode(self, name):
            return trt.TensorIOMode.OUTPUT if name in self._model.output_names else trt.TensorIOMode.INPUT

        def get_tensor_dtype(self, name):
            return getattr(trt, bound_dtype(self._specs[name]).name)

        def get_tensor_shape(self, name):
            return dims(self._specs[name])

        def get_tensor_profile_shape(self, name, profile_index):
            return self._profiles[profile_index][name]

        def get_tensor_location(self, name):
            return trt.TensorLocation.HOST if name in controls.host_inputs else trt.TensorLocation.DEVICE

        def is_shape_inference_io(self, name):
            return False

        def create_engine_inspector(self):
            return EngineInspector(self)

        def create_runtime_config(self):
            return IRuntimeConfig()

        def create_execution_context(self, *given):
            """Takes an allocation strategy from 10 on, or a runtime config."""
            assert major >= 10 or not given
            if controls.failing_call == "create_execution_context":
                return None
            config = given[0] if given and isinstance(given[0], IRuntimeConfig) else None
            strategy = config._strategy if config else given and given[0]
            context = IExecutionContext(self, config, bool(strategy) and strategy.name == "USER_MANAGED")
            self._contexts.add(context)
            controls.contexts += 1
            return context

    @real
    class IExecutionContext:
        def __init__(self, engine, config, user_managed):
            self._engine, self._config, self._addresses, self._allocators = engine, config, {}, {}
            self._shapes = {spec.name: dims(spec) for spec in engine._model.inputs}
            self._user_managed, self._activations = user_managed, None
            self.active_optimization_profile, self._last = 0, (None, None)
            self._changes, self._flushed = 0, None  # work that was enqueued or captured holds for one count only

        def _succeeds(self, call, condition=True):
            if succeeded := condition and controls.failing_call != call:
                return succeeded
            self._engine._logger.log(severity.ERROR, f"IExecutionContext: Error Code 3: API Usage Error in {call}")
            return False

        def set_device_memory(self, memory, size):
            gpu.require(self._user_managed and size >= ACTIVATION_BYTES, "unfit activation memory")
            self._activations = memory
            self._changes += 1

        def set_optimization_profile_async(self, profile_index, stream_handle):
            self.active_optimization_profile = profile_index
            self._shapes = {spec.name: dims(spec) for spec in self._engine._model.inputs}
            self._changes += 1
            return self._succeeds("set_optimization_profile_async", stream_handle == 0 or stream_handle in gpu.streams)

        def set_input_shape(self, name, shape):
            active = [context.active_optimization_profile for context in self._engine._contexts]
            if major < 10 and self._engine._profiles[0] and active.count(self.active_optimization_profile) > 1:
                return self._succeeds("set_input_shape", False)  # 8.6 allows one context for each profile
            fixed = [self._engine.get_tensor_shape(name)] * 3
            least, _, largest = self._engine._profiles[self.active_optimization_profile].get(name, fixed)
            self._shapes[name] = tuple(shape)
            self._changes += 1
            return self._succeeds("set_input_shape", all(np.less_equal(least, shape) & np.less_equal(shape, largest)))

        def get_tensor_shape(self, name):
            if name in self._shapes:
                return self._shapes[name]
            model = self._engine._model
            inferred = model.infer_specs(self._shapes)[name]
            if inferred.static_shape is not None:
                return dims(inferred)
            if self._engine._synchronizes:
                return dims(inferred) or (-1,)
            feed = {spec.name: np.zeros(self._shapes[spec.name], spec.dtype) for spec in model.inputs}
            return self._engine._runner.infer(feed | self._read(controls.host_inputs))[name].shape

        def set_tensor_address(self, name, memory):
            self._addresses[name] = memory
            self._changes += 1
            is_placed = memory in gpu.pinned if name in controls.host_inputs else memory in gpu.memory
            return self._succeeds("set_tensor_address", type(memory) is int and is_placed)

        def set_output_allocator(self, name, output_allocator):
            self._allocators[name] = output_allocator
            return self._succeeds("set_output_allocator", isinstance(output_allocator, trt.IOutputAllocator))

        def is_stream_capturable(self, stream):
            return not self._engine._synchronizes

        def execute_async_v3(self, stream_handle):
            controls.enqueues += 1
            is_complete = {*self._addresses, *self._allocators} == {*self._engine._specs}
            has_memory = self._activations in gpu.memory or not self._user_managed
            if not self._succeeds("execute_async_v3", is_complete and has_memory):
                return False
            try:
                gpu.require_context()
                self._enqueue(stream_handle)
            except CudaError:
                return self._succeeds("execute_async_v3", False)
            return True

        def _enqueue(self, stream):
            if gpu.streams[stream].captured is not None:
                if not controls.capturable:  # as with a plugin that waits for the GPU
                    gpu.synchronize(stream)
                gpu.require(self._flushed == self._changes, "a capture before one enqueue with these shapes")
                gpu.require(not rtx_names or self.is_stream_capturable(stream), "a capture that RTX has refused")
            elif rtx_names:
                self._compile()
            self._flushed = changes = self._changes
            on_host, context, outputs = self._read(controls.host_inputs), weakref.ref(self), None
            if self._engine._synchronizes:
                gpu.synchronize(stream)
                outputs = self._compute(on_host)
                self._allocate(outputs, stream)

            def work():
                live = context()
                gpu.require(live and live._changes == changes, "work of a context that has changed or is gone")
                gpu.require(not live._user_managed or live._activations in gpu.memory, "freed activation memory")
                for name, array in (outputs or live._compute(on_host)).items():
                    gpu.write(live._addresses[name], array)
                gpu.clock_ms += controls.run_ms(live._engine._model)

            gpu.enqueue(stream, work)

        def _compile(self):
            config = self._config
            strategy = config and config.dynamic_shapes_kernel_specialization_strategy
            gpu.require(strategy and strategy.name == "EAGER", "a generic kernel, which a graph would keep")
            gpu.require(config._cache(), "a runtime cache that was dropped")
            if str(self._shapes) not in config._cache()._kernels:
                config._cache()._kernels.add(str(self._shapes))
                controls.compilations += 1

        def _allocate(self, outputs, stream):
            for name, allocator in self._allocators.items():
                asked = (name, self._addresses.get(name, 0), max(outputs[name].nbytes, 1), 256)
                if major >= 10:
                    self._addresses[name] = allocator.reallocate_output_async(*asked, stream)
                else:
                    self._addresses[name] = allocator.reallocate_output(*asked)
                if not self._addresses[name]:
                    raise CudaError(OUT_OF_MEMORY)
                allocator.notify_shape(name, outputs[name].shape)

        def _read(self, names):
            feed = {}
            for name in names:
                spec = self._engine._specs[name]
                feed[name] = gpu.read(self._addresses[name], self._shapes[name], bound_dtype(spec)).astype(spec.dtype)
            return feed

        def _compute(self, on_host):
            engine = self._engine
            feed = self._read(self._shapes) | on_host
            if (key := [(array.shape, array.tobytes()) for array in feed.values()]) != self._last[0]:  # timing repeats
                controls.batches_run.append((self.active_optimization_profile, feed))
                outputs = {
                    name: array.astype(bound_dtype(engine._specs[name]))
                    for name, array in engine._runner.infer(feed).items()
                }
                if controls.corrupt and any(node.op_type == "QuantizeLinear" for node in engine._model.nodes):
                    controls.corrupt(outputs)
                self._last = key, outputs
            return self._last[1]

    return trt
