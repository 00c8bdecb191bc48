"""Rewrites names.json from NVIDIA's real Python bindings. Needs Linux and a C compiler, but no GPU.

    pip install --no-deps --target b86 tensorrt-bindings==8.6.1
    pip install --no-deps --target b103 tensorrt-cu12-bindings==10.3.0
    pip install --no-deps --target b1016 tensorrt-cu12-bindings==10.16.1.11
    pip install --no-deps --target b114 tensorrt-cu13-bindings==11.4.0.106
    python tests/standins/list_names.py b86 b103 b1016 b114

The bindings load against hollow libraries, because nothing is called. Only names and enum values are kept.
"""

import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

LIBRARIES = ("nvinfer", "nvinfer_plugin", "nvonnxparser", "nvparsers")
CLASSES = (
    *("Builder", "EngineInspector", "IBuilderConfig", "ICudaEngine", "IExecutionContext", "IHostMemory", "ILayer"),
    *("IInt8EntropyCalibrator2", "ILogger", "INetworkDefinition", "IOptimizationProfile", "IOutputAllocator"),
    *("IDebugListener", "ITensor", "ITimingCache", "OnnxParser", "ParserError", "Runtime"),
    *("IRuntimeCache", "IRuntimeConfig", "IInt8Calibrator", "IInt8LegacyCalibrator"),
)
FUNCTIONS = ("init_libnvinfer_plugins", "nptype")
ENUMS = (
    *("BuilderFlag", "DataType", "DeviceType", "LayerInformationFormat", "LayerType", "MemoryPoolType"),
    *("NetworkDefinitionCreationFlag", "ProfilingVerbosity", "TensorFormat", "TensorIOMode", "TensorLocation"),
    *("ExecutionContextAllocationStrategy", "DynamicShapesKernelSpecializationStrategy"),
    *("EngineInvalidityDiagnostics", "EngineValidity"),
)


def describe(trt):
    def public(thing):
        return " ".join(name for name in dir(thing) if not name.startswith("_"))

    def members(enum):
        return " ".join(f"{name}={int(value)}" for name, value in enum.__members__.items())

    table = {
        "type aliases": " ".join(name for name in public(trt).split() if isinstance(getattr(trt, name), trt.DataType))
    }
    table["functions"] = " ".join(name for name in FUNCTIONS if hasattr(trt, name))
    table.update((name, public(getattr(trt, name))) for name in CLASSES if hasattr(trt, name))
    table.update((name, members(getattr(trt, name))) for name in ENUMS if hasattr(trt, name))
    return {trt.__version__: table}


def write_hollow_libraries(folder, hollow):
    """They define each function that the bindings want from TensorRT, and do nothing."""
    listing = subprocess.check_output(["nm", "-D", "-u", f"{folder}/tensorrt_bindings/tensorrt.so"], text=True)
    wanted = re.findall(r" U (?!_?Py)(\w+)$", listing, re.MULTILINE)
    source = "".join(f"long {name}(void) {{ return 0; }}\n" for name in wanted)
    for library in (f"lib{name}.so.{major}" for name in LIBRARIES for major in (8, 10, 11)):
        subprocess.run(["cc", "-shared", "-xc", "-", "-o", f"{hollow}/{library}"], input=source, text=True, check=True)


def main(folders):
    names = {}
    for folder in folders:
        with tempfile.TemporaryDirectory() as hollow:
            write_hollow_libraries(folder, hollow)
            env = {**os.environ, "LD_LIBRARY_PATH": hollow}
            names.update(json.loads(subprocess.check_output([sys.executable, __file__, "--one", folder], env=env)))
    Path(__file__).with_name("names.json").write_text(json.dumps(names, indent=1) + "\n")


if __name__ == "__main__":
    if sys.argv[1] == "--one":
        sys.path.insert(0, sys.argv[2])
        print(json.dumps(describe(importlib.import_module("tensorrt_bindings"))))
    else:
        main(sys.argv[1:])
