"""What the report's charts show. chart.html.jinja draws them as SVG that fits any width, with text of one size."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from pipeline.core.speed_records import TriedPlans
from pipeline.core.stats import TensorStats
from pipeline.verify.measure.evaluation import Loss

HISTOGRAM_BINS = 80  # chosen for the chart's width
MAX_SHOWN_DB = 70.0  # chosen: higher SQNRs are drawn here, so that they do not flatten the rest
MOST_TICKS = 5  # what a phone has room for
MARGIN = 0.1  # of an axis's span, on each side of its values
Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    """An axis from `start`, at the left or the top, to `end`."""

    title: str
    start: float
    end: float
    percent: bool = False
    whole: bool = False  # its ticks are whole numbers

    @classmethod
    def around(cls, title: str, values: Sequence[float], percent: bool = False, falling: bool = False) -> "Axis":
        """Returns an axis that holds the values, with a margin."""
        low, high = min(values), max(values)
        margin = (high - low) * MARGIN or abs(high) / 100 or 0.01
        start, end = sorted((low - margin, high + margin), reverse=falling)
        return cls(title, start, end, percent)

    def at(self, value: float) -> float:
        """Returns a value's place, in percent of the axis's length."""
        return round(100 * (value - self.start) / (self.end - self.start), 2)

    def ticks(self) -> dict[float, str]:
        """Returns round values, each with its label."""
        low, high = sorted((self.start, self.end))
        least = max((high - low) / MOST_TICKS, 1 if self.whole else 0)
        power = 10.0 ** math.floor(math.log10(least))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
        ticks = {}
        for index in range(math.ceil(low / step), math.floor(high / step) + 1):
            value = index * step
            ticks[value] = f"{100 * value:.9g}%" if self.percent else f"{value:.9g}"
        return ticks


@dataclass
class Chart:
    """Marks on two axes, or along one. Each mark begins with its style, which is a class of report.css."""

    x: Axis
    y: Axis | None = None
    bands: list[tuple[str, float, float]] = field(default_factory=list)  # from one x to another
    lines: list[tuple[str, Sequence[Point]]] = field(default_factory=list)
    dots: list[tuple[str, Point, str]] = field(default_factory=list)  # each with a label, or ""
    legend: dict[str, str] = field(default_factory=dict)  # by style

    def add_rule(self, style: str, label: str, x: float) -> None:
        """Adds an upright line."""
        ends = (self.y.start, self.y.end) if self.y else (0, 1)
        self.lines.append((style, [(x, y) for y in ends]))
        self.legend[style] = label

    def place(self, point: Point) -> Point:
        """Returns a point in percent of the width and the height. Without an axis, y runs from 0 to 1."""
        return self.x.at(point[0]), self.y.at(point[1]) if self.y else 100 * point[1]


def interval_chart(metric: Loss, min_retention: float, max_drop: float | None) -> Chart:
    """Shows the metric's estimate and interval against the limit."""
    if max_drop is None:
        value, interval, limit, unchanged = metric.retention, metric.retention_interval, min_retention, 1.0
        title, below, above = "share of the float metric kept", "fail", "pass"
    else:
        value, interval, limit, unchanged = metric.drop, metric.drop_interval, max_drop, 0.0
        title, below, above = "drop from the float metric", "pass", "fail"
    ends = [interval.low, interval.high] if interval else []
    chart = Chart(Axis.around(title, [*ends, value, limit, unchanged], percent=max_drop is None))
    chart.bands += [(below, chart.x.start, limit), (above, limit, chart.x.end)]
    chart.dots.append(("dot blue", (value, 0.5), ""))
    chart.legend["dot blue"] = "result"
    if interval:
        chart.lines.append(("line thick", [(end, 0.5) for end in ends]))
        chart.legend["line thick"] = "95% interval"
    chart.add_rule("line dashed red", "limit", limit)
    chart.add_rule("line dashed", "float model", unchanged)
    return chart


def sensitivity_chart(series: Mapping[str, Mapping[int, float]], layers: int, in_float: Sequence[int]) -> Chart:
    """Shows the SQNR of each layer, by its number in the table, with the worst at the top."""
    styles = {"weights alone": "dot small blue", "activations alone": "dot small orange", "accumulated": "line"}
    points = {}
    for label, values in series.items():
        points[label] = [(number, min(sqnr, MAX_SHOWN_DB)) for number, sqnr in values.items()]
    shown = [sqnr for each in points.values() for _, sqnr in each]
    chart = Chart(Axis("layer", 0.5, layers + 0.5, whole=True), Axis.around("SQNR in dB", shown))
    for label, each in points.items():
        style = styles[label]
        chart.legend[style] = label
        if style == "line":
            chart.lines.append((style, each))
            style = "dot tiny"
        chart.dots += [(style, point, "") for point in each]
    for number in in_float:
        chart.bands.append(("grey", number - 0.5, number + 0.5))
        chart.legend["band grey"] = "in float"
    return chart


def plans_chart(tried: TriedPlans, wanted: float | None) -> Chart | None:
    """Shows accuracy against estimated time for the plans that were judged, by their numbers in the table."""
    dots = []
    for number, plan in enumerate(tried.plans, 1):
        if plan.retention is not None:
            dots.append(("dot green" if plan.chosen else "dot blue", (plan.estimated_ms, plan.retention), str(number)))
    if len(dots) < 2:  # there is nothing to compare
        return None
    times, kept = zip(*(point for _, point, _ in dots), strict=True)
    x = Axis.around("estimated milliseconds", [*times, tried.fp16_ms])
    y = Axis.around("share kept", [*kept, 1.0, wanted or 1.0], percent=True, falling=True)
    chart = Chart(x, y, dots=dots, legend={"dot green": "chosen"})
    chart.add_rule("line dashed", "plain FP16", tried.fp16_ms)
    if wanted:
        chart.lines.append(("line dashed red", [(x.start, wanted), (x.end, wanted)]))
        chart.legend["line dashed red"] = "budget"
    return chart


def histogram_chart(stats: TensorStats, threshold: float) -> Chart:
    """Shows a tensor's calibration histogram, and what its threshold clips."""
    centres, counts = stats.magnitudes()
    edges = np.linspace(0, (max(stats.amax, threshold) or 1) * 1.04, HISTOGRAM_BINS + 1)
    heights = np.log10(np.histogram(centres, edges, weights=counts)[0] + 1)
    end, top = float(edges[-1]), float(heights.max()) * (1 + MARGIN) or 1
    outline = zip(np.repeat(edges, 2).tolist(), [0, *np.repeat(heights, 2).tolist(), 0], strict=True)
    chart = Chart(Axis("magnitude", 0, end), Axis("log10 of the count", top, 0, whole=True))
    chart.bands.append(("fail", threshold, end))
    chart.lines += [("area blue", list(outline)), ("line red", [(threshold, 0), (threshold, top)])]
    return chart
