"""The arrays that fitting produced. With them a plan replays without data."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pipeline.core.array_file import load_arrays, save_arrays
from pipeline.core.errors import InputError
from pipeline.core.graph.model import raw_bytes
from pipeline.core.plan import Plan
from pipeline.core.samples import Arrays
from pipeline.qdq.grid import CODE_TYPES, Grid

FORMAT, VERSION = "trt-pipeline-plan-arrays", 1


@dataclass
class Fitted:
    """Fitted weights, bias corrections and equalization factors, keyed `<part>:<node>` or `factors:<tensor>`."""

    arrays: Arrays = field(default_factory=dict)

    def set_weight(self, node: str, grid: Grid, weight: np.ndarray) -> None:
        """Stores a node's weight as codes, with the grid's scale and zero point."""
        codes = grid.codes(weight).astype(CODE_TYPES[grid.scheme.dtype])
        self.arrays[f"codes:{node}"] = codes.view(np.uint8)
        self.arrays[f"scale:{node}"], self.arrays[f"zero:{node}"] = grid.scale, grid.zero

    def has_weight(self, node: str) -> bool:
        return f"codes:{node}" in self.arrays

    def weight(self, node: str, code_type: str) -> np.ndarray | None:
        """Returns a node's fitted weight, dequantized; None if it has none."""
        codes = self.arrays.get(f"codes:{node}")
        if codes is None:
            return None
        weight = codes.view(CODE_TYPES[code_type]).astype(np.float32)
        weight -= self.arrays[f"zero:{node}"]
        weight *= self.arrays[f"scale:{node}"]
        return weight

    def set_bias_shift(self, node: str, shift: np.ndarray) -> None:
        """Stores a node's bias correction."""
        self.arrays[f"bias:{node}"] = shift.astype(np.float32)

    def bias_shift(self, node: str) -> np.ndarray | None:
        """Returns the per-channel correction to add to a node's output; None if it has none."""
        return self.arrays.get(f"bias:{node}")

    def set_factors(self, tensor: str, factors: np.ndarray) -> None:
        """Stores a tensor's per-channel equalization factors."""
        self.arrays[f"factors:{tensor}"] = factors

    def factors(self, tensor: str) -> np.ndarray:
        """Returns a tensor's per-channel equalization factors."""
        return self.arrays[f"factors:{tensor}"]

    def factor_arrays(self) -> Arrays:
        """Returns the arrays that hold factors."""
        return self._starting_with("factors:")

    def rescaled_tensors(self) -> set[str]:
        """Returns the tensors that have equalization factors."""
        return {key.removeprefix("factors:") for key in self.factor_arrays()}

    def set_body(self, key: str, inner: "Fitted") -> None:
        """Stores the arrays of an If's or a Loop's body, in place of any that it had."""
        self.arrays = {name: array for name, array in self.arrays.items() if not name.startswith(f"body:{key}:")}
        for name, array in inner.arrays.items():
            self.arrays[f"body:{key}:{name}"] = array

    def of_body(self, key: str) -> "Fitted":
        """Returns a body's arrays."""
        prefix = f"body:{key}:"
        return Fitted({name.removeprefix(prefix): array for name, array in self._starting_with(prefix).items()})

    def with_weights_of(self, other: "Fitted") -> "Fitted":
        """Returns these factors and bodies, with another fit's weights."""
        return Fitted(self._starting_with("factors:", "body:") | other.arrays)

    def _starting_with(self, *prefixes: str) -> Arrays:
        return {name: array for name, array in self.arrays.items() if name.startswith(prefixes)}

    def digest(self) -> str | None:
        """Returns a hash of the arrays, or None if there are none."""
        digest = hashlib.sha256()
        for name, array in self.arrays.items():
            digest.update(name.encode())
            digest.update(raw_bytes(array))
        return digest.hexdigest() if self.arrays else None

    def save(self, path: Path) -> None:
        """Writes the arrays as a plan.npz."""
        save_arrays(path, FORMAT, VERSION, {}, self.arrays)

    @classmethod
    def load_for_plan(cls, plan: Plan, candidates: list[Path]) -> "Fitted":
        """Loads the first of the files whose digest is the plan's `arrays_digest`."""
        if plan.arrays_digest is None:
            return cls()
        for path in filter(Path.is_file, candidates):
            _, arrays = load_arrays(path, FORMAT, VERSION)
            fitted = cls(arrays)
            if fitted.digest() == plan.arrays_digest:
                return fitted
        raise InputError(
            f"{candidates[0]}, which holds the plan's fitted weights, is missing or from another run. "
            "Copy the plan.npz that was written with the plan beside it."
        )
