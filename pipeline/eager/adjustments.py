"""A plan's per-channel factors and offsets, by operand, so that they carry over between exports of one network."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.graph.layer import Layer, channel_count
from pipeline.core.graph.model import Model
from pipeline.core.plan import Plan, Rescaling
from pipeline.eager.sites import Operand
from pipeline.qdq.channels import channel_regions
from pipeline.qdq.fitted import Fitted
from pipeline.qdq.offsets import OffsetRoutes
from pipeline.qdq.write.input_factors import matrix_readers
from pipeline.qdq.write.regions import region_before
from pipeline.qdq.write.rescale import rescaled

Ports = Mapping[tuple[str, int], Operand]  # by node and input


@dataclass
class Adjustments:
    """Factors and offsets have one value for each channel of the operand. An offset may be one for all."""

    equalized: dict[Operand, tuple[Rescaling, np.ndarray]] = field(default_factory=dict)  # at one layer of a region
    ranges: dict[Operand, np.ndarray] = field(default_factory=dict)
    offsets: dict[Operand, np.ndarray] = field(default_factory=dict)  # in steps

    @classmethod
    def read(cls, model: Model, plan: Plan, fitted: Fitted, ports: Ports) -> "Adjustments":
        """Returns those of a plan for this prepared model."""
        found = cls()
        found._read_equalized(model, plan, fitted, ports)
        found._read_ranges(model, plan, fitted, ports)
        found._read_offsets(model, plan, fitted, ports)
        return found

    def add_to(self, model: Model, plan: Plan, ports: Ports) -> Fitted:
        """Puts them into a plan for another export, and returns the factors that it then needs."""
        fitted, places = Fitted(), {operand: place for place, operand in ports.items()}
        for operand, (rescaling, factors) in self.equalized.items():
            layer = Layer.of(model, model.node[places[operand][0]])
            assert layer is not None
            region = region_before(layer)
            if rescaling.technique == "outliers":
                region.tensors, region.closed = [layer.data], bool(matrix_readers(model, layer.data))
            if not region.closed:
                raise _no_place("factors", operand)
            plan.rescalings.append(rescaling.model_copy(update={"tensors": region.tensors, "nodes": [layer.name]}))
            fitted.set_factors(region.tensors[0], factors)
        if self.ranges:
            self._add_ranges(model, plan, ports, fitted)
        routes = OffsetRoutes(rescaled(model, plan, fitted), plan, may_pad=True)
        movable = routes.candidates(behind_relu=True)
        for operand, steps in self.offsets.items():
            node, port = places[operand]
            name, channel = plan.nodes[node].inputs[port], 0
            quantizer = plan.quantizers[name]
            for piece in routes.concat_inputs(routes.model.node[node].input[port]):
                source, offset = routes.source(piece), int(steps[channel % len(steps)])
                channel += channel_count(routes.model, piece)
                if offset and source not in movable.get(name, ()):
                    raise _no_place("offset", operand)
                if offset and source not in quantizer.offsets:
                    quantizer.offsets = quantizer.offsets | {source: offset}
                    quantizer.padded_readers = quantizer.padded_readers + routes.padded_readers(source)
        return fitted

    def _read_equalized(self, model: Model, plan: Plan, fitted: Fitted, ports: Ports) -> None:
        for rescaling in plan.rescalings:
            if rescaling.technique == "ranges":
                continue
            for name in rescaling.nodes:
                if (name, 0) in ports and model.node[name].input[0] in rescaling.tensors:
                    self.equalized[ports[name, 0]] = rescaling, fitted.factors(rescaling.tensors[0])
                    break

    def _read_ranges(self, model: Model, plan: Plan, fitted: Fitted, ports: Ports) -> None:
        with_ranges = {each.tensors[0] for each in plan.rescalings if each.technique == "ranges"}
        if not with_ranges:
            return
        for region in channel_regions(model, plan):
            if region.tensors[0] in with_ranges and any(plan.nodes[layer.name].quantized for layer in region.sinks):
                factors = fitted.factors(region.tensors[0])
                for layer in region.sinks:
                    if (layer.name, 0) in ports:
                        self.ranges[ports[layer.name, 0]] = region.factors_of(layer.data, factors)

    def _read_offsets(self, model: Model, plan: Plan, fitted: Fitted, ports: Ports) -> None:
        routes = OffsetRoutes(rescaled(model, plan, fitted), plan)
        for (name, port), operand in ports.items():
            entry = plan.nodes[name]
            if not entry.quantized or port not in entry.inputs:
                continue
            offsets = plan.quantizers[entry.inputs[port]].offsets
            pieces = routes.concat_inputs(routes.model.node[name].input[port])
            steps = np.array([offsets.get(routes.source(piece), 0) for piece in pieces], np.float32)
            if len(pieces) > 1:
                steps = np.repeat(steps, [channel_count(routes.model, piece) for piece in pieces])
            if steps.any():
                self.offsets[operand] = steps

    def _add_ranges(self, model: Model, plan: Plan, ports: Ports, fitted: Fitted) -> None:
        left = dict(self.ranges)
        for region in channel_regions(model, plan):
            sinks = {ports[layer.name, 0]: layer for layer in region.sinks if ports.get((layer.name, 0)) in left}
            if not sinks:
                continue
            factors = np.ones(region.factor_count + 1, np.float32)  # the last is for the channels that have none
            for operand, layer in sinks.items():
                factors[region.factor_index[layer.data]] = left[operand]
            for operand, layer in sinks.items():
                if np.array_equal(region.factors_of(layer.data, factors[:-1]), left[operand]):
                    del left[operand]
            names = [layer.name for layer in region.sinks]
            plan.rescalings.append(Rescaling(technique="ranges", tensors=region.tensors, nodes=names))
            fitted.set_factors(region.tensors[0], factors[:-1])
        if left:
            raise _no_place("factors", next(iter(left)))


def _no_place(what: str, operand: Operand) -> InputError:
    return InputError(
        f"The module's graph has no place for the plan's {what} at {operand[0]}. "
        "Make the plan from this module's own float export."
    )
