"""On a real local cluster of two worker processes."""

import numpy as np
import pytest

import pipeline
from pipeline.calibrators.observe import observe
from pipeline.core.errors import MachineError
from pipeline.core.graph.model_file import load_model
from pipeline.core.options import Compute
from pipeline.core.recipe import Recipe
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.data.sources import open_source
from pipeline.verify.measure.compare import evaluate
from tests.graphs import small_cnn
from tests.quantization.fatal import Fatal
from tests.quantization.test_search import planted
from tests.quantizing import Job
from tests.scenes import task_of
from tests.views import CPU, HINTS, view

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def scheduler():
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, silence_logs=50, **options) as cluster:
        yield cluster.scheduler_address


def test_a_cluster_gives_the_same_model_and_verdict(tmp_path, scheduler):
    job = Job(planted("offset", 1, 3), tmp_path, count=48)
    val = job.net.save_feeds(tmp_path / "val", 40)
    options = {"calib": job.calib, "val": val, "backend": "simulate"}
    alone = pipeline.run(job.model, out=tmp_path / "alone", **options)
    spread = pipeline.run(job.model, out=tmp_path / "spread", scheduler=scheduler, **options)
    for name in ("stats.npz", "plan.json", "model.int8.onnx"):
        assert (tmp_path / "alone" / name).read_bytes() == (tmp_path / "spread" / name).read_bytes()
    assert spread.passed and spread.evaluation == alone.evaluation


def test_a_worker_killed_midway_changes_nothing(tmp_path, scheduler):
    job = Job(small_cnn(), tmp_path, count=80)
    model, here, there = job.net.model(), CPU, view(Compute, scheduler=scheduler)
    source = open_source(job.calib, model, Recipe(), "calib")
    victim = source.sample_names()[40]

    wanted = observe(model, {"relu1_out": 1}, source, here).tensors["relu1_out"]
    got = observe(model, {"relu1_out": 1}, Fatal(source, victim, tmp_path / "died"), there).tensors["relu1_out"]
    assert (tmp_path / "died").exists()
    assert all(np.array_equal(vars(got)[name], array) for name, array in vars(wanted).items())

    reference, candidates = OnnxRunner(model), {"int8": OnnxRunner(load_model(job.quantize(effort="fast").model))}
    task = task_of(model, reference.infer(source.batch(0).feed), HINTS)
    survived = evaluate(reference, candidates, Fatal(source, victim, tmp_path / "died again"), task, scheduler)
    assert (tmp_path / "died again").exists()
    assert survived == evaluate(reference, candidates, source, task)


def test_an_address_that_is_none_is_a_machine_error(tmp_path):
    with pytest.raises(MachineError, match="--scheduler"):
        Job(small_cnn(), tmp_path).quantize(scheduler="nonsense://127.0.0.1:1")
