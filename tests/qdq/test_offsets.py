import itertools

import numpy as np
import pytest

import pipeline
from pipeline.core.graph.editor import Editor
from pipeline.core.graph.model_file import load_model
from pipeline.core.recipe import Recipe
from pipeline.core.runtime.runner import OnnxRunner
from pipeline.core.stats import load_stats
from pipeline.data.sources import open_source
from pipeline.qdq.fitted import Fitted
from pipeline.qdq.offsets import OffsetRoutes, subtract_offsets
from pipeline.qdq.prepare.rewrites import prepare
from pipeline.qdq.write.render import render
from pipeline.verify.diagnose.diagnosis import _extra_nodes, _steps
from pipeline.verify.diagnose.tracing import Tracer, probe
from tests.graphs import MAP, Net
from tests.quantizing import Job, placed, sqnr

PLAIN = ["search", "equalization", "ranges"]


def cross_stage_block():
    """Offsets that pass a skip edge, a MaxPool and a Concat with an input that can have none."""
    net = Net()
    stem = net.silu(net.input(), weight=3 * net.kernel())
    kept = net.silu(stem, k=1)
    summed = net.op("Add", kept, net.silu(net.silu(kept, k=1)))
    pooled = net.op("MaxPool", summed, kernel_shape=[3, 3], pads=[1] * 4)
    side = net.block(stem, k=1, weight=net.kernel(k=1) / 4)
    return net.output(net.conv(net.op("Concat", summed, pooled, side, axis=1), 48, 64, k=1))


def ending_skip():
    """The sum has a reader that can take no offset, so that of its skip must not reach its other reader."""
    net = Net()
    kept = net.silu(net.input(), weight=3 * net.kernel())
    summed = net.op("Add", kept, net.silu(net.silu(kept, k=1)))
    return net.output(net.conv(summed, k=1)).output(
        net.op("Conv", summed, net.const(net.kernel()), auto_pad="SAME_UPPER")
    )


def padded_chain():
    net = Net()
    return net.output(net.conv(net.silu(net.silu(net.input(), weight=3 * net.kernel()))))


def relu_stem():
    """Rare peaks give the stem's output most of the error. It feeds a padded Conv and a skip edge, as in a ResNet."""
    net = Net()
    stem = net.block(net.op("Pow", net.input(), net.const(3)), k=1)
    return net.output(net.op("Relu", net.op("Add", stem, net.conv(net.block(stem)))))


def gelu_block():
    net = Net(opset=20)
    hidden = net.op("Gelu", net.op("Mul", net.linear(net.input(shape=(1, 64, 32)), 32, 64), net.const(4)))
    return net.output(net.linear(hidden, 64, 32))


def offsets(plan):
    return {source for quantizer in plan.quantizers.values() for source in quantizer.offsets}


@pytest.mark.parametrize(
    ("build", "gain"),
    [(cross_stage_block, 1.5), (ending_skip, 0.5), (gelu_block, 1.5), (padded_chain, 2), (relu_stem, 0.3)],
)
@pytest.mark.parametrize("float_type", ["fp32", "fp16"])
def test_offsets_remove_noise(tmp_path, build, gain, float_type):
    job = Job(build(), tmp_path)
    result = job.on_11(without=PLAIN, float=float_type)
    plain = job.on_11("plain", without=[*PLAIN, "offsets"], float=float_type)
    assert offsets(result.plan) and not offsets(plain.plan)
    assert job.sqnr(result) > job.sqnr(plain) + gain


@pytest.mark.parametrize("float_type", ["fp32", "fp16"])
def test_the_real_builder_needs_no_further_kernel(tmp_path, float_type):
    pytest.importorskip("tensorrt_rtx")
    job = Job(cross_stage_block(), tmp_path)
    results = [job.on_11(name, without=[*PLAIN, name], float=float_type) for name in ("search", "offsets")]
    with_them, without = (pipeline.build_engine(each.model, out=each.folder).audit for each in results)
    assert with_them.status == "pass"
    assert with_them.kernels <= without.kernels


@pytest.mark.parametrize("build", [cross_stage_block, ending_skip, padded_chain])
def test_any_layers_can_fall_back_with_their_own_weights_and_bias(tmp_path, build):
    job = Job(build(), tmp_path)
    result, source = job.on_11(without=PLAIN, float="fp32"), prepare(job.net.model()).model
    fitted = Fitted.load_for_plan(result.plan, [tmp_path / "out/plan.npz"])
    quantized = [name for name, node in result.plan.nodes.items() if node.quantized]
    for in_float in [*itertools.combinations(quantized, 1), *itertools.combinations(quantized, 2), quantized]:
        plan = result.plan.model_copy(deep=True)
        for name in in_float:
            plan.nodes[name].precision = "fp32"
        model = render(source, plan, fitted)
        assert sqnr(source, model, job.unseen) > job.sqnr(result) - 0.3
        for name in (name for node in in_float for name in source.node[node].input if name in source.weights):
            assert np.array_equal(model.weights[name], source.weights[name])
    assert [node.op_type for node in model.nodes] == [node.op_type for node in source.nodes]


def test_the_float_function_is_kept(tmp_path):
    job = Job(cross_stage_block(), tmp_path)
    source, plan = prepare(job.net.model()).model, job.on_11(without=PLAIN).plan
    lowered, lacking = subtract_offsets(source, plan)
    editor = Editor(lowered)
    for name, amount in lacking.items():
        weight, bias = (source.weights[tensor] for tensor in source.node[name].input[1:])
        editor.set_constant(name, 2, bias + (weight.sum((2, 3)) * amount).sum(1))
    assert len(set(lacking["conv5"])) > 1
    assert sqnr(source, editor.finish(), job.unseen) > 100


def test_the_statistics_describe_what_the_quantizer_sees(tmp_path):
    result = Job(gelu_block(), tmp_path).on_11(without=PLAIN)
    (quantizer,) = (each for each in result.plan.quantizers.values() if each.offsets)
    seen = load_stats(tmp_path / "out/stats.npz").tensors[quantizer.tensors[0]]
    assert seen.minimum == pytest.approx(-128 * quantizer.scale, rel=0.02)
    assert sum(node.op_type == "Sub" for node in load_model(result.model).nodes) == 1


def two_layers(first, **second):
    net = Net()
    return net.output(net.conv(getattr(net, first)(net.input()), **second))


@pytest.mark.parametrize(
    ("net", "options", "count"),
    [
        (two_layers("silu", k=1), {}, 1),
        (two_layers("silu"), {}, 0),
        (two_layers("block", k=1), {}, 0),
        (two_layers("silu", k=1).output("mul0_out"), {}, 0),
        (two_layers("silu", k=1), {"target": "tensorrt-dla"}, 0),
        (two_layers("silu", k=1), {"target": "onnxruntime"}, 0),
        (two_layers("silu", k=1), {"precision": "fp8"}, 0),
    ],
    ids=["plain", "padded reader", "Relu", "an output", "DLA", "own zero points", "FP8"],
)
def test_where_an_offset_is_possible(net, options, count):
    found = OffsetRoutes(prepare(net.model()).model, placed(net, **options)).candidates()
    assert len(found) == count


@pytest.mark.parametrize("build", [cross_stage_block, ending_skip])
def test_a_report_takes_an_offset_for_part_of_its_quantizer(tmp_path, build):
    job = Job(build(), tmp_path)
    report = pipeline.run(
        job.model, calib=job.calib, out=tmp_path / "out", without=PLAIN, min_sqnr=90, backend="simulate"
    )
    assert {held.tensor for held in report.probe.quantizers} <= job.net.model().names
    tracer = Tracer(
        job.net.model(),
        load_model(tmp_path / "out/model.int8.onnx"),
        open_source(job.calib, job.net.model(), Recipe(), "val"),
    )
    tracer.trace(tracer.counterpart)
    assert [node.name for step in _steps(tracer) for node in _extra_nodes(tracer, step)] == []


@pytest.mark.parametrize("float_type", ["fp32", "fp16"])
def test_a_matmul_behind_an_offset_is_measured_after_its_bias(tmp_path, float_type):
    job = Job(gelu_block(), tmp_path)
    result, source = job.on_11(without=PLAIN, float=float_type), job.net.model()
    found = probe(Tracer(source, load_model(result.model), open_source(job.calib, source, Recipe(), "val")))
    assert offsets(result.plan) and len(found.layer_sqnr) == 2
    assert min(found.layer_sqnr.values()) > 30


def test_pixels_are_held_exactly(tmp_path):
    net = Net()
    net.output(net.conv(net.input()))
    job = Job(net, tmp_path, lambda: {"x": (net.rng.integers(0, 256, MAP) / 255).astype(np.float32)})
    plan = job.on_11(without=PLAIN, float="fp32").plan
    assert plan.quantizers["activation:x"].padded_readers == ["conv0"]
    assert plan.sensitivity["conv0"].activations < 1e-7


@pytest.mark.parametrize("build", [cross_stage_block, padded_chain])
def test_an_offset_does_not_count_as_signal(tmp_path, build):
    job = Job(build(), tmp_path)
    result, source = job.on_11(without=PLAIN), job.net.model()
    tracer = Tracer(source, load_model(result.model), open_source(job.calib, source, Recipe(), "val"))
    tracer.trace([])
    assert offsets(result.plan)
    for pair in tracer.pairs.values():
        values = [OnnxRunner(source.extract([pair.tensor])).infer(batch.feed)[pair.tensor] for batch in tracer.source]
        assert pair.alone.signal == pytest.approx(np.square(values).sum(), rel=0.05), pair.tensor
