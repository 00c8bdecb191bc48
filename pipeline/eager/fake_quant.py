"""Fake quantization that can be trained: ONNX's rounding forward, straight through backward, and learned steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pipeline.core.target import Scheme
from pipeline.eager.adjustments import Adjustments
from pipeline.eager.sites import Handler, Operand, Site, tracker_of

QUANTIZERS = "trt_quantizers"  # the converted module's child that holds them, and so their prefix in its state_dict
MOST_LOG_GAIN = 20.0  # a chosen bound that keeps a step finite and above 0 under any optimizer


class _Round(torch.autograd.Function):
    """Q and DQ, with the step's gradient of learned step size quantization (LSQ)."""

    @staticmethod
    def forward(context: Any, values: torch.Tensor, step: torch.Tensor, ends: tuple[Any, Any]) -> torch.Tensor:
        scaled = values / step
        context.save_for_backward(scaled)
        context.ends, context.step_shape = ends, step.shape
        return scaled.round().clamp_(*ends).mul_(step)  # halves go to even, as in ONNX

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        (scaled,) = context.saved_tensors
        rounded = scaled.round()
        codes = rounded.clamp(*context.ends)
        passed = gradient * (codes == rounded)
        return passed, codes.mul_(gradient).addcmul_(passed, scaled, value=-1).sum_to_size(context.step_shape), None


class FakeQuantizer(torch.nn.Module):
    """Symmetric INT8. The step is its initial value times exp(`log_gain`), so training keeps it positive.

    A plan's `factors` widen each channel's step, and its `offsets` move each channel's range up by so many steps.
    """

    def __init__(
        self, step: np.ndarray, is_weight: bool, factors: np.ndarray | None = None, offsets: np.ndarray | None = None
    ) -> None:
        super().__init__()
        # A BatchNorm with a negative gain mirrors its Conv's weights once it is folded, and -128 has no mirror image.
        self.lowest = Scheme().qmin + is_weight
        self.register_buffer("initial_step", torch.tensor(step, dtype=torch.float32))
        self.log_gain = torch.nn.Parameter(torch.zeros(step.shape))
        for name, values in (("factors", factors), ("offsets", offsets)):
            tensor = None if values is None else torch.tensor(values, dtype=torch.float32)
            self.register_buffer(name, tensor, persistent=False)

    @property
    def step(self) -> torch.Tensor:
        """The scale of its Q/DQ."""
        return self.initial_step.float() * self.log_gain.float().clamp(-MOST_LOG_GAIN, MOST_LOG_GAIN).exp()

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        step = self.step if self.factors is None else self.step * self.factors.float()
        offsets = 0 if self.offsets is None else self.offsets.float()
        ends = self.lowest + offsets, Scheme().qmax + offsets
        return _Round.apply(values.float(), step, ends).to(values.dtype)


class FakeQuantizers(torch.nn.Module, Handler):
    """A converted module's quantizers, and the operands that each is on. `unplaced` says what stayed in float."""

    def __init__(self) -> None:
        super().__init__()
        self.by_name = torch.nn.ModuleDict()
        self.names: dict[Operand, str] = {}
        self.final_layers: list[Site] = []
        self.unplaced: list[str] = []
        self.adjustments = Adjustments()

    def add(self, ports: Sequence[Operand], quantizer: FakeQuantizer) -> None:
        """Puts one quantizer on all of these operands."""
        site, port = ports[0]
        name = f"{site.module.replace('.', '/')}:{site.kind}{site.turn}:{port}"
        self.by_name[name] = quantizer
        self.names.update(dict.fromkeys(ports, name))

    def at(self, site: Site, port: int) -> FakeQuantizer | None:
        """Returns an operand's quantizer, if it has one."""
        return self.by_name[self.names[site, port]] if (site, port) in self.names else None

    def operands(self, site: Site, first: torch.Tensor, second: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if quantizer := self.at(site, 0):
            first = quantizer(first)
        if quantizer := self.at(site, 1):
            second = quantizer(second)
        return first, second

    def forward(self, values: Any) -> Any:
        """Passes values on, since an outermost Sequential calls each of its children."""
        return values


def quantizers_of(module: torch.nn.Module) -> FakeQuantizers | None:
    """Returns the quantizers of a module that `convert` returned."""
    tracker = tracker_of(module)
    return tracker.handler if tracker and isinstance(tracker.handler, FakeQuantizers) else None
