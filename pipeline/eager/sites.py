"""Catching each convolution, linear layer and addition as a module runs, whatever Python surrounds it.

A residual Add is no module, and many networks cannot be traced symbolically. So calls are caught as they happen,
and each is known by its module and by its turn there.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from pipeline.core.errors import InputError

LAYER_FUNCTIONS = (torch.conv1d, torch.conv2d, torch.conv3d, torch.nn.functional.linear)
ADD_FUNCTIONS = (torch.add, torch.Tensor.add, torch.Tensor.add_, torch.Tensor.__add__, torch.Tensor.__iadd__)
IN_PLACE_ADDS = (torch.Tensor.add_, torch.Tensor.__iadd__)
TRACKER = "_trt_pipeline_tracker"  # the attribute of the outermost module that holds its tracker


class Site(NamedTuple):
    """One call of a layer or of an addition, within one run of the outermost module."""

    module: str
    kind: Literal["layer", "add"]
    turn: int  # among the module's own calls of this kind, over all the times that it runs

    def __str__(self) -> str:
        return f"{self.module or 'the module'}: {self.kind} {self.turn + 1}"


Operand = tuple[Site, int]  # an operand: 0 is a layer's input


class Handler:
    """What happens at each site. The base class changes nothing."""

    def operands(self, site: Site, first: torch.Tensor, second: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns what the call gets in place of its first two operands."""
        return first, second

    def result(self, site: Site, output: torch.Tensor) -> None:
        """Sees the call's result."""


class Tracker:
    """Follows which module is running, and hands its sites to `handler`. It serves one thread at a time."""

    def __init__(self, root: torch.nn.Module, handler: Handler) -> None:
        for name, module in root.named_modules():
            if isinstance(module, torch.jit.ScriptModule):
                raise InputError(f"{name or 'The module'} is TorchScript, which takes no hooks. Give the eager module.")
        self.handler, self.freezes_batch_norm = handler, False
        self.running: list[str] = []
        self.turns: Counter[tuple[str, str]] = Counter()
        for name, module in root.named_modules():
            module.forward = _TrackedForward(self, name, module, module.forward)
        setattr(root, TRACKER, self)

    @contextmanager
    def handled_by(self, handler: Handler) -> Iterator[None]:
        """Uses another handler for a while."""
        usual, self.handler = self.handler, handler
        try:
            yield
        finally:
            self.handler = usual

    def next_site(self, kind: Literal["layer", "add"]) -> Site:
        """Returns the site of the call that is being made."""
        site = Site(self.running[-1], kind, self.turns[self.running[-1], kind])
        self.turns[site.module, kind] += 1
        return site


def tracker_of(module: Any) -> Tracker | None:
    """Returns the tracker of a module that `observe` or `convert` returned."""
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"Got a {type(module).__name__}. Give a torch.nn.Module.")
    return getattr(module, TRACKER, None)


@dataclass
class _TrackedForward:
    tracker: Tracker
    name: str
    module: torch.nn.Module = field(repr=False)
    __wrapped__: Callable[..., Any] = field(repr=False)  # so that `inspect` finds the signature

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tracker, was_training = self.tracker, self.module.training
        is_outermost = not tracker.running
        if is_outermost:
            tracker.turns.clear()
        is_frozen = tracker.freezes_batch_norm and isinstance(self.module, torch.nn.modules.batchnorm._BatchNorm)
        tracker.running.append(self.name)
        try:
            self.module.training = was_training and not is_frozen
            with _Catching(tracker) if is_outermost else nullcontext():
                return self.__wrapped__(*args, **kwargs)
        finally:
            self.module.training = was_training
            tracker.running.pop()


class _Catching(TorchFunctionMode):
    def __init__(self, tracker: Tracker) -> None:
        super().__init__()
        self.tracker = tracker

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_layer = function in LAYER_FUNCTIONS
        is_site = (is_layer or (function in ADD_FUNCTIONS and not kwargs)) and len(args) > 1
        if not is_site or not all(isinstance(each, torch.Tensor) and each.is_floating_point() for each in args[:2]):
            return function(*args, **kwargs)
        site, handler = self.tracker.next_site("layer" if is_layer else "add"), self.tracker.handler
        first, second = handler.operands(site, *args[:2])
        if function in IN_PLACE_ADDS and first is not args[0]:
            output = args[0].copy_(first + second)
        else:
            output = function(first, second, *args[2:], **kwargs)
        handler.result(site, output)
        return output
