"""Checks that the comparison covered the candidate: all of its outputs, and all the data that its engine will get."""

import hashlib
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from pipeline.build.layer_list import PROFILE_TAG
from pipeline.build.profiles import POINTS
from pipeline.core.engine import BuildResult, Profile, Shape, ShapeRange
from pipeline.core.files import hash_values
from pipeline.core.graph.model import Model, raw_bytes
from pipeline.core.graph.nodes import reads
from pipeline.core.graph.operators import WEIGHTED_OPS
from pipeline.core.graph.traversal import plugin_dependent
from pipeline.core.wording import counted, listed
from pipeline.execution.shapes import describe
from pipeline.qdq.prepare.rewrites import prepare
from pipeline.verify.findings import Check, Status, checked
from pipeline.verify.measure.other_shapes import describe_shapes
from pipeline.verify.report.schema import Findings

FIXED_AXIS_REMEDY = (
    "The builder fixed an axis, as it does where two axes share a name or the graph takes one size only. "
    "Give each open axis a name of its own and run `build` again, or narrow the profile."
)


def plugin_check(float_model: Model, candidate: Model) -> Iterator[Check]:
    """Yields a check of the outputs behind a plugin, which ONNX Runtime cannot compute.

    Their inputs were compared. That vouches for them only if the nodes in between are the float model's own.
    """
    hidden = plugin_dependent(float_model)
    unseen = [name for name in float_model.output_names if name in hidden]
    if not unseen:
        return
    names = listed(unseen)
    found = _signatures(candidate)
    is_unchanged = False
    for form in (float_model, prepare(float_model, opset=candidate.opset).model):
        wanted = _signatures(form)
        is_unchanged |= all(wanted.get(name) == found.get(name) for name in unseen)
    has_layers = any(node.op_type in WEIGHTED_OPS and node.output[0] in hidden for node in float_model.nodes)
    if not is_unchanged:
        message = f"{names} could not be compared, and the candidate has other nodes or weights behind the plugin."
        yield checked("coverage", False, message, "Leave all that follows the plugin as the float model has it.")
    elif has_layers and len(unseen) == len(float_model.output_names):
        message = f"No output could be compared: {names} lie behind a plugin and further layers."
        remedy = "No option helps. Export the model with ONNX's own operators in the plugin's place."
        yield checked("coverage", False, message, remedy)
    else:
        message = f"Only what enters the plugin was compared, not {names}. The nodes from there on are unchanged."
        yield checked("coverage", False, message, "Test the engine on a GPU.", otherwise="warn")


def _signatures(model: Model) -> dict[str, str]:
    """Returns, for each tensor behind a plugin, a hash of how it is computed from the tensors that enter."""
    hidden = plugin_dependent(model)
    found: dict[str, str] = {}

    def signature(tensor: str) -> str:
        if tensor in model.weights:
            return hashlib.sha256(raw_bytes(model.weights[tensor])).hexdigest()
        return found.get(tensor, tensor)

    for node in model.nodes:
        if hidden.isdisjoint(node.output) or not reads(node):
            continue
        inputs = list(map(signature, reads(node)))
        attributes = sorted(each.SerializeToString().hex() for each in node.attribute)
        for port, name in enumerate(node.output):
            found[name] = hash_values(node.op_type, attributes, inputs, port)
    return found


def profile_check(findings: Findings) -> Iterator[Check]:
    """Yields a check that the engine takes every validation sample. Without an engine it only warns."""
    feeds, profiles = findings.evaluation.feeds, findings.profiles
    if not profiles or not feeds:
        return
    outside = [feed for feed in feeds if not _is_covered(feed.shapes, profiles)]
    if not outside:
        yield checked("profile", True, "Every validation sample lies within the optimization profile.", "")
        return
    count, first = sum(feed.batches for feed in outside), outside[0]
    subject = "the engine's profile"
    status: Status = "fail"
    if not findings.engine:
        subject, status = "the profile that `build` would give the engine", "warn"
    example = f"{first.first} ({describe_shapes(first.shapes)})"
    message = f"Outside {subject}: {counted(count, 'validation sample')}, such as {example}."
    wider = covering_shapes(findings)
    remedy = f"Build it with {shlex.join(['--min-shapes', wider['min_shapes'], '--max-shapes', wider['max_shapes']])}."
    yield checked("profile", False, message, remedy, count, 0, status)


def built_shapes_check(build: BuildResult) -> Iterator[Check]:
    """Yields a check that the engine's layers leave open every input axis that its profiles, and deploy.json, do."""
    faults, compared = [], False
    for layer in build.layers or ():
        if layer.profile >= len(build.profiles):
            continue
        profile = build.profiles[layer.profile]
        for port in layer.inputs:
            name = PROFILE_TAG.sub("", port.name)
            if name not in profile or len(port.shape) != len(profile[name].min):
                continue
            compared = True
            sizes = zip(port.shape, profile[name].min, profile[name].max, strict=True)
            if any(size >= 0 and low < high for size, low, high in sizes):
                real = describe_shapes({name: port.shape})
                faults.append(
                    f"The engine reads {real}, but deploy.json would promise {describe({name: profile[name]})}."
                )
    if faults:
        yield checked("engine-shapes", False, faults[0], FIXED_AXIS_REMEDY)
    elif compared:
        yield checked("engine-shapes", True, "The engine's inputs are open wherever its profile is.", "")


def executed_profiles(findings: Findings) -> list[Profile]:
    """Returns the profiles that the running engine reported, with its static inputs. There are none if it never ran."""
    if findings.engine_checks is None:
        return []
    points: dict[int, dict[str, dict[str, Shape]]] = defaultdict(dict)
    for check in findings.engine_checks.shapes:
        for point in POINTS:
            if check.point == "fixed" or point in check.point.split("="):
                points[check.profile][point] = check.shapes
    profiles = []
    for index, found in enumerate(points.values()):
        if index not in points or len(found) < len(POINTS):  # the data could not be made to fit one of its shapes
            return []
        profile = {}
        for name, low in found["min"].items():
            profile[name] = ShapeRange(min=low, opt=found["opt"][name], max=found["max"][name])
        profiles.append(profile)
    return profiles


def executed_shapes_check(findings: Findings) -> Iterator[Check]:
    """Yields a failure if the running engine reported other profiles than deploy.json promises."""
    for real, promised in zip(executed_profiles(findings), findings.profiles, strict=False):
        if any(real.get(name, bounds) != bounds for name, bounds in promised.items()):
            message = f"The running engine takes {describe(real)}, but deploy.json would promise {describe(promised)}."
            yield checked("engine-shapes", False, message, FIXED_AXIS_REMEDY)
            return


def covering_shapes(findings: Findings) -> dict[str, str]:
    """Returns the options for one profile that covers the present ones and the validation data."""
    low, opt, high = {}, {}, {}
    for name, bounds in findings.profiles[0].items():
        shapes = [feed.shapes[name] for feed in findings.evaluation.feeds]
        for profile in findings.profiles:
            shapes += [profile[name].min, profile[name].max]
        low[name], opt[name], high[name] = np.min(shapes, 0).tolist(), bounds.opt, np.max(shapes, 0).tolist()
    return {"min_shapes": describe_shapes(low), "opt_shapes": describe_shapes(opt), "max_shapes": describe_shapes(high)}


def _is_covered(shapes: Mapping[str, Shape], profiles: list[Profile]) -> bool:
    return any(_holds(profile, shapes) for profile in profiles)


def _holds(profile: Profile, shapes: Mapping[str, Shape]) -> bool:
    """Whether the shapes fit. One row always does, since a batch can be filled."""
    for name, bounds in profile.items():
        if len(shapes.get(name, ())) == len(bounds.min):  # otherwise the range is that of a shape tensor's values
            for axis, (low, size, high) in enumerate(zip(bounds.min, shapes[name], bounds.max, strict=True)):
                if not (low <= size <= high or (axis, size) == (0, 1)):
                    return False
    return True
