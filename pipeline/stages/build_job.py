"""Turning a model, its plan and a recipe into one request to a builder."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from pipeline.build import builder
from pipeline.build.choice import compute_capabilities
from pipeline.build.request import Dla, Request
from pipeline.calibrators.cache import cache_text
from pipeline.core.engine import Backend, Profile
from pipeline.core.model import Model
from pipeline.core.model_file import save_model
from pipeline.core.plan import WEIGHTED_OPS, Plan
from pipeline.core.recipe import Recipe
from pipeline.qdq.read import strip_qdq
from pipeline.qdq.scope import is_qdq
from pipeline.qdq.widen import widen

MEBIBYTE = 1 << 20


@dataclass(frozen=True)
class Job:
    """One model for one builder. `file` is given where it names and orders its nodes as `model` does."""

    model: Model
    plan: Plan
    backend: Backend
    recipe: Recipe
    file: Path | None = None

    def build(self, profiles: list[Profile], engine: Path) -> builder.Built:
        with tempfile.TemporaryDirectory(prefix=".model-", dir=engine.parent) as folder:
            model, request = self.model, self._request(profiles, Path(folder, "model.onnx"))
            if self.plan.target.runtime == "tensorrt-dla":
                model = self._move_to_dla(request)
            if self.file and model is self.model:
                request.model = self.file.absolute()
            else:
                save_model(model, request.model)
            if self.backend == "tensorrt" and request.fp16 and request.int8:
                # 8.6 has no FP16 Q/DQ. It takes an FP32 graph, the FP16 flag, and constraints on what stays FP32.
                request.weak_model = Path(folder, "weak.onnx").absolute()
                save_model(widen(model), request.weak_model)
            timing_cache = self.recipe.timing_cache if self.backend == "tensorrt" else None  # RTX times nothing
            return builder.build(request, model, engine, timing_cache)

    def _request(self, profiles: list[Profile], file: Path) -> Request:
        recipe, precisions = self.recipe, {node.precision for node in self.plan.nodes.values()}
        rtx = self.backend == "tensorrt-rtx"
        return Request(
            backend=self.backend,
            model=file.absolute(),
            profiles=profiles,
            workspace_bytes=None if recipe.workspace is None else recipe.workspace * MEBIBYTE,
            plugins=[library.absolute() for library in recipe.plugin],
            compute_capabilities=compute_capabilities(recipe.compute_capability, "fp8" in precisions) if rtx else [],
            tf32=recipe.tf32,
            int8=any(map(is_qdq, self.model.nodes)),
            fp16="fp16" in precisions,
            pinned={name: "fp32" for name, node in self.plan.nodes.items() if node.precision == "fp32"},
        )

    def _move_to_dla(self, request: Request) -> Model:
        """DLA reads no Q/DQ: it takes the float graph, which is returned, and a calibration cache."""
        model, trained = strip_qdq(self.model)
        request.dla = Dla(core=self.recipe.dla_core, calibration_cache=cache_text(trained.thresholds()))
        layers = {name: node for name, node in self.plan.nodes.items() if node.op in WEIGHTED_OPS}
        request.pinned |= {name: "int8" for name, node in layers.items() if node.quantized}
        return model
