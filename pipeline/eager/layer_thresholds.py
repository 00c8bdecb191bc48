"""Each observed layer's input, output and weight thresholds, and their file."""

from pathlib import Path
from typing import Literal

import numpy as np
import torch

from pipeline.calibrators.threshold_rules import chosen_threshold
from pipeline.core.errors import InputError
from pipeline.core.files import write_atomic
from pipeline.core.formats import Record, load_record
from pipeline.core.options import ThresholdRule
from pipeline.core.plan import Quantizer
from pipeline.core.runtime.progress import log
from pipeline.core.stats import TensorStats
from pipeline.core.target import Scheme
from pipeline.core.wording import listed
from pipeline.eager.nested import as_array
from pipeline.eager.observation import Observer, leaf_layers, observer_of
from pipeline.qdq.grid import weight_grid

TRANSPOSED = (torch.nn.ConvTranspose1d, torch.nn.ConvTranspose2d, torch.nn.ConvTranspose3d)


class LayerThreshold(Record):
    """One layer's thresholds. `inputs` and `outputs` are by position, keyword or key: "0", "mask", "1.logits"."""

    type: str
    calls: int
    method: str
    inputs: dict[str, float]
    outputs: dict[str, float]
    weights: dict[str, list[float]]  # by parameter: one for each output channel, or one in all

    @property
    def input(self) -> float | None:
        """The first input's threshold."""
        return next(iter(self.inputs.values()), None)

    @property
    def output(self) -> float | None:
        """The first output's threshold."""
        return next(iter(self.outputs.values()), None)


class ModuleThresholds(Record):
    """The thresholds of every layer that ran, by name, and the names of those that did not."""

    format: Literal["trt-pipeline-module-thresholds"] = "trt-pipeline-module-thresholds"
    version: Literal[1] = 1
    layers: dict[str, LayerThreshold]
    never_ran: list[str]

    def __getitem__(self, name: str) -> LayerThreshold:
        return self.layers[name]

    def save(self, path: str | Path) -> None:
        """Writes the thresholds as JSON."""
        write_atomic(Path(path), self.model_dump_json(indent=1) + "\n")


def thresholds(observed: torch.nn.Module) -> ModuleThresholds:
    """Returns the thresholds that the data so far gives. Observing can go on afterwards."""
    observer, layers = observer_of(observed), {}
    for name, layer in leaf_layers(observed):
        stats, rule = observer.layers[name], observer.rules[name]
        if stats.calls:
            layers[name] = LayerThreshold(
                type=type(layer).__name__,
                calls=stats.calls,
                method=rule.method or ("calibrator" if rule.calibrator else "weighted mse"),
                inputs=_activation_thresholds(name, stats.inputs, rule),
                outputs=_activation_thresholds(name, stats.outputs, rule),
                weights=_weight_thresholds(layer, observer),
            )
    never_ran = [name for name in observer.layers if name not in layers]
    if never_ran:
        log.warning("These layers never ran, so they have no thresholds: %s", listed(never_ran, 8))
    return ModuleThresholds(layers=layers, never_ran=never_ran)


def load_thresholds(path: str | Path) -> ModuleThresholds:
    """Reads what `ModuleThresholds.save` wrote."""
    return load_record(Path(path), ModuleThresholds, "Save the thresholds again.")


def activation_threshold(name: str, stats: TensorStats, rule: ThresholdRule) -> float:
    """Returns a tensor's threshold by the rules of the ONNX path."""
    if stats.has_nan:
        raise InputError(f"The module computes NaN at {name} on this data. Check its range and preprocessing.")
    return chosen_threshold(Quantizer(kind="activation", tensors=[name], scheme=Scheme()), stats, None, rule)[0]


def weight_steps(weight: torch.Tensor, observer: Observer, axis: int = 0) -> np.ndarray:
    """Returns a weight's step sizes, shaped to broadcast against it."""
    return weight_grid(
        as_array(weight), Scheme(), axis if observer.per_channel else None, observer.weight_method, "fp32"
    ).scale


def _activation_thresholds(name: str, by_place: dict[str, TensorStats], rule: ThresholdRule) -> dict[str, float]:
    return {place: activation_threshold(name, stats, rule) for place, stats in by_place.items()}


def _weight_thresholds(layer: torch.nn.Module, observer: Observer) -> dict[str, list[float]]:
    own = dict(layer.named_parameters(recurse=False))
    weight = getattr(layer, "weight", None)  # it may be computed
    if isinstance(weight, torch.Tensor):
        own["weight"] = weight
    axis = int(isinstance(layer, TRANSPOSED))
    found = {}
    for name, tensor in own.items():
        if tensor.ndim > 1 and tensor.is_floating_point():
            found[name] = (weight_steps(tensor, observer, axis) * Scheme().qmax).ravel().tolist()
    return found
