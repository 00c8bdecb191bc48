"""Taking activation thresholds from a calibration cache or a threshold file."""

from dataclasses import dataclass
from pathlib import Path

from pipeline.calibrators.threshold_file import read_thresholds
from pipeline.core.errors import InputError
from pipeline.core.runtime.progress import log
from pipeline.qdq.placement.quantizers import set_threshold
from pipeline.quantization.base import Pass
from pipeline.quantization.state import QuantizationState


@dataclass(frozen=True)
class ImportedThresholds(Pass):
    """Sets the scale of each quantizer that --thresholds has a value for."""

    gives = ("quantizers",)
    enters_bodies = False

    thresholds: Path | None

    def run(self, state: QuantizationState) -> None:
        if self.thresholds is None:
            return
        known = read_thresholds(self.thresholds)
        quantizers = state.plan.activation_quantizers().values()
        imported = 0
        for quantizer in quantizers:
            if threshold := max(known.get(name, 0.0) for name in quantizer.tensors):
                set_threshold(state.plan, quantizer, threshold, None, "imported")
                imported += 1
        if quantizers and not imported:
            raise InputError(f"{self.thresholds} names none of the model's quantized tensors. Give this model's cache.")
        log.info("%d of %d thresholds come from %s", imported, len(quantizers), self.thresholds)
