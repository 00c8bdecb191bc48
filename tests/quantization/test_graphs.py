"""Einsum, Attention, narrow Convs, and the bodies of If and Loop."""

import numpy as np
import pytest
from onnx import helper

from pipeline import quantize, run
from pipeline.core.graph.layer import multiply_adds
from pipeline.core.graph.model_file import load_model
from pipeline.core.graph.nodes import all_nodes
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.qdq.prepare.rewrites import REWRITES, prepare
from tests.graphs import MAP, Net, value

SIZES = {"a": 2, "b": 3, "c": 4, "d": 5, "e": 6, ".": 2}


def same_function(net, feed):
    model = net.model()
    prepared = prepare(model).model
    expected, given = (OnnxRunner(each).infer(feed) for each in (model, prepared))
    for name in expected:
        assert given[name] == pytest.approx(expected[name], abs=1e-4)
    assert len({sum(multiply_adds(node, each.specs) for node in each.nodes) for each in (model, prepared)}) == 1
    return prepared


@pytest.mark.parametrize("constant", [None, 0, 1])
@pytest.mark.parametrize(
    ("equation", "is_product"),
    [
        *((each, True) for each in ("abc,cd->abd", "abc,cde->abde", "abcd,cde->abe", "aecd,abcd->acbe", "bc,cd")),
        *((each, True) for each in ("acbe,aecd->abcd", "...c,dc->...d", "abcd,eb->aecd", "abcd,ade->acbe")),
        *((each, False) for each in ("ab,ab->ab", "abc,cd->ad", "ab,cd->abcd")),
    ],
)
def test_an_einsum_that_is_a_matrix_product_becomes_a_matmul(equation, is_product, constant):
    net = Net()
    shapes = [[SIZES[label] for label in term] for term in equation.partition("->")[0].split(",")]
    names = [
        net.const(net.rng.standard_normal(shape)) if at == constant else net.input(f"x{at}", shape)
        for at, shape in enumerate(shapes)
    ]
    net.output(net.op("Einsum", *names, equation=equation))
    assert same_function(net, net.feed()).node["einsum0"].op_type == ("MatMul" if is_product else "Einsum")


def attention(flat=False, kv_heads=4, mask=None, past=0, dtype=np.float32, **attributes):
    net = Net(opset=23)
    shapes = [(1, 5, heads * 8) if flat else (1, heads, 5, 8) for heads in (4, kv_heads, kv_heads)]
    inputs = [net.input(name, shape, dtype) for name, shape in zip("qkv", shapes, strict=True)]
    inputs.append(net.const(np.tri(5, 5 + past, 2), mask) if mask else "")
    inputs += [net.input(name, (1, kv_heads, past, 8)) for name in ("past_k", "past_v") if past]
    attributes |= {"q_num_heads": 4, "kv_num_heads": kv_heads} if flat else {}
    outputs = net.op("Attention", *inputs, outputs=3 if past else 1, **attributes)
    for name in outputs if past else [outputs]:
        net.output(name, dtype=dtype)
    return net


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": 1},
        {"flat": True, "kv_heads": 2, "scale": 0.2},
        {"mask": bool, "softcap": 2.0},
        {"mask": np.float32, "past": 3, "is_causal": 1},
    ],
    ids=str,
)
def test_attention_becomes_matmuls_that_compute_the_same(options):
    net = attention(**options)
    assert "Attention" not in {node.op_type for node in same_function(net, net.feed()).nodes}


def finished(net, folder, draw=None, **options):
    feeds = net.save_feeds(folder / "feeds", 16, draw)
    return run(net.save(folder / "model.onnx"), calib=feeds, val=feeds, out=folder / "out", **options)


@pytest.mark.parametrize("float_type", ["fp32", "fp16"])
def test_causal_attention_in_fp16_builds(float_type, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    report = finished(attention(dtype=np.float16, is_causal=1), tmp_path, float=float_type)
    assert (report.passed, report.evidence) == (True, "built")


def test_a_plan_that_left_einsum_as_it_is_still_replays(tmp_path, monkeypatch):
    net = Net()
    net.output(net.op("Einsum", net.linear(net.input(shape=(4, 32))), net.const(np.eye(32)), equation="ab,bc->ac"))
    model, feeds = net.save(tmp_path / "m.onnx"), net.save_feeds(tmp_path / "feeds")
    with monkeypatch.context() as patch:
        patch.delitem(REWRITES, "matmuls")
        old = quantize(model, calib=feeds, effort="fast", out=tmp_path / "old")
    assert old.plan.int8_share == 0.5
    plan = tmp_path / "old/plan.json"
    assert quantize(model, plan=plan, out=tmp_path / "new").model.read_bytes() == old.model.read_bytes()


def test_a_squeeze_to_four_channels_is_planned_in_float(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    net = Net()
    x = net.silu(net.input(), 16, 96, 1)
    gate = net.op("Sigmoid", net.conv(net.silu(net.op("GlobalAveragePool", x), 96, 4, 1), 4, 96, 1))
    report = finished(net.output(net.conv(net.op("Mul", x, gate), 96, 32, 1)), tmp_path, effort="fast")
    assert (report.passed, report.evidence) == (True, "built") and report.quantization.share > 0.99


def body(net, build, inputs=(), outputs=()):
    """The nodes that `build` adds, as a graph that reads the outer graph's weights."""
    start = len(net.nodes)
    result = build()
    graph = helper.make_graph(net.nodes[start:], "body", inputs, [*outputs, value(result, MAP)])
    for node in net.nodes[start:]:  # they keep counting, so that names stay unique
        net.nodes[net.nodes.index(node)] = helper.make_node(node.op_type, [], [], "gone")
    return graph


def pruned(net):
    net.nodes = [node for node in net.nodes if node.name != "gone"]
    return net


def branching():
    net = Net()
    x, weight = net.input(), net.const(net.kernel())
    first = net.op("Gather", net.op("Reshape", x, net.ints([-1])), net.ints(0))
    branches = {f"{side}_branch": body(net, lambda: net.conv(net.block(x, weight=weight))) for side in ("then", "else")}
    return pruned(net.output(net.op("If", net.op("Greater", first, net.const(0)), **branches), MAP))


def looping():
    net = Net()
    x = net.block(net.input())
    formal = [value("step", (), np.int64), value("going", (), bool), value("state", MAP)]

    def step():
        net.op("Identity", "going")
        return net.op("Tanh", net.op("Add", net.conv("state", weight=0.5 * net.kernel()), x))

    graph = body(net, step, formal, [value("identity0_out", (), bool)])
    return pruned(net.output(net.op("Loop", net.ints(3), net.const(True, bool), x, body=graph), MAP))


@pytest.mark.parametrize(("make", "float_type"), [(branching, "fp32"), (looping, "fp32"), (branching, "fp16")])
def test_bodies_are_quantized_built_and_replayed(make, float_type, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    report = finished(make(), tmp_path, float=float_type)
    assert (report.passed, report.evidence) == (True, "built"), report.summary()
    assert report.quantization.share == report.audit.quantized_share == 1
    assert 20 < min(each.sqnr for each in report.evaluation.outputs) < 50
    again = quantize(tmp_path / "model.onnx", plan=tmp_path / "out/plan.json", out=tmp_path / "again")
    assert again.model.read_bytes() == (tmp_path / "out/model.int8.onnx").read_bytes()


def test_a_tensor_that_is_quantized_inside_and_outside_a_body_feeds_int8_convs_in_both(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    net = Net()
    x = net.block(net.input())
    outside = net.block(x)
    first = net.op("Gather", net.op("Reshape", "x", net.ints([-1])), net.ints(0))
    taken = net.op("Greater", first, net.const(-100))
    branches = {f"{side}_branch": body(net, lambda: net.block(x)) for side in ("then", "else")}
    pruned(net.output(net.op("Mul", net.op("If", taken, **branches), outside), MAP))
    report = finished(net, tmp_path, float="fp32", effort="fast")
    assert report.passed and report.audit.quantized_share == report.quantization.share, report.summary()


@pytest.mark.parametrize("gpu", ["t4", "rtx3090"])
def test_bodies_stay_fp16_where_int8_is_impossible_or_slower(tmp_path, gpu):
    report = finished(looping(), tmp_path, gpu=gpu, trt_version="rtx", effort="fast", backend="simulate")
    assert (report.quantization.precision, report.quantization.share) == ("FP16", 0)


def test_fp8_after_a_loop_whose_shape_is_not_inferred(tmp_path):
    net = looping()
    net.output(net.conv(net.outputs.pop().name, name="after", weight=net.kernel()), MAP)
    report = finished(net, tmp_path, precision="fp8", effort="fast", backend="simulate")
    assert (report.quantization.precision, report.quantization.share) == ("FP8", 1)


def test_a_loops_work_counts_once_for_each_iteration_and_can_be_pinned(tmp_path):
    report = finished(looping(), tmp_path, fp32=["conv1"], backend="simulate")
    assert (report.quantization.share, report.quantization.fallback_layers) == (0.25, ["conv1"])


def test_a_branch_that_no_sample_takes_stays_float(tmp_path, caplog):
    net = branching()
    finished(net, tmp_path, lambda: {"x": np.abs(net.feed()["x"])}, effort="fast", backend="simulate")
    (node,) = [node for node in load_model(tmp_path / "out/model.int8.onnx").nodes if node.op_type == "If"]
    has_qdq = {each.name: any("Quantize" in inner.op_type for inner in all_nodes(each.g)) for each in node.attribute}
    assert has_qdq == {"then_branch": True, "else_branch": False}
    assert "No calibration sample runs if0/else_branch" in caplog.text


def test_a_body_gives_way_where_the_whole_model_misses_its_budget(tmp_path):
    net = branching()
    y = net.outputs.pop().name
    report = finished(net.output(net.op("Sin", net.op("Mul", y, net.const(40)))), tmp_path, backend="simulate")
    assert report.passed and report.quantization.share < 1, report.summary()


def test_a_bodys_int8_noise_is_not_blamed_on_fp16(tmp_path):
    net = branching()
    y = net.outputs.pop().name
    finished(net.output(net.op("Sin", net.op("Mul", y, net.const(8)))), tmp_path, float="fp16", backend="simulate")
    assert "imprecise" not in (tmp_path / "out/plan.json").read_text("utf-8")
