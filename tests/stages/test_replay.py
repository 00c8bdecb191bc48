import json

import pytest

import pipeline
from pipeline import InputError
from tests.graphs import Net, small_cnn
from tests.quantization.test_fitting import uneven_cnn
from tests.quantizing import Job


@pytest.fixture
def job(tmp_path):
    net = Net()
    first = net.silu(net.input())
    return Job(net.output(net.conv(net.op("Add", first, net.silu(first)))), tmp_path)


def replay(job, result, out, change=lambda plan: None, **options):
    plan = json.loads((result.folder / "plan.json").read_text())
    change(plan)
    (result.folder / "edited.json").write_text(json.dumps(plan))
    return pipeline.quantize(job.model, plan=result.folder / "edited.json", out=job.folder / out, **options)


def precision(value, *names):
    return lambda plan: [plan["nodes"][name].update(precision=value) for name in names]


@pytest.mark.parametrize("remainder", ["fp32", "fp16"])
def test_an_edit_is_the_same_as_the_flag_and_can_be_undone(job, remainder):
    first = job.quantize(float=remainder)
    edited, flagged = replay(job, first, "a", precision("fp32", "conv1")), replay(job, first, "b", fp32="conv1")
    assert edited.plan.nodes["add0"].precision == "fp32"
    assert first.model.read_bytes() != edited.model.read_bytes() == flagged.model.read_bytes()
    assert replay(job, edited, "c", precision("int8", "conv1")).model.read_bytes() == first.model.read_bytes()


def test_the_builder_follows_an_edited_fp16_plan(job):
    pytest.importorskip("tensorrt_rtx")
    edited = replay(job, job.quantize(float="fp16"), "edited", precision("fp32", "conv1", "conv2"))
    assert pipeline.build_engine(edited.model, out=edited.folder).audit.status == "pass"


def test_the_search_speaks_only_for_the_plan_that_it_judged(job):
    first = job.quantize(float="fp16")
    assert replay(job, first, "same", float="fp16").plan.search == first.plan.search is not None
    assert (
        replay(job, first, "new", lambda plan: plan["quantizers"]["activation:x"].update(scale=3.0)).plan.search is None
    )


def test_a_lower_budget_accepts_a_plan_that_missed_its_own(job):
    missed = job.quantize(min_retention=0.999999, without="search")
    assert not missed.passed and replay(job, missed, "again", min_retention=0.9).passed


@pytest.mark.parametrize(
    ("options", "words"),
    [({"float": "fp32"}, "Drop --float"), ({"target": "metax"}, "Drop --target"), ({"fp32": "none"}, "matches no")],
)
def test_options_that_a_plan_cannot_follow_are_refused(job, options, words):
    with pytest.raises(InputError, match=words):
        replay(job, job.quantize(effort="fast"), "again", **options)


@pytest.mark.parametrize("change", [{"rescalings": []}, {"arrays_digest": None}])
def test_rescalings_and_their_arrays_go_together(tmp_path, change):
    job = Job(uneven_cnn(), tmp_path)
    with pytest.raises(InputError, match="rescalings"):
        replay(job, job.quantize(), "again", lambda plan: plan.update(change))


@pytest.mark.parametrize(
    ("made", "given"),
    [
        ({"target": "onnxruntime"}, {"target": "tensorrt"}),
        ({"float": "fp16"}, {"float": "fp32"}),
        ({"precision": "fp8"}, {"precision": "int8"}),
    ],
)
def test_an_option_at_its_default_value_can_contradict_a_plan(tmp_path, made, given):
    job = Job(small_cnn(), tmp_path, count=4)
    job.quantize(effort="fast", **made)
    assert job.quantize("same", plan=tmp_path / "out" / "plan.json").passed
    with pytest.raises(InputError, match=f"not {next(iter(given.values()))}"):
        job.quantize("other", plan=tmp_path / "out" / "plan.json", **given)
