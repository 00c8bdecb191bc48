"""report.html and samples.html: each is one file, with no script and nothing to fetch."""

import base64
import io
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import jinja2
from markupsafe import Markup, escape
from PIL import Image

from pipeline.core.errors import InputError
from pipeline.core.graph.operators import WEIGHTED_OPS
from pipeline.core.output_folder import SAMPLES_PAGE
from pipeline.core.plan import NodePlan, Plan, Sensitivity
from pipeline.core.sqnr import decibels, to_decibels
from pipeline.core.stats import Stats, pooled
from pipeline.core.wording import counted, milliseconds, printable
from pipeline.data.images import read_image
from pipeline.tasks.images import THUMBNAIL_SIDE
from pipeline.verify.engine.audit import NodeAudit
from pipeline.verify.figures import QUOTED_COMMAND, figure
from pipeline.verify.report import charts
from pipeline.verify.report.schema import BASES, EVIDENCE, RELATIVE_BASES, Report

FLAG = re.compile(r"(?<= )--[a-z][a-z0-9-]*(?: (?:rtx|int8|fp8|fp16|fp32|built|executed)\b)?")  # with a usual value
HISTOGRAMS, WORST_CLASSES = 6, 8  # chosen to keep the page short
MAX_ROWS = 2000  # chosen: a browser lays out a longer table slowly, and plan.json has them all


@dataclass(frozen=True)
class NodeRow:
    """One row of the table of layers."""

    name: str
    node: NodePlan
    accumulated: float | None
    sensitivity: Sensitivity | None
    audited: NodeAudit | None


@dataclass(frozen=True)
class Histogram:
    """One activation histogram with its caption's figures."""

    tensor: str
    threshold: float
    sqnr: float
    clipped: float
    chart: charts.Chart


@dataclass(frozen=True)
class Picture:
    """A JPEG thumbnail, with the size of its original."""

    data_uri: str
    width: int  # of the original, whose pixels the boxes use
    height: int


def html_report(report: Report, plan: Plan | None, stats: Stats | None) -> str:
    """Returns the text of report.html."""
    layers, other_nodes, histograms, plans_chart = [], [], [], None
    if plan:
        plan = plan.flattened()
        for name, node in plan.nodes.items():
            if node.op in WEIGHTED_OPS or node.macs:
                layers.append(_row(name, node, plan, report))
            else:
                other_nodes.append(_row(name, node, plan, report))
        if stats:
            histograms = _histograms(report, plan, stats)
        if plan.trade_off:
            plans_chart = charts.plans_chart(plan.trade_off, plan.search.wanted if plan.search else None)
    evaluation, recipe = report.evaluation, report.recipe
    return _template("report.html.jinja").render(
        report=report,
        evaluation=evaluation,
        evidence=EVIDENCE,
        relative=evaluation.basis in RELATIVE_BASES,
        basis=BASES[evaluation.basis],
        interval_chart=charts.interval_chart(evaluation.metric.kept, recipe["min_retention"], recipe["max_drop"]),
        sensitivity_chart=_sensitivity_chart(layers),
        tried=plan.trade_off if plan else None,
        plans_chart=plans_chart,
        classes=sorted(evaluation.classes, key=lambda score: -score.drop * score.support**0.5)[:WORST_CLASSES],
        layers=layers,
        other_nodes=other_nodes,
        max_rows=MAX_ROWS,
        histograms=histograms,
        worst=evaluation.worst,
        samples_page=SAMPLES_PAGE,
    )


def _row(name: str, node: NodePlan, plan: Plan, report: Report) -> NodeRow:
    sensitivity = plan.sensitivity.get(name)
    accumulated = report.probe.layer_sqnr.get(name)
    if accumulated is None and sensitivity and sensitivity.accumulated is not None:
        accumulated = to_decibels(sensitivity.accumulated)
    return NodeRow(name, node, accumulated, sensitivity, report.audit.nodes.get(name) if report.audit else None)


def _sensitivity_chart(layers: list[NodeRow]) -> charts.Chart | None:
    series: dict[str, dict[int, float]] = defaultdict(dict)
    in_float = []
    for number, row in enumerate(layers, 1):
        if row.sensitivity:
            series["weights alone"][number] = to_decibels(row.sensitivity.weights)
            series["activations alone"][number] = to_decibels(row.sensitivity.activations)
        if row.accumulated is not None:
            series["accumulated"][number] = row.accumulated
        if not row.node.quantized:
            in_float.append(number)
    return charts.sensitivity_chart(series, len(layers), in_float) if series else None


def _histograms(report: Report, plan: Plan, stats: Stats) -> list[Histogram]:
    """Returns histograms for the quantizers with the lowest SQNR. Tensors that share a scale share one."""
    groups = {}
    for quantizer in plan.active_quantizers().values():
        groups.update(dict.fromkeys(quantizer.tensors, quantizer.tensors))
    histograms: list[Histogram] = []
    shown: set[str] = set()
    for probed in sorted(report.probe.quantizers, key=lambda quantizer: quantizer.sqnr):
        tensors = [name for name in groups.get(probed.tensor, [probed.tensor]) if name in stats.tensors]
        if len(histograms) < HISTOGRAMS and tensors and shown.isdisjoint(tensors):
            shown.update(tensors)
            threshold = max(probed.high, -probed.low - (probed.high - probed.low) / 255)
            chart = charts.histogram_chart(pooled(stats.tensors[name] for name in tensors), threshold)
            histograms.append(Histogram(probed.tensor, threshold, probed.sqnr, probed.share, chart))
    return histograms


def samples_page(report: Report) -> str:
    """Returns the text of samples.html, which shows validation data and so is private, unlike the report."""
    worst = [(sample, _picture(sample.image)) for sample in report.evaluation.worst]
    return _template("samples.html.jinja").render(report=report, worst=worst)


def _picture(path: str | None) -> Picture | None:
    """Returns a thumbnail, or None for a sample that is no image or can no longer be read."""
    if path is None:
        return None
    try:
        image = Image.fromarray(read_image(Path(path)))
    except InputError:
        return None
    width, height = image.size
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    stream = io.BytesIO()
    image.save(stream, "JPEG", quality=78)
    return Picture(f"data:image/jpeg;base64,{base64.b64encode(stream.getvalue()).decode()}", width, height)


@cache
def _template(name: str) -> jinja2.Template:
    """Returns a template of this folder."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
    )
    environment.filters.update(
        figure=figure,
        counted=counted,
        prose=_prose,
        breakable=_breakable,
        milliseconds=milliseconds,
        decibels=lambda value: "" if value is None else decibels(value),
        noise=lambda share: decibels(to_decibels(share)),
        percent=lambda share, digits=2: f"{share:.{digits}%}",
    )
    return environment.get_template(name)


def _breakable(text: str) -> Markup:
    """Escapes the text, and lets a long name wrap at its slashes."""
    return Markup("<wbr>/").join(printable(text).split("/"))


def _prose(text: str) -> Markup:
    """Escapes the text, and marks up trt-pipeline commands and flags as code."""
    with_commands = QUOTED_COMMAND.sub(r"<code>\1</code>", escape(printable(text)))
    return Markup(FLAG.sub(r"<code>\g<0></code>", with_commands))
