"""The quantization passes, in the order in which they run."""

from collections.abc import Collection, Sequence

from pipeline.core.errors import InputError
from pipeline.quantization.passes.budget import BudgetCheck
from pipeline.quantization.passes.calibration import Calibration, NonFiniteTensors, SplitSharedScales
from pipeline.quantization.passes.control_flow import Bodies, BodyFallback
from pipeline.quantization.passes.equalization import Equalization
from pipeline.quantization.passes.error_shares import ErrorShares
from pipeline.quantization.passes.fallback import FallbackSearch
from pipeline.quantization.passes.fp16 import Fp16Precision, Fp16Range, Fp32Boxes, Fp32Neighbours
from pipeline.quantization.passes.offsets import Offsets
from pipeline.quantization.passes.outliers import OutlierChannels
from pipeline.quantization.passes.overrides import Overrides
from pipeline.quantization.passes.ranges import ChannelRanges
from pipeline.quantization.passes.scales import ImportedThresholds, Scales
from pipeline.quantization.passes.slow_layers import FloatIfFaster, SlowLayers
from pipeline.quantization.passes.thresholds import ClippingPenalties
from pipeline.quantization.passes.tuning import Tuning
from pipeline.quantization.passes.weights.weight_fitting import AccumulatedError, WeightFitting
from pipeline.quantization.state import Pass

PASSES: list[type[Pass]] = [
    Bodies,
    SlowLayers,
    ImportedThresholds,
    Calibration,
    NonFiniteTensors,
    SplitSharedScales,
    Overrides,
    Equalization,
    ChannelRanges,
    OutlierChannels,
    ClippingPenalties,
    Offsets,
    Scales,
    WeightFitting,
    AccumulatedError,
    Fp16Range,
    Fp32Boxes,
    Fp16Precision,
    BudgetCheck,
    ErrorShares,
    FallbackSearch,
    BodyFallback,
    FloatIfFaster,
    Tuning,
    Fp32Neighbours,
]


def switches() -> list[str]:
    """Returns the names that --without takes."""
    return list(dict.fromkeys(name for kind in PASSES for name in (kind.switch, *kind.part_switches) if name))


def select_passes(effort: str, without: Collection[str]) -> list[type[Pass]]:
    """Returns the passes that --effort and --without leave."""
    check_order(PASSES)
    if unknown := [name for name in without if name not in switches()]:
        raise InputError(f"--without names {unknown[0]!r}, which is no pass. Choose among {', '.join(switches())}.")
    at_effort = [kind for kind in PASSES if effort == "standard" or not kind.standard_only]
    return [kind for kind in at_effort if kind.switch not in without]


def check_order(passes: Sequence[type[Pass]]) -> None:
    """Raises ValueError if a pass would run before something that it needs is complete."""
    for position, kind in enumerate(passes):
        for product in kind.needs:
            if later := [other.__name__ for other in passes[position + 1 :] if product in other.gives]:
                raise ValueError(f"{kind.__name__} needs the {product} that {later[0]} gives, so it must come after it")
