import numpy as np
import pytest

import pipeline
from pipeline.core.engine import kernels
from pipeline.core.graph.editor import Editor
from pipeline.core.graph.model_file import load_model, save_model
from pipeline.core.plan import save_plan
from pipeline.qdq.attention import find_attention
from pipeline.qdq.fusion import Dataflow
from pipeline.qdq.prepare.to_fp32 import to_fp32
from pipeline.speed.fusion import GENERATIONS
from pipeline.speed.kernels import KernelPlanner
from pipeline.speed.roofline import kernel_of
from tests.graphs import Net
from tests.quantizing import Job, sqnr

pytest_plugins = ["tests.standins.machine"]
GOAL = {"gpu": "rtx4090", "trt_version": "rtx", "effort": "fast", "without": "search"}
SWAP = [0, 1, 3, 2]
TYPES = [("fp16", False), ("int8", False), ("int8", True), ("fp8", True)]


def on_maps(key=32, value=64, batch=1, axis=-1, shows_scores=False):
    """As detectors have it: channels first, so the values are the left operand, and keys narrower than values."""
    net, channels = Net(), 2 * value
    x = net.conv(net.input(shape=(batch, channels, 16, 16)), channels, 2 * (2 * key + value), k=1)
    x = net.op("Reshape", x, net.ints([0, 2, 2 * key + value, 256]))
    queries, keys, values = net.op("Split", x, net.ints([key, key, value]), axis=2, outputs=3)
    queries = net.op("Transpose", net.op("Mul", queries, net.const(0.5 * key**-0.5)), perm=SWAP)
    weights = net.op("Softmax", net.op("MatMul", queries, keys, name="scores"), axis=axis)
    mixed = net.op("MatMul", values, net.op("Transpose", weights, perm=SWAP, name="turn"), name="mixing")
    x = net.block(net.op("Reshape", mixed, net.ints([0, channels, 16, 16])), channels, channels)
    net.output(net.conv(x, channels, 16, k=1))
    return net.output(weights) if shows_scores else net


def on_tokens(head=64, scales_keys=True, key_scale=0.3):
    """As PyTorch exports scaled_dot_product_attention: the keys are scaled behind their Transpose."""
    net, width = Net(), 12 * head
    x = net.linear(net.input(shape=(2, 128, 64)), 64, 3 * width)
    x = net.op("Transpose", net.op("Reshape", x, net.ints([0, 0, 3, 12, head])), perm=[2, 0, 3, 1, 4])
    parts = net.op("Split", x, net.ints([1, 1, 1]), outputs=3)
    queries, keys, values = (net.op("Squeeze", part, net.ints([0])) for part in parts)
    queries, keys = net.op("Mul", queries, net.const(0.3)), net.op("Transpose", keys, perm=SWAP, name="turn")
    keys = net.op("Mul", keys, net.const(key_scale), name="scaling") if scales_keys else keys
    weights = net.op("Softmax", net.op("MatMul", queries, keys, name="scores"), axis=-1)
    mixed = net.op("Transpose", net.op("MatMul", weights, values, name="mixing"), perm=[0, 2, 1, 3])
    x = net.op("Relu", net.linear(net.op("Reshape", mixed, net.ints([0, 0, width])), width, width))
    return net.output(net.linear(x, width, 2))


def quantized(job, precision, attention=False, **options):
    """Every layer takes the precision, whether that pays or not."""
    forced = [{"node": name, "precision": "int8"} for name in ("scores", "mixing") if attention]
    options = {"overrides": forced, "min_int8": 0 if precision == "fp16" else 0.999, **GOAL, **options}
    return job.quantize(precision=precision, quantize_attention=attention, **options)


def as_the_user_has_it(job, result):
    edited = result.folder / "edited.json"
    save_plan(result.plan.model_copy(update={"rearranged_attention": []}), edited)
    return pipeline.quantize(job.model, plan=edited, out=job.folder / "plain")


def built(result):
    build = pipeline.build_engine(result.model, out=result.folder, compute_capability="8.9")
    assert build.audit.passed, build.audit.summary()
    running = kernels(build.result.layers)
    return running, [layer for layer in running if "_mha_" in layer.name]


@pytest.mark.parametrize(("precision", "attention"), TYPES)
@pytest.mark.parametrize("make", [on_maps, on_tokens])
def test_it_computes_the_same_in_one_kernel(tmp_path, rtx, make, precision, attention):
    job = Job(make(), tmp_path, count=4)
    result = quantized(job, precision, attention)
    plain = as_the_user_has_it(job, result)
    assert result.plan.rearranged_attention == ["softmax0"]
    # In FP32, since ONNX Runtime rounds an FP16 graph at other places once its nodes move.
    assert sqnr(to_fp32(load_model(plain.model)), to_fp32(load_model(result.model)), job.unseen[:2]) > 70
    (before, _), (after, fused) = built(plain), built(result)
    assert [layer.precision for layer in fused] == [precision if attention else "fp16"]
    assert {"scores", "mixing"} <= set(fused[0].nodes)
    assert kernel_of(fused[0]).macs == 2 * result.plan.nodes["mixing"].macs
    is_scaled_within_q = make is on_tokens and attention
    assert len(after) <= len(before) if is_scaled_within_q else len(after) < len(before)
    assert result.estimates[0].ms < plain.estimates[0].ms


def test_an_open_batch_fuses_too(tmp_path, rtx):
    assert len(built(quantized(Job(on_maps(batch="batch"), tmp_path, count=4), "fp16", batch=4))[1]) == 1


@pytest.mark.parametrize("make", [on_maps, on_tokens])
def test_nodes_keep_their_names_and_tensors_their_values(tmp_path, make):
    job = Job(make(), tmp_path, count=4)
    result = quantized(job, "fp16")
    source, written = load_model(job.model), load_model(result.model)
    assert result.plan.nodes.keys() == source.node.keys() <= written.node.keys()
    assert source.producer.keys() - written.producer.keys() == {"turn_out"}
    for name in source.producer.keys() & written.producer.keys():
        assert sqnr(source.extract([name]), written.extract([name]), job.unseen[:1]) > 40, name


@pytest.mark.parametrize(("make", "node"), [(on_maps, "mixing"), (on_maps, "turn"), (on_tokens, "scaling")])
def test_a_node_in_fp32_leaves_its_attention_alone(tmp_path, rtx, make, node):
    job = Job(make(), tmp_path, count=4)
    first = quantized(job, "fp16")
    replayed = pipeline.quantize(job.model, plan=first.folder / "plan.json", fp32=node, out=tmp_path / "replayed")
    for result in (replayed, quantized(job, "fp16", fp32=node, out="pinned")):
        assert result.plan.nodes[node].precision == "fp32"
        assert load_model(result.model).node["turn"].output == ["turn_out"]
        assert job.sqnr(result) > 40
    built(replayed)


@pytest.mark.parametrize("tensor", ["split0_out1", "split0_out2"])
def test_overrides_and_the_diagnosis_use_the_users_names(tmp_path, tensor):
    job = Job(on_maps(), tmp_path, count=8)
    overrides = [{"node": name, "precision": "int8"} for name in ("scores", "mixing")]
    result = quantized(job, "int8", True, overrides=[*overrides, {"tensor": tensor, "threshold": 0.01}])
    assert "turn_out" not in load_model(result.model).producer
    report, plain = (
        pipeline.verify_model(job.model, each.model, val=job.calib, out=each.folder)
        for each in (result, as_the_user_has_it(job, result))
    )
    assert not report.passed and report.diagnosis.remedy == plain.diagnosis.remedy
    assert (report.diagnosis.cause, report.diagnosis.node) == ("clipping", "scores")
    clipped = {each.tensor: each.share for each in report.probe.quantizers}
    assert clipped[tensor] > 0.4 and clipped.keys() <= load_model(job.model).names


@pytest.mark.parametrize(
    ("net", "options"),
    [
        (on_tokens(scales_keys=False), {}),
        (on_tokens(key_scale=np.linspace(0.1, 0.3, 128)), {}),
        (on_maps(axis=2), {}),
        (on_maps(shows_scores=True), {}),
        (on_maps(key=64, value=32), {}),
        (on_maps(key=32, value=288), {}),
        (on_maps(), {"trt_version": "8.6"}),
        (on_maps(), {"float": "fp32"}),
    ],
)
def test_where_nothing_is_gained_nothing_is_rearranged(tmp_path, net, options):
    plan = Job(net, tmp_path, count=2).quantize(precision="int8", **{**GOAL, **options}).plan
    assert plan.rearranged_attention == []


@pytest.mark.parametrize(("head", "precision"), [(64, "int8"), (128, "int8"), (128, "fp8")])
def test_the_estimate_knows_which_attention_the_builder_fuses(tmp_path, rtx, head, precision):
    result = quantized(Job(on_tokens(head), tmp_path, count=2), precision, True)
    is_one_kernel = "scores" not in kernels_estimated(result)
    assert is_one_kernel == bool(built(result)[1]) == ((head, precision) != (128, "int8"))


def kernels_estimated(result):
    model = load_model(result.folder / "model.float.onnx")
    return [kernel.node for kernel in KernelPlanner(model, model.specs, GENERATIONS["rtx"]).kernels(result.plan)]


def test_masks_may_stand_on_either_side_of_the_softmax():
    net = Net()
    queries, keys, values = (net.input(name, (1, 2, 32, 32)) for name in "qkv")
    scores = net.op("Where", net.input("mask", (32, 32), bool), net.op("MatMul", queries, keys), net.const(-np.inf))
    weights = net.op("Softmax", scores, axis=3)
    net.output(net.op("MatMul", net.op("Where", net.op("IsNaN", weights), net.const(0), weights), values))
    (attention,) = find_attention(Dataflow(net.model()))
    assert [node.name for node in attention.between] == ["where0", "softmax0", "where1"]


def test_a_fault_inside_is_not_laid_on_the_nodes_that_were_added(tmp_path):
    job = Job(on_maps(), tmp_path, count=8)
    editor = Editor(load_model(quantized(job, "fp16").model))
    wrong = editor.add("Mul", "fault", [editor.input("mixing", 0), editor.constant("factor", np.float16(3))])
    editor.set_input("mixing", 0, wrong)
    save_model(editor.finish(), tmp_path / "faulty.onnx")
    report = pipeline.verify_model(job.model, tmp_path / "faulty.onnx", val=job.calib, out=tmp_path / "verified")
    assert "fault" in report.diagnosis.message and "Transpose" not in report.diagnosis.message


def test_joining_the_heads_takes_a_kernel_only_on_the_way_to_int8(tmp_path, rtx):
    job = Job(on_tokens(), tmp_path, count=2)
    for precision, takes_kernel in (("fp16", False), ("fp8", False), ("int8", True)):
        result = quantized(job, precision)
        running, (fused,) = built(result)
        assert (running[running.index(fused) + 1].role != "product") == takes_kernel
        estimated = kernels_estimated(result)
        assert estimated[estimated.index("mixing") + 1] == ("transpose2" if takes_kernel else "matmul3")


def test_a_softmax_of_an_old_opset_is_found_between_its_reshapes():
    net = Net()
    queries, keys, values = (net.input(name, (1, 2, 32, 32)) for name in "qkv")
    weights = net.op("Softmax", net.op("Flatten", net.op("MatMul", queries, keys), axis=3), axis=-1)
    net.output(net.op("MatMul", net.op("Reshape", weights, net.ints([1, 2, 32, 32])), values))
    assert len(find_attention(Dataflow(net.model()))) == 1
