"""report.html and samples.html: each is one file, with no script and nothing to fetch."""

import base64
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import jinja2
from markupsafe import Markup, escape
from PIL import Image

from pipeline.core.errors import InputError
from pipeline.core.graph.operators import WEIGHTED_OPS
from pipeline.core.output_folder import SAMPLES_PAGE
from pipeline.core.plan import NodePlan, Plan, Sensitivity
from pipeline.core.sqnr import to_decibels
from pipeline.core.stats import Stats, pooled
from pipeline.core.wording import counted, printable
from pipeline.data.images import read_image
from pipeline.tasks.images import THUMBNAIL_SIDE
from pipeline.verify.engine.audit import NodeAudit
from pipeline.verify.figures import QUOTED_COMMAND, decibels, figure
from pipeline.verify.report import charts
from pipeline.verify.report.schema import BASES, EVIDENCE, RELATIVE_BASES, Report

FLAG = re.compile(r"(?<= )--[a-z][a-z0-9-]*")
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
    chart: str


@dataclass(frozen=True)
class Picture:
    """A JPEG thumbnail, with the size of its original."""

    data_uri: str
    width: int  # of the original, whose pixels the boxes use
    height: int


def html_report(report: Report, plan: Plan | None, stats: Stats | None) -> str:
    """Returns the text of report.html."""
    plan = plan.flattened() if plan else None
    rows = [_row(name, node, plan, report) for name, node in plan.nodes.items()] if plan else []
    layers = [row for row in rows if row.node.op in WEIGHTED_OPS or row.node.macs]
    numbered = {row.name for row in layers}
    evaluation, recipe = report.evaluation, report.recipe
    return page_template("report.html.jinja").render(
        report=report,
        evaluation=evaluation,
        evidence=EVIDENCE,
        relative=evaluation.basis in RELATIVE_BASES,
        basis=BASES[evaluation.basis],
        interval_chart=charts.interval_chart(evaluation.metric.kept, recipe["min_retention"], recipe["max_drop"]),
        sensitivity_chart=_sensitivity_chart(layers),
        trade_off=plan.trade_off if plan else None,
        trade_off_chart=_trade_off_chart(plan) if plan else None,
        classes=sorted(evaluation.classes, key=lambda score: -score.drop * score.support**0.5)[:WORST_CLASSES],
        layers=layers,
        other_nodes=[row for row in rows if row.name not in numbered],
        max_rows=MAX_ROWS,
        histograms=list(_histograms(report, plan, stats)) if plan and stats else [],
        worst=evaluation.worst,
        samples_page=SAMPLES_PAGE,
    )


def _row(name: str, node: NodePlan, plan: Plan, report: Report) -> NodeRow:
    sensitivity = plan.sensitivity.get(name)
    accumulated = report.probe.layer_sqnr.get(name)
    if accumulated is None and sensitivity and sensitivity.accumulated is not None:
        accumulated = to_decibels(sensitivity.accumulated)
    return NodeRow(name, node, accumulated, sensitivity, report.audit.nodes.get(name) if report.audit else None)


def _sensitivity_chart(layers: list[NodeRow]) -> str | None:
    series = {
        "weights alone": [to_decibels(row.sensitivity.weights) if row.sensitivity else None for row in layers],
        "activations alone": [to_decibels(row.sensitivity.activations) if row.sensitivity else None for row in layers],
        "accumulated": [row.accumulated for row in layers],
    }
    known = {label: values for label, values in series.items() if any(value is not None for value in values)}
    in_float = [index for index, row in enumerate(layers) if not row.node.quantized]
    return charts.sensitivity_chart(dict(known), in_float) if known else None


def _trade_off_chart(plan: Plan) -> str | None:
    if plan.trade_off is None or all(each.retention is None for each in plan.trade_off.plans):
        return None
    return charts.trade_off_chart(plan.trade_off, plan.search.wanted if plan.search else None)


def _histograms(report: Report, plan: Plan, stats: Stats) -> Iterator[Histogram]:
    """Yields histograms for the quantizers with the lowest SQNR. Tensors that share a scale share one."""
    groups = {name: each.tensors for each in plan.active_quantizers().values() for name in each.tensors}
    shown: set[str] = set()
    count = 0
    for probed in sorted(report.probe.quantizers, key=lambda quantizer: quantizer.sqnr):
        tensors = [name for name in groups.get(probed.tensor, [probed.tensor]) if name in stats.tensors]
        if count < HISTOGRAMS and tensors and shown.isdisjoint(tensors):
            shown.update(tensors)
            count += 1
            threshold = max(probed.high, -probed.low - (probed.high - probed.low) / 255)
            chart = charts.histogram_chart(pooled(stats.tensors[name] for name in tensors), threshold)
            yield Histogram(probed.tensor, threshold, probed.sqnr, probed.share, chart)


def samples_page(report: Report) -> str:
    """Returns the text of samples.html, which shows validation data and so is private, unlike the report."""
    worst = [(sample, picture(sample.image)) for sample in report.evaluation.worst]
    return page_template("samples.html.jinja").render(report=report, worst=worst)


def picture(path: str | None) -> Picture | None:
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


def page_template(name: str) -> jinja2.Template:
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
        decibels=lambda value: "" if value is None else decibels(value),
        noise=lambda share: decibels(to_decibels(share)),
        percent=lambda share, digits=2: f"{share:.{digits}%}",
    )
    return environment.get_template(name)


def _prose(text: str) -> Markup:
    """Escapes the text, and marks up trt-pipeline commands and flags as code."""
    with_commands = QUOTED_COMMAND.sub(r"<code>\1</code>", escape(printable(text)))
    return Markup(FLAG.sub(r"<code>\g<0></code>", with_commands))
