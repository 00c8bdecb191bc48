"""Calibrating a live module: forward hooks on its leaf layers feed the same statistics as the ONNX path's."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal, get_args

import numpy as np
import torch

from pipeline.calibrators.observe import TensorObserver
from pipeline.core.errors import InputError
from pipeline.core.options import ThresholdRule
from pipeline.core.recipe import Granularity, Method
from pipeline.core.recipe_file import make_recipe
from pipeline.core.stats import TensorStats
from pipeline.eager.nested import Call, as_array, float_tensors_in, on_cpu_in_fp32
from pipeline.eager.sites import Handler, Operand, Site, Tracker, tracker_of

# Other names for our rules. Paddle's histogram method is a percentile, and TensorRT's entropy is the KL divergence.
METHOD_ALIASES = {"absmax": "max", "histogram": "percentile", "kl": "entropy"}
# One choice, or one for each layer type, type name, or layer name with `*`. A choice may be a calibrator object.
Choice = Any


@dataclass
class LayerStats:
    """What the hooks of one leaf layer saw, by the place of each tensor among its inputs or outputs."""

    calls: int = 0
    inputs: dict[str, TensorStats] = field(default_factory=dict)
    outputs: dict[str, TensorStats] = field(default_factory=dict)


class Observer(Handler):
    """The statistics of a module's leaf layers and sites, with the rules that turn them into thresholds."""

    def __init__(self, rules: dict[str, ThresholdRule], weight_method: str, per_channel: bool) -> None:
        self.rules, self.weight_method, self.per_channel = rules, weight_method, per_channel
        self.layers: dict[str, LayerStats] = {}
        self.ports: dict[Operand, TensorStats] = {}
        self.example: Call | None = None  # the first call, from which `convert` plans
        self._latest: tuple[torch.Tensor, int, TensorStats] | None = None

    def operands(self, site: Site, first: torch.Tensor, second: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        for port, tensor in enumerate((first, second) if site.kind == "add" else (first,)):
            if tensor.numel():
                self.add(self.ports, (site, port), tensor)
        return first, second

    def add(self, table: dict[Any, TensorStats], key: Any, tensor: torch.Tensor) -> None:
        """Counts a tensor's values. One layer's output is mostly the next one's input, and is then read once."""
        version = None if tensor.is_inference() else tensor._version  # an in-place change raises it
        if self._latest and self._latest[0] is tensor and self._latest[1] == version:
            stats = self._latest[2]
        else:
            observer = TensorObserver()
            observer.add(np.atleast_1d(as_array(tensor)))
            stats = observer.result()
            self._latest = None if version is None else (tensor, version, stats)
        table[key] = table[key].merged(stats) if key in table else stats

    def keep_example(self, _: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The outermost module's hook before each call."""
        self.example = self.example or Call(args, kwargs).mapped(on_cpu_in_fp32)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": None}


@dataclass
class LayerHook:
    """Counts a layer's inputs before it runs, as it may change them in place, or else its outputs after."""

    observer: Observer
    name: str

    def __call__(self, _: torch.nn.Module, args: tuple[Any, ...], other: Any, *output: Any) -> None:
        stats = self.observer.layers[self.name]
        if output:
            stats.calls += 1
            values, table = output[0], stats.outputs
        else:
            values, table = {**dict(enumerate(args)), **other}, stats.inputs
        for place, tensor in float_tensors_in(values):
            self.observer.add(table, place, tensor)


def observe(
    module: torch.nn.Module,
    inplace: bool = False,
    method: Choice | Mapping[type | str, Choice] = None,
    percentile: float = 99.999,
    weight_method: Literal["max", "mse"] = "max",
    granularity: Granularity = "channel",
) -> torch.nn.Module:
    """Returns the module, or a copy of it, with hooks that gather statistics while you run it.

    `method` is max, percentile, entropy or mse, a calibrator, or a dict of those by layer type or name. In a dict,
    later entries win. Without one, thresholds are those of `--effort fast`.
    """
    if tracker_of(module):
        raise InputError("This module is already observed or converted. Give the float module.")
    make_recipe(percentile=percentile, weight_method=weight_method, granularity=granularity)  # validates them
    observer = Observer(_rules(module, method, percentile), weight_method, granularity == "channel")
    observed = module if inplace else copy.deepcopy(module)
    Tracker(observed, observer)
    observed.register_forward_pre_hook(observer.keep_example, with_kwargs=True)
    for name, layer in leaf_layers(observed):
        observer.layers[name], hook = LayerStats(), LayerHook(observer, name)
        layer.register_forward_pre_hook(hook, with_kwargs=True)
        layer.register_forward_hook(hook, with_kwargs=True, prepend=True)
    return observed


def leaf_layers(module: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    """Returns the modules that have no others inside them, but for what computes their weights."""
    leaves = []
    for name, each in module.named_modules():
        if "parametrizations" not in name.split(".") and each._modules.keys() <= {"parametrizations"}:
            leaves.append((name, each))
    return leaves


def observer_of(module: torch.nn.Module) -> Observer:
    """Returns the observer of a module that has run since `observe` returned it."""
    tracker = tracker_of(module)
    if tracker is None or not isinstance(tracker.handler, Observer):
        raise InputError("This module is not being observed. Give the one that `observe` returned.")
    if not any(stats.calls for stats in tracker.handler.layers.values()):
        raise InputError("The observed module has not run yet. Call it on your calibration data first.")
    return tracker.handler


def remove_hooks(module: torch.nn.Module) -> None:
    """Removes the hooks that `observe` added, and no others."""
    for each in module.modules():
        for hooks, flags in (
            (each._forward_pre_hooks, each._forward_pre_hooks_with_kwargs),
            (each._forward_hooks, each._forward_hooks_with_kwargs),
        ):
            for key, hook in list(hooks.items()):
                if isinstance(hook, LayerHook) or isinstance(getattr(hook, "__self__", None), Observer):
                    del hooks[key], flags[key]


def _rules(module: torch.nn.Module, method: Any, percentile: float) -> dict[str, ThresholdRule]:
    """Returns the rule of every module, by name."""
    modules = dict(module.named_modules())
    rules = dict.fromkeys(modules, _rule(None, percentile))
    if not isinstance(method, Mapping):
        method = {"*": method}
    for key, choice in method.items():
        names = [name for name, layer in modules.items() if _is_named_by(key, name, layer)]
        if not names:
            raise InputError(f"`method` names {key!r}, which is no layer or layer type of this module. Correct it.")
        inside = tuple(f"{name}." for name in names)
        for name in modules:
            if name in names or name.startswith(inside):
                rules[name] = _rule(choice, percentile)
    return rules


def _is_named_by(key: type | str, name: str, layer: torch.nn.Module) -> bool:
    if isinstance(key, type):
        return isinstance(layer, key)
    return key in (name, type(layer).__name__) or fnmatchcase(name, key)


def _rule(choice: Choice, percentile: float) -> ThresholdRule:
    if hasattr(choice, "threshold"):
        return ThresholdRule(None, percentile, choice)
    name: Any = METHOD_ALIASES.get(choice.lower(), choice.lower()) if isinstance(choice, str) else choice
    if name is not None and name not in get_args(Method):
        raise InputError(f"`method` is {choice!r}. Choose among {', '.join([*get_args(Method), *METHOD_ALIASES])}.")
    return ThresholdRule(name, percentile, None)
