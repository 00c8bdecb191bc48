"""Finding the first layer or output at which a failed candidate diverges from the float model, and why."""

import shlex
from collections import Counter
from dataclasses import dataclass
from itertools import permutations

import numpy as np
from onnx import NodeProto

from pipeline.core.graph.nodes import reads
from pipeline.core.graph.operators import DQ, RETYPING_OPS, WEIGHTED_OPS
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.core.sqnr import ErrorSums, decibels, to_decibels
from pipeline.core.wording import listed
from pipeline.verify.diagnose.tracing import QdqPair, Tracer
from pipeline.verify.findings import Cause, Diagnosis, Suspect
from pipeline.verify.measure.evaluation import Evaluation

# An error here is noise power over signal power. The bounds are set by judgement: they select the explanation of a
# failure, and never the verdict.
NO_ERROR = 1e-9  # 90 dB: float rounding
USUAL_ERROR = 1e-3  # 30 dB: a sound 8-bit quantizer has less
MIN_ERROR_GAIN = 3  # a suspect multiplies the error that it receives by at least this
MIN_LAYER_ERROR_GAIN = 10  # ordinary layers reach MIN_ERROR_GAIN too, so blaming one with no other evidence takes more
MAX_ERROR_DECAY = 100  # an error that shrinks this much before the outputs was a rescaling, not a loss
DOMINANT_SHARE = 0.5  # one layer that adds this share of the outputs' error is the cause
SEVERE_ERROR = 0.2  # 7 dB: so is one that adds this much error, whatever follows
MIXED_RANGE_RATIO = 10  # between the amax of a Concat's output and that of one input
NEGLIGIBLE_RATIO = 10  # an error this many times smaller than another is negligible beside it
CLIPPING_RATIO = 1.5  # an amax this far beyond a quantizer's range means clipping, not a coarse scale
SUSPECTS_SHOWN = 5


@dataclass(frozen=True)
class ErrorStep:
    """The error of one tensor (`after`), and the largest error of the nearest compared tensors upstream (`before`)."""

    tensor: str
    node: NodeProto
    parents: frozenset[str]
    before: float
    after: float

    @property
    def added(self) -> float:
        return self.after - self.before


def diagnose(tracer: Tracer, evaluation: Evaluation) -> Diagnosis:
    """Compares every shared tensor, and explains the first node that adds a large error which reaches an output."""
    swapped = _swapped_outputs(tracer)
    if swapped:
        return swapped
    tracer.trace(tracer.counterpart)
    steps = _steps(tracer)
    surviving, causes = _surviving_error(tracer, steps), []
    for step in steps:
        if tracer.sums[step.tensor].non_finite:
            remedy = f"Look for a zero scale or an FP16 overflow there. {_keep_float(step.node.name)}"
            return _diagnosis_at(step, "non-finite", "It gives NaN or infinite values, and float does not.", remedy)
        reaches_output = surviving[step.tensor] * MAX_ERROR_DECAY >= step.after
        if step.added > NO_ERROR and reaches_output and _can_cause(tracer, step):
            causes.append(step)
    if not causes:
        return from_outputs(evaluation)
    ranked = sorted(causes, key=lambda step: -step.added)
    at_outputs = max((step.after for step in steps if _is_final(tracer, step.tensor)), default=1.0)
    enough = max(ranked[0].added / 2, min(at_outputs * DOMINANT_SHARE, SEVERE_ERROR))
    diagnosis = None
    for step in causes:
        if step.added >= enough and step.after >= step.before * MIN_ERROR_GAIN:
            diagnosis = _explain(tracer, step)
            break
    diagnosis = diagnosis or _gradual(tracer, ranked)
    for step in ranked[:SUSPECTS_SHOWN]:
        before, after = to_decibels(step.before), to_decibels(step.after)
        diagnosis.suspects.append(
            Suspect(node=step.node.name, op=step.node.op_type, sqnr_before=before, sqnr_after=after)
        )
    return diagnosis


def from_outputs(evaluation: Evaluation) -> Diagnosis:
    """Returns a diagnosis from the outputs alone, for a candidate whose inner tensors explain nothing."""
    if evaluation.faults or not evaluation.outputs:
        remedy = "Check that the candidate was made from this float model, with the same inputs and outputs."
        return Diagnosis(cause="interface", message=" ".join(evaluation.faults), remedy=remedy)
    worst = min(evaluation.outputs, key=lambda output: output.sqnr)
    return Diagnosis(
        cause="output",
        tensor=worst.output,
        message=f"The models differ most at output {worst.label} ({decibels(worst.sqnr)}); no layer explains that.",
        remedy="Check that the candidate was made from this float model. For an engine, verify its ONNX file too.",
    )


def _swapped_outputs(tracer: Tracer) -> Diagnosis | None:
    names = [name for name in tracer.reference.output_names if name in tracer.counterpart]
    if len(names) < 2:
        return None
    feed = tracer.source.batch(0).feed
    expected, found = OnnxRunner(tracer.reference).infer(feed), OnnxRunner(tracer.candidate).infer(feed)

    def noise(left: str, right: str) -> float:
        if expected[left].shape != found[right].shape:
            return 1.0
        return ErrorSums.of(expected[left], found[right]).noise_share

    for name, other in permutations(names, 2):
        comparable = expected[name].shape == found[other].shape
        own = noise(other, other)
        if comparable and own > SEVERE_ERROR and noise(name, other) * NEGLIGIBLE_RATIO < own:
            message = f"The candidate's output {other} holds what the float model gives as {name}."
            remedy = "The outputs are swapped: give them the float model's names."
            return Diagnosis(cause="swapped outputs", tensor=other, message=message, remedy=remedy)
    return None


def _steps(tracer: Tracer) -> list[ErrorStep]:
    """Returns a step for each compared tensor, in topological order."""
    nearest: dict[str, frozenset[str]] = {}
    steps = []
    for node in tracer.reference.nodes:
        parents: frozenset[str] = frozenset()
        for name in reads(node):
            parents = parents.union(nearest.get(name, ()))
        before = max((tracer.sums[name].noise_share for name in parents), default=0.0)
        for name in filter(None, node.output):
            nearest[name] = parents
            if name in tracer.sums:
                nearest[name] = frozenset([name])
                steps.append(_worst_part(tracer, ErrorStep(name, node, parents, before, tracer.sums[name].noise_share)))
    return steps


def _worst_part(tracer: Tracer, whole: ErrorStep) -> ErrorStep:
    """Returns the step of a late Concat's worst part, since boxes in pixels would hide the error of scores."""
    options = [whole]
    for name, part in zip(whole.node.input, tracer.parts.get(whole.tensor, ()), strict=False):
        before = tracer.sums[name].noise_share if name in tracer.sums else whole.before
        options.append(ErrorStep(whole.tensor, whole.node, whole.parents, before, part.noise_share))
    return max(options, key=lambda step: step.added)


def _is_final(tracer: Tracer, tensor: str) -> bool:
    return tensor in tracer.reference.output_names or tensor in tracer.parts


def _surviving_error(tracer: Tracer, steps: list[ErrorStep]) -> dict[str, float]:
    """Returns how much of each tensor's error reaches an output: the minimum along its worst path."""
    onward: dict[str, float] = {}
    surviving = {}
    for step in reversed(steps):
        own = tracer.noise(step.tensor)
        if not _is_final(tracer, step.tensor):
            own = min(own, onward.get(step.tensor, own))
        surviving[step.tensor] = own
        for parent in step.parents:
            onward[parent] = max(onward.get(parent, 0.0), surviving[step.tensor])
    return surviving


def _candidate_nodes(tracer: Tracer, step: ErrorStep) -> list[NodeProto]:
    """Returns the candidate's nodes between a step's parents and its tensor."""
    stops = {tracer.counterpart[parent] for parent in step.parents}
    # A tensor that only some readers get through Q/DQ is its own counterpart, so both ways end at a stop.
    return tracer.candidate.upstream([tracer.counterpart[step.tensor]], stops | step.parents)


def _pairs(tracer: Tracer, step: ErrorStep) -> list[QdqPair]:
    pairs = []
    for node in _candidate_nodes(tracer, step):
        if node.output[0] in tracer.pairs:
            pairs.append(tracer.pairs[node.output[0]])
    return pairs


def _scales(tracer: Tracer, step: ErrorStep) -> list[str]:
    """Returns the scales of the candidate's DQ nodes in this step."""
    return [node.input[1] for node in _candidate_nodes(tracer, step) if node.op_type == DQ]


def _extra_nodes(tracer: Tracer, step: ErrorStep) -> list[NodeProto]:
    """Returns the arithmetic nodes that the candidate adds to the float model's in this step.

    Operators that replace the float model's are a rewrite, which may be exact, and do not count.
    """
    own = Counter(node.op_type for node in tracer.reference.upstream([step.tensor], step.parents))
    entries = {pair.entry for pair in _pairs(tracer, step)}
    extra = []
    for node in _candidate_nodes(tracer, step):
        is_factor = node.output[0] in tracer.rescaled and node.name not in tracer.reference.node
        if is_factor or node.name in tracer.offsets.nodes:
            continue
        own[node.op_type] -= 1
        if own[node.op_type] < 0 and node.op_type not in RETYPING_OPS and node.name not in entries:
            extra.append(node)
    is_rewrite = max(own.values(), default=0) > 0
    return [] if is_rewrite else extra


def _dominant_quantizer(tracer: Tracer, step: ErrorStep) -> QdqPair | None:
    """Returns the quantizer that alone accounts for much of the step's error, if any."""
    worst = max(_pairs(tracer, step), key=lambda pair: pair.alone.noise_share, default=None)
    return worst if worst and worst.alone.noise_share * MIN_ERROR_GAIN >= step.added else None


def _layer_to_keep(tracer: Tracer, step: ErrorStep) -> str:
    """Returns the layer that --fp32 must name to undo the step: the one that its quantizer feeds, or its own."""
    pair = _dominant_quantizer(tracer, step)
    if pair:
        for reader in tracer.candidate.consumers(pair.result):
            if reader.op_type in WEIGHTED_OPS:
                return reader.name
    return (_weighted_node(tracer, step) or step.node).name


def _weighted_node(tracer: Tracer, step: ErrorStep) -> NodeProto | None:
    for node in reversed(tracer.reference.upstream([step.tensor], step.parents)):
        if node.op_type in WEIGHTED_OPS:
            return node
    return None


def _can_cause(tracer: Tracer, step: ErrorStep) -> bool:
    """Returns whether the step can create error. A Sigmoid that is the same in both models only amplifies it."""
    untouched = step.before < NO_ERROR
    quantized = sum(pair.alone.noise_share for pair in _pairs(tracer, step)) * NEGLIGIBLE_RATIO >= step.added
    return bool(
        untouched
        or quantized
        or _mixed_ranges(tracer, step)
        or _weighted_node(tracer, step)
        or _extra_nodes(tracer, step)
    )


def _mixed_ranges(tracer: Tracer, step: ErrorStep) -> tuple[QdqPair, str, ErrorSums] | None:
    """Returns a Concat's quantizer with the name and error of the input whose range is too small for it, if any."""
    parts, pair = tracer.parts.get(step.tensor), tracer.pairs.get(tracer.counterpart[step.tensor])
    if not parts or pair is None:
        return None
    name, worst = max(zip(step.node.input, parts, strict=True), key=lambda entry: entry[1].noise_share)
    if worst.amax * MIXED_RANGE_RATIO < tracer.sums[step.tensor].amax:
        return pair, name, worst
    return None


def _explain(tracer: Tracer, step: ErrorStep) -> Diagnosis | None:
    """Returns the cause of the step's error, or None if the step is not enough to explain the failure."""
    mixed = _mixed_ranges(tracer, step)
    if mixed:
        pair, name, part = mixed
        effect = "rounds to zero" if part.amax <= pair.step / 2 else f"gets {part.amax / pair.step:.0f} steps"
        why = (
            f"One scale covers values up to {tracer.sums[step.tensor].amax:.4g} and its input {name}, which stays "
            f"within {part.amax:.3g}: at a step of {pair.step:.3g}, that part {effect}."
        )
        remedy = (
            "Leave this Concat and the decoding before it in float: `lint --fix` removes their Q/DQ, "
            "and `quantize` never adds any."
        )
        return _diagnosis_at(step, "mixed ranges", why, remedy)
    quantizer = _dominant_quantizer(tracer, step)
    if quantizer:
        return _bad_quantizer(tracer, step, quantizer)
    extra = _extra_nodes(tracer, step)
    if extra:
        names = listed([f"{node.name} ({node.op_type})" for node in extra])
        why = f"The candidate computes {names} here, and the float model does not."
        return _diagnosis_at(step, "changed graph", why, "Make the candidate again from this float model.")
    layer = _weighted_node(tracer, step)
    scales = _scales(tracer, step)
    if layer and scales:
        largest = max(map(tracer.noise, tracer.sums))
        stands_out = step.after >= step.before * MIN_LAYER_ERROR_GAIN and step.added >= DOMINANT_SHARE * largest
        if not stands_out and step.added < SEVERE_ERROR:
            return None
        remedy = _keep_float(layer.name)
        if not any(np.size(tracer.candidate.weights.get(name, 0)) > 1 for name in scales):
            remedy += " Or give its weights a scale per channel."
        why = f"Layer {layer.name} is sensitive to quantization: its channels may differ widely in range."
        return _diagnosis_at(step, "layer", why, remedy, layer.name)
    if scales:  # a correct quantizer, behind an activation that amplifies the error which it receives
        return None
    why = "It is not quantized here, so its weights, constants or float type differ."
    return _diagnosis_at(step, "changed graph", why, "Check that the candidate was made from this float model.")


def _bad_quantizer(tracer: Tracer, step: ErrorStep, pair: QdqPair) -> Diagnosis:
    reader = _layer_to_keep(tracer, step)
    span = f"The quantizer of {pair.tensor} covers {pair.low:.3g} to {pair.high:.3g}"
    if pair.amax > max(pair.high, -pair.low) * CLIPPING_RATIO:
        why = f"{span}, but values reach {pair.amax:.3g}: {pair.clipped_share:.1%} of them are clipped."
        remedy = (
            f"Calibrate on data like this, with the same preprocessing, or with --method max. {_keep_float(reader)}"
        )
        return _diagnosis_at(step, "clipping", why, remedy, reader)
    why = f"{span}, in steps of {pair.step:.3g}: too coarse for most of its values."
    if pair.alone.noise_share < USUAL_ERROR:
        why = f"{span}, in steps of {pair.step:.3g}. That is as fine as 8 bits get, but not enough for these limits."
        return _diagnosis_at(step, "coarse scale", why, _keep_float(reader), reader)
    return _diagnosis_at(
        step, "coarse scale", why, f"Clip the outliers with --method mse. {_keep_float(reader)}", reader
    )


def _gradual(tracer: Tracer, ranked: list[ErrorStep]) -> Diagnosis:
    first = ranked[0]
    quantized = [step for step in ranked if _scales(tracer, step)]
    names = listed(list(dict.fromkeys(_layer_to_keep(tracer, step) for step in (quantized or ranked)[:3])))
    return Diagnosis(
        cause="gradual",
        node=first.node.name,
        op=first.node.op_type,
        tensor=first.tensor,
        message=f"No single layer is the cause: the error accumulates, most of all at {names}.",
        remedy="Keep those layers in float.",
    )


def _diagnosis_at(step: ErrorStep, cause: Cause, why: str, remedy: str, *layers: str) -> Diagnosis:
    """Returns a diagnosis that points at the step's node."""
    where = (
        f"The models first diverge at {step.node.name} ({step.node.op_type}, tensor {step.tensor}), where signal to "
        f"noise goes from {decibels(to_decibels(step.before))} to {decibels(to_decibels(step.after))}."
    )
    return Diagnosis(
        cause=cause,
        node=step.node.name,
        op=step.node.op_type,
        tensor=step.tensor,
        message=f"{where} {why}",
        remedy=remedy,
        layers=list(layers),
    )


def _keep_float(node: str) -> str:
    return f"To keep the layer in float: --fp32 {shlex.quote(node)}."
