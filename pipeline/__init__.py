"""From a float ONNX model to a verified INT8 TensorRT engine."""

from pipeline.api import build_engine, quantize, run, verify_model
from pipeline.core.errors import InputError, MachineError, PipelineError

__all__ = ["InputError", "MachineError", "PipelineError", "build_engine", "quantize", "run", "verify_model"]
