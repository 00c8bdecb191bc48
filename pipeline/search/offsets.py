"""The statistics that go with offsets, which are chosen for each input of a Concat."""

from collections.abc import Mapping

from pipeline.calibrators.offsets import Piece
from pipeline.core.model import Model
from pipeline.core.plan import Plan, Quantizer
from pipeline.core.stats import TensorStats, pooled
from pipeline.qdq.grid import Grid
from pipeline.qdq.offsets import Routes


def offset_pieces(model: Model, plan: Plan) -> list[str]:
    """The tensors that calibration has to see."""
    routes = Routes(model, plan)
    tensors = (tensor for name in routes.possible() for tensor in plan.quantizers[name].tensors)
    return [piece for tensor in tensors for piece in routes.pieces(tensor) if piece in model.producer]


def pieces_of(quantizer: Quantizer, routes: Routes, stats: Mapping[str, TensorStats]) -> list[Piece]:
    """Empty unless all of them were seen."""
    pieces = [piece for tensor in quantizer.tensors for piece in routes.pieces(tensor)]
    return [(routes.source(piece), stats[piece]) for piece in pieces] if all(map(stats.__contains__, pieces)) else []


def lowered_stats(routes: Routes, stats: Mapping[str, TensorStats]) -> dict[str, TensorStats]:
    return {
        tensor: pooled(
            stats[piece].lowered(quantizer.offsets.get(routes.source(piece), 0) * float(Grid.of(quantizer).scale))
            for piece in routes.pieces(tensor)
        )
        for quantizer in routes.plan.quantizers.values()
        if quantizer.offsets
        for tensor in quantizer.tensors
    }
