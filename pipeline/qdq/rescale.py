"""Cross-layer equalization and SmoothQuant: one per-channel factor, chosen for the least noise at the sinks."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
from onnx import NodeProto

from pipeline.core.editor import Editor
from pipeline.core.errors import InputError
from pipeline.core.model import Model
from pipeline.core.plan import Plan, Rescaling
from pipeline.core.stats import TensorStats
from pipeline.qdq.fitted import Fitted
from pipeline.qdq.layer import Layer
from pipeline.qdq.regions import Region, region_before

STRENGTHS = (0.25, 0.5, 0.75, 0.9)
LEAST_GAIN = 0.9  # of the predicted noise; a smaller gain is within the prediction's error
QUIET_CHANNEL = 1 / 4  # of the median peak: a channel that was quiet in calibration may not stay so
MOST_DRIFT = 3  # where a peak grows so much with twice the samples, new data would exceed it again
WEIGHT_NOISE_LEFT = 0.3  # what compensated rounding leaves of the weights' noise
Seen = Mapping[str, TensorStats]


def choose_rescalings(
    model: Model, plan: Plan, stats: Seen, observe_half: Callable[[Mapping[str, int]], Seen], fitted: Fitted
) -> list[Rescaling]:
    """Stores the factors in `fitted`. Tensors and layers whose scales are already set are left alone.

    A channel that answers to something rare can be quiet throughout calibration, and would then be amplified into
    clipping. So factors are made from half of the samples, and must still gain on the peaks of all.
    """
    regions = [(first, region) for first, region in _regions(model, plan) if _best(model, region, stats, stats)]
    sinks = (layer for _, region in regions for layer in _layers(model, region))
    half = observe_half({layer.data: layer.data_axis for layer in sinks}) if regions else {}
    found = []
    for first, region in regions:
        if index := _best(model, region, stats, half):
            smooths = any(source.op_type == "LayerNormalization" for source in region.sources) or region.axis == -1
            nodes = list(dict.fromkeys(member.name for member in (first, *region.sources, *region.sinks)))
            technique = "smoothquant" if smooths else "equalization"
            found.append(Rescaling.model_validate({"technique": technique, "tensors": region.tensors, "nodes": nodes}))
            fitted.set_factors(region.tensors[0], _candidates(_sinks(model, region, stats))[index].astype(np.float32))
    return found


def _regions(model: Model, plan: Plan) -> Iterator[tuple[NodeProto, Region]]:
    """Each with the layer from which it was found."""
    seen, uses = set(), plan.quantizer_users()
    for node in model.nodes:
        layer = Layer.of(model, node)
        if layer and layer.is_matrix and plan.nodes[node.name].quantized and layer.data not in seen:
            region = region_before(layer)
            seen.update(region.tensors)
            if region.closed and _is_free(region, plan, uses):
                yield node, region


def _is_free(region: Region, plan: Plan, uses: Mapping[str, list[str]]) -> bool:
    inside = set(region.tensors)
    for node in (*region.sources, *region.sinks, *region.between):
        entry = plan.nodes[node.name]
        if entry.rule == "user" or (entry.macs and not entry.quantized):
            return False
        for name in (*entry.inputs.values(), *entry.outputs.values()):
            quantizer = plan.quantizers[name]
            touched = quantizer.kind == "weight" or inside.intersection(quantizer.tensors)
            shared = len(uses[name]) > 1 if quantizer.kind == "weight" else not inside.issuperset(quantizer.tensors)
            if touched and (shared or quantizer.scale is not None):
                return False
    return True


def _layers(model: Model, region: Region) -> list[Layer]:
    return [layer for node in region.sinks if (layer := Layer.of(model, node))]


def _sinks(model: Model, region: Region, stats: Seen) -> list["_Sink"]:
    """Empty unless each has a peak for each channel."""
    layers = _layers(model, region)
    peaks = [stats[layer.data].channel_amax.astype(np.float64) for layer in layers]
    if any(peak.shape != (region.channels,) or not peak.any() for peak in peaks):
        return []
    return [_Sink(layer, peak, stats[layer.data]) for layer, peak in zip(layers, peaks, strict=True)]


def _best(model: Model, region: Region, judged_on: Seen, made_from: Seen) -> int:
    """The index of a candidate; 0 is the one that changes nothing."""
    sinks = _sinks(model, region, judged_on)
    makers = sinks if made_from is judged_on else _sinks(model, region, made_from)
    if not sinks or not makers:
        return 0
    if max((_floored(a.peaks) / _floored(b.peaks)).max() for a, b in zip(sinks, makers, strict=True)) > MOST_DRIFT:
        return 0
    noise = [sum(sink.noise(factors) for sink in sinks) for factors in _candidates(makers)]
    return int(np.argmin(noise)) if min(noise) < LEAST_GAIN * noise[0] else 0


class _Sink:
    def __init__(self, layer: Layer, peaks: np.ndarray, stats: TensorStats) -> None:
        magnitudes, counts = stats.magnitudes()
        self.peaks, self.taps, self.importance = peaks, layer.taps, layer.input_importance()
        self.power = peaks**2 * np.average(magnitudes**2, weights=counts) / np.mean(peaks**2)
        matrix = layer.matrix()
        self.weight_peaks = np.abs(matrix).reshape(*matrix.shape[:2], -1, layer.taps).max(3)

    def noise(self, factors: np.ndarray) -> float:
        """Rounding noise at the layer's output, relative to its signal, up to a constant."""
        groups = len(self.weight_peaks)
        from_data = (self.peaks / factors).max() ** 2 * (self.importance * factors**2).sum()
        steps = (self.weight_peaks * factors.astype(np.float32).reshape(groups, 1, -1)).max(2).astype(np.float64)
        from_weights = (steps**2).sum(1) @ (self.power / factors**2).reshape(groups, -1).sum(1) * self.taps
        return float((from_data + WEIGHT_NOISE_LEFT * from_weights) / max(self.importance @ self.power, 1e-300))


def _candidates(sinks: list[_Sink]) -> list[np.ndarray]:
    peaks = _floored(np.max([sink.peaks / sink.peaks.max() for sink in sinks], axis=0))
    reach = _floored(np.sqrt(sum(sink.importance / max(sink.importance.max(), 1e-300) for sink in sinks)))
    shapes = (peaks**strength / divisor for strength in STRENGTHS for divisor in (1, reach ** (1 - strength)))
    return [np.ones_like(peaks), *(factors / np.median(factors) for factors in shapes)]


def _floored(values: np.ndarray) -> np.ndarray:
    return np.maximum(values, QUIET_CHANNEL * np.median(values[values > 0])) if values.any() else np.ones_like(values)


def rescaled(model: Model, plan: Plan, fitted: Fitted) -> Model:
    """The same float function. A layer that stays float keeps its own weights, and a Mul carries its factor."""
    editor = None
    for rescaling in plan.rescalings:
        layer = Layer.of(model, model.node[rescaling.nodes[0]]) if rescaling.nodes[0] in model.node else None
        if layer is None or (region := region_before(layer)).tensors != rescaling.tensors:
            raise InputError(
                f"The plan's rescaling at {rescaling.nodes[0]!r} doesn't fit the model. Leave `rescalings` unedited."
            )
        if any(plan.nodes[node.name].quantized for node in (*region.sources, *region.between, *region.sinks)):
            editor = editor or Editor(model)
            _Rescaler(editor, plan, region, fitted.factors(region.tensors[0])).apply()
    return editor.finish() if editor else model


class _Rescaler:
    def __init__(self, editor: Editor, plan: Plan, region: Region, factors: np.ndarray) -> None:
        self.editor, self.model, self.plan, self.region, self.factors = editor, editor.model, plan, region, factors

    def apply(self) -> None:
        for node in self.region.sources:
            self._source(node)
        for node in self.region.between:
            for port in self._constant_ports(node) if node.op_type in ("Add", "Sub") else ():
                self._scale(node, port, 1 / self._along(node.output[0]))
        for node in self.region.sinks:
            self._sink(node)

    def _source(self, node: NodeProto) -> None:
        layer, output = Layer.of(self.model, node), node.output[0]
        if layer and not self.plan.nodes[node.name].quantized:
            raw = self.editor.fresh(f"{output}_unscaled")
            self.editor.set_output(node.name, 0, raw)
            self._multiply(node, raw, 1 / self._along(output), [output])
        elif layer:
            shape = [-1 if axis == layer.weight_axis else 1 for axis in range(layer.weight.ndim)]
            self._scale(node, layer.weight_port, 1 / self.factors.reshape(shape))
            for port in self._constant_ports(node)[1:]:
                self._scale(node, port, 1 / self.factors)
        elif node.op_type in ("Mul", "Div"):
            along = self._along(output)
            self._scale(node, self._constant_ports(node)[-1], along if node.op_type == "Div" else 1 / along)
        else:
            for port in self._constant_ports(node)[:2]:
                self._scale(node, port, 1 / self.factors)

    def _sink(self, node: NodeProto) -> None:
        layer = Layer.of(self.model, node)
        assert layer is not None  # sinks are layers
        if self.plan.nodes[node.name].quantized:
            current = self.editor.weights[self.editor.input(node.name, layer.weight_port)]
            columns = np.repeat(self.factors, layer.taps).reshape(layer.groups, 1, -1)
            self.editor.set_constant(node.name, layer.weight_port, layer.from_matrix(layer.matrix(current) * columns))
        else:
            self.editor.set_input(
                node.name, 1 - layer.weight_port, self._multiply(node, layer.data, self._along(layer.data), [])
            )

    def _multiply(self, node: NodeProto, tensor: str, factors: np.ndarray, outputs: list[str]) -> str:
        operand = self.editor.constant(f"{node.name}_factors", factors)
        return self.editor.add("Mul", f"{node.name}_rescale", [tensor, operand], outputs)

    def _scale(self, node: NodeProto, port: int, factors: np.ndarray) -> None:
        self.editor.set_constant(node.name, port, self.editor.weights[self.editor.input(node.name, port)] * factors)

    def _constant_ports(self, node: NodeProto) -> list[int]:
        return [port for port, name in enumerate(node.input) if name in self.model.weights]

    def _along(self, tensor: str) -> np.ndarray:
        rank = len(self.model.specs[tensor].shape or ())
        return self.factors if self.region.axis == -1 else self.factors.reshape(1, -1, *[1] * (rank - 2))
