"""The gate from end to end, on the demo detector and on small graphs."""

import json
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

import trt_pipeline
from pipeline.core.errors import InputError, MachineError
from pipeline.core.graph.model_file import load_model
from pipeline.core.output_folder import SAMPLES_PAGE
from pipeline.core.recipe_file import make_recipe
from pipeline.data.sources import open_source
from pipeline.demo.dataset import write_demo
from pipeline.stages import verify
from pipeline.stages.verify import verify_command
from pipeline.verify import verification
from pipeline.verify.report.schema import load_report
from tests.faults import by_onnxruntime, with_affine_output
from tests.graphs import Net, small_cnn


def rows(*values):
    """One value for each of the detector's four box rows and four class rows."""
    return np.array(values).reshape(1, 8, 1)


FAULTS = {
    "squeezed scores": ("score-drift", {"gain": rows(1, 1, 1, 1, 0.8, 0.8, 0.8, 0.8)}),
    "one class lost": ("worst-class", {"gain": rows(1, 1, 1, 1, 1, 1, 0, 1)}),
    "shifted boxes": ("metric", {"shift": rows(3, 3, 0, 0, 0, 0, 0, 0)}),
    "NaN": ("outputs", {"shift": rows(0, 0, 0, 0, 0, 0, 0, np.nan)}),
}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    model, data = write_demo(tmp_path_factory.mktemp("demo"), calib=8, val=16)
    return model, {"labels": data, "no labels": data.parent / "images" / "val"}


@pytest.fixture(scope="module")
def ort_default(demo, tmp_path_factory):
    model, data = demo
    calib = open_source(data["labels"], load_model(model), make_recipe(), "calib")
    return by_onnxruntime(model, [batch.feed for batch in calib], tmp_path_factory.mktemp("ort") / "ort.onnx")


@pytest.fixture
def no_page(monkeypatch):
    """Drawing is most of the time of a small verification."""
    monkeypatch.setattr(verify, "_stage_page", lambda *_: None)


@pytest.fixture
def cnn(tmp_path):
    net = small_cnn()
    return net.save(tmp_path / "cnn.onnx"), net.save_feeds(tmp_path / "feeds", 6)


def failed(report):
    return {check.name for check in report.failures}


def check_named(report, name):
    return next(check for check in report.checks if check.name == name)


@pytest.mark.parametrize("labels", ["labels", "no labels"])
def test_the_float_model_passes_against_itself(demo, labels, tmp_path, no_page):
    model, data = demo
    report = verify_command(model, model, tmp_path, make_recipe(val=data[labels]))
    assert report.passed
    assert (report.evaluation.retention, report.evidence, report.diagnosis) == (1, "simulated", None)
    assert report.evaluation.basis == ("labels" if labels == "labels" else "float")
    assert trt_pipeline.check(tmp_path).passed


@pytest.mark.parametrize("labels", ["labels", "no labels"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_by_its_own_check(demo, fault, labels, tmp_path, no_page):
    model, data = demo
    check, change = FAULTS[fault]
    candidate = with_affine_output(model, tmp_path / "bad.onnx", **change)
    report = verify_command(model, candidate, tmp_path / "out", make_recipe(val=data[labels]))
    assert check in failed(report)
    assert report.diagnosis.tensor == "output0"
    assert report.diagnosis.cause == ("non-finite" if fault == "NaN" else "changed graph")
    assert json.loads((tmp_path / "out" / "report.json").read_text())["verdict"] == "fail"
    assert not trt_pipeline.check(tmp_path / "out").passed


def test_squeezed_scores_fail_although_map_is_untouched(demo, tmp_path, no_page):
    model, data = demo
    candidate = with_affine_output(model, tmp_path / "bad.onnx", **FAULTS["squeezed scores"][1])
    report = verify_command(model, candidate, tmp_path / "out", make_recipe(val=data["labels"]))
    assert check_named(report, "metric").status == "pass"
    assert not report.passed


@pytest.mark.parametrize("labels", ["labels", "no labels"])
def test_onnxruntime_defaults_fail_at_the_output_concat(demo, ort_default, labels, tmp_path, no_page):
    model, data = demo
    report = verify_command(model, ort_default, tmp_path, make_recipe(val=data[labels]))
    assert not report.passed
    assert (report.diagnosis.node, report.diagnosis.cause) == (
        load_model(model).producer["output0"].name,
        "mixed ranges",
    )
    assert check_named(report, "lint").status == "warn"


@pytest.mark.parametrize("labels", [True, False])
def test_swapped_outputs_fail_and_are_named(demo, labels, tmp_path, no_page):
    def split(order, path):
        proto = onnx.load(demo[0])
        proto.graph.node.append(onnx.helper.make_node("Split", ["output0"], order, "last", axis=1))
        del proto.graph.output[:]
        for name in ("boxes", "scores"):
            proto.graph.output.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 4, 336]))
        onnx.save(proto, path)
        return path

    model, swapped = split(["boxes", "scores"], tmp_path / "a.onnx"), split(["scores", "boxes"], tmp_path / "b.onnx")
    recipe = make_recipe(val=demo[1]["labels" if labels else "no labels"])
    report = verify_command(model, swapped, tmp_path / "out", recipe)
    assert not report.passed
    assert report.diagnosis.cause == "swapped outputs"


def test_labels_that_the_float_model_cannot_meet_do_not_pass(demo, tmp_path, no_page):
    folder = shutil.copytree(demo[0].parent, tmp_path / "data")
    for path in (folder / "labels" / "val").iterdir():
        path.write_text("0 0.02 0.02 0.02 0.02\n")
    report = verify_command(demo[0], demo[0], tmp_path / "out", make_recipe(val=folder / "data.yaml"))
    assert failed(report) == {"reference"}


def test_new_limits_reuse_the_measurements_and_new_inputs_do_not(cnn, tmp_path, monkeypatch, no_page):
    model, feeds = cnn
    passes = []
    evaluate = verification.evaluate
    monkeypatch.setattr(verification, "evaluate", lambda *arguments: passes.append(1) or evaluate(*arguments))

    def run(**options):
        return verify_command(model, tmp_path / "b.onnx", tmp_path / "out", make_recipe(val=feeds, **options))

    with_affine_output(model, tmp_path / "b.onnx", gain=1.01)
    first = run()
    written = {path.name: path.read_bytes() for path in (tmp_path / "out").glob("*.*") if path.is_file()}
    assert run() == first
    assert all((tmp_path / "out" / name).read_bytes() == content for name, content in written.items())
    assert failed(run(min_sqnr=60)) == {"output-error"}
    assert len(passes) == 1
    with_affine_output(model, tmp_path / "b.onnx", gain=2)
    assert not run().passed
    small_cnn(1).save_feeds(feeds, 1)
    run()
    assert len(passes) == 3


def test_an_edited_metric_is_never_answered_from_the_cache(cnn, tmp_path, no_page):
    model, feeds = cnn
    results = []
    for value in (1, 2):
        results.append(
            verify_command(model, model, tmp_path / "out", make_recipe(val=feeds, metric=lambda *_, v=value: v))
        )
    assert [report.evaluation.metric.candidate for report in results] == [1, 2]


def test_a_regression_against_the_baseline_fails(cnn, tmp_path, no_page):
    model, feeds = cnn
    verify_command(model, model, tmp_path / "v1", make_recipe(val=feeds))
    worse = with_affine_output(model, tmp_path / "b.onnx", gain=1.09)
    recipe = make_recipe(val=feeds, baseline=tmp_path / "v1")
    assert failed(verify_command(model, worse, tmp_path / "v2", recipe)) == {"baseline"}
    assert verify_command(model, model, tmp_path / "v3", recipe).passed
    with pytest.raises(InputError, match="that passed"):
        verify_command(model, model, tmp_path / "v4", make_recipe(val=feeds, baseline=tmp_path / "v2"))


def test_evidence_is_not_overstated(cnn, tmp_path, no_page):
    model, feeds = cnn
    assert failed(verify_command(model, model, tmp_path / "out", make_recipe(val=feeds, require="built"))) == {
        "evidence"
    }


def test_the_onnxruntime_target_runs_on_integer_kernels_and_is_timed(cnn, tmp_path, no_page):
    model, feeds = cnn
    candidate = by_onnxruntime(model, [dict(np.load(path)) for path in feeds.iterdir()], tmp_path / "ort.onnx")
    report = verify_command(model, candidate, tmp_path / "out", make_recipe(val=feeds, target="onnxruntime"))
    assert "integer kernels" in report.evaluation.candidate_label
    assert f"{report.speed.speedup:.2f} times" in report.summary()


def test_the_report_says_what_a_plugin_hid(tmp_path, no_page):
    net = Net()
    found = net.op("EfficientNMS_TRT", net.block(net.input()), name="nms", domain="trt.plugins")
    model = net.output(found, (1, 100, 4)).save(tmp_path / "plugin.onnx")
    report = verify_command(model, model, tmp_path / "out", make_recipe(val=net.save_feeds(tmp_path / "feeds", 4)))
    assert [output.output for output in report.evaluation.outputs] == ["relu0_out"]
    assert any("EfficientNMS_TRT" in note and "nms_out" in note for note in report.notes)


def test_bad_input_leaves_nothing(cnn, tmp_path):
    model, feeds = cnn
    net = Net()
    other = net.output(net.conv(net.input("other"))).save(tmp_path / "other.onnx")
    for candidate, recipe, words in (
        (model, make_recipe(), "--val"),
        (other, make_recipe(val=feeds), "takes the inputs"),
        (tmp_path / "absent.onnx", make_recipe(val=feeds), "absent.onnx"),
        (model, make_recipe(val=tmp_path / "absent"), "does not exist"),
    ):
        with pytest.raises(InputError, match=words):
            verify_command(model, candidate, tmp_path / "new" / "out", recipe)
        assert not (tmp_path / "new").exists()


def test_require_executed_stops_at_once_without_a_gpu(cnn, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.execution.machine.find_gpu", lambda: "there is no driver")
    with pytest.raises(MachineError, match="no driver"):
        verify_command(cnn[0], cnn[0], tmp_path / "out", make_recipe(val=cnn[1], require="executed"))


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.addresses, self.text = [], [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_odd_names_stay_text_in_every_report(demo, tmp_path):
    odd = '<script>alert("1")</script>&amp; | $x$ [a](b) @team \x1b[2J'
    shown = odd.replace("\x1b", "\\x1b")
    proto = onnx.load(demo[0])
    for node in proto.graph.node:
        node.name += odd
    names = {index: f"{odd}{index}" for index in range(4)}
    onnx.helper.set_model_props(
        proto, {entry.key: entry.value for entry in proto.metadata_props} | {"names": str(names)}
    )
    onnx.save(proto, model := tmp_path / "<img src=x>&.onnx")
    (images := tmp_path / "images").mkdir()
    for path in demo[1]["no labels"].iterdir():
        shutil.copy(path, images / f"<i>&{path.name}")
    candidate = with_affine_output(model, tmp_path / "bad.onnx", **FAULTS["one class lost"][1])
    report = verify_command(model, candidate, out := tmp_path / "out", make_recipe(val=images))

    page = Page((out / "report.html").read_text(encoding="utf-8"))
    assert not {"script", "i", "link", "a"} & set(page.tags)
    assert "svg" in page.tags and not page.addresses
    for text in (f"Class {shown}2 is lost", report.diagnosis.node.replace(odd, shown), model.name, "<i>&scene_"):
        assert text in page.text
    samples = Page((out / SAMPLES_PAGE).read_text(encoding="utf-8"))
    assert not {"script", "i", "link", "a"} & set(samples.tags) and "<i>&scene_" in samples.text
    assert samples.addresses and all(address.startswith("data:image/") for address in samples.addresses)
    suite = ElementTree.parse(out / "junit.xml").find("testsuite")
    assert suite.get("name") == model.name
    assert int(suite.get("failures")) == len(suite.findall("testcase/failure")) == len(report.failures)
    assert shown in suite.find("testcase[@name='worst-class']/failure").get("message")
    markdown = (out / "summary.md").read_text(encoding="utf-8")
    assert set(Page(markdown).tags) == {"details", "summary"}
    assert not any(active in markdown for active in ("[a](b)", "@team", "$x$", "\x1b"))
    assert {line.replace("\\|", "").count("|") for line in markdown.splitlines() if line.startswith("|")} == {3}
    assert "\x1b" not in report.summary()
    assert load_report(out / "report.json").diagnosis.node.endswith(odd)
