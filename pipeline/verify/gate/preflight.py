"""Stopping before the long work, where the float detector scores nothing in the layout that was assumed."""

from contextlib import suppress

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.graph.model import Model
from pipeline.core.graph.traversal import before_plugins
from pipeline.core.options import Compute, TaskHints
from pipeline.core.runtime.runner import OnnxRunner, Runner
from pipeline.core.samples import Source
from pipeline.tasks.detection.detect import Detect
from pipeline.tasks.reading import read_batch, screen_reference
from pipeline.tasks.recognition.decide import task_for
from pipeline.tasks.task import Task
from pipeline.verify.gate.accuracy_checks import MIN_REFERENCE_METRIC, layout_advice

FIRST_SAMPLES = 8  # chosen: a detector that is read rightly nearly always scores on these


def check_detector(model: Model, val: Source, hints: TaskHints, compute: Compute) -> None:
    """Raises InputError if there are box labels, and the float model's mAP on them is about 0."""
    few = val.spread(FIRST_SAMPLES)
    if hints.task == "raw" or not val.labelled or few.batch(0).samples[0].instances is None:
        return
    reference = before_plugins(model)
    runner = OnnxRunner(reference, device=compute.device)
    with suppress(InputError):  # a few samples may leave open what all of them settle
        if _scores(task_for(reference, runner, few, hints), runner, few):
            return
    task = task_for(reference, runner, val, hints)
    if not isinstance(task, Detect):
        raise InputError(
            f"The data has box labels, but the outputs of {model.label} fit no detector's layout. Give --decoder "
            "FILE.py:FUNCTION to read them, or --task raw to ignore the labels."
        )
    if not _scores(task, runner, val):
        raise InputError(
            f"{model.label} scores about 0 mAP on the labels, so matching it would prove nothing. Check --preprocess "
            f"and the order of the classes. {layout_advice(task.layout)}"
        )


def _scores(task: Task, runner: Runner, source: Source) -> bool:
    if not isinstance(task, Detect):
        return False
    grades, agreements = [], []
    for batch in source:
        for each in read_batch(task, screen_reference(runner.infer(batch.feed)).arrays, batch):
            grade = task.grade(each.prediction, each.sample)
            if grade:
                grades.append(grade)
                agreements.append(task.agree(each.prediction, each.prediction))
    return bool(task.score(grades, grades, agreements).metrics.at(np.ones(len(grades)))[0, 0] >= MIN_REFERENCE_METRIC)
