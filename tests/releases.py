"""A release of the demo's detector that passed, made quickly."""

from pipeline import run
from pipeline.demo.dataset import write_demo

LENIENT = {"min_retention": 0.8, "max_precision_drop": 30, "max_recall_drop": 30}


def passed_release(folder, **options):
    model, data = write_demo(folder, calib=8, val=6)
    report = run(
        model, calib=data, val=data, effort="fast", backend="simulate", out=folder / "out", **LENIENT, **options
    )
    assert report.passed, report.summary()
    return report
