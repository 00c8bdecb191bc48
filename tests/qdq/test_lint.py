import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest

from pipeline.core.graph.model_file import save_model
from pipeline.core.target import Target
from pipeline.qdq.lint.fix import repair
from pipeline.qdq.lint.rules import lint, name_findings
from tests.graphs import Net, small_cnn
from tests.qdq import foreign
from tests.qdq.foreign import BAD, DOUBTFUL, GOOD

ROOT = Path(__file__).parents[2]
GENERAL_RULES = {
    *("scale-value", "scale-count", "scale-mismatch", "opset", "integer-input", "type-mismatch"),
    *("weight-axis", "decode-tail", "mixed-concat"),
}


def broken_rules(model, severity="error", **options):
    return {finding.rule for finding in lint(model, **options) if finding.severity == severity}


@pytest.mark.parametrize("name", GOOD)
def test_a_good_graph_has_no_findings(name):
    assert lint(GOOD[name]().model()) == []


def test_float_graphs_have_no_findings():
    assert lint(small_cnn().model()) == lint(foreign.island(relu=True).model()) == []


@pytest.mark.parametrize("name", BAD)
def test_a_bad_graph_breaks_its_rule_and_no_other(name):
    make, rule, _ = BAD[name]
    model = make().model()
    assert broken_rules(model) == {rule}
    assert all(finding.node in model.names for finding in lint(model))
    assert broken_rules(model, target=Target(runtime="other")) == {rule} & GENERAL_RULES


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_doubtful_graph_only_warns(name):
    make, rule, _ = DOUBTFUL[name]
    assert {(finding.severity, finding.rule) for finding in lint(make().model())} == {("warning", rule)}


def test_an_fp16_scale_that_underflows():
    net = Net(opset=19)
    net.output(foreign.pair(net, net.input(dtype=np.float16), 1e-9, scale_type=np.float16), dtype=np.float16)
    assert broken_rules(net.model()) == {"scale-value"}


def test_a_mixed_concat_is_named_with_its_step():
    [finding] = lint(foreign.detector("output").model())
    assert (finding.node, "steps of 3" in finding.message) == ("concat0", True)


def test_a_concat_of_gates_and_features_inside_a_network_is_fine():
    net = Net()
    x = net.input(shape=(1, 8, 8, 8))
    net.output(foreign.conv(net, foreign.pair(net, net.op("Concat", x, net.op("Sigmoid", x), axis=1), 0.1)))
    assert lint(net.model()) == []


def test_a_float_layer_may_read_a_dq_that_is_there_for_another():
    net = Net()
    shared = foreign.pair(net, net.input())
    net.output(foreign.conv(net, shared)).output(net.conv(shared))
    assert not broken_rules(net.model())


@pytest.mark.parametrize(("shape", "found"), [([1, 1024], {"fixed-reshape"}), ([-1, 1024], set())])
def test_a_reshape_that_fixes_a_dynamic_batch(shape, found):
    net = Net()
    net.output(net.op("Reshape", net.input(shape=("batch", 16, 8, 8)), net.ints(shape)))
    assert broken_rules(net.model(), "warning") == found


def test_shared_names_are_errors_on_qdq_only():
    assert {finding.severity for finding in name_findings(foreign.shared_names().proto().graph)} == {"error"}
    net = small_cnn()
    net.nodes[1].name = net.nodes[0].name
    assert [finding.severity for finding in name_findings(net.proto().graph)] == ["warning"]


def test_a_long_chain_of_concats_needs_no_deep_recursion():
    net = Net()
    tensor = foreign.pair(net, net.input())
    for index in range(1500):
        net.nodes.append(onnx.helper.make_node("Concat", [tensor], [tensor := f"t{index}"], f"n{index}", axis=0))
    assert lint(net.output(foreign.conv(net, tensor)).model()) == []


@pytest.mark.skipif(find_spec("tensorrt_rtx") is None, reason="needs the rtx extra")
def test_the_real_builder_does_what_the_rules_say(tmp_path):
    wanted = {}

    def expect(name, outcome):
        wanted[name] = outcome
        return tmp_path / f"{name}.onnx"

    for name, make in GOOD.items():
        make().save(expect(name, "fp8" if name == "fp8" else "int8"))
    for name, (make, _, outcome) in (BAD | DOUBTFUL).items():
        if outcome is not None:
            make().save(expect(name, outcome))
        repaired, changes = repair(make().model())
        if changes and outcome != "int8":
            save_model(repaired, expect(f"{name}, repaired", "int8"))
    foreign.shared_names().save(expect("shared names", "refused"))
    foreign.island(relu=True).save(expect("island with a Relu", "fp32"))
    subprocess.run([sys.executable, "-m", "tests.qdq.rtx_probe", str(tmp_path)], cwd=ROOT, check=True)
    assert json.loads((tmp_path / "outcomes.json").read_text()) == wanted
