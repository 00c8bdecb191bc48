"""Fine-tuning without labels: the converted module learns to give what the float module gives."""

import copy
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from pipeline.core.errors import InputError
from pipeline.core.runtime.progress import log, track
from pipeline.core.target import Scheme
from pipeline.eager.fake_quant import FakeQuantizers, quantizers_of
from pipeline.eager.nested import Call, float_tensors_in
from pipeline.eager.sites import Handler, Site, tracker_of
from pipeline.eager.traced import frozen_copy

# Adam's rates, chosen on calibration images. A weight's is a share of its quantization step, so it suits any layer.
WEIGHT_RATE, STEP_RATE, OTHER_RATE = 0.003, 0.01, 2e-4
INNER_LOSS = 1.0  # the weight of all inner layers together, beside the final ones'
CHECK_EVERY = 8  # every eighth batch is held out, to choose the epoch that is kept
SURE_GAIN = 2  # standard errors by which an epoch must beat the start on those
MOST_SHIFT = 1 / 16  # of an image's side


@dataclass(frozen=True)
class FinetuneResult:
    """The final layers' noise, as a share of their variance, on the batches that were held out."""

    errors: tuple[float, ...]  # before training, and after each epoch
    seconds: float
    kept: int = 0  # the epoch that was kept; 0 leaves the module as it came

    @property
    def before(self) -> float:
        """The error of the module as it came."""
        return self.errors[0]

    @property
    def after(self) -> float:
        """The error of the epoch that was kept."""
        return self.errors[self.kept]


@dataclass
class _Recording(Handler):
    inner: Handler
    outputs: dict[Site, torch.Tensor] = field(default_factory=dict)

    def operands(self, site: Site, first: torch.Tensor, second: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.inner.operands(site, first, second)

    def result(self, site: Site, output: torch.Tensor) -> None:
        if site.kind == "layer":
            self.outputs[site] = output.to(torch.float32, copy=True)  # an activation may change it in place


def finetune(
    converted: torch.nn.Module,
    float_module: torch.nn.Module,
    batches: Iterable[Any],
    epochs: int = 10,
    rate: float = 1.0,
    augment: bool = True,
    seed: int = 0,
) -> FinetuneResult:
    """Trains the converted module in place, and keeps the epoch that does best on held-out batches.

    Unless an epoch is clearly better there than the module as it came, that is restored.
    A batch is a tensor, a dict of keyword arguments, a tuple of arguments, or a DataLoader's list, of which the first
    item counts. `rate` scales the learning rates. `augment` mirrors and shifts a batch of images.
    """
    quantizers = quantizers_of(converted)
    if quantizers is None or not quantizers.names or tracker_of(float_module):
        raise InputError("Give the module that `convert` returned, with quantizers, and then the float module.")
    calls = [Call.of(batch[0] if isinstance(batch, list) else batch) for batch in batches]
    if len(calls) < 2 or epochs < 1:
        raise InputError("Fine-tuning needs an epoch and two batches: one to train on, and one to check. Give more.")
    held_out = calls[CHECK_EVERY - 1 :: CHECK_EVERY] or calls[-1:]
    training = [call for call in calls if not any(call is other for other in held_out)]
    start, modes = time.monotonic(), {module: module.training for module in converted.modules()}
    try:
        pair = _Pair(converted.eval(), quantizers, float_module)
        errors, kept = _train(pair, training, held_out, epochs, rate, augment, np.random.default_rng(seed))
    finally:
        for module, was_training in modes.items():
            module.training = was_training
    return FinetuneResult(tuple(errors), time.monotonic() - start, kept)


class _Pair:
    """The converted module beside a tracked copy of the float one."""

    def __init__(self, student: torch.nn.Module, quantizers: FakeQuantizers, float_module: torch.nn.Module) -> None:
        self.student, self.quantizers = student, quantizers
        self._like = next(student.parameters())
        self._teacher = frozen_copy(float_module)[0].to(self._like.device, self._like.dtype)

    def errors(self, call: Call) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the final layers' mean noise share followed by the dense noise, and all layers' mean share."""
        call = call.mapped(
            lambda each: each.to(self._like.device, self._like.dtype if each.is_floating_point() else None)
        )
        with torch.no_grad():
            wanted, wanted_outputs = _run(self._teacher, Handler(), call)
        given, given_outputs = _run(self.student, self.quantizers, call)
        if given.keys() != wanted.keys():
            raise InputError("The two modules run different layers. Give the float module that was observed.")
        shares = {}
        for site, output in given.items():
            variance = wanted[site].var(correction=0).clamp(1e-12)
            shares[site] = torch.nn.functional.mse_loss(output, wanted[site]) / variance
        final = [shares[site] for site in self.quantizers.final_layers if site in shares] or list(shares.values())
        mean_final, dense = torch.stack(final).mean()[None], dense_noise(given_outputs, wanted_outputs)
        if dense is None:
            dense = mean_final.new_zeros(2)
        return torch.cat([mean_final, dense]), torch.stack(list(shares.values())).mean()

    def judged(self, calls: list[Call]) -> np.ndarray:
        """Returns a row for each call: the final layers' noise share, and the dense noise or zeros."""
        with torch.no_grad():
            return np.array([self.errors(call)[0].tolist() for call in calls])


def _run(module: torch.nn.Module, handler: Handler, call: Call) -> tuple[dict[Site, torch.Tensor], Any]:
    """Returns each layer's output, and the module's own."""
    tracker = tracker_of(module)
    assert tracker is not None
    recording = _Recording(handler)
    with tracker.handled_by(recording):
        outputs = call.mapped(torch.clone).on(module)
    return recording.outputs, outputs


def _sure_gain(start: np.ndarray, now: np.ndarray) -> float:
    """Returns the share of the error that is gone, or 0 if a measure is worse or the gain may be chance."""
    if not (now.mean(0) <= start.mean(0)).all():
        return 0.0
    gains = ((start - now) / np.maximum(start.mean(0), 1e-30)).sum(1)
    uncertainty = gains.std(ddof=1) / np.sqrt(len(gains)) if len(gains) > 1 else 0
    return float(gains.mean()) if gains.mean() > SURE_GAIN * uncertainty else 0.0


def _train(
    pair: _Pair,
    training: list[Call],
    held_out: list[Call],
    epochs: int,
    rate: float,
    augment: bool,
    random: np.random.Generator,
) -> tuple[list[float], int]:
    """Returns the held-out error at the start and after each epoch, and the epoch that the module is left at."""
    optimizer = torch.optim.Adam(_parameter_groups(pair, rate))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(training))
    start, best = pair.judged(held_out), copy.deepcopy(pair.student.state_dict())
    errors, gains = [float(start[:, 0].mean())], [0.0]
    # A dense prediction is trained and judged by its own noise, in place of the final layers'.
    used = [1, 2] if start[:, 1].all() else [0]
    first = [each or 1.0 for each in start.mean(0).tolist()]
    order = np.concatenate([random.permutation(len(training)) for _ in range(epochs)]).tolist()
    for done, index in enumerate(track(order, "Fine-tuning", len(order)), 1):
        with torch.enable_grad():
            measures, inner = pair.errors(_augmented(training[index], random) if augment else training[index])
            loss = INNER_LOSS * inner / first[0] + sum(measures[at] / first[at] for at in used)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if done % len(training) == 0:
            now = pair.judged(held_out)
            errors.append(float(now[:, 0].mean()))
            gains.append(_sure_gain(start[:, used], now[:, used]))
            log.info(
                "Epoch %d: the held-out error is %.0f%% of the first",
                len(errors) - 1,
                100 * errors[-1] / max(errors[0], 1e-30),
            )
            if gains[-1] > max(gains[:-1]):
                best = copy.deepcopy(pair.student.state_dict())
    pair.student.load_state_dict(best)
    return errors, int(np.argmax(gains))


def _parameter_groups(pair: _Pair, rate: float) -> list[dict[str, Any]]:
    steps = {id(each.log_gain) for each in pair.quantizers.by_name.values()}
    groups = []
    for parameter in pair.student.parameters():
        if not parameter.requires_grad:
            continue
        if id(parameter) in steps:
            own = STEP_RATE if parameter.ndim == 0 else 0.0  # a weight's step would move all of its codes at once
        elif parameter.ndim > 1:
            own = WEIGHT_RATE * parameter.detach().flatten(1).abs().amax(1).median().item() / Scheme().qmax
        else:
            own = OTHER_RATE * max(parameter.detach().abs().mean().item(), 0.1)
        groups.append({"params": [parameter], "lr": own * rate})
    return groups


def _augmented(call: Call, random: np.random.Generator) -> Call:
    """Mirrors and shifts the images, where they are the only input. The float module sees the same."""
    if call.kwargs or len(call.args) != 1:
        return call
    (images,) = call.args
    if getattr(images, "ndim", 0) != 4 or images.shape[1] not in (1, 3):
        return call
    if random.integers(2):
        images = images.flip(3)
    shifts = [round(random.uniform(-MOST_SHIFT, MOST_SHIFT) * side) for side in images.shape[2:]]
    return Call((images.roll(shifts, (2, 3)),), {})


def dense_noise(given: Any, wanted: Any) -> torch.Tensor | None:
    """Returns the noise in the scores, and in the other channels weighted by the best score at their position.

    Nearly all logits of a dense prediction are background, and a fit to those raises the error on objects.
    It is None unless every float output has scores: channels that stay within 0..1.
    """
    noise, by_place = [], dict(float_tensors_in(given))
    for place, values in float_tensors_in(wanted):
        found = _scores(values)
        if found is None or place not in by_place or by_place[place].shape != values.shape:
            return None
        axis, is_score = found
        difference = by_place[place].float() - values.float()
        best_score = (values * is_score).amax(axis, keepdim=True)
        # By magnitude, since a few boxes that flip between two objects would decide a sum of squares.
        beside = (difference * ~is_score).abs() * best_score
        noise.append(torch.stack([(difference * is_score).square().mean(), beside.mean()]))
    return torch.stack(noise).sum(0) if noise else None


def _scores(values: torch.Tensor) -> tuple[int, torch.Tensor] | None:
    """Returns the channel axis, and a mask of the channels that are scores."""
    if values.ndim < 3:
        return None
    inside = (values >= 0) & (values <= 1)
    for axis in (1, values.ndim - 1):
        is_score = inside.all([other for other in range(values.ndim) if other != axis], keepdim=True)
        if is_score.any():
            return axis, is_score
    return None
