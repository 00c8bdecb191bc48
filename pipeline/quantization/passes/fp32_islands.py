"""The pass that protects the FP32 layers of an FP16 graph."""

from dataclasses import dataclass

from pipeline.qdq.placement.place import protect_fp32_layers
from pipeline.quantization.base import Pass
from pipeline.quantization.state import QuantizationState


@dataclass(frozen=True)
class Fp32Islands(Pass):
    """Extends each FP32 layer by one neighbour. It runs last, once every other precision is decided."""

    needs = ("float types", "fallback", "precisions")

    def run(self, state: QuantizationState) -> None:
        protect_fp32_layers(state.model, state.plan)
