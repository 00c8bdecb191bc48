"""The commands that read a release, called from Python."""

import json

import numpy as np
import onnx
import pytest

import trt_pipeline
from tests.graphs import Net
from tests.qdq import foreign


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    folder, net = tmp_path_factory.mktemp("api"), Net()
    net.output(net.block(net.input("x", (1, 16, 8, 8))))
    feeds = net.save_feeds(folder / "feeds", 4)
    trt_pipeline.quantize(net.save(folder / "net.onnx"), calib=feeds, effort="fast", out=folder / "out")
    return folder / "out"


def test_explain_gives_the_entries_of_the_nodes_that_match(quantized):
    whole = trt_pipeline.explain(str(quantized))
    name = next(name for name, node in whole.nodes.items() if node.op == "Conv")
    assert len(whole.nodes) > 1 and trt_pipeline.explain(quantized, name).nodes == {name: whole.plan.nodes[name]}


def test_export_takes_data_in_memory_and_refuses_an_option_without_effect(quantized):
    data = np.linspace(-7, 7, 4 * 1024, dtype=np.float32).reshape(4, 16, 8, 8)
    outcome = trt_pipeline.export(quantized, "thresholds", calib=data, method="max")
    assert outcome.passed and json.loads(outcome.path.read_text())["tensors"]["x"]["threshold"] == pytest.approx(7)
    with pytest.raises(trt_pipeline.InputError, match="--effort has no effect"):
        trt_pipeline.export(quantized, "thresholds", effort="fast")


def test_a_failed_check_is_a_result(quantized, caplog):
    assert "manifest.json" in trt_pipeline.check(quantized, effort="fast").problems[0]
    assert "`effort` is no option of check" in caplog.text


def test_lint_takes_a_model_in_memory(tmp_path):
    model = onnx.load(foreign.one_conv().save(tmp_path / "model.onnx"))
    for node in model.graph.node:
        node.name = "same"
    assert "duplicate-name" in [finding.rule for finding in trt_pipeline.lint(model).findings]
    with pytest.raises(trt_pipeline.InputError, match="Give `out`"):
        trt_pipeline.lint(model, fix=True)
    assert trt_pipeline.lint(trt_pipeline.lint(model, fix=True, out=tmp_path / "new.onnx").path).passed
