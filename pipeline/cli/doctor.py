"""`doctor`: what is installed, which evidence this machine can reach, and a trial of every builder and runner."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx.parser
import onnxruntime

from pipeline.build.builder import INT8_CONV_REMEDY, MissingInt8Conv
from pipeline.build.job import BuildJob
from pipeline.build.profiles import profiles_for
from pipeline.build.runners import RUNNERS
from pipeline.core.engine import BACKEND_TITLES, ENGINE_NAMES, Backend, BuildResult
from pipeline.core.errors import MachineError, PipelineError
from pipeline.core.graph.model import Model
from pipeline.core.graph.model_file import from_proto
from pipeline.core.options import BuilderOptions, ProfileOptions
from pipeline.core.recipe import Evidence, Recipe
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.execution import driver, machine
from pipeline.execution.context import PLAIN_RUNS_BEFORE_CAPTURE
from pipeline.execution.engine_file import why_invalid
from pipeline.qdq.read.as_plan import read_plan
from pipeline.release.cache import library_versions
from pipeline.verify.engine.audit import audit
from pipeline.verify.report.schema import reaches

TRIAL_GRAPH = """
<ir_version: 8, opset_import: ["": 17]>
trial (float[batch, 32, 16, 16] x) => (float[batch, 32, 16, 16] y) <float scale = {0.03125}, int8 zero = {0}> {
    x_codes = QuantizeLinear(x, scale, zero)
    x_real = DequantizeLinear(x_codes, scale, zero)
    w_codes = QuantizeLinear(w, scale, zero)
    w_real = DequantizeLinear(w_codes, scale, zero)
    y = PRODUCT(x_real, w_real)
}
"""
# Each operator with its attributes, and the shape of its weights.
TRIAL_PRODUCTS = {
    "Conv": ("Conv<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>", (32, 32, 3, 3)),
    "MatMul": ("MatMul", (16, 16)),
}
TRIAL_TOLERANCE = 1e-3  # of the output's amax; a chosen bound, tight because one INT8 layer accumulates exactly


@dataclass
class MachineReport:
    """What `doctor` found: a row for each component, the evidence level within reach, and advice."""

    rows: list[tuple[str, str]] = field(default_factory=list)
    evidence: Evidence = "simulated"
    advice: list[str] = field(default_factory=list)
    passed: bool = True  # nothing that is installed failed its trial

    def reach(self, evidence: Evidence) -> None:
        """Raises the evidence level to at least this one."""
        if reaches(evidence, self.evidence):
            self.evidence = evidence

    def fail(self, subject: str, problem: object) -> None:
        """Records a failed trial."""
        self.rows.append((subject, f"FAILED: {problem}"))
        self.passed = False

    def summary(self) -> str:
        """Returns the table and the advice as text."""
        width = max(len(subject) for subject, _ in self.rows)
        table = [f"{subject:<{width}}  {state}" for subject, state in self.rows]
        return "\n".join([*table, "", f"This machine can reach evidence: {self.evidence}.", *self.advice])


def doctor_command(recipe: Recipe) -> MachineReport:
    """Tests every installed builder and runner, and returns the report.

    A broken installation, or one that cannot reach --require, is a MachineError that carries the summary.
    """
    versions = ", ".join(f"{name} {version}" for name, version in library_versions().items())
    found = MachineReport([("Installed", versions)])
    cuda = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    found.rows.append(("--device cuda", "available" if cuda else "needs onnxruntime-gpu"))
    gpu = machine.find_gpu()
    found.rows.append(("GPU", f"none: {gpu}" if isinstance(gpu, str) else str(gpu)))
    for backend in ENGINE_NAMES:
        if not machine.is_installed(backend):
            found.rows.append((BACKEND_TITLES[backend], "not installed"))
        elif backend == "tensorrt" and isinstance(gpu, str):
            found.rows.append((BACKEND_TITLES[backend], "installed, but it needs a GPU even to build"))
        else:
            _try_backend(found, backend, recipe)
    found.advice = _advice(found.evidence, has_gpu=not isinstance(gpu, str))
    if not found.passed:
        remedy = "Follow the advice in its line, or install that part again."
        raise MachineError(f"A trial failed. {remedy}\n{found.summary()}")
    if not reaches(found.evidence, recipe.require):
        raise MachineError(f"--require {recipe.require} cannot be met here.\n{found.summary()}")
    return found


def trial_model(operator: str) -> Model:
    """Returns a model of one INT8 Conv or MatMul with a dynamic batch."""
    product, weight_shape = TRIAL_PRODUCTS[operator]
    proto = onnx.parser.parse_model(TRIAL_GRAPH.replace("PRODUCT", product))
    weight = np.random.default_rng(0).standard_normal(weight_shape, np.float32)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return from_proto(proto, "the trial model")


def _try_backend(found: MachineReport, backend: Backend, recipe: Recipe) -> None:
    title = BACKEND_TITLES[backend]
    options = Recipe(plugin=recipe.plugin, compute_capability=recipe.compute_capability).view(BuilderOptions)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, ENGINE_NAMES[backend])
        try:
            job, result = _build_trial(found, backend, options, path)
        except PipelineError as error:
            found.fail(title, error)
            return
        checked = audit(job.plan, job.model, result.layers)
        if not checked.passed:
            found.fail(title, f"{result.version} builds, but the audit says: {checked.summary()}")
            return
        found.rows.append((title, f"{result.version}: built a trial engine, and its audit passed"))
        found.reach("built")
        reason = why_invalid(path, recipe.plugin)
        if reason:
            found.rows.append((f"{title}, running", f"not tried: {reason}"))
            return
        for name, runner in RUNNERS.items():
            missing = runner.lacking()
            if missing:
                found.rows.append((f"{title}, {name}", f"not tried: {missing}"))
            else:
                _try_runner(found, f"{title}, {name}", name, path, job.model)


def _build_trial(
    found: MachineReport, backend: Backend, options: BuilderOptions, path: Path
) -> tuple[BuildJob, BuildResult]:
    """Builds an INT8 Conv, or a MatMul where the builder has no such Conv. That one still serves transformers."""

    def build(operator: str) -> tuple[BuildJob, BuildResult]:
        model = trial_model(operator)
        job = BuildJob(model, read_plan(model), backend, options)
        return job, job.build(profiles_for(model, Recipe().view(ProfileOptions), {}), path).result

    try:
        return build("Conv")
    except MissingInt8Conv:
        found.rows.append((f"{BACKEND_TITLES[backend]}, INT8 Conv", f"missing. {INT8_CONV_REMEDY}"))
        return build("MatMul")


def _try_runner(found: MachineReport, subject: str, runner: str, path: Path, model: Model) -> None:
    """Runs until a CUDA graph is replayed, on new data each time, so that a graph with stale inputs shows."""
    reference, random = OnnxRunner(model), np.random.default_rng(1)
    try:
        with RUNNERS[runner](path) as engine:
            for _ in range(PLAIN_RUNS_BEFORE_CAPTURE + 2):
                feed = {"x": random.standard_normal((2, 32, 16, 16), np.float32)}
                if not _agrees(engine.infer(feed)["y"], reference.infer(feed)["y"]):
                    found.fail(subject, "the trial engine ran, but disagrees with ONNX Runtime")
                    return
            how = "as a CUDA graph" if engine.replays_graph else "without a CUDA graph, whose capture failed"
    except PipelineError as error:
        found.fail(subject, error)
        return
    found.rows.append((subject, f"ran the trial engine at batch 2 {how}, and it agrees with ONNX Runtime"))
    found.reach("executed")


def _agrees(actual: np.ndarray, expected: np.ndarray) -> bool:
    return actual.shape == expected.shape and np.allclose(actual, expected, 0, TRIAL_TOLERANCE * np.abs(expected).max())


def _advice(evidence: Evidence, has_gpu: bool) -> list[str]:
    advice = []
    if evidence == "simulated":
        advice.append(f"For `built`: {machine.install_advice('rtx')}. It needs no GPU.")
    if evidence == "built" and has_gpu and not driver.load_cudart():
        advice.append(f"For `executed`: {driver.CUDART_MISSING}.")
    elif evidence != "executed":
        where = "" if has_gpu else "Use a machine with an NVIDIA GPU and its driver. "
        advice.append(f"For `executed`: {where}{machine.install_advice('tensorrt')}; on a Jetson, use JetPack's own.")
    return advice
