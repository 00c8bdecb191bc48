import json

import numpy as np
import pytest

from pipeline.core.errors import InputError
from pipeline.core.graph.model import Model
from pipeline.core.recipe import Recipe
from pipeline.core.runtime import parallel
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.data.sources import open_source
from pipeline.tasks.recognition.decide import task_for
from pipeline.tasks.task import Task
from pipeline.verify.measure.compare import evaluate
from pipeline.verify.measure.evaluation import Evaluation
from tests.graphs import Net, small_cnn
from tests.scenes import NAMES, Made, compare, detector, labels, mild_noise, numbered, shell
from tests.views import HINTS

SOURCE = numbered(6, images=False)
pytestmark = pytest.mark.usefixtures("few_resamples")


def tensors(number):
    first, second = np.random.default_rng(number).standard_normal((2, 1, 50)).astype(np.float32)
    return {"a": first, "b": second, "index": np.arange(10)[None]}


def changed(**changes):
    return lambda number: {name: changes.get(name, np.copy)(array) for name, array in tensors(number).items()}


def raw(candidate, reference=tensors, **options):
    return compare(reference, candidate, SOURCE, {}, **options)


def test_20_db_in_the_worst_output_keeps_99_percent():
    found = raw(changed(a=lambda a: a * 1.1, b=lambda b: b * 1.01))
    assert (found.task, found.basis, found.samples) == ("raw", "outputs", 6)
    assert found.retention == pytest.approx(0.99)
    assert [round(each.sqnr) for each in found.outputs] == [20, 40, 200]
    assert found.outputs[0].cosine == pytest.approx(1)
    assert found.outputs[0].max_abs == pytest.approx(max(abs(tensors(n)["a"]).max() for n in range(6)) / 10, rel=1e-4)
    assert found.error == pytest.approx(0.0101)
    assert raw(changed(a=np.negative)).outputs[0].cosine == pytest.approx(-1)


def test_integers_are_judged_by_the_share_that_is_equal():
    found = raw(changed(index=lambda index: np.minimum(index, 8).astype(np.int32)))
    assert (found.retention, found.outputs[2].equal_share, found.faults) == (pytest.approx(0.9), 0.9, ())


def test_a_small_part_of_a_concat_cannot_hide(tmp_path):
    def joined(factor):
        net = Net()
        x = net.input(shape=(1, 8))
        large, small = net.op("Mul", x, net.const(500), name="large"), net.op("Mul", x, net.const(factor), name="small")
        return net.output(net.op("Concat", large, small, axis=1))

    model, recipe = joined(1).model(), Recipe()
    source, reference = open_source(joined(1).save_feeds(tmp_path), model, recipe, "val"), OnnxRunner(model)
    task = task_for(model, reference, source, HINTS)
    found = evaluate(reference, {"zeroed": OnnxRunner(joined(0).model())}, source, task)["zeroed"]
    assert found.retention == 0
    assert [(each.part, each.sqnr) for each in found.outputs] == [("large_out", 200), ("small_out", 0)]


def with_value(value):
    return lambda array: np.where(np.arange(array.shape[-1]) == 3, value, array).astype(array.dtype)


BROKEN = {
    "NaN or infinity": with_value(np.nan),
    "holds NaN": with_value(-np.inf),
    "has shape": lambda array: array[:, 1:],
    "has type": lambda array: array.astype(np.int32),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_unusable_outputs_are_faults(fault):
    found = raw(changed(b=BROKEN[fault]))
    assert len(found.faults) == 1
    assert fault in found.faults[0] and "'b'" in found.faults[0] and "s0" in found.faults[0]
    assert found.outputs[1].non_finite == (6 if "NaN" in fault else 0)
    assert found.decide(0.99).decided


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("layout", ["v8", "v5", "end to end", "efficient nms", "listed"])
@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38, -3e38, 0, "missing", "flat"])
def test_garbage_from_a_detector_fails_and_stays_json(layout, value):
    def garbage(number):
        outputs = detector(layout)(number)
        if isinstance(value, str):
            return {"other": np.zeros(1)} if value == "missing" else {name: np.zeros(3) for name in outputs}
        return {name: np.full_like(each, value) if each.dtype.kind == "f" else each for name, each in outputs.items()}

    found = compare(detector(layout), garbage, numbered(2, labels))
    assert found.retention < 0.5
    assert Evaluation.model_validate(json.loads(json.dumps(found.model_dump(), allow_nan=False))) == found


def test_swapped_outputs_fail():
    assert raw(lambda number: {**tensors(number), "a": tensors(number)["b"], "b": tensors(number)["a"]}).retention == 0


def test_the_float_models_own_infinities_are_no_fault_but_its_nan_is():
    masked, broken = changed(a=with_value(-np.inf)), changed(a=with_value(np.nan))
    assert (raw(masked, masked).faults, raw(masked, masked).retention) == ((), 1)
    assert "reference itself gives NaN" in raw(broken, broken).faults[0]


def test_one_pass_serves_all_candidates():
    reference, near, far = Made(tensors), Made(changed(a=lambda a: a * 1.1)), Made(changed(a=lambda a: a * 1.111))
    found = evaluate(reference, {"near": near, "far": far}, SOURCE, Task())
    assert {key: round(each.outputs[0].sqnr) for key, each in found.items()} == {"near": 20, "far": 19}
    assert [runner.calls for runner in (reference, near, far)] == [6, 6, 6]


def test_the_worst_samples_come_first():
    found = compare(tensors, lambda number: changed(a=lambda a: a * (1 + number % 7))(number), numbered(14), {})
    assert {each.name for each in found.worst[:2]} == {"s6", "s13"}
    assert len(found.worst) == 6


def test_labels_that_the_task_cannot_use_are_reported():
    found = compare(tensors, tensors, numbered(3, labels), {})
    assert found.basis == "outputs"
    assert "labels could not be used" in found.notes[0]


def test_shards_join_exactly(monkeypatch):
    source = numbered(20, labels)
    reference, candidates = Made(detector()), {"noisy": Made(detector("v8", mild_noise))}
    task = task_for(shell(["y"], NAMES), reference, source, HINTS)
    whole = evaluate(reference, candidates, source, task)
    monkeypatch.setattr(parallel, "BATCHES_PER_SHARD", 3)
    monkeypatch.setattr(parallel, "over_cluster", lambda work, shards, scheduler: map(work, shards))
    assert evaluate(reference, candidates, source, task, scheduler="shards") == whole


def test_a_dask_cluster_gives_the_same_evaluation(tmp_path):
    distributed = pytest.importorskip("distributed")
    model, recipe = small_cnn().model(), Recipe()
    source = open_source(small_cnn().save_feeds(tmp_path, 20), model, recipe, "val")
    other = Model(model.proto, {name: array * np.float32(1.01) for name, array in model.weights.items()})
    arguments = (OnnxRunner(model), {"other": OnnxRunner(other)}, source, Task())
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    with distributed.LocalCluster(processes=False, protocol="tcp", **options) as cluster:
        spread = evaluate(*arguments, scheduler=cluster.scheduler_address)
    assert spread == evaluate(*arguments)
    assert spread["other"].retention < 1


def test_a_users_metric_from_a_file_becomes_the_metric(tmp_path):
    (tmp_path / "own.py").write_text(
        "def signs(outputs, reference, sample):\n"
        "    outputs['a'] *= reference['a']\n"
        "    return (outputs['a'] > 0).mean() * len(sample.name)\n"
    )
    flipped = changed(a=lambda a: a * np.float32([-1] * 5 + [1] * 45))
    found = raw(flipped, metric=f"{tmp_path / 'own.py'}:signs")
    assert (found.basis, found.metric.name, found.metric.reference) == ("user", "signs", 2)
    assert found.retention == pytest.approx(0.9)
    assert found.outputs == raw(flipped).outputs  # it changed only its own copies


def test_a_negative_metric_has_a_retention():
    found = raw(changed(b=lambda b: b * 1.1), metric=lambda outputs, reference, sample: -abs(outputs["b"]).mean())
    assert found.retention == pytest.approx(0.9)


def test_a_users_metric_that_fails():
    with pytest.raises(InputError, match=r"failed on s0: KeyError"):
        raw(tensors, metric=lambda outputs, reference, sample: outputs["absent"])
    with pytest.raises(InputError, match="not finite for the float model"):
        raw(tensors, metric=lambda outputs, reference, sample: np.nan)

    def nearness(outputs, reference, sample):
        return 9 - abs(outputs["a"] - reference["a"]).mean() if outputs["a"].any() else np.inf

    found = raw(changed(a=np.zeros_like), metric=nearness)
    assert "not finite for the candidate on 6 of 6" in found.faults[0]
