"""YuNet, SCRFD, NanoDet and PicoDet, whose boxes are still measured from each cell of a stride pyramid.

| Layout | A cell's box, in strides | Measured from the cell's |
|---|---|---|
| yunet | Offset of the centre, and logarithm of the size | corner |
| scrfd | Distance to each side | corner |
| nanodet | Logits over whole distances, for each side | middle |
| nanodet-plus | The same | corner |
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, product
from typing import Literal, get_args

import numpy as np

from pipeline.core.graph.builder import GraphBuilder
from pipeline.core.samples import Arrays
from pipeline.data.model.yolo import STRIDE_SETS, cell_count
from pipeline.tasks.detection.frames import CONFIDENT, Frame
from pipeline.tasks.detection.head import Columns, Head, HeadHints, Size
from pipeline.tasks.detection.layouts.values import are_probabilities
from pipeline.tasks.detection.layouts.yolox import MAX_LOG_SIZE, MOST_CORRELATION, cell_grid, grid_correlation

Form = Literal["rows", "columns", "NCHW", "NHWC"]
CHANNELS_FIRST = ("columns", "NCHW")
STRIDES = (4, 8, 16, 32, 64, 128)
LEVELS = (*((stride,) for stride in STRIDES), *STRIDE_SETS, STRIDES[1:])  # the strides that one output may hold
PER_CELL = (1, 2)  # SCRFD has two anchors. Four would look like a finer stride
Coding = Literal["yunet", "scrfd", "nanodet", "nanodet-plus"]
BIN_COUNTS = (8, *range(5, 33))  # for a side: NanoDet's and PicoDet's first, then a chosen range
PLUS_LEVELS = 4  # NanoDet-Plus adds a stride of 64 to NanoDet's three
# All of these are chosen bounds.
MOST_CORRELATION_BY_LEVEL = 0.8  # decoded boxes follow their cells' places more closely than this
MOST_DRIFT = 1.25  # in strides: neighbours that see one object agree on it, and equal values would be 1 apart
FEWEST_NEIGHBOURS = 4  # pairs, to take a median of


@dataclass(frozen=True)
class Pyramid:
    """How the cells lie in the outputs. `levels` has the strides of each output, the finest first."""

    form: Form
    levels: tuple[tuple[int, ...], ...]
    per_cell: int = 1

    @property
    def strides(self) -> tuple[int, ...]:
        """The strides of all levels."""
        return tuple(chain.from_iterable(self.levels))

    def grid(self, input_size: Size) -> np.ndarray:
        """Returns the column, row and stride of every anchor."""
        return cell_grid(input_size, self.strides).repeat(self.per_cell, axis=0)

    def joined(self, nodes: GraphBuilder, names: Sequence[str], width: int, input_size: Size) -> str:
        """Adds the nodes that join an output of each level into [N, anchors, width]."""
        parts = []
        for name, strides in zip(names, self.levels, strict=True):
            rows = self.per_cell * len(cell_grid(input_size, strides))
            if self.form in CHANNELS_FIRST:
                parts.append(nodes.swapped(nodes.reshaped(nodes.as_float(name), [-1, width, rows])))
            else:
                parts.append(nodes.reshaped(nodes.as_float(name), [-1, rows, width]))
        return nodes.add("Concat", *parts, axis=1) if len(parts) > 1 else parts[0]


def pyramids(outputs: Arrays, input_size: Size) -> Iterator[tuple[Pyramid, dict[tuple[str, ...], np.ndarray]]]:
    """Yields each pyramid that covers all outputs, with its tables: [N, anchors, width] under their outputs' names."""
    if not all(array.dtype.kind == "f" and array.ndim > 1 and array.size for array in outputs.values()):
        return
    for form, per_cell in product(get_args(Form), PER_CELL):
        found: dict[tuple[int, ...], Arrays] = defaultdict(dict)
        for name, array in outputs.items():
            for level in LEVELS:
                if _has_cells(array.shape, form, per_cell, level, input_size):
                    found[level][name] = _as_rows(array, form, per_cell * len(cell_grid(input_size, level)))
                    break
        pyramid = Pyramid(form, tuple(sorted(found)), per_cell)
        if sum(map(len, found.values())) < len(outputs) or not 1 < len(set(pyramid.strides)) == len(pyramid.strides):
            continue
        if tables := _side_by_side([found[level] for level in pyramid.levels]):
            yield pyramid, tables


def _has_cells(shape: tuple[int, ...], form: Form, per_cell: int, strides: tuple[int, ...], input_size: Size) -> bool:
    if form in ("NCHW", "NHWC"):
        if len(shape) != 4 or per_cell != 1 or len(strides) != 1:
            return False
        sides = math.ceil(input_size[1] / strides[0]), math.ceil(input_size[0] / strides[0])
        return sides == (shape[2:] if form == "NCHW" else shape[1:3])
    rows = per_cell * cell_count(*input_size, strides)
    return len(shape) <= 3 and shape[1 if form == "rows" else -1] == rows  # one of [N, rows] is a single column


def _as_rows(array: np.ndarray, form: Form, rows: int) -> np.ndarray:
    if form in CHANNELS_FIRST:
        return array.reshape(len(array), -1, rows).swapaxes(1, 2)
    return array.reshape(len(array), rows, -1)


def _side_by_side(levels: list[Arrays]) -> dict[tuple[str, ...], np.ndarray]:
    """Joins the outputs of equal width across the levels. Among those of one level, their order tells which."""
    ordered = [sorted(level.items(), key=lambda item: item[1].shape[2]) for level in levels]
    if len(set(map(len, ordered))) > 1:
        return {}
    tables = {}
    for alike in zip(*ordered, strict=True):
        names, parts = zip(*alike, strict=True)
        if len({part.shape[::2] for part in parts}) > 1:
            return {}
        tables[names] = np.concatenate(parts, axis=1)
    return tables


@dataclass(frozen=True, kw_only=True)
class StrideHead(Head):
    """Each of `sources` lists an output for each level: "boxes", "scores", and perhaps "objectness" and "points"."""

    coding: Coding
    pyramid: Pyramid
    sources: tuple[tuple[str, tuple[str, ...]], ...]
    classes: int
    bins: int = 0  # for each side
    points: int = 0

    @classmethod
    def fitting(cls, outputs: Arrays, hints: HeadHints) -> Iterator["StrideHead"]:
        for pyramid, tables in pyramids(outputs, hints.input_size):
            head = _with_roles(pyramid, tables)
            if head is None or not hints.selected.isdisjoint(outputs):
                continue
            boxes = tables[dict(head.sources)["boxes"]]
            for variant in head.variants():
                if variant.layout == hints.layout or (
                    hints.layout is None and _behaves_as(variant, outputs, boxes[0], hints.input_size)
                ):
                    yield variant
                    return

    @property
    def layout(self) -> str:
        return self.coding

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(chain(*dict(self.sources).values())))

    def variants(self) -> list["StrideHead"]:
        """Returns the layouts that have outputs of these shapes, starting with this one."""
        codings: tuple[Coding, ...] = ("nanodet", "nanodet-plus") if self.bins else ("yunet", "scrfd")
        return [self, *(replace(self, coding=coding) for coding in codings if coding != self.coding)]

    def columns(self, nodes: GraphBuilder, input_size: Size) -> Columns:
        sources, grid = dict(self.sources), self.pyramid.grid(input_size)
        cells = nodes.floats(grid[:, :2] + (0.5 if self.coding == "nanodet" else 0))
        strides = nodes.floats(grid[:, 2:])

        def table(role: str, width: int) -> str:
            return self.pyramid.joined(nodes, sources[role], width, input_size)

        if self.boxes == self.scores:
            both = table("scores", self.classes + 4 * self.bins)
            scores, values = nodes.cut(both, 0, self.classes), nodes.cut(both, self.classes)
        else:
            scores, values = table("scores", self.classes), table("boxes", 4 * max(self.bins, 1))
        if "objectness" in sources:
            scores = nodes.add("Mul", scores, table("objectness", 1))
            if self.classes == 1:  # YuNet takes the geometric mean, and YOLOX's heads of several classes the product
                scores = nodes.add("Sqrt", scores)
        points = None
        if self.points:
            places = nodes.floats(np.tile(grid[:, :2], self.points))
            points = nodes.add("Mul", nodes.add("Add", table("points", 2 * self.points), places), strides)
        return Columns(nodes.add("Mul", self._corners(nodes, values, cells), strides), scores, None, points)

    def _corners(self, nodes: GraphBuilder, values: str, cells: str) -> str:
        """Returns the boxes' corners, in strides."""
        if self.bins:
            chances = nodes.add("Softmax", nodes.reshaped(values, [0, 0, 4, self.bins]), axis=3)
            weighted = nodes.add("Mul", chances, nodes.floats(range(self.bins)))
            values = nodes.add("ReduceSum", weighted, nodes.integers([3]), keepdims=0)
        near, far = nodes.cut(values, 0, 2), nodes.cut(values, 2, 4)
        if self.coding == "yunet":
            cells = nodes.add("Add", near, cells)
            sizes = nodes.add("Exp", nodes.add("Min", far, nodes.floats(MAX_LOG_SIZE)))
            near = far = nodes.add("Mul", sizes, nodes.floats(0.5))
        return nodes.join(nodes.add("Sub", cells, near), nodes.add("Add", cells, far))

    def describe(self) -> str:
        values = {"yunet": "offsets and log sizes", "scrfd": "distances"}.get(self.coding, "distributions of distances")
        strides = ", ".join(map(str, self.pyramid.strides))
        return f"{self.coding}: {values} in {', '.join(dict(self.sources)['boxes'])}, on strides {strides}"


def _with_roles(pyramid: Pyramid, tables: dict[tuple[str, ...], np.ndarray]) -> StrideHead | None:
    """Returns the usual reading of these tables, or None unless each of them has a role in it."""
    roles = _joint_roles(tables) if len(tables) == 1 else _separate_roles(tables)
    if roles is None:
        return None
    widths = {role: tables[names].shape[2] for role, names in roles.items()}
    classes, bins = widths["scores"], 0
    if len(tables) == 1:
        bins = _bins_behind_scores(tables[roles["scores"]])
        classes -= 4 * bins
    elif widths["boxes"] > 4:
        bins = widths["boxes"] // 4
    coding: Coding = "yunet" if "objectness" in roles else "scrfd"
    if bins:
        is_plus = len(tables) == 1 and len(pyramid.strides) == PLUS_LEVELS
        coding = "nanodet-plus" if is_plus else "nanodet"
    return StrideHead(
        boxes=roles["boxes"][0],
        scores=roles["scores"][0],
        coding=coding,
        pyramid=pyramid,
        sources=tuple(roles.items()),
        classes=classes,
        bins=bins,
        points=widths.get("points", 0) // 2,
    )


def _joint_roles(tables: dict[tuple[str, ...], np.ndarray]) -> dict[str, tuple[str, ...]] | None:
    ((names, table),) = tables.items()
    return {"boxes": names, "scores": names} if _bins_behind_scores(table) else None


def _bins_behind_scores(table: np.ndarray) -> int:
    """Returns the number of bins of a table that starts with class scores and ends with logits, or else 0."""
    for bins in BIN_COUNTS:
        scores, logits = table[..., : -4 * bins], table[..., -4 * bins :]
        if scores.size and are_probabilities(scores) and not are_probabilities(logits[..., :bins]):
            return bins
    return 0


def _separate_roles(tables: dict[tuple[str, ...], np.ndarray]) -> dict[str, tuple[str, ...]] | None:
    widths = {names: table.shape[2] for names, table in tables.items()}
    scored = sorted((names for names, table in tables.items() if are_probabilities(table)), key=widths.__getitem__)
    others = [names for names in tables if names not in scored]
    fitting = [names for names in others if widths[names] == 4]
    if len(tables) == 2 and len(others) == 1 and widths[others[0]] / 4 in BIN_COUNTS:
        fitting = others
    if not fitting or not scored:
        return None
    roles = {"boxes": fitting[0], "scores": scored.pop()}
    others.remove(roles["boxes"])
    if scored and widths[scored[0]] == 1:
        roles["objectness"] = scored.pop(0)
    if others and widths[others[0]] % 2 == 0:
        roles["points"] = others.pop(0)
    return None if scored or others else roles


def _behaves_as(head: StrideHead, outputs: Arrays, values: np.ndarray, input_size: Size) -> bool:
    """Returns whether the outputs behave as this coding's do. `values` are one image's undecoded boxes."""
    grid = head.pyramid.grid(input_size)
    # One table of boxes is most often decoded already, so less correlation speaks against this reading.
    most = MOST_CORRELATION if len(head.pyramid.levels) == 1 else MOST_CORRELATION_BY_LEVEL
    if not head.bins and grid_correlation(values[:, :2], grid) > most:
        return False
    if head.coding == "scrfd":
        for stride in np.unique(grid[:, 2]):
            if np.median(values[grid[:, 2] == stride], axis=0).min() <= 0:
                return False
    if head.coding == "yunet" and "objectness" not in dict(head.sources):
        return False  # offsets from prior boxes look the same, and the priors are unknown
    for frame in head.frames(outputs, input_size):
        if not (np.median(frame.best) < 0.5 and _neighbours_agree(frame, grid, head.pyramid.per_cell)):
            return False
    return True


def _neighbours_agree(frame: Frame, grid: np.ndarray, per_cell: int) -> bool:
    """Returns whether confident cells side by side give boxes that are no further apart than the cells are."""
    left = np.flatnonzero(frame.best[:-per_cell] >= CONFIDENT)
    left = left[(frame.best[left + per_cell] >= CONFIDENT) & (grid[left + per_cell, 0] == grid[left, 0] + 1)]
    if len(left) < FEWEST_NEIGHBOURS:
        return True
    middles = (frame.boxes[:, 0] + frame.boxes[:, 2]) / 2
    drifts = np.abs(middles[left + per_cell] - middles[left]) / grid[left, 2]
    return bool(np.median(drifts) <= MOST_DRIFT)
