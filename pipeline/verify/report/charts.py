"""The report's charts, as SVG data URIs. No chart holds a user's text: names go in the page around it."""

import base64
import io
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from pipeline.core.speed_records import TriedPlans
from pipeline.core.stats import TensorStats
from pipeline.verify.measure.evaluation import Loss

INK, MUTED, BLUE, ORANGE, GREEN, RED = "#1f2937", "#6b7280", "#2563eb", "#d97706", "#15803d", "#b91c1c"
HISTOGRAM_BINS = 80  # chosen for the chart's width
MAX_SHOWN_DB = 70.0  # chosen: higher SQNRs are drawn here, so that they do not flatten the rest


def interval_chart(metric: Loss, min_retention: float, max_drop: float | None) -> str:
    """Draws the metric's estimate and interval against the limit."""
    on_retention = max_drop is None
    value = metric.retention if on_retention else metric.drop
    interval = metric.retention_interval if on_retention else metric.drop_interval
    limit, unchanged = (min_retention, 1.0) if max_drop is None else (max_drop, 0.0)
    low, high = (interval.low, interval.high) if interval else (value, value)
    marks = (low, high, value, limit, unchanged)
    margin = (max(marks) - min(marks)) * 0.12 or 0.01
    left, right = min(marks) - margin, max(marks) + margin
    axes = _axes(9.6, 1.25, bottom=0.36, left=0.02, top=0.82)
    axes.axvspan(limit, right, color=GREEN if on_retention else RED, alpha=0.09, linewidth=0)
    axes.axvspan(left, limit, color=RED if on_retention else GREEN, alpha=0.09, linewidth=0)
    for at, word, colour in ((limit, "limit", RED), (unchanged, "float", MUTED)):
        axes.axvline(at, color=colour, linewidth=1, linestyle="--")
        if word == "limit" or abs(limit - unchanged) > (right - left) / 20:
            axes.text(at, 1.1, word, color=colour, ha="center", fontsize=9)
    axes.plot([low, high], [0, 0], color=INK, linewidth=2.5, marker="|", markersize=12, markeredgewidth=2)
    axes.plot([value], [0], "o", color=BLUE, markersize=10)
    axes.set(xlim=(left, right), ylim=(-1, 1), yticks=[])
    axes.spines["left"].set_visible(False)
    axes.set_xlabel("share of the float metric kept" if on_retention else "drop from the float metric")
    if on_retention:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    return _data_uri(axes)


def sensitivity_chart(series: dict[str, Sequence[float | None]], in_float: Sequence[int]) -> str:
    """Draws the SQNR of each layer, worst at the top. Layers count from 1, as in the table."""
    axes = _axes(9.6, 2.9, bottom=0.16, left=0.065, top=0.88)
    styles = {"accumulated": (INK, "-"), "weights alone": (BLUE, "o"), "activations alone": (ORANGE, "s")}
    for label, values in series.items():
        shown = np.minimum(np.array(values, float), MAX_SHOWN_DB)
        colour, style = styles[label]
        known = np.flatnonzero(~np.isnan(shown))
        axes.plot(known + 1, shown[known], style if style != "-" else ".-", color=colour, label=label, markersize=4)
    for order, index in enumerate(in_float):
        axes.axvspan(index + 0.5, index + 1.5, color=MUTED, alpha=0.14, linewidth=0, label=None if order else "float")
    axes.invert_yaxis()
    axes.set(xlabel="layer", xlim=(0.5, len(shown) + 0.5), ylabel="signal to noise, dB")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(axis="y", color="#e5e7eb")
    axes.legend(frameon=False, ncols=4, loc="lower left", bbox_to_anchor=(0, 1), fontsize=9, borderaxespad=0)
    return _data_uri(axes)


def trade_off_chart(tried: TriedPlans, wanted: float | None) -> str:
    """Draws accuracy against estimated time for the plans that were tried. They count from 1, as in the table."""
    axes = _axes(9.6, 3.0, bottom=0.16, left=0.085, top=0.9)
    judged = [(number, each) for number, each in enumerate(tried.plans, 1) if each.retention is not None]
    for number, each in judged:
        at = (each.estimated_ms, each.retention or 0)
        axes.plot(*at, "o", color=GREEN if each.chosen else BLUE, markersize=11 if each.chosen else 7)
        axes.annotate(
            f"{number}, chosen" if each.chosen else str(number), at, (9, -3), textcoords="offset points", fontsize=9
        )
    axes.axvline(tried.fp16_ms, color=MUTED, linewidth=1, linestyle="--", label="plain FP16's estimated time")
    if wanted is not None:
        axes.axhline(wanted, color=RED, linewidth=1, linestyle="--", label="budget")
    axes.update_datalim([(tried.fp16_ms, 1.0)])
    axes.margins(0.12)
    axes.set(xlabel="estimated milliseconds", ylabel="share kept, simulated")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(color="#e5e7eb")
    axes.legend(frameon=False, ncols=2, loc="lower left", bbox_to_anchor=(0, 1), fontsize=9, borderaxespad=0)
    return _data_uri(axes)


def histogram_chart(stats: TensorStats, threshold: float) -> str:
    """Draws a tensor's calibration histogram with its threshold."""
    centres, counts = stats.magnitudes()
    edges = np.linspace(0, (max(stats.amax, threshold) or 1) * 1.04, HISTOGRAM_BINS + 1)
    heights = np.histogram(centres, edges, weights=counts)[0]
    axes = _axes(3.1, 1.8, bottom=0.24, left=0.16, top=0.96)
    axes.stairs(np.log10(heights + 1), edges, fill=True, color=BLUE, alpha=0.75)
    axes.axvspan(threshold, edges[-1], color=RED, alpha=0.08, linewidth=0)
    axes.axvline(threshold, color=RED, linewidth=1.2)
    axes.set(xlim=(0, edges[-1]), xlabel="magnitude", ylabel="log10 count")
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    return _data_uri(axes)


def _axes(width: float, height: float, bottom: float, left: float, top: float) -> Axes:
    axes = Figure((width, height)).add_axes((left, bottom, 0.98 - left, top - bottom))
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color("#9ca3af")
    axes.tick_params(colors=MUTED, labelsize=8.5)
    for label in (axes.xaxis.label, axes.yaxis.label):
        label.set(color=MUTED, fontsize=9)
    return axes


def _data_uri(axes: Axes) -> str:
    figure, stream = axes.get_figure(), io.BytesIO()
    assert isinstance(figure, Figure)
    with matplotlib.rc_context({"svg.hashsalt": "report", "svg.fonttype": "path"}):  # the same bytes each time
        figure.savefig(stream, format="svg", transparent=True, metadata=dict.fromkeys(("Date", "Creator", "Type")))
    return f"data:image/svg+xml;base64,{base64.b64encode(stream.getvalue()).decode()}"
